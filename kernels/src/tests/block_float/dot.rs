//! Tests the matmuls with FP8 and FP4 weights against sums in f64, on any part of a matrix.

use super::*;

/// A product of `[rows, columns, depth]` with the part of a matrix that starts at `first` and, unless `spare` columns
/// follow it, ends where the matrix does.
#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 3],
    block: [usize; 2],
    first: [usize; 2],
    spare: usize,
}

impl Case {
    fn whole(shape: [usize; 3], block: [usize; 2]) -> Self {
        Self { shape, block, first: [0, 0], spare: 0 }
    }
}

/// Checks each matmul of `format` on each instruction set, after `edit` has changed the weights.
fn check(rng: &mut ChaCha8Rng, format: BlockFloat, case: Case, edit: impl Fn(&mut Stored)) {
    let Case { shape: [rows, columns, depth], block, first, spare } = case;
    for transposed in [false, true] {
        let part = if transposed { [depth, columns] } else { [columns, depth] };
        let row_len = (first[1] + part[1] + spare).next_multiple_of(if format.code == Code::E2M1 { 2 } else { 1 });
        let mut stored = Stored::random(rng, format, [first[0] + part[0], row_len], block);
        edit(&mut stored);
        let weight =
            |c, d| stored.get(first[0] + if transposed { d } else { c }, first[1] + if transposed { c } else { d });
        let w: Vec<Vec<f64>> = (0..columns).map(|c| (0..depth).map(|d| weight(c, d)).collect()).collect();
        for (primitive, storage) in stored.dots() {
            if transposed != matches!(primitive, Primitive::DotEncoded(_, EncodedDot::Transposed)) {
                continue;
            }
            let (mut input, x) = Table::random(rng, storage, rows, depth);
            let expected: Vec<_> = x.iter().flat_map(|x| w.iter().map(|w| inner_product(x, w))).collect();
            for (isa, function) in implementations(primitive) {
                let mut output = Table::blank(rng, Storage::F32, rows, columns);
                stored.dot(function, first, &mut input, &mut output);
                for (index, (found, &(sum, tolerance))) in output.read().concat().iter().zip(&expected).enumerate() {
                    assert!(
                        is_close(*found, sum, tolerance),
                        "{primitive:?} on {isa}, {case:?}, {index}: {found} ≠ {sum}"
                    );
                }
            }
        }
    }
}

/// The sum, and how far one in f32 may be from it. Each addition rounds a sum about as large as the norm of the terms,
/// and the errors add up as a random walk. Weights with the least E8M0 scale count as zero.
fn inner_product(x: &[f64], w: &[f64]) -> (f64, f64) {
    let (sum, squares) =
        x.iter().zip(w).fold((0.0, 0.0), |(sum, squares), (x, w)| (sum + x * w, squares + (x * w).powi(2)));
    let depth = x.len() as f64;
    (sum, 4.0 * f64::from(f32::EPSILON) * (depth * squares).sqrt() + depth * 448.0 * 2f64.powi(-127))
}

fn random_block(rng: &mut ChaCha8Rng) -> [usize; 2] {
    [[1, 1, 3, 32, 128][rng.random_range(0..5)], [16, 32, 32, 48, 64, 128, 256][rng.random_range(0..7)]]
}

#[test]
fn any_part_of_a_matrix() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for format in formats() {
        for _ in 0..30 {
            let shape = [rng.random_range(1..12), rng.random_range(1..80), rng.random_range(1..200)];
            let first = [rng.random_range(0..40), rng.random_range(0..2) * rng.random_range(0..70)];
            let case = Case { shape, block: random_block(rng), first, spare: rng.random_range(0..3) };
            check(rng, format, case, |_| ());
        }
    }
}

#[test]
fn every_count_of_rows_with_whole_steps() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for format in formats() {
        for rows in [1; 12].into_iter().chain(2..=70) {
            let shape = [rows, rng.random_range(1..22), 128 * rng.random_range(1..if rows < 9 { 8 } else { 3 })];
            let first = [rng.random_range(0..40), [0, 0, 0, 32, 256][rng.random_range(0..5)]];
            let case = Case { shape, block: random_block(rng), first, spare: [0, 0, 6][rng.random_range(0..3)] };
            check(rng, format, case, |_| ());
        }
    }
}

#[test]
fn sizes_around_the_workspace() {
    let shapes = [
        [1, 37, 2304],
        [3, 5, 8192],
        [15, 3, 8192],
        [31, 3, 8192],
        [1, 2, 36864],
        [3, 9, 192],
        [1, 2, 131072],
        [190, 70, 130],
        [70, 67, 1154],
        [2, 300, 40],
    ];
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for shape in shapes {
        check(rng, FP8, Case::whole(shape, [32, 32]), |_| ());
        check(rng, FP4, Case::whole(shape, [1, 32]), |_| ());
    }
}

const SHAPES_OF_EACH_PATH: [[usize; 3]; 4] = [[1, 21, 640], [5, 21, 640], [70, 21, 128], [3, 21, 70]];

#[test]
fn nan_reaches_its_columns_only() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for (format, shape) in formats().flat_map(|format| SHAPES_OF_EACH_PATH.map(|shape| (format, shape))) {
        check(rng, format, Case::whole(shape, [2, 32]), |stored| {
            // All ones are NaN in every kind of scale.
            let size = format.scale.bytes();
            let index = stored.scale_index(9, 17);
            stored.scales[index * size..][..size].fill(0xff);
            if format.code == Code::E4M3 {
                stored.codes[2] = 0x7f;
                *stored.codes.last_mut().unwrap() = 0xff;
            }
        });
    }
}

#[test]
fn a_file_of_zeros_gives_zeros() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for (format, shape) in formats().flat_map(|format| SHAPES_OF_EACH_PATH.map(|shape| (format, shape))) {
        check(rng, format, Case::whole(shape, [1, 32]), |stored| stored.scales.fill(0));
        check(rng, format, Case::whole(shape, [1, 32]), |stored| {
            stored.scales.fill(0);
            stored.codes.fill(0);
        });
    }
}

#[test]
fn every_code_is_multiplied_exactly() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for format in [FP8, FP4] {
        // Each column has one byte of codes, at a place of its own, so no other product can hide an error.
        for rows in [1, 9] {
            check(rng, format, Case::whole([rows, 256, 64], [1, 32]), |stored| {
                let row_bytes = format.code.bytes(stored.row_len);
                stored.codes.fill(0);
                for (byte, row) in (0..=u8::MAX).zip(stored.codes.chunks_mut(row_bytes)) {
                    row[usize::from(byte) % row_bytes] = byte;
                }
            });
        }
    }
}

#[test]
fn every_code_meets_the_extreme_scales_alike_in_few_rows_and_in_many() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for scale in [0, 1, 9, 10, 127, 246, 247, 254, 255] {
        let mut stored = Stored::random(rng, FP8, [256, 64], [32, 32]);
        stored.codes.fill(0);
        for (code, row) in (0..=u8::MAX).zip(stored.codes.chunks_mut(64)) {
            row[usize::from(code) % 64] = code;
        }
        stored.scales.iter_mut().skip(1).step_by(2).for_each(|every_other| *every_other = scale);
        let (primitive, storage) = stored.dots()[1];
        let (mut input, _) = Table::random(rng, storage, 20, 64);
        for (isa, function) in implementations(primitive) {
            let [few, many] = [1, 20].map(|rows| {
                let mut output = Table::blank(rng, Storage::F32, rows, 251);
                stored.dot(function, [5, 0], &mut input, &mut output);
                output.read()[0].iter().map(|&sum| (!sum.is_nan()).then_some(sum)).collect::<Vec<_>>()
            });
            assert_eq!(few, many, "scale {scale} on {isa}");
        }
    }
}

#[test]
fn a_result_has_the_same_bits_among_any_rows_and_columns() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    let blocks = [[4, 32], [1, 32], [128, 128], [1, 48]];
    for (format, (block, depth)) in
        formats().flat_map(|format| blocks.into_iter().zip([1280, 230, 2176, 96]).map(move |case| (format, case)))
    {
        let stored = Stored::random(rng, format, [21, depth], block);
        for &(primitive, storage) in &stored.dots()[..2] {
            let (mut input, _) = Table::random(rng, storage, 20, depth);
            for (isa, function) in implementations(primitive) {
                let mut all = Table::blank(rng, Storage::F32, 20, 21);
                stored.dot(function, [0, 0], &mut input, &mut all);
                let all = all.read();
                for rows in 1..=9 {
                    let mut corner = Table::blank(rng, Storage::F32, rows, 21 - rows);
                    stored.dot(function, [rows, 0], &mut input, &mut corner);
                    let expected: Vec<_> = all[..rows].iter().map(|row| &row[rows..]).collect();
                    assert_eq!(corner.read(), expected, "{primitive:?} on {isa}, {block:?}");
                }
            }
        }
    }
}
