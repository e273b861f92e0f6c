//! Matrix products as sums of outer products: vectors run along the columns, and the left operand is broadcast.
//!
//! This keeps the multipliers full, but needs the right operand stored as `[depth, columns]`.

use super::matrix::{F32, Format, Matrix};
use super::prefetch::Prefetcher;
use super::simd::Vector;

/// The number of rows in a register tile.
pub(crate) const TILE_ROWS: usize = 6;

/// The steps along the depth between two ticks of the prefetcher.
const TICK_STEPS: usize = 16;

/// The number of columns in the widest register tile.
pub(crate) const fn tile_columns<V: Vector>() -> usize {
    V::LANES * V::REGISTERS / 8
}

/// The initial value of the sums.
#[derive(Clone, Copy)]
pub(crate) enum Start {
    Zero,
    /// The sums start from the output, and so go on as if the depth had not been cut there.
    Output,
    /// The sums start from zero. The output is added last, with each row times its element of this one-row matrix.
    ScaledOutput(Matrix<F32>),
}

/// `output[r, c] = start + Σ left[r, d] · right[d, c]`.
#[derive(Clone, Copy)]
pub(crate) struct OuterProduct<R: Format> {
    pub left: Matrix<R::Lane>,
    /// The distance in elements from `left[r, d]` to `left[r, d + 1]`.
    pub left_step: usize,
    pub right: Matrix<R>,
    pub output: Matrix<F32>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub start: Start,
}

impl<R: Format> OuterProduct<R> {
    /// About how many times [`Self::run`] ticks its prefetcher.
    pub(crate) fn ticks<V: Vector>(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS) * self.columns.div_ceil(tile_columns::<V>()) * self.depth.div_ceil(TICK_STEPS)
    }

    /// Computes the product. The matrices must have the stated sizes.
    pub(crate) unsafe fn run<V: Vector>(&self, ahead: &mut Prefetcher) {
        let mut column = 0;
        while column < self.columns {
            // SAFETY: each strip is no wider than the columns that are left.
            column += unsafe {
                match (self.columns - column) / V::LANES {
                    4.. if V::REGISTERS >= 32 => self.strip::<V, 4>(column, ahead),
                    2.. => self.strip::<V, 2>(column, ahead),
                    1 => self.strip::<V, 1>(column, ahead),
                    0 => self.strip::<V::Single, 1>(column, ahead),
                }
            };
        }
    }

    /// Computes all rows of `VECTORS` vectors, and returns how many columns that is.
    unsafe fn strip<V: Vector, const VECTORS: usize>(&self, column: usize, ahead: &mut Prefetcher) -> usize {
        let mut row = 0;
        while row < self.rows {
            // A last tile of one or two rows would be bound by the latency of its sums, so it takes rows from the tile
            // before.
            // SAFETY: each tile is no taller than the rows that are left.
            row += unsafe {
                match self.rows - row {
                    1 => self.tile::<V, 1, VECTORS>(row, column, ahead),
                    2 => self.tile::<V, 2, VECTORS>(row, column, ahead),
                    3 => self.tile::<V, 3, VECTORS>(row, column, ahead),
                    4 | 7 | 8 => self.tile::<V, 4, VECTORS>(row, column, ahead),
                    5 | 9 | 10 => self.tile::<V, 5, VECTORS>(row, column, ahead),
                    _ => self.tile::<V, TILE_ROWS, VECTORS>(row, column, ahead),
                }
            };
        }
        VECTORS * V::LANES
    }

    /// Computes one register tile, and returns its rows.
    #[inline(always)]
    unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        row: usize,
        column: usize,
        ahead: &mut Prefetcher,
    ) -> usize {
        // SAFETY: the caller vouches that the tile lies within the product.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let (left, mut right) = (self.left.at(row, 0).cast().separate_rows(), self.right.at(0, column));
                    let (mut d, left_step) = (0, self.left_step);
                    let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
                    if let Start::Output = self.start {
                        unrolled!(for r in 0..(ROWS) {
                            unrolled!(for v in 0..(VECTORS) {
                                sums[r][v] = self.output.load(row + r, column + v * V::LANES);
                            });
                        });
                    }
                    let mut steps_left = self.depth;
                    while steps_left > 0 {
                        ahead.tick();
                        let steps = steps_left.min(TICK_STEPS);
                        for _ in 0..steps {
                            add_outer_product(&mut sums, &left, d, right);
                            (d, right) = (d + left_step, right.at(1, 0));
                        }
                        steps_left -= steps;
                    }
                    self.write(row, column, sums);
                },
            );
        }
        ROWS
    }

    #[inline(always)]
    unsafe fn write<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        row: usize,
        column: usize,
        sums: [[V; VECTORS]; ROWS],
    ) {
        let (output, start) = (self.output.at(row, column), self.start);
        // SAFETY: the caller vouches that the tile lies within the output.
        unsafe {
            for (r, mut sums) in sums.into_iter().enumerate() {
                if let Start::ScaledOutput(factors) = start {
                    let factor = V::splat(factors.get(0, row + r));
                    for (v, sum) in sums.iter_mut().enumerate() {
                        *sum = output.load::<V>(r, v * V::LANES).mul_add(factor, *sum);
                    }
                }
                for (v, sum) in sums.into_iter().enumerate() {
                    sum.store(output.address(r, v * V::LANES));
                }
            }
        }
    }
}

/// Adds the product of column `d` of `left` and the first row of `right`.
#[inline(always)]
unsafe fn add_outer_product<V: Vector, R: Format, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    left: &[Matrix<F32>; ROWS],
    d: usize,
    right: Matrix<R>,
) {
    // SAFETY: the caller vouches for that column and that row. A lane of any format has the size of an f32.
    unsafe {
        let mut vectors = [V::splat(0.0); VECTORS];
        for (v, vector) in vectors.iter_mut().enumerate() {
            *vector = right.load(0, v * V::LANES);
        }
        for (sums, left) in sums.iter_mut().zip(left) {
            let factor = V::splat(left.get(0, d));
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = R::mul_add(factor, vector, *sum);
            }
        }
    }
}
