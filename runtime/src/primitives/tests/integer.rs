use super::*;
use crate::abi::{
    BLOCK, DotBlocks, GROUP_ROWS, INPUT_BLOCK_BYTES, Integers, LEVELS, Quantized, RoundToBytes, WORD_BYTES,
    WORKSPACE_BYTES,
};

const FP4_LEVELS: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// A stored matrix, and the numbers that it stands for.
struct Stored {
    codes: Fenced,
    scales: Fenced,
    numbers: Vec<Vec<f64>>,
}

impl Stored {
    /// With `is_extreme`, every code is the largest.
    fn random(rng: &mut ChaCha8Rng, format: Integers, [rows, blocks]: [usize; 2], is_extreme: bool) -> Self {
        let is_interleaved = format != Integers::Fp4;
        let per_byte = if format == Integers::Quantized(Quantized::Q8) { 1 } else { 2 };
        let place = |row: usize, byte: usize, row_bytes: usize, unit: usize| match is_interleaved {
            true => {
                (row - row % GROUP_ROWS) * row_bytes
                    + (byte / unit * GROUP_ROWS + row % GROUP_ROWS) * unit
                    + byte % unit
            }
            false => row * row_bytes + byte,
        };
        let (code_bytes, scale_bytes) = (blocks * BLOCK / per_byte, blocks * (1 + usize::from(is_interleaved)));
        let (mut codes, mut scales) = (vec![0; rows * code_bytes], vec![0; rows * scale_bytes]);
        let mut numbers = vec![Vec::new(); rows];
        for (row, block) in (0..rows).flat_map(|row| (0..blocks).map(move |block| (row, block))) {
            let scale = if is_interleaved {
                let scale = bf16::from_f32(rng.random_range(-1.0..1.0));
                scales[place(row, 2 * block, scale_bytes, 2)..][..2].copy_from_slice(&scale.to_le_bytes());
                scale.to_f64()
            } else {
                scales[row * blocks + block] = rng.random_range(124..128);
                2f64.powi(i32::from(scales[row * blocks + block]) - 127)
            };
            for index in block * BLOCK..(block + 1) * BLOCK {
                let nibble: u8 = if is_extreme { 15 } else { rng.random_range(0..16) };
                let (code, level) = match format {
                    Integers::Quantized(Quantized::Q8) => {
                        let code: i8 = if is_extreme { 127 } else { rng.random_range(-127..=127) };
                        (code.cast_unsigned(), code.into())
                    }
                    Integers::Quantized(Quantized::Q4) => (nibble, LEVELS[usize::from(nibble)].into()),
                    Integers::Fp4 => {
                        (nibble, FP4_LEVELS[usize::from(nibble % 8)] * if nibble < 8 { 1.0 } else { -1.0 })
                    }
                };
                codes[place(row, index / per_byte, code_bytes, WORD_BYTES)] |= code << (index % per_byte * 4);
                numbers[row].push(level * scale);
            }
        }
        Self { codes: Fenced::new(&codes), scales: Fenced::new(&scales), numbers }
    }
}

/// As [`RoundToBytes`] describes it.
fn rounded(row: &[f32]) -> Vec<f64> {
    let block = |block: &[f32]| {
        let scale = block.iter().fold(0.0f32, |largest, number| largest.max(number.abs())) / 127.0;
        block.iter().map(|number| f64::from((number / scale).round_ties_even()) * f64::from(scale)).collect::<Vec<_>>()
    };
    row.chunks(BLOCK).flat_map(block).collect()
}

fn check(isa: Isa, rng: &mut ChaCha8Rng, [rows, first_row, columns, depth]: [usize; 4], is_extreme: bool) {
    let (mut workspace, blocks) = (Buffer::new(WORKSPACE_BYTES, 0), depth.div_ceil(BLOCK));
    for format in [Integers::Quantized(Quantized::Q8), Integers::Quantized(Quantized::Q4), Integers::Fp4] {
        let mut stored =
            Stored::random(rng, format, [(first_row + columns).next_multiple_of(GROUP_ROWS), blocks], is_extreme);
        let mut number = || if is_extreme { -3.0 } else { rng.random_range(-1.0..1.0) };
        let x: Vec<Vec<f32>> = (0..rows).map(|_| (0..depth).map(|_| number()).collect()).collect();
        let input_stride = blocks * INPUT_BLOCK_BYTES;
        let mut input = Buffer::new(rows * input_stride, 4);
        let input = input.pointer::<u8>();
        for (row, numbers) in x.iter().enumerate() {
            let output = input.wrapping_add(row * input_stride);
            // SAFETY: the row has `depth` numbers, and there is room for its blocks.
            unsafe {
                call(
                    Primitive::RoundToBytes(format),
                    isa,
                    RoundToBytes { numbers: numbers.as_ptr(), len: depth, output },
                )
            };
        }
        let mut product = |rows| {
            let mut output = Table::blank(rng, Storage::F32, rows, columns);
            let arguments = DotBlocks {
                input,
                input_stride,
                codes: stored.codes.pointer(),
                scales: stored.scales.pointer(),
                first_row,
                output: output.row_pointer(0),
                output_stride: output.stride,
                rows,
                columns,
                depth,
                prefetch: 2048,
                workspace: workspace.pointer(),
            };
            // SAFETY: the operands have these sizes.
            unsafe { call(Primitive::DotBytes(format), isa, arguments) };
            output.read()
        };
        let (all, alone) = (product(rows), product(1));
        assert_eq!(all[0], alone[0], "{format:?} on {isa}: a row depends on its neighbours");
        for (x, found) in x.iter().map(|row| rounded(row)).zip(all) {
            for (w, found) in stored.numbers[first_row..].iter().zip(found) {
                let products = || x.iter().zip(w).map(|(x, w)| x * w);
                let (expected, size): (f64, f64) = (products().sum(), products().map(f64::abs).sum());
                assert!(
                    is_close(found, expected, 4.0 * size * f64::from(f32::EPSILON)),
                    "{format:?} on {isa}, {rows} x {columns} x {depth} from {first_row}: {found} is not {expected}"
                );
            }
        }
    }
}

#[test]
fn products_of_bytes_are_right_at_any_size_and_start() {
    for_each_isa(|isa, rng| {
        for rows in (1..20).chain([63, 64, 65, 130]) {
            let shape = [rows, rng.random_range(0..20), rng.random_range(1..70), rng.random_range(1..200)];
            check(isa, rng, shape, false);
        }
        [[1, 0, 64, 2048], [40, 8, 300, 1408], [3, 5, 9, 10944]].into_iter().for_each(|it| check(isa, rng, it, false));
    });
}

#[test]
fn the_largest_codes_do_not_overflow() {
    for_each_isa(|isa, rng| check(isa, rng, [5, 0, 16, 96], true));
}
