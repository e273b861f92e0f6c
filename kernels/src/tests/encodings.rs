//! Tests the kernels of each encoding that has integer codes, in each packing, against its reference decoder.

use dsc_abi::cpu::{DecodeRow, DotEncoded, EncodedDot, PrimitiveFn, RoundToInt8, WORKSPACE_BYTES, int8_block_bytes};
use dsc_abi::encoding::{BlockFloat, Ggml, INT8_BLOCK};
use dsc_abi::{Encoding, Packing, PlaneShape};

use super::*;

const OF_TWO_PLANES: [Encoding; 3] = [Encoding::Q8, Encoding::Q4, Encoding::BlockFloat(BlockFloat::MXFP4)];

fn of_gguf() -> Vec<Encoding> {
    Ggml::ALL.iter().copied().map(Encoding::Ggml).collect()
}

fn encodings() -> impl Iterator<Item = Encoding> {
    OF_TWO_PLANES.into_iter().chain(of_gguf())
}

/// A stored matrix, and the numbers that it stands for.
struct Stored {
    encoding: Encoding,
    selection: Selection,
    codes: Fenced,
    scales: Fenced,
    numbers: Vec<Vec<f64>>,
}

impl Stored {
    /// Makes one random matrix, and stores it in each packing that `encoding` has kernels for. With `is_extreme`, every
    /// code is the largest.
    fn random(
        rng: &mut ChaCha8Rng,
        isa: Isa,
        encoding: Encoding,
        [rows, len]: [usize; 2],
        is_extreme: bool,
    ) -> Vec<Self> {
        let geometry = encoding.geometry();
        let unused = PlaneShape { rows, row_bytes: len.div_ceil(INT8_BLOCK), word_bytes: 1 };
        let shapes = [geometry.code_plane(rows, len), geometry.scale_plane(rows, len).unwrap_or(unused)];
        let largest = if encoding == Encoding::Q8 { 0x7f } else { 0xff };
        let mut codes: Vec<u8> =
            (0..rows * shapes[0].row_bytes).map(|_| if is_extreme { largest } else { rng.random() }).collect();
        for block in codes.chunks_mut(geometry.codes.block_bytes) {
            // Some of these are subnormal in f16.
            encoding.declaration().make_typical(block, rng.random_range(-16.0f32..-8.0).exp2());
        }
        let scale = |_| match shapes[1].word_bytes {
            1 => vec![rng.random_range(124..128)],
            _ => bf16::from_f32(rng.random_range(-1.0..1.0)).to_le_bytes().to_vec(),
        };
        let scales: Vec<u8> = (0..rows * len.div_ceil(INT8_BLOCK)).flat_map(scale).collect();
        let row =
            |row| encoding.decode_row(&codes[row * shapes[0].row_bytes..], &scales[row * shapes[1].row_bytes..], len);
        let numbers: Vec<_> = (0..rows).map(row).collect();
        let stored = |packing: Packing| {
            let packed = |plane: &[u8], shape: PlaneShape| {
                let mut plane = plane.to_vec();
                plane.resize(packing.bytes(shape), 0);
                packing.pack(&mut plane, shape);
                Fenced::new(&plane)
            };
            let selection = Selection { packings: [(encoding, packing)].into_iter().collect(), ..isa.into() };
            let (codes, scales) = (packed(&codes, shapes[0]), packed(&scales, shapes[1]));
            Self { encoding, selection, codes, scales, numbers: numbers.clone() }
        };
        Packing::ALL.into_iter().filter(|&packing| crate::has_kernels(encoding, packing)).map(stored).collect()
    }

    /// Runs a matmul. The matrix from `first` on must be large enough for `depth` and for `output`, and `input` must
    /// have its rows.
    unsafe fn dot(
        &mut self,
        function: PrimitiveFn,
        (input, input_stride, depth): (*const u8, usize, usize),
        [first_row, first_column]: [usize; 2],
        mut output: Table,
    ) -> Vec<Vec<f32>> {
        let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
        let arguments = DotEncoded {
            input,
            input_stride,
            codes: self.codes.pointer(),
            scales: self.scales.pointer(),
            row_len: self.numbers[0].len(),
            block_rows: 1,
            block_columns: INT8_BLOCK,
            first_row,
            first_column,
            output: output.row_pointer(0),
            output_stride: output.stride,
            rows: output.rows,
            columns: output.columns,
            depth,
            // Any prefetch distance has to work.
            prefetch: [0, 2048, usize::MAX][output.columns % 3],
            workspace: workspace.pointer(),
        };
        // SAFETY: the caller vouches for the sizes.
        unsafe { function((&raw const arguments).cast()) };
        output.read()
    }

    fn product(&self, kind: EncodedDot) -> PrimitiveFn {
        self.selection.resolve(Primitive::DotEncoded(self.encoding, kind))
    }

    /// The int8 matmul on the emulation of AMX, if that can take this instruction set's inputs.
    #[cfg(target_arch = "x86_64")]
    fn product_on_emulated_tiles(&self) -> Option<PrimitiveFn> {
        use crate::amx::emulated::Emulated;
        use crate::encodings::{block_float::Mxfp4, q4::Q4, q8::Q8};
        use crate::int8::tiles::{TileVector, dot};
        fn of<V: TileVector, const GROUP: usize>(encoding: Encoding) -> Option<PrimitiveFn> {
            match encoding {
                Encoding::Q8 => Some(dot::<V, Emulated, Q8, GROUP>),
                Encoding::Q4 => Some(dot::<V, Emulated, Q4, GROUP>),
                Encoding::BlockFloat(_) => Some(dot::<V, Emulated, Mxfp4, 1>),
                Encoding::Ggml(_) => None,
            }
        }
        match (self.selection.isa, self.selection.packings.of(dsc_abi::Format::Encoded(self.encoding))) {
            (Isa::Portable, Packing::AsStored) => of::<crate::simd::Portable<4>, 1>(self.encoding),
            (Isa::Portable, Packing::Interleaved16) => of::<crate::simd::Portable<4>, 16>(self.encoding),
            (Isa::Avx512Vnni, Packing::AsStored) => of::<crate::simd::Avx512Vnni, 1>(self.encoding),
            (Isa::Avx512Vnni, Packing::Interleaved16) => of::<crate::simd::Avx512Vnni, 16>(self.encoding),
            _ => None,
        }
    }

    /// Calls `primitive`. `arguments` must be its struct, and describe live memory.
    unsafe fn call<T>(&self, primitive: Primitive, arguments: T) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.selection.resolve(primitive)((&raw const arguments).cast()) }
    }

    fn assert_sum(&self, found: f32, products: impl Iterator<Item = f64> + Clone) {
        let (expected, size): (f64, f64) = (products.clone().sum(), products.map(f64::abs).sum());
        let Self { encoding, selection, .. } = self;
        assert!(
            is_close(found, expected, 4.0 * size * f64::from(f32::EPSILON)),
            "{encoding}, {selection:?}: {found} is not {expected}"
        );
    }
}

/// The numbers of `row` after the rounding that [`RoundToInt8`] describes.
fn rounded(row: &[f32]) -> Vec<f64> {
    let block = |block: &[f32]| {
        let scale = block.iter().fold(0.0f32, |largest, number| largest.max(number.abs())) / 127.0;
        block.iter().map(|number| f64::from((number / scale).round_ties_even()) * f64::from(scale)).collect::<Vec<_>>()
    };
    row.chunks(INT8_BLOCK).flat_map(block).collect()
}

fn check_int8(encodings: &[Encoding], isa: Isa, rng: &mut ChaCha8Rng, shape: [usize; 4], is_extreme: bool) {
    let [rows, first_row, columns, depth] = shape;
    for &encoding in encodings {
        let depth = (depth..).find(|&depth| encoding.takes_int8(depth)).unwrap();
        let mut number = || if is_extreme { -3.0 } else { rng.random_range(-1.0..1.0) };
        let x: Vec<Vec<f32>> = (0..rows).map(|_| (0..depth).map(|_| number()).collect()).collect();
        let stride = depth.div_ceil(INT8_BLOCK) * int8_block_bytes(encoding);
        let mut results = Vec::new();
        for mut stored in Stored::random(rng, isa, encoding, [first_row + columns, depth], is_extreme) {
            let mut input = Buffer::new(rows * stride, 4);
            let input = input.pointer::<u8>();
            for (row, numbers) in x.iter().enumerate() {
                let arguments =
                    RoundToInt8 { numbers: numbers.as_ptr(), len: depth, output: input.wrapping_add(row * stride) };
                // SAFETY: the row has `depth` numbers, and there is room for its blocks.
                unsafe { stored.call(Primitive::RoundToInt8(encoding), arguments) };
            }
            let [all, alone] = [rows, 1].map(|rows| {
                let output = Table::blank(rng, Storage::F32, rows, columns);
                // SAFETY: the operands have these sizes.
                unsafe { stored.dot(stored.product(EncodedDot::Int8), (input, stride, depth), [first_row, 0], output) }
            });
            #[cfg(target_arch = "x86_64")]
            if let Some(on_tiles) = stored.product_on_emulated_tiles() {
                let output = Table::blank(rng, Storage::F32, rows, columns);
                // SAFETY: the operands have these sizes.
                let found = unsafe { stored.dot(on_tiles, (input, stride, depth), [first_row, 0], output) };
                assert!(found == all, "{encoding} on {isa}: tiles give other bits than vectors");
            }
            assert_eq!(all[0], alone[0], "{encoding} on {isa}: a row depends on its neighbours");
            for (x, found) in x.iter().map(|row| rounded(row)).zip(&all) {
                for (w, &found) in stored.numbers[first_row..].iter().zip(found) {
                    stored.assert_sum(found, x.iter().zip(w).map(|(x, w)| x * w));
                }
            }
            results.push(all);
        }
        assert!(results.iter().all(|all| *all == results[0]), "{encoding} on {isa}: the bits depend on the packing");
    }
}

#[test]
fn int8_products_are_right_at_any_size_and_start() {
    for_each_isa(|isa, rng| {
        for rows in (1..20).chain([63, 64, 65, 130]) {
            let shape = [rows, rng.random_range(0..20), rng.random_range(1..100), rng.random_range(1..200)];
            check_int8(&OF_TWO_PLANES, isa, rng, shape, false);
        }
        for shape in [
            [1, 0, 64, 2048],
            [1, 3, 250, 96],
            [1, 0, 40, 4256],
            [1, 7, 19, 512],
            [40, 8, 300, 1408],
            [16, 16, 64, 32],
            [37, 32, 130, 800],
            [3, 5, 9, 10944],
            [517, 0, 70, 544],
        ] {
            check_int8(&OF_TWO_PLANES, isa, rng, shape, false);
        }
    });
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for_each_isa(|isa, rng| check_int8(&Vec::from_iter(encodings()), isa, rng, [5, 0, 16, 96], true));
}

#[test]
fn int8_products_with_the_encodings_of_gguf_are_right_at_any_size_and_start() {
    for_each_isa(|isa, rng| {
        for rows in 1..=9 {
            let shape = [rows, rng.random_range(0..20), rng.random_range(1..100), rng.random_range(1..700)];
            check_int8(&of_gguf(), isa, rng, shape, false);
        }
        check_int8(&of_gguf(), isa, rng, [4, 1, 3, 1408], false);
        check_int8(&[Ggml::Q2K, Ggml::Q8_0].map(Encoding::Ggml), isa, rng, [517, 0, 70, 544], false);
    });
}

#[test]
fn float_products_read_any_part_of_a_matrix_either_way() {
    let kinds =
        [(EncodedDot::F32, Storage::F32), (EncodedDot::Bf16, Storage::Bf16), (EncodedDot::Transposed, Storage::F32)];
    for_each_isa(|isa, rng| {
        for (encoding, (kind, storage)) in
            encodings().flat_map(|it| kinds.repeat(6).into_iter().map(move |kind| (it, kind)))
        {
            let [rows, columns, depth, first_row, first_column] =
                [1..9, 1..80, 1..300, 0..20, 0..300].map(|range| rng.random_range(range));
            let place = |column, step| if kind == EncodedDot::Transposed { [step, column] } else { [column, step] };
            let [height, width]: [usize; 2] = place(columns, depth);
            let shape = [first_row + height, (first_column + width).next_multiple_of(2)];
            let (mut input, x) = Table::random(rng, storage, rows, depth);
            for mut stored in Stored::random(rng, isa, encoding, shape, false) {
                let (input, output) = (
                    (input.row_pointer::<u8>(0).cast_const(), input.stride, depth),
                    Table::blank(rng, Storage::F32, rows, columns),
                );
                // SAFETY: the operands have these sizes.
                let found = unsafe { stored.dot(stored.product(kind), input, [first_row, first_column], output) };
                let weight = |[row, column]: [usize; 2]| stored.numbers[first_row + row][first_column + column];
                for (x, found) in x.iter().zip(found) {
                    for (column, found) in found.into_iter().enumerate() {
                        stored.assert_sum(found, x.iter().enumerate().map(|(step, x)| x * weight(place(column, step))));
                    }
                }
            }
        }
    });
}

#[test]
fn rows_are_decoded_exactly() {
    let [rows, row_len] = [19, 326];
    for_each_isa(|isa, rng| {
        for mut stored in encodings().flat_map(|it| Stored::random(rng, isa, it, [rows, row_len], false)) {
            for row in 0..rows {
                let (codes, scales, mut found) = (stored.codes.pointer(), stored.scales.pointer(), vec![0f32; row_len]);
                let numbers = found.as_mut_ptr();
                let arguments =
                    DecodeRow { codes, scales, row_len, block_rows: 1, block_columns: INT8_BLOCK, row, numbers };
                // SAFETY: the matrix has this row, and there is room for its numbers.
                unsafe { stored.call(Primitive::DecodeRow(stored.encoding), arguments) };
                assert!(
                    found.into_iter().map(f64::from).eq(stored.numbers[row].iter().copied()),
                    "{} on {isa}",
                    stored.encoding
                );
            }
        }
    });
}
