use dsc_abi::cpu::{Dot, WORKSPACE_BYTES};

use super::*;

fn all_dots() -> impl Iterator<Item = (Primitive, Storage, Storage)> {
    let with_f32_inputs = |w| [(Primitive::Dot(w), Storage::F32, w), (Primitive::DotTransposed(w), Storage::F32, w)];
    STORAGES.into_iter().flat_map(with_f32_inputs).chain([(Primitive::DotBf16, Storage::Bf16, Storage::Bf16)])
}

/// For as many rows as `output` has.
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
        prefetch: 4096,
        workspace: workspace.pointer(),
    }
}

/// With `poison`, one input and one weight are NaN.
fn check(isa: Isa, rng: &mut ChaCha8Rng, [rows, columns, depth]: [usize; 3], poison: bool) {
    let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
    for (primitive, input_storage, weight_storage) in all_dots() {
        let transposed = matches!(primitive, Primitive::DotTransposed(_));
        let (weight_rows, weight_columns) = if transposed { (depth, columns) } else { (columns, depth) };
        let (mut input, mut x) = Table::random(rng, input_storage, rows, depth);
        let (mut weights, mut w) = Table::random(rng, weight_storage, weight_rows, weight_columns);
        if poison {
            x[rows / 2][depth - 1] = input.set(rows / 2, depth - 1, f32::NAN);
            w[weight_rows / 2][0] = weights.set(weight_rows / 2, 0, f32::NAN);
        }
        let mut output = Table::blank(rng, Storage::F32, rows, columns);
        let arguments = arguments([&mut input, &mut weights, &mut output], &mut workspace);
        // SAFETY: the tables have these sizes.
        unsafe { call(primitive, isa, arguments) };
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
    ];
    for_each_isa(|isa, rng| shapes.into_iter().for_each(|shape| check(isa, rng, shape, false)));
}

#[test]
fn an_invariant_row_has_the_same_bits_among_any_others() {
    let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
    for_each_isa(|isa, rng| {
        for ((primitive, input_storage, weight_storage), depth) in all_dots().zip([7, 576, 2100, 64, 1091, 90, 1030]) {
            let (rows, columns) = (70, 10);
            let (mut input, _) = Table::random(rng, input_storage, rows, depth);
            let is_transposed = matches!(primitive, Primitive::DotTransposed(_));
            let [height, width] = if is_transposed { [depth, columns] } else { [columns, depth] };
            let (mut weights, _) = Table::random(rng, weight_storage, height, width);
            let first_rows = [1, 2, 7, 17, rows].map(|rows| {
                let mut output = Table::blank(rng, Storage::F32, rows, columns);
                let arguments = arguments([&mut input, &mut weights, &mut output], &mut workspace);
                // SAFETY: the tables have these sizes.
                unsafe {
                    Selection { invariant: true, ..isa.into() }.resolve(primitive)((&raw const arguments).cast())
                };
                output.read().swap_remove(0)
            });
            assert!(first_rows.iter().all(|row| *row == first_rows[0]), "{primitive:?} on {isa}: {first_rows:?}");
        }
    });
}

#[test]
fn nan_reaches_its_row_and_column_only() {
    for_each_isa(|isa, rng| [[3, 21, 67], [69, 70, 130]].into_iter().for_each(|shape| check(isa, rng, shape, true)));
}
