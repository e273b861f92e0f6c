//! Matrix products as inner products: vectors run along the depth, and lanes are summed at the end.
//!
//! Both operands are read where they lie, so this suits few rows, where reading the right operand is the whole cost.

use super::matrix::{F32, Format, Matrix};
use super::prefetch::{LINE, prefetch};
use super::simd::{Scalar, Vector};

/// Columns in a register tile, which is also how many streams memory serves at once.
pub(crate) const TILE_COLUMNS: usize = 4;

/// Independent sums within one cache line of a single row's product, which hide the latency of an addition.
const CHAINS: usize = 4;

/// How the sum of one lane is made.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// In order of depth, in register tiles.
    Tiles,
    /// In that same order, for one row.
    OneChain,
    /// In [`CHAINS`] parts, for one row.
    Chains,
}

/// `output[r, c] = Σ left[r, d] · right[c, d]`.
#[derive(Clone, Copy)]
pub(crate) struct InnerProduct<L, R> {
    pub left: Matrix<L>,
    pub right: Matrix<R>,
    pub output: Matrix<F32>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to the output instead of replacing it.
    pub accumulate: bool,
    /// Each row of this is prefetched while the same row of `right` is read.
    pub ahead: Matrix<R>,
}

impl<L: Format, R: Format<Lane = L::Lane>> InnerProduct<L, R> {
    /// The matrices must have the stated sizes.
    pub(crate) unsafe fn run<V: Vector>(self) {
        // SAFETY: the caller vouches for the matrices.
        unsafe { self.run_as::<V>(if self.rows == 1 { Order::Chains } else { Order::Tiles }) }
    }

    /// Like [`Self::run`], but the order of each sum depends on the depth alone.
    pub(crate) unsafe fn run_invariant<V: Vector>(self, workspace: *mut u8) {
        /// So that a tile's columns stay in the first-level cache, and a block's rows in the second.
        const PART_DEPTH: usize = 1024;
        const BLOCK_ELEMENTS: usize = 48 << 10;
        /// From so many rows on, it pays to widen a tile's columns once.
        const WIDENING_ROWS: usize = 16;

        let part = self.depth.div_ceil(self.depth.div_ceil(PART_DEPTH)).next_multiple_of(LINE);
        let block_rows = self.rows.div_ceil((self.rows * part).div_ceil(BLOCK_ELEMENTS));
        // Where memory is the limit, it is read in order.
        let block_columns = match self.rows {
            1 if part < self.depth => 1,
            ..WIDENING_ROWS if part < self.depth => TILE_COLUMNS,
            _ => self.columns,
        };
        for column in (0..self.columns).step_by(block_columns) {
            for first in (0..self.depth).step_by(part) {
                for row in (0..self.rows).step_by(block_rows) {
                    let block = Self {
                        left: self.left.at(row, first),
                        right: self.right.at(column, first),
                        ahead: self.ahead.at(column, first),
                        output: self.output.at(row, column),
                        rows: block_rows.min(self.rows - row),
                        columns: block_columns.min(self.columns - column),
                        depth: part.min(self.depth - first),
                        accumulate: self.accumulate || first > 0,
                    };
                    // SAFETY: the blocks divide the product between them, and a part of a tile fits the workspace.
                    unsafe {
                        match block.rows {
                            _ if self.rows == 1 => block.run_as::<V>(Order::OneChain),
                            WIDENING_ROWS.. if R::BYTES < F32::BYTES => block.run_widened::<V>(workspace),
                            _ => block.run_as::<V>(Order::Tiles),
                        }
                    }
                }
            }
        }
    }

    /// Gives the bits of [`Order::Tiles`]. The lanes of `R` are f32.
    unsafe fn run_widened<V: Vector>(self, workspace: *mut u8) {
        let Self { left, right, output, rows, columns, depth, accumulate, ahead } = self;
        let (whole, widened) = (depth - depth % (LINE / R::BYTES), Matrix::new(workspace, depth + LINE));
        // SAFETY: the caller vouches for the matrices and the workspace, and the two parts divide the depth.
        unsafe {
            for column in (0..columns).step_by(TILE_COLUMNS).filter(|_| whole > 0) {
                let (columns, output) = (TILE_COLUMNS.min(columns - column), output.at(0, column));
                right.at(column, 0).widen::<V>(widened, columns, whole);
                let (right, ahead) = (widened, ahead.at(column, 0).cast());
                InnerProduct::<L, R::Lane> { left, right, output, rows, columns, depth: whole, accumulate, ahead }
                    .tiles::<V>(Order::Tiles);
            }
            self.finish(whole, Order::Tiles);
        }
    }

    unsafe fn run_as<V: Vector>(self, order: Order) {
        let whole = self.depth - self.depth % (LINE / R::BYTES);
        // SAFETY: the two parts divide the depth between them.
        unsafe {
            if whole > 0 {
                Self { depth: whole, ..self }.tiles::<V>(order);
            }
            self.finish(whole, order);
        }
    }

    /// Adds the depth from `whole` on, which fills no cache line.
    unsafe fn finish(self, whole: usize, order: Order) {
        if whole < self.depth {
            let (left, right) = (self.left.at(0, whole), self.right.at(0, whole));
            let accumulate = self.accumulate || whole > 0;
            // SAFETY: the caller vouches for the matrices.
            unsafe { Self { left, right, depth: self.depth - whole, accumulate, ..self }.tiles::<Scalar>(order) };
        }
    }
}

impl<L: Format, R: Format> InnerProduct<L, R> {
    /// The depth is a multiple of the lanes.
    unsafe fn tiles<V: Vector>(self, order: Order) {
        let most_rows = if V::REGISTERS >= 32 { 6 } else { 3 };
        let tile_rows = self.rows.div_ceil(self.rows.div_ceil(most_rows));
        for column in (0..self.columns).step_by(TILE_COLUMNS) {
            let mut row = 0;
            while row < self.rows {
                let rows = tile_rows.min(self.rows - row);
                // SAFETY: the tile lies within the product.
                unsafe {
                    match rows {
                        1 if order == Order::Chains => self.stream::<V, CHAINS>(column),
                        1 if order == Order::OneChain => self.stream::<V, 1>(column),
                        1 => self.tile::<V, 1>(row, column),
                        3 => self.tile::<V, 3>(row, column),
                        4 if V::REGISTERS >= 32 => self.tile::<V, 4>(row, column),
                        5 if V::REGISTERS >= 32 => self.tile::<V, 5>(row, column),
                        6 if V::REGISTERS >= 32 => self.tile::<V, 6>(row, column),
                        _ => self.tile::<V, 2>(row, column),
                    }
                }
                row += rows;
            }
        }
    }

    /// A tile of a product with one row. It reads one column after another, and gives no hints: hardware follows a
    /// single ascending stream better than four short ones, however those are prefetched.
    #[inline(always)]
    unsafe fn stream<V: Vector, const USED: usize>(&self, column: usize) {
        // SAFETY: the caller vouches for the row, and no column past the last is read or written.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let columns = TILE_COLUMNS.min(self.columns - column);
                    let chunk = if V::LANES == 1 { 1 } else { LINE / R::BYTES };
                    let mut sums = [V::splat(0.0); TILE_COLUMNS];
                    for (c, sum) in sums.iter_mut().enumerate().take(columns) {
                        let right = self.right.at(column + c, 0);
                        let mut chains = [V::splat(0.0); CHAINS];
                        for start in (0..self.depth).step_by(chunk) {
                            for step in 0..chunk / V::LANES {
                                let (d, chain) = (start + step * V::LANES, &mut chains[step % USED]);
                                *chain = R::mul_add(self.left.load(0, d), right.load(0, d), *chain);
                            }
                        }
                        *sum = chains[0].add(chains[1]).add(chains[2].add(chains[3]));
                    }
                    self.write(0, column, columns, [V::sums(sums)]);
                },
            );
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const ROWS: usize>(&self, row: usize, column: usize) {
        // SAFETY: the caller vouches for the rows, and columns past the last are read as the last and not written.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let columns = TILE_COLUMNS.min(self.columns - column);
                    let left = self.left.at(row, 0).separate_rows::<ROWS>();
                    // Each tile of rows prefetches its share of the depth, so that memory is busy all the time.
                    let mut ahead = self.ahead.at(column, row * self.depth / self.rows);
                    let pace = (LINE * ROWS).div_ceil(self.rows);
                    let right: [_; TILE_COLUMNS] =
                        std::array::from_fn(|c| self.right.at(column + c.min(columns - 1), 0));
                    let mut sums = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
                    let chunk = if V::LANES == 1 { 1 } else { LINE / R::BYTES };
                    for start in (0..self.depth).step_by(chunk) {
                        for c in 0..TILE_COLUMNS {
                            prefetch(ahead.address(c, 0));
                        }
                        ahead = ahead.shifted(pace);
                        for step in 0..chunk / V::LANES {
                            let d = start + step * V::LANES;
                            let mut inputs = [V::splat(0.0); ROWS];
                            for (r, input) in inputs.iter_mut().enumerate() {
                                *input = left[r].load(0, d);
                            }
                            for (c, right) in right.iter().enumerate() {
                                let weight = right.load(0, d);
                                for (sums, input) in sums.iter_mut().zip(inputs) {
                                    sums[c] = R::mul_add(input, weight, sums[c]);
                                }
                            }
                        }
                    }
                    let mut totals = [[0.0; TILE_COLUMNS]; ROWS];
                    for (totals, sums) in totals.iter_mut().zip(sums) {
                        *totals = V::sums(sums);
                    }
                    self.write(row, column, columns, totals);
                },
            );
        }
    }

    #[inline(always)]
    unsafe fn write<const ROWS: usize>(
        &self,
        row: usize,
        column: usize,
        columns: usize,
        totals: [[f32; TILE_COLUMNS]; ROWS],
    ) {
        let output = self.output.at(row, column);
        // SAFETY: the caller vouches for `ROWS` by `columns` outputs.
        unsafe {
            if columns == TILE_COLUMNS && !self.accumulate {
                for (r, totals) in totals.into_iter().enumerate() {
                    output.address(r, 0).cast::<[f32; TILE_COLUMNS]>().write_unaligned(totals);
                }
                return;
            }
            for (r, totals) in totals.into_iter().enumerate() {
                for (c, total) in totals.into_iter().enumerate().take(columns) {
                    output.set(r, c, if self.accumulate { output.get(r, c) + total } else { total });
                }
            }
        }
    }
}
