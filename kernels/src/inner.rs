//! Matrix products as inner products: vectors run along the depth, and lanes are summed at the end.
//!
//! Both operands are read where they lie, so this suits few rows, where reading the right operand is the whole cost.

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::matrix::{F32, Format, Matrix};
use super::prefetch::{LINE, Prefetcher, prefetch, prefetch_near};
use super::simd::{Scalar, Vector};

/// Columns in a register tile, which is also how many streams memory serves at once.
pub(crate) const TILE_COLUMNS: usize = 4;

/// From so many rows on, it pays to widen weights once, before they are multiplied.
pub(crate) const WIDENING_ROWS: usize = 16;

/// How many bytes ahead of a single row's product the weights are asked for.
const STREAM_DISTANCE: usize = 4 << 10;

/// The most depth of an invariant product whose lanes are summed at once. A tile's rows of it fit the first-level cache.
const PART_DEPTH: usize = 1024;

/// The columns that are widened at a time. A part of them fits the second-level cache.
const PANEL_COLUMNS: usize = 64;

const _: () = assert!(4 * PANEL_COLUMNS * (PART_DEPTH + LINE) <= WORKSPACE_BYTES);

/// The depth between two turns of the prefetchers of a widened product.
const TURN_DEPTH: usize = 64;

/// The most rows in a register tile.
const fn most_tile_rows<V: Vector>() -> usize {
    if V::REGISTERS >= 32 { 6 } else { 3 }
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
    /// Like [`Self::run`], but the order of each sum depends on the depth alone.
    pub(crate) unsafe fn run_invariant<V: Vector>(self, workspace: *mut u8) {
        let part = self.depth.div_ceil(self.depth.div_ceil(PART_DEPTH)).next_multiple_of(LINE);
        if self.rows == 1 {
            // SAFETY: the caller vouches for the matrices.
            return unsafe { self.stream::<V>(part) };
        }
        // Where memory is the limit, it is read in order.
        let block_columns = match self.rows {
            WIDENING_ROWS.. => PANEL_COLUMNS,
            _ if part >= self.depth => self.columns,
            _ => TILE_COLUMNS,
        };
        for column in (0..self.columns).step_by(block_columns) {
            for first in (0..self.depth).step_by(part) {
                let block = Self {
                    left: self.left.at(0, first),
                    right: self.right.at(column, first),
                    ahead: self.ahead.at(column, first),
                    output: self.output.at(0, column),
                    rows: self.rows,
                    columns: block_columns.min(self.columns - column),
                    depth: part.min(self.depth - first),
                    accumulate: self.accumulate || first > 0,
                };
                let next = if first + part < self.depth { (column, first + part) } else { (column + block.columns, 0) };
                // SAFETY: the blocks divide the product between them, and a part of a panel fits the workspace.
                unsafe {
                    match self.rows {
                        WIDENING_ROWS.. => block.run_widened::<V>(self.right.at(next.0, next.1), workspace),
                        _ => block.run::<V>(),
                    }
                }
            }
        }
    }

    /// Gives the bits of [`Self::run`], and prefetches the block at `next`.
    ///
    /// A tile's rows stay in the first-level cache while the columns pass by, of which a tile has fewer.
    unsafe fn run_widened<V: Vector>(self, next: Matrix<R>, workspace: *mut u8) {
        let Self { left, right, output, rows, columns, depth, accumulate, .. } = self;
        let whole = depth - depth % (LINE / R::BYTES);
        let (widened, tile_rows) = (Matrix::new(workspace, whole + LINE / F32::BYTES), most_tile_rows::<V>());
        let turns = columns.div_ceil(TILE_COLUMNS) * whole.div_ceil(TURN_DEPTH);
        let mut weights = Prefetcher::new(next, columns, depth, rows.div_ceil(tile_rows) * turns);
        // SAFETY: the caller vouches for the matrices and the workspace, and the two parts divide the depth.
        unsafe {
            right.widen::<V>(widened, columns, whole);
            for row in (0..rows).step_by(tile_rows).filter(|_| whole > 0) {
                let (left, output, rows) = (left.at(row, 0), output.at(row, 0), tile_rows.min(rows - row));
                let strip = InnerProduct::<L, R::Lane> {
                    left,
                    right: widened,
                    output,
                    rows,
                    columns,
                    depth: whole,
                    accumulate,
                    ahead: widened,
                };
                let mut ahead = [&mut weights, &mut Prefetcher::new(left.at(rows, 0), tile_rows, whole, turns)];
                match rows {
                    1 => strip.strip::<V, 1>(&mut ahead),
                    3 => strip.strip::<V, 3>(&mut ahead),
                    4 if V::REGISTERS >= 32 => strip.strip::<V, 4>(&mut ahead),
                    5 if V::REGISTERS >= 32 => strip.strip::<V, 5>(&mut ahead),
                    6 if V::REGISTERS >= 32 => strip.strip::<V, 6>(&mut ahead),
                    _ => strip.strip::<V, 2>(&mut ahead),
                }
            }
            self.finish(whole);
        }
    }

    /// The matrices must have the stated sizes.
    pub(crate) unsafe fn run<V: Vector>(self) {
        let whole = self.depth - self.depth % (LINE / R::BYTES);
        // SAFETY: the two parts divide the depth between them.
        unsafe {
            if whole > 0 {
                Self { depth: whole, ..self }.tiles::<V>();
            }
            self.finish(whole);
        }
    }

    /// A product with one row, whose lanes are summed after each `part` of the depth.
    ///
    /// It reads one column after another, since memory serves a single ascending stream better than four short ones.
    pub(crate) unsafe fn stream<V: Vector>(self, part: usize) {
        let whole = self.depth - self.depth % (LINE / R::BYTES);
        // SAFETY: the caller vouches for the matrices, and that a part which is not the last is whole cache lines.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for column in 0..self.columns {
                        let right = self.right.at(column, 0);
                        let mut total = self.accumulate.then(|| self.output.get(0, column));
                        for first in (0..whole).step_by(part) {
                            let mut sum = V::splat(0.0);
                            for start in (first..whole.min(first + part)).step_by(LINE / R::BYTES) {
                                prefetch_near(right.address(0, start).wrapping_add(STREAM_DISTANCE));
                                for step in 0..LINE / R::BYTES / V::LANES {
                                    let d = start + step * V::LANES;
                                    sum = R::mul_add(self.left.load(0, d), right.load(0, d), sum);
                                }
                            }
                            let [sum, ..] = V::sums([sum; TILE_COLUMNS]);
                            total = Some(total.map_or(sum, |earlier| sum + earlier));
                        }
                        self.output.set(0, column, total.unwrap_or_default());
                    }
                },
            );
            self.finish(whole);
        }
    }

    /// Adds the depth from `whole` on, which fills no cache line.
    unsafe fn finish(self, whole: usize) {
        if whole < self.depth {
            let (left, right) = (self.left.at(0, whole), self.right.at(0, whole));
            let accumulate = self.accumulate || whole > 0;
            // SAFETY: the caller vouches for the matrices.
            unsafe { Self { left, right, depth: self.depth - whole, accumulate, ..self }.tiles::<Scalar>() };
        }
    }
}

impl<L: Format, R: Format> InnerProduct<L, R> {
    /// The depth is a multiple of the lanes.
    unsafe fn tiles<V: Vector>(self) {
        let tile_rows = self.rows.div_ceil(self.rows.div_ceil(most_tile_rows::<V>()));
        for column in (0..self.columns).step_by(TILE_COLUMNS) {
            let mut row = 0;
            while row < self.rows {
                let rows = tile_rows.min(self.rows - row);
                // SAFETY: the tile lies within the product.
                unsafe {
                    match rows {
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
                            Self::add_products(&mut sums, &left, &right, start + step * V::LANES);
                        }
                    }
                    self.write(row, column, columns, sums);
                },
            );
        }
    }

    /// All the tiles of a product that has just `ROWS` rows, and whose operands need no hints.
    unsafe fn strip<V: Vector, const ROWS: usize>(&self, ahead: &mut [&mut Prefetcher; 2]) {
        // SAFETY: the caller vouches for the rows, and columns past the last are read as the last and not written.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let left = self.left.separate_rows::<ROWS>();
                    for column in (0..self.columns).step_by(TILE_COLUMNS) {
                        let columns = TILE_COLUMNS.min(self.columns - column);
                        let right = std::array::from_fn(|c| self.right.at(column + c.min(columns - 1), 0));
                        let mut sums = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
                        let mut d = 0;
                        while d < self.depth {
                            ahead.iter_mut().for_each(|ahead| ahead.turn());
                            let end = self.depth.min(d + TURN_DEPTH);
                            while d < end {
                                Self::add_products(&mut sums, &left, &right, d);
                                d += V::LANES;
                            }
                        }
                        self.write(0, column, columns, sums);
                    }
                },
            );
        }
    }

    /// Adds the products of one vector of depth, from `d` on.
    #[inline(always)]
    unsafe fn add_products<V: Vector, const ROWS: usize>(
        sums: &mut [[V; TILE_COLUMNS]; ROWS],
        left: &[Matrix<L>; ROWS],
        right: &[Matrix<R>; TILE_COLUMNS],
        d: usize,
    ) {
        // SAFETY: the caller vouches for that vector of each row and column.
        unsafe {
            let mut inputs = [V::splat(0.0); ROWS];
            for (input, left) in inputs.iter_mut().zip(left) {
                *input = left.load(0, d);
            }
            for (c, right) in right.iter().enumerate() {
                let weight = right.load(0, d);
                for (sums, input) in sums.iter_mut().zip(inputs) {
                    sums[c] = R::mul_add(input, weight, sums[c]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write<V: Vector, const ROWS: usize>(
        &self,
        row: usize,
        column: usize,
        columns: usize,
        sums: [[V; TILE_COLUMNS]; ROWS],
    ) {
        let output = self.output.at(row, column);
        // SAFETY: the caller vouches for `ROWS` by `columns` outputs.
        unsafe {
            let mut totals = [[0.0; TILE_COLUMNS]; ROWS];
            for (totals, sums) in totals.iter_mut().zip(sums) {
                *totals = V::sums(sums);
            }
            if columns == TILE_COLUMNS {
                for (r, mut totals) in totals.into_iter().enumerate() {
                    let place = output.address(r, 0).cast::<[f32; TILE_COLUMNS]>();
                    if self.accumulate {
                        totals.iter_mut().zip(place.read_unaligned()).for_each(|(total, earlier)| *total += earlier);
                    }
                    place.write_unaligned(totals);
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
