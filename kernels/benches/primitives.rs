//! Prints the speed of the primitives on one thread, at the shapes of real models.
//!
//! `cargo bench -p dsc-kernels -- WORD...` runs the lines that contain all the words. Weights and cache pages come
//! from a pool much larger than the CPU's caches, as they do in a model.

use std::time::{Duration, Instant};

use dsc_abi::cpu::{
    AttendBegin, AttendEnd, AttendTile, BestBegin, BestEnd, BestOffer, Dot, DotEncoded, EncodedDot, Packed, Primitive,
    PrimitiveFn, Storage, WORKSPACE_BYTES, int8_block_bytes,
};
use dsc_abi::encoding::{BlockFloat, Code, Ggml, INT8_BLOCK, Scale};
use dsc_abi::{Encoding, PAGE_POSITIONS};
use dsc_kernels::{Isa, Selection, best_packing};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const FP8: BlockFloat = BlockFloat::by_row(Code::E4M3, Scale::E8M0, 32);
const FP4: BlockFloat = BlockFloat::MXFP4;

const PREFETCH: usize = 2 << 10;

const POOL_BYTES: usize = 512 << 20;
const BUFFER_BYTES: usize = 16 << 20;

/// The length of one timing. It is short, so that some timings are not disturbed by other processes.
const SAMPLE: Duration = Duration::from_millis(2);
const SAMPLES: usize = 40;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "read through pointers")] [u16; 32]);

/// Allocates memory that reads as small, normal numbers in every float format.
fn numbers(bytes: usize) -> *mut u8 {
    let line = Line(std::array::from_fn(|i| 0x3000 + 37 * i as u16 + ((i as u16 % 3) << 15)));
    vec![line; bytes / 64].leak().as_mut_ptr().cast()
}

/// Allocates memory that reads as a modest number in every format of scales.
fn scales(bytes: usize) -> *mut u8 {
    vec![0x3c; bytes].leak().as_mut_ptr()
}

struct Bench {
    words: Vec<String>,
    pool: *mut u8,
    /// The pool of scales. Codes take their scales from the same fraction of the way through it as they lie in `pool`,
    /// or from an earlier place.
    scales: *mut u8,
    used: usize,
    input: *mut u8,
    output: *mut u8,
    state: *mut u8,
    workspace: *mut u8,
}

impl Bench {
    /// Takes the next bytes of the pool, starting again at its end.
    fn take(&mut self, bytes: usize) -> *const u8 {
        if self.used + bytes + 64 > POOL_BYTES {
            self.used = 0;
        }
        self.used += bytes;
        self.pool.wrapping_add(self.used - bytes)
    }

    fn report(&mut self, name: &str, bytes: usize, operations: usize, mut run: impl FnMut(&mut Self)) {
        if !self.words.iter().all(|word| name.contains(word)) {
            return;
        }
        let sample = |_| {
            let (start, mut runs) = (Instant::now(), 0.0);
            while start.elapsed() < SAMPLE {
                (0..4).for_each(|_| run(self));
                runs += 4.0;
            }
            runs / start.elapsed().as_nanos() as f64
        };
        let rate = (0..SAMPLES).map(sample).fold(0.0, f64::max);
        println!("{name:<76} {:6.1} GB/s {:6.1} GFLOP/s", bytes as f64 * rate, operations as f64 * rate);
    }

    fn dot(&mut self, isa: Isa, primitive: Primitive, rows: usize, columns: usize, depth: usize) {
        let name = format!("{isa}: {primitive:?} rows={rows}, columns={columns}, depth={depth},");
        let function = resolve(primitive, isa);
        let bytes = 2 * columns * depth;
        self.report(&name, bytes, 2 * rows * columns * depth, |bench| {
            let arguments = Dot {
                input: bench.input,
                input_stride: depth,
                // A checkpoint aligns its tensors to eight bytes only.
                weights: bench.take(bytes).wrapping_add(8),
                weight_stride: if matches!(primitive, Primitive::DotTransposed(_) | Primitive::DotBf16Transposed) {
                    columns
                } else {
                    depth
                },
                output: bench.output.cast(),
                output_stride: columns,
                rows,
                columns,
                depth,
                prefetch: PREFETCH,
                workspace: bench.workspace,
            };
            // SAFETY: the buffers are larger than any shape here.
            unsafe { call(function, arguments) };
        });
    }

    /// Times a matmul with encoded weights. The bandwidth includes their scales.
    fn dot_encoded(&mut self, isa: Isa, encoding: Encoding, kind: EncodedDot, [rows, columns, depth]: [usize; 3]) {
        let name = format!("{isa}: DotEncoded({encoding}, {kind:?}) rows={rows}, columns={columns}, depth={depth},");
        let (function, geometry) = (resolve(Primitive::DotEncoded(encoding, kind), isa), encoding.geometry());
        let (bytes, code_bytes) = (geometry.matrix_bytes(columns, depth), columns * geometry.code_bytes(depth));
        let input_stride =
            if kind == EncodedDot::Int8 { depth / INT8_BLOCK * int8_block_bytes(encoding) + 64 } else { depth };
        // A checkpoint aligns its tensors to eight bytes only.
        let misalignment = if encoding.has_quantizer() { 0 } else { 8 };
        self.report(&name, bytes, 2 * rows * columns * depth, |bench| {
            let codes = bench.take(code_bytes);
            let codes_per_scale = code_bytes.checked_div(bytes - code_bytes).unwrap_or(usize::MAX);
            let arguments = DotEncoded {
                input: bench.input,
                input_stride,
                codes: codes.wrapping_add(misalignment),
                scales: bench.scales.wrapping_add((codes.addr() - bench.pool.addr()) / codes_per_scale),
                row_len: depth,
                block_rows: geometry.block_rows,
                block_columns: geometry.block_columns,
                first_row: 0,
                first_column: 0,
                output: bench.output.cast(),
                output_stride: columns,
                rows,
                columns,
                depth,
                prefetch: PREFETCH,
                workspace: bench.workspace,
            };
            // SAFETY: the buffers are larger than any shape here.
            unsafe { call(function, arguments) };
        });
    }

    /// Times packing and unpacking, with one call for each row of a page that is in cache. The bandwidth is that of the
    /// f32 numbers.
    fn packing(&mut self, isa: Isa, format: BlockFloat, block: usize, len: usize) {
        for (name, primitive) in [("Pack", Primitive::Pack(format)), ("Unpack", Primitive::Unpack(format))] {
            let name = format!("{isa}: {name}({:?}, {:?}) block={block}, len={len},", format.code, format.scale);
            let function = resolve(primitive, isa);
            self.report(&name, PAGE_POSITIONS * 4 * len, 0, |bench| {
                let numbers = if matches!(primitive, Primitive::Pack(_)) { bench.input } else { bench.output }.cast();
                for row in 0..PAGE_POSITIONS {
                    let codes = bench.state.wrapping_add(2 * row * len);
                    // SAFETY: the buffers are larger than any shape here.
                    unsafe { call(function, Packed { numbers, codes, scales: codes.add(len), len, block }) };
                }
            });
        }
    }

    /// Times the selection of the best `k` scores. The bandwidth is that of the scores.
    fn best(&mut self, isa: Isa, k: usize, len: usize) {
        let [begin, offer, end] =
            [Primitive::BestBegin, Primitive::BestOffer, Primitive::BestEnd].map(|primitive| resolve(primitive, isa));
        let mut rng = ChaCha8Rng::seed_from_u64(7);
        let scores: Vec<f32> = (0..len).map(|_| rng.random()).collect();
        // SAFETY: the buffers are larger than any shape here.
        self.report(&format!("Best k={k}, len={len},"), 4 * len, 0, |&mut Bench { state, output, .. }| unsafe {
            call(begin, BestBegin { state, k });
            for (page, scores) in scores.chunks(PAGE_POSITIONS).enumerate() {
                let (count, first) = (scores.len(), page * PAGE_POSITIONS);
                call(offer, BestOffer { state, scores: scores.as_ptr(), count, first });
            }
            call(end, BestEnd { state, output: output.cast() });
        });
    }

    fn attention(&mut self, isa: Isa, tile: Primitive, [rows, heads, key_width, value_width, positions]: [usize; 5]) {
        let name =
            format!("{isa}: {tile:?} rows={rows}, heads={heads}, widths={key_width}/{value_width}, keys={positions},");
        let (begin, storage) = match tile {
            Primitive::AttendTile(storage) => (Primitive::AttendBegin, storage),
            Primitive::AttendTileInt16(storage) => (Primitive::AttendBeginInt16, storage),
            other => unreachable!("{other:?} adds no tile"),
        };
        let [begin, tile, end] = [begin, tile, Primitive::AttendEnd].map(|primitive| resolve(primitive, isa));
        // A latent cache's values are the start of its keys.
        let value_offset = if key_width > 512 { 0 } else { key_width };
        let stride = key_width.max(value_offset + value_width);
        let row_bytes = stride * storage.bytes();
        let pairs = heads * rows * (2 * positions - rows + 1) / 2;
        // SAFETY: the buffers are larger than any shape here.
        self.report(&name, positions * row_bytes, 2 * pairs * (key_width + value_width), |bench| unsafe {
            let (state, workspace) = (bench.state, bench.workspace);
            let (queries, output) = (bench.input.cast(), bench.output.cast());
            let (row_stride, head_stride) = (heads * key_width, key_width);
            let (position, scale_bits) = (positions - rows, 0.1f32.to_bits() as usize);
            call(
                begin,
                AttendBegin {
                    state,
                    queries,
                    row_stride,
                    head_stride,
                    rows,
                    heads,
                    key_width,
                    value_width,
                    position,
                    scale_bits,
                },
            );
            for position in (0..positions).step_by(PAGE_POSITIONS) {
                // Neighbouring pages of a sequence are not neighbours in memory.
                let keys = bench.take(3 * PAGE_POSITIONS * row_bytes);
                let values = keys.add(value_offset * storage.bytes());
                let count = PAGE_POSITIONS;
                call(
                    tile,
                    AttendTile {
                        state,
                        keys,
                        key_stride: stride,
                        values,
                        value_stride: stride,
                        count,
                        position,
                        workspace,
                    },
                );
            }
            call(end, AttendEnd { state, output, row_stride, head_stride, with_log_sum: 0 });
        });
    }
}

/// Finds the implementation of `primitive`, for weights in the packing that dsc would give them.
fn resolve(primitive: Primitive, isa: Isa) -> PrimitiveFn {
    let packings = [Encoding::Q8, Encoding::Q4].map(|encoding| (encoding, best_packing(encoding, isa)));
    Selection { packings: packings.into_iter().collect(), ..isa.into() }.resolve(primitive)
}

unsafe fn call<T>(function: PrimitiveFn, arguments: T) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { function((&raw const arguments).cast()) }
}

fn main() {
    let mut bench = Bench {
        words: std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect(),
        pool: numbers(POOL_BYTES),
        scales: scales(POOL_BYTES / 8),
        used: 0,
        input: numbers(BUFFER_BYTES),
        output: numbers(BUFFER_BYTES),
        state: numbers(BUFFER_BYTES),
        workspace: numbers(WORKSPACE_BYTES),
    };
    for isa in Isa::supported() {
        let dot = if isa.has_bf16() { Primitive::DotBf16 } else { Primitive::Dot(Storage::Bf16) };
        for rows in [1, 2, 5, 8, 12, 16, 25, 48, 128, 256] {
            for depth in [576, 1408, 2048, 10944] {
                bench.dot(isa, dot, rows, if rows == 1 { 32 } else { 64 }, depth);
            }
        }
        for weights in [Encoding::Q4, Encoding::Q8, Encoding::BlockFloat(FP4)] {
            for rows in [1, 2, 5, 8, 12, 48, 128, 256] {
                [576, 2048]
                    .into_iter()
                    .for_each(|depth| bench.dot_encoded(isa, weights, EncodedDot::Int8, [rows, 64, depth]));
            }
        }
        for weights in Ggml::ALL.iter().copied().map(Encoding::Ggml) {
            for rows in [1, 2, 5, 48, 256] {
                bench.dot_encoded(isa, weights, EncodedDot::Int8, [rows, 64, 2048]);
            }
            bench.dot_encoded(isa, weights, EncodedDot::F32, [1, 128, 512]);
            bench.dot_encoded(isa, weights, EncodedDot::Transposed, [1, 512, 512]);
        }
        let v3 = BlockFloat { rows: 128, columns: 128, scale: Scale::F32, ..FP8 };
        let formats = [BlockFloat { rows: 32, ..FP8 }, v3, FP4].map(Encoding::BlockFloat);
        for (weights, kind) in
            [EncodedDot::Bf16, EncodedDot::F32].into_iter().flat_map(|kind| formats.map(|it| (it, kind)))
        {
            for [columns, depth] in [[32, 1280], [32, 2304], [32, 5120], [32, 8192]] {
                bench.dot_encoded(isa, weights, kind, [1, columns, depth]);
            }
            for rows in [2, 4, 8, 16, 32, 48, 64, 128, 256] {
                bench.dot_encoded(isa, weights, kind, [rows, 64, 5120]);
            }
        }
        for rows in [1, 4, 16, 128] {
            bench.dot(isa, Primitive::DotTransposed(Storage::Bf16), rows, 512, 128);
            bench.dot(isa, Primitive::DotBf16Transposed, rows, 512, 128);
        }
        bench.packing(isa, FP8, 32, 512);
        bench.packing(isa, FP4, 32, 128);
        bench.packing(isa, BlockFloat::by_row(Code::E2M1, Scale::E4M3, 16), 16, 512);
        for tile in [
            Primitive::AttendTile(Storage::F16),
            Primitive::AttendTile(Storage::F32),
            Primitive::AttendTileInt16(Storage::F16),
        ] {
            for shape in [
                [1, 3, 64, 64, 1024],
                [64, 3, 64, 64, 512],
                [1, 16, 576, 512, 1024],
                [4, 16, 576, 512, 1024],
                [8, 16, 576, 512, 1024],
                [1, 8, 128, 128, 640],
                [512, 1, 192, 128, 512],
            ] {
                bench.attention(isa, tile, shape);
            }
        }
    }
    for [k, len] in [[512, 4096], [512, 131072], [2048, 131072]] {
        bench.best(Isa::detect(), k, len);
    }
}
