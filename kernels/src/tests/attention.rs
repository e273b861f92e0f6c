//! Tests the attention primitives against attention in f64, and that a query's bits do not depend on the other queries.

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::cpu::{
    AttendBegin, AttendEnd, AttendNextPart, AttendTile, MOST_JOINED_PARTS, WORKSPACE_BYTES, attend_state_bytes, int16,
};

use super::*;

/// The primitives for one precision of products, and the error that it may have for each unit of spread in the scores.
#[derive(Clone, Copy, Debug)]
struct Products {
    begin: Primitive,
    tile: fn(Storage) -> Primitive,
    error: f64,
}

const FLOATS: Products = Products { begin: Primitive::AttendBegin, tile: Primitive::AttendTile, error: 2e-5 };
const INT16: Products = Products { begin: Primitive::AttendBeginInt16, tile: Primitive::AttendTileInt16, error: 1e-3 };

#[derive(Clone, Debug)]
struct Case {
    rows: usize,
    heads: usize,
    key_width: usize,
    value_width: usize,
    /// The position of the first row.
    position: usize,
    /// The positions of the keys and values that are attended to.
    keys: std::ops::Range<usize>,
    values_are_keys: bool,
    /// The standard deviation of the scores, roughly.
    spread: f32,
    nan_key: Option<usize>,
    /// If set, this is every number of every query, key and value.
    constant: Option<f32>,
}

impl Case {
    fn new(rows: usize, heads: usize, key_width: usize, value_width: usize, position: usize) -> Self {
        let keys = 0..position + rows;
        Self {
            rows,
            heads,
            key_width,
            value_width,
            position,
            keys,
            values_are_keys: false,
            spread: 2.0,
            nan_key: None,
            constant: None,
        }
    }

    fn check(&self, isa: Isa, rng: &mut ChaCha8Rng) {
        for storage in STORAGES {
            self.check_stored(isa, rng, storage, FLOATS);
        }
        if self.key_width <= int16::MOST_WIDTH {
            let storage = STORAGES[rng.random_range(0..STORAGES.len())];
            self.check_stored(isa, rng, storage, INT16);
        }
    }

    fn check_stored(&self, isa: Isa, rng: &mut ChaCha8Rng, storage: Storage, products: Products) {
        let Self { rows, heads, key_width, value_width, position, .. } = *self;
        let (mut queries, mut q) = Table::random(rng, Storage::F32, rows * heads, key_width);
        let (mut keys, mut k) = Table::random(rng, storage, self.keys.end, key_width);
        let (mut values, mut v) = Table::random(rng, storage, self.keys.end, value_width);
        if let Some(constant) = self.constant {
            for (table, rows) in [(&mut queries, &mut q), (&mut keys, &mut k), (&mut values, &mut v)] {
                for (row, numbers) in rows.iter_mut().enumerate() {
                    *numbers = (0..numbers.len()).map(|column| table.set(row, column, constant)).collect();
                }
            }
        }
        let parts = rng.random_range(1..=MOST_JOINED_PARTS);
        if let Some(key) = self.nan_key {
            k[key][0] = keys.set(key, 0, f32::NAN);
        }
        let with_log_sum = rng.random_range(0..2);
        let mut output = Table::blank(rng, Storage::F32, rows * heads, value_width + with_log_sum);
        let mut state = Buffer::new(attend_state_bytes(rows * heads, key_width, value_width, parts), 0);
        let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
        let (state, workspace) = (state.pointer(), workspace.pointer());
        let scale = 3.0 * self.spread / (key_width as f32).sqrt();

        // Queries are stored head by head and results row by row, so that the two strides cannot be confused.
        // SAFETY: the tables have these sizes.
        unsafe {
            let (row_stride, head_stride) = (queries.stride, rows * queries.stride);
            let (queries, scale_bits) = (queries.row_pointer(0), scale.to_bits() as usize);
            let begin = AttendBegin {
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
            };
            call(products.begin, isa, begin);
            let (mut position, mut part) = (self.keys.start, 1);
            while position < self.keys.end {
                let count = rng.random_range(1..2 * PAGE_POSITIONS).min(PAGE_POSITIONS).min(self.keys.end - position);
                let (key_stride, key_rows) = (keys.stride, keys.row_pointer(position));
                let values = if self.values_are_keys { &mut keys } else { &mut values };
                let (value_stride, values) = (values.stride, values.row_pointer(position));
                let tile =
                    AttendTile { state, keys: key_rows, key_stride, values, value_stride, count, position, workspace };
                call((products.tile)(storage), isa, tile);
                if part < parts && rng.random() {
                    call(Primitive::AttendNextPart, isa, AttendNextPart { state });
                    part += 1;
                }
                position += count;
            }
            let (row_stride, head_stride) = (heads * output.stride, output.stride);
            call(
                Primitive::AttendEnd,
                isa,
                AttendEnd { state, output: output.row_pointer(0), row_stride, head_stride, with_log_sum },
            );
        }

        let v = if self.values_are_keys { &k } else { &v };
        for (query, found) in output.read().into_iter().enumerate() {
            let (row, head) = (query / heads, query % heads);
            let seen = self.keys.start..self.keys.end.min(position + row + 1).max(self.keys.start);
            let expected = attend(&q[head * rows + row], &k[seen.clone()], &v[seen], scale.into(), value_width);
            for (d, (found, expected)) in found.into_iter().zip(expected).enumerate() {
                // The rounding of a score grows with its size, and becomes the relative error of its weight.
                let tolerance = products.error * f64::from(self.spread);
                assert!(
                    is_close(found, expected, tolerance),
                    "{isa}, {storage:?}, {products:?}, {self:?}, at [{query}, {d}]: {found} is not {expected}"
                );
            }
        }
    }
}

/// Attends in f64. Returns the weighted mean of the values, followed by the logarithm of the softmax's denominator.
fn attend(query: &[f64], keys: &[Vec<f64>], values: &[Vec<f64>], scale: f64, width: usize) -> Vec<f64> {
    if keys.is_empty() {
        return [vec![0.0; width], vec![f32::MIN.into()]].concat();
    }
    let weight = |key: &Vec<f64>| (scale * key.iter().zip(query).map(|(k, q)| k * q).sum::<f64>()).exp();
    let weights: Vec<f64> = keys.iter().map(weight).collect();
    let sum: f64 = weights.iter().sum();
    let mean = |d| weights.iter().zip(values).map(|(weight, value)| weight / sum * value[d]).sum();
    (0..width).map(mean).chain([sum.ln()]).collect()
}

#[test]
fn shapes_of_real_models() {
    let cases = [
        Case::new(1, 3, 64, 64, 200),
        Case::new(45, 3, 64, 64, 70),
        Case { values_are_keys: true, ..Case::new(1, 16, 576, 512, 150) },
        Case::new(150, 1, 192, 128, 0),
        Case::new(1, 2, 4096, 4096, 70),
        Case::new(9, 4, 4096, 4096, 60),
    ];
    for_each_isa(|isa, rng| cases.iter().for_each(|case| case.check(isa, rng)));
}

#[test]
fn awkward_shapes_and_rows_that_see_nothing() {
    for_each_isa(|isa, rng| {
        for round in 0..60 {
            let most_rows = if round % 2 == 0 { 5 } else { 50 };
            let [rows, heads, key_width, value_width, position] =
                [most_rows, 6, 90, 90, 100].map(|end| rng.random_range(1..end));
            let start = rng.random_range(0..position + rows + 2);
            let keys = start..start + rng.random_range(1..150);
            Case { keys, ..Case::new(rows, heads, key_width, value_width, position) }.check(isa, rng);
        }
    });
}

#[test]
fn scores_beyond_the_range_of_exp() {
    for_each_isa(|isa, rng| {
        [2, 40].into_iter().for_each(|rows| Case { spread: 80.0, ..Case::new(rows, 2, 32, 24, 130) }.check(isa, rng))
    });
}

/// Equal numbers give the largest sums that their scales allow, and these lie on both sides of a change of scale.
#[test]
fn no_sum_of_integers_overflows() {
    for_each_isa(|isa, rng| {
        for constant in [0.0, 0.646, 0.648, -0.998, 1.0] {
            let case = Case { constant: Some(constant), spread: 0.5, ..Case::new(2, 8, 128, 40, 127) };
            case.check_stored(isa, rng, Storage::F32, Products { error: 1e-2, ..INT16 });
        }
    });
}

#[test]
fn a_nan_key_reaches_the_rows_that_see_it() {
    for_each_isa(|isa, rng| {
        [3, 40]
            .into_iter()
            .for_each(|rows| Case { nan_key: Some(11), ..Case::new(rows, 2, 32, 24, 10) }.check(isa, rng))
    });
}

#[test]
fn a_query_has_the_same_bits_among_any_others() {
    const END: usize = 150;
    for_each_isa(|isa, rng| {
        let cases = [(40, FLOATS), (64, FLOATS), (150, INT16)];
        for (storage, (width, products)) in STORAGES.into_iter().flat_map(|storage| cases.map(|case| (storage, case))) {
            let ((mut queries, _), (mut keys, _)) =
                (Table::random(rng, Storage::F32, END, width), Table::random(rng, storage, END, width));
            let mut state = Buffer::new(attend_state_bytes(END, width, width, 1), 0);
            let mut workspace = Buffer::new(WORKSPACE_BYTES, 0);
            let (state, workspace) = (state.pointer(), workspace.pointer());
            let resolve = |primitive| Selection::from(isa).resolve(primitive);
            let [whole, chunked @ ..] = [END, 1, 2, 5, 25].map(|rows| {
                let mut output = Table::blank(rng, Storage::F32, END, width + 1);
                for position in (0..END).step_by(rows) {
                    let begin = AttendBegin {
                        state,
                        queries: queries.row_pointer(position),
                        row_stride: queries.stride,
                        head_stride: 0,
                        rows,
                        heads: 1,
                        key_width: width,
                        value_width: width,
                        position,
                        scale_bits: 0.3f32.to_bits() as usize,
                    };
                    let (row_stride, output) = (output.stride, output.row_pointer(position));
                    let end = AttendEnd { state, output, row_stride, head_stride: 0, with_log_sum: 1 };
                    // SAFETY: the tables have these sizes.
                    unsafe {
                        resolve(products.begin)((&raw const begin).cast());
                        for position in (0..END).step_by(PAGE_POSITIONS) {
                            let (key_stride, keys) = (keys.stride, keys.row_pointer(position));
                            let (values, value_stride, count) = (keys, key_stride, PAGE_POSITIONS.min(END - position));
                            let tile = AttendTile {
                                state,
                                keys,
                                key_stride,
                                values,
                                value_stride,
                                count,
                                position,
                                workspace,
                            };
                            resolve((products.tile)(storage))((&raw const tile).cast());
                        }
                        resolve(Primitive::AttendEnd)((&raw const end).cast());
                    }
                }
                output.read()
            });
            assert!(chunked.iter().all(|found| *found == whole), "{isa}, {storage:?}, width {width}");
        }
    });
}
