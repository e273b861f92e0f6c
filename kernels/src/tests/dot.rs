//! Tests the matmuls with unencoded weights against sums in f64, and that a result's bits do not depend on its
//! neighbours.

use dsc_abi::cpu::{Dot, PrimitiveFn, WORKSPACE_BYTES};

use super::*;
#[cfg(target_arch = "x86_64")]
use crate::{
    amx::emulated::Emulated,
    dot::{dot_on_tiles, dot_pairs},
    simd::{Avx512F, Portable},
};

#[derive(Clone, Copy)]
struct Implementation {
    primitive: Primitive,
    function: PrimitiveFn,
    input: Storage,
    weights: Storage,
}

impl Implementation {
    fn is_transposed(self) -> bool {
        matches!(self.primitive, Primitive::DotTransposed(_) | Primitive::DotBf16Transposed)
    }

    fn takes(self, depth: usize) -> bool {
        self.primitive != Primitive::DotBf16Transposed || depth.is_multiple_of(2)
    }
}

fn all_dots(isa: Isa) -> impl Iterator<Item = Implementation> {
    let of = |primitive, input, weights| Implementation {
        primitive,
        function: Selection::from(isa).resolve(primitive),
        input,
        weights,
    };
    let with_f32_inputs = |w| [Primitive::Dot(w), Primitive::DotTransposed(w)].map(|dot| of(dot, Storage::F32, w));
    let of_bf16 = of(Primitive::DotBf16, Storage::Bf16, Storage::Bf16);
    let transposed = of(Primitive::DotBf16Transposed, Storage::Bf16, Storage::Bf16);
    let in_pairs = match isa {
        // Plain AVX-512 runs the loops for pairs without their one instruction, so more machines can test them.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => Some(Implementation { function: dot_pairs::<Avx512F>, ..of_bf16 }),
        #[cfg(target_arch = "x86_64")]
        Isa::Portable => Some(Implementation { function: dot_on_tiles::<Portable<4>, Emulated>, ..of_bf16 }),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni => Some(Implementation { function: dot_on_tiles::<Avx512F, Emulated>, ..of_bf16 }),
        _ => None,
    };
    STORAGES.map(with_f32_inputs).into_iter().flatten().chain([of_bf16, transposed]).chain(in_pairs)
}

/// The arguments for a matmul of as many rows as `output` has.
fn arguments([input, weights, output]: [&mut Table; 3], workspace: &mut Buffer) -> Dot {
    Dot {
        input: input.row_pointer(0),
        input_stride: input.stride,
        weights: weights.row_pointer(0),
        weight_stride: weights.stride,
        output: output.row_pointer(0),
        output_stride: output.stride,
        rows: output.rows,
        columns: output.columns,
        depth: input.columns,
        // Any prefetch distance has to work.
        prefetch: [0, 4096, usize::MAX][output.rows % 3],
        workspace: workspace.pointer(),
    }
}

/// Checks each matmul at this shape. With `poison`, one input and one weight are NaN.
fn check(isa: Isa, rng: &mut ChaCha8Rng, [rows, columns, depth]: [usize; 3], poison: bool) {
    let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
    for dot in all_dots(isa).filter(|dot| dot.takes(depth)) {
        let (primitive, transposed) = (dot.primitive, dot.is_transposed());
        let (weight_rows, weight_columns) = if transposed { (depth, columns) } else { (columns, depth) };
        let (mut input, mut x) = Table::random(rng, dot.input, rows, depth);
        let (mut weights, mut w) = Table::random(rng, dot.weights, weight_rows, weight_columns);
        if poison {
            x[rows / 2][depth - 1] = input.set(rows / 2, depth - 1, f32::NAN);
            w[weight_rows / 2][0] = weights.set(weight_rows / 2, 0, f32::NAN);
        }
        let mut output = Table::blank(rng, Storage::F32, rows, columns);
        let arguments = arguments([&mut input, &mut weights, &mut output], &mut workspace);
        // SAFETY: the tables have these sizes.
        unsafe { (dot.function)((&raw const arguments).cast()) };
        for (r, row) in output.read().into_iter().enumerate() {
            for (c, found) in row.into_iter().enumerate() {
                let expected = (0..depth).map(|d| x[r][d] * if transposed { w[d][c] } else { w[c][d] }).sum();
                // Each addition rounds a sum of about √depth, and the errors add up as a random walk.
                let tolerance = 2.0 * depth as f64 * f64::from(f32::EPSILON);
                assert!(
                    is_close(found, expected, tolerance),
                    "{primitive:?} on {isa}, {rows} x {columns} x {depth}, at [{r}, {c}]: {found} is not {expected}"
                );
            }
        }
    }
}

#[test]
fn every_count_of_rows() {
    for_each_isa(|isa, rng| {
        for rows in 1..=70 {
            let shape = [rows, rng.random_range(1..140), rng.random_range(1..140)];
            check(isa, rng, shape, false);
        }
    });
}

#[test]
fn sizes_around_the_blocks() {
    let shapes = [
        [1, 1, 1],
        [70, 17, 1],
        [70, 33, 2],
        [1, 32, 576],
        [3, 5, 10944],
        [25, 64, 1408],
        [13, 9, 2048],
        [67, 81, 1091],
        [37, 81, 1027],
        [530, 18, 70],
        [2, 530, 22],
    ];
    for_each_isa(|isa, rng| shapes.into_iter().for_each(|shape| check(isa, rng, shape, false)));
}

#[test]
fn a_result_has_the_same_bits_among_any_rows_and_columns() {
    let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
    for_each_isa(|isa, rng| {
        let cases = all_dots(isa).flat_map(|dot| [7, 64, 576, 1091, 2100].map(|depth| (dot, depth)));
        for (dot, depth) in cases.filter(|&(dot, depth)| dot.takes(depth)) {
            let (mut input, _) = Table::random(rng, dot.input, 70, depth);
            let [height, width] = if dot.is_transposed() { [depth, 37] } else { [37, depth] };
            let (mut weights, _) = Table::random(rng, dot.weights, height, width);
            let mut corner = |rows, columns| {
                let mut output = Table::blank(rng, Storage::F32, rows, columns);
                let arguments = arguments([&mut input, &mut weights, &mut output], &mut workspace);
                // SAFETY: the tables are at least this large.
                unsafe { (dot.function)((&raw const arguments).cast()) };
                output.read()
            };
            let all = corner(70, 37);
            for (rows, columns) in (1..=17).map(|rows| (rows, 39 - 2 * rows)).chain([(70, 1), (69, 4)]) {
                let expected: Vec<_> = all[..rows].iter().map(|row| &row[..columns]).collect();
                assert_eq!(corner(rows, columns), expected, "{:?} on {isa}, depth {depth}", dot.primitive);
            }
        }
    });
}

#[test]
fn nan_reaches_its_row_and_column_only() {
    for_each_isa(|isa, rng| [[3, 21, 67], [69, 70, 130]].into_iter().for_each(|shape| check(isa, rng, shape, true)));
}
