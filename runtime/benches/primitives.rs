//! Prints the speed of the primitives on one thread, at the shapes of real models.
//!
//! `cargo bench -p dsc-runtime -- WORD...` runs the lines that contain all the words. Weights and cache pages come
//! from a pool much larger than the CPU's caches, as they do in a model.

use std::time::{Duration, Instant};

use dsc_runtime::abi::{
    AttendBegin, AttendEnd, AttendTile, Dot, PAGE_POSITIONS, Primitive, PrimitiveFn, Storage, WORKSPACE_BYTES,
};
use dsc_runtime::primitives::{Isa, resolve};

const POOL_BYTES: usize = 512 << 20;
const BUFFER_BYTES: usize = 16 << 20;

/// Samples are short, so that some escape other processes.
const SAMPLE: Duration = Duration::from_millis(2);
const SAMPLES: usize = 40;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "read through pointers")] [u16; 32]);

/// Memory that holds small, normal numbers in every storage.
fn numbers(bytes: usize) -> *mut u8 {
    let line = Line(std::array::from_fn(|i| 0x3000 + 37 * i as u16 + ((i as u16 % 3) << 15)));
    vec![line; bytes / 64].leak().as_mut_ptr().cast()
}

struct Bench {
    words: Vec<String>,
    pool: *mut u8,
    used: usize,
    input: *mut u8,
    output: *mut u8,
    state: *mut u8,
    workspace: *mut u8,
}

impl Bench {
    /// The next bytes of the pool.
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
                weight_stride: if matches!(primitive, Primitive::DotTransposed(_)) { columns } else { depth },
                output: bench.output.cast(),
                output_stride: columns,
                rows,
                columns,
                depth,
                workspace: bench.workspace,
            };
            // SAFETY: the buffers are larger than any shape here.
            unsafe { call(function, arguments) };
        });
    }

    fn attention(&mut self, isa: Isa, storage: Storage, [rows, heads, key_width, value_width, positions]: [usize; 5]) {
        let name = format!(
            "{isa}: Attend({storage:?}) rows={rows}, heads={heads}, widths={key_width}/{value_width}, keys={positions},"
        );
        let [begin, tile, end] = [Primitive::AttendBegin, Primitive::AttendTile(storage), Primitive::AttendEnd]
            .map(|primitive| resolve(primitive, isa));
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

unsafe fn call<T>(function: PrimitiveFn, arguments: T) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { function((&raw const arguments).cast()) }
}

fn main() {
    let mut bench = Bench {
        words: std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect(),
        pool: numbers(POOL_BYTES),
        used: 0,
        input: numbers(BUFFER_BYTES),
        output: numbers(BUFFER_BYTES),
        state: numbers(BUFFER_BYTES),
        workspace: numbers(WORKSPACE_BYTES),
    };
    for isa in Isa::supported() {
        let dot = if isa == Isa::Avx512Bf16 { Primitive::DotBf16 } else { Primitive::Dot(Storage::Bf16) };
        for rows in [1, 2, 4, 8, 12, 16, 25, 48, 128, 256] {
            for depth in [576, 1408, 2048, 10944] {
                bench.dot(isa, dot, rows, if rows == 1 { 32 } else { 64 }, depth);
            }
        }
        if isa == Isa::Avx512Bf16 {
            // Its other primitives are those of plain AVX-512.
            continue;
        }
        for rows in [1, 4, 16, 128] {
            bench.dot(isa, Primitive::DotTransposed(Storage::Bf16), rows, 512, 128);
        }
        for storage in [Storage::F16, Storage::F32] {
            for shape in [[1, 3, 64, 64, 1024], [64, 3, 64, 64, 512], [1, 16, 576, 512, 1024], [512, 1, 192, 128, 512]]
            {
                bench.attention(isa, storage, shape);
            }
        }
    }
}
