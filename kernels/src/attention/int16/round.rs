//! Rounds queries, keys, values and weights to pairs of 16-bit integers, as [`dsc_abi::cpu::int16`] says.
//!
//! Integer sums do not depend on their order, so a lane pairs whichever two numbers are cheapest to bring together. In
//! a query or a key they are a vector apart, and in values and softmax weights they belong to adjacent positions.

use dsc_abi::cpu::int16::{WEIGHT_SUM, key_scale, value_scale};

use crate::matrix::{F32, Format, Matrix};
use crate::simd::{Int16Vector, MAX_LANES, ROUNDER, Scalar, Vector};

/// The least scale of softmax weights. It keeps the scale above zero when all weights are zero.
const LEAST_UNIT: f32 = 1.0 / (1u128 << 120) as f32;

/// The lanes that a block of `len` numbers of a query or a key takes.
pub(super) fn paired_len<V: Vector>(len: usize) -> usize {
    len.div_ceil(2 * V::LANES) * V::LANES
}

/// The first `len` numbers of as many rows as a vector has lanes.
#[derive(Clone, Copy)]
pub(super) struct Rows<S> {
    starts: [Matrix<S>; MAX_LANES],
    len: usize,
}

impl<S: Format> Rows<S> {
    /// Takes the rows from `first` on, which `row` finds by number. Rows from `end` on repeat the last one before it.
    #[inline(always)]
    pub(super) fn new(first: usize, end: usize, len: usize, row: impl Fn(usize) -> Matrix<S>) -> Self {
        Self { starts: std::array::from_fn(|lane| row((first + lane).min(end - 1))), len }
    }

    /// The scale of each row as a block of a query or a key.
    #[inline(always)]
    pub(super) unsafe fn key_scales<V: Int16Vector>(&self) -> V {
        // SAFETY: the caller vouches for the rows.
        let squares = unsafe {
            self.fold::<V>(
                #[inline(always)]
                |sum, numbers| numbers.mul_add(numbers, sum),
                #[inline(always)]
                |sum, other| sum.add(other),
            )
        };
        squares.map(key_scale)
    }

    /// The scale of each row as a value.
    #[inline(always)]
    pub(super) unsafe fn value_scales<V: Int16Vector>(&self) -> V {
        // SAFETY: the caller vouches for the rows.
        unsafe { self.fold::<V>(V::max_magnitude, V::max_magnitude) }.map(value_scale)
    }

    /// Reduces each row to a number: `take` goes along the row a vector at a time, and `join` then across the lanes.
    #[inline(always)]
    unsafe fn fold<V: Vector>(&self, take: impl Fn(V, V) -> V, join: impl Fn(V, V) -> V) -> V {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            let mut square = [V::splat(0.0); MAX_LANES];
            for column in (0..self.len).step_by(V::LANES) {
                if column + V::LANES <= self.len {
                    for (total, start) in square[..V::LANES].iter_mut().zip(&self.starts) {
                        *total = take(*total, start.load(0, column));
                    }
                } else {
                    for (row, total) in square[..V::LANES].iter_mut().enumerate() {
                        *total = take(*total, self.load(row, column));
                    }
                }
            }
            V::transpose(&mut square);
            let mut total = square[0];
            for &lanes in &square[1..V::LANES] {
                total = join(total, lanes);
            }
            total
        }
    }

    /// The vector at `column` of a row, with zeros past its end.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, row: usize, column: usize) -> V {
        #[cold]
        unsafe fn padded<S: Format>(start: Matrix<S>, len: usize) -> [f32; MAX_LANES] {
            let mut lanes = [0.0; MAX_LANES];
            // SAFETY: the caller vouches for so many numbers, which are fewer than a vector's.
            unsafe { start.widen::<Scalar>(Matrix::new(lanes.as_mut_ptr(), 0), 1, len) };
            lanes
        }
        // SAFETY: the caller vouches for the row, and nothing past its end is read.
        unsafe {
            match column + V::LANES <= self.len {
                true => self.starts[row].load(0, column),
                false => {
                    V::load(padded(self.starts[row].at(0, column), self.len.saturating_sub(column)).as_ptr().cast())
                }
            }
        }
    }

    /// The vector of pairs that starts at `lane` of a block of a query or a key. `inverse` is the reciprocal of its
    /// scale.
    #[inline(always)]
    pub(super) unsafe fn key_pairs<V: Int16Vector>(&self, row: usize, lane: usize, inverse: V) -> V {
        // SAFETY: the caller vouches for the row.
        let [first, second] = unsafe { [self.load(row, 2 * lane), self.load(row, 2 * lane + V::LANES)] };
        round(first, inverse).pair_with(round(second, inverse))
    }

    /// The vector of pairs at `column` of the values in `row` and the next. `inverses` are the reciprocals of their
    /// scales.
    #[inline(always)]
    pub(super) unsafe fn value_pairs<V: Int16Vector>(&self, row: usize, column: usize, inverses: [V; 2]) -> V {
        // SAFETY: the caller vouches for both rows.
        let [first, second] = unsafe { [self.load(row, column), self.load(row + 1, column)] };
        round(first, inverses[0]).pair_with(round(second, inverses[1]))
    }
}

/// Multiplies a vector of `weights` for each of `count` positions by the `scales` of their values, rounds them, and
/// writes them to `pairs`. Returns the scale of the rounded weights. Both `weights` and `scales` need room for an even
/// count.
#[inline(always)]
pub(super) unsafe fn round_weights<V: Int16Vector>(
    weights: Matrix<F32>,
    scales: Matrix<F32>,
    count: usize,
    pairs: Matrix<F32>,
) -> V {
    // SAFETY: the caller vouches for all three matrices.
    unsafe {
        let zero = V::splat(0.0);
        if count % 2 == 1 {
            zero.store(weights.address(count, 0));
        }
        let (mut sums, mut largest) = ([zero; 2], [zero; 2]);
        for pair in 0..count.div_ceil(2) {
            for half in 0..2 {
                let position = 2 * pair + half;
                let scaled = weights.load::<V>(position, 0).mul(V::splat(scales.get(0, position)));
                scaled.store(weights.address(position, 0));
                (sums[half], largest[half]) = (sums[half].add(scaled), largest[half].max(scaled));
            }
        }
        let for_sum = sums[0].add(sums[1]).mul(V::splat(WEIGHT_SUM.recip()));
        let for_largest = largest[0].max(largest[1]).mul(V::splat(f32::from(i16::MAX).recip()));
        let unit = for_sum.max(for_largest).max(V::splat(LEAST_UNIT));
        let inverse = unit.map(f32::recip);
        for pair in 0..count.div_ceil(2) {
            let (first, second) = (weights.load(2 * pair, 0), weights.load(2 * pair + 1, 0));
            round(first, inverse).pair_with(round(second, inverse)).store(pairs.address(pair, 0));
        }
        unit
    }
}

/// The nearest whole number to each product, in the low half of its lane.
#[inline(always)]
fn round<V: Vector>(numbers: V, factor: V) -> V {
    // SAFETY: `numbers` shows that the CPU has the instructions.
    numbers.mul_add(factor, unsafe { V::splat(ROUNDER) })
}
