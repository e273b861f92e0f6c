//! The two matmuls of an attention tile, for the scores and for the weighted values, as sums of outer products of int16
//! pairs.

use super::{BLOCK_LANES, PANEL};
use crate::matrix::{F32, Matrix};
use crate::prefetch::Prefetcher;
use crate::simd::{Int16Vector, Vector};

/// The part of a [`Product`] that differs between the two matmuls: the strides of its left operand, and its epilogue.
pub(super) trait Finish: Copy {
    /// The distances in lanes from `left[r, d]` to `left[r + 1, d]`, and to `left[r, d + 1]`.
    const LEFT_STEPS: [usize; 2];

    /// Returns the new vector of the `output` at `row` and `column`. `sum` is still to be multiplied by `row_scale`.
    unsafe fn finish<V: Vector>(self, output: *const u8, row: usize, column: usize, sum: V, row_scale: V) -> V;
}

/// The epilogue of the matmul that gives scores. Its rows are keys, and its columns are queries.
#[derive(Clone, Copy)]
pub(super) struct Scores {
    pub column_scales: Matrix<F32>,
    /// Whether to add to the output instead of replacing it.
    pub accumulates: bool,
}

impl Finish for Scores {
    const LEFT_STEPS: [usize; 2] = [BLOCK_LANES, 1];

    #[inline(always)]
    unsafe fn finish<V: Vector>(self, output: *const u8, _: usize, column: usize, sum: V, row_scale: V) -> V {
        // SAFETY: the caller vouches for the column and the output.
        unsafe {
            let before = if self.accumulates { V::load(output) } else { V::splat(0.0) };
            sum.mul(row_scale).mul_add(self.column_scales.load(0, column), before)
        }
    }
}

/// The epilogue of the matmul that sums weighted values. Its rows are queries, and its columns are those of the values.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    /// The factor by which each row of the output is multiplied before it is added to.
    pub corrections: Matrix<F32>,
}

impl Finish for Sums {
    const LEFT_STEPS: [usize; 2] = [1, PANEL];

    #[inline(always)]
    unsafe fn finish<V: Vector>(self, output: *const u8, row: usize, _: usize, sum: V, row_scale: V) -> V {
        // SAFETY: the caller vouches for the row and the output.
        unsafe { V::load(output).mul_add(V::splat(self.corrections.get(0, row)), sum.mul(row_scale)) }
    }
}

/// The matmul `Σ left[r, d] · right[d, c]`, where each lane is a pair. Every matrix needs room for whole vectors of
/// rows and columns.
#[derive(Clone, Copy)]
pub(super) struct Product<F> {
    pub left: Matrix<F32>,
    pub right: Matrix<F32>,
    pub output: Matrix<F32>,
    pub rows: usize,
    pub depth: usize,
    /// The scale of each row of the product, as a matrix of one row.
    pub row_scales: Matrix<F32>,
    pub finish: F,
}

impl<F: Finish> Product<F> {
    /// Computes the first `columns`, and ticks `ahead` once for every two rows of each strip of columns.
    pub(super) unsafe fn run<V: Int16Vector>(self, columns: usize, ahead: &mut Prefetcher) {
        let mut column = 0;
        while column < columns {
            // SAFETY: the caller vouches for the operands, and no tile has more rows than a vector has lanes.
            column += unsafe {
                match (columns - column).div_ceil(V::LANES) {
                    4.. if const { V::REGISTERS >= 32 } => self.strip::<V, 4, 4>(column, ahead),
                    2.. if const { V::REGISTERS >= 32 } => self.strip::<V, 8, 2>(column, ahead),
                    2.. => self.strip::<V, 4, 2>(column, ahead),
                    _ if const { V::LANES >= 8 } => self.strip::<V, 8, 1>(column, ahead),
                    _ => self.strip::<V, 4, 1>(column, ahead),
                }
            };
        }
    }

    /// Computes all rows of `VECTORS` vectors, and returns how many columns that is.
    unsafe fn strip<V: Int16Vector, const ROWS: usize, const VECTORS: usize>(
        self,
        first: usize,
        ahead: &mut Prefetcher,
    ) -> usize {
        let [row_step, depth_step] = F::LEFT_STEPS;
        // SAFETY: the caller vouches that the strip lies within the product.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for first_row in (0..self.rows).step_by(ROWS) {
                        let (mut left, mut right) = (self.left.at(0, first_row * row_step), self.right.at(0, first));
                        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
                        (0..ROWS / 2).for_each(|_| ahead.tick());
                        for _ in 0..self.depth {
                            unrolled!(for row in 0..(ROWS) {
                                let pair = V::splat(left.get(0, row * row_step));
                                unrolled!(for vector in 0..(VECTORS) {
                                    sums[row][vector] =
                                        sums[row][vector].add_pairs(pair, right.load(0, vector * V::LANES));
                                });
                            });
                            (left, right) = (left.at(0, depth_step), right.at(1, 0));
                        }
                        unrolled!(for index in 0..(ROWS) {
                            let row = first_row + index;
                            let scale = V::splat(self.row_scales.get(0, row));
                            unrolled!(for vector in 0..(VECTORS) {
                                let (column, sum) = (first + vector * V::LANES, sums[index][vector].total_of_pairs());
                                let output = self.output.address(row, column);
                                self.finish.finish(output, row, column, sum, scale).store(output);
                            });
                        });
                    }
                },
            );
        }
        VECTORS * V::LANES
    }
}
