//! Attention whose products are in 16-bit integers, which a CPU with AVX2 or VNNI multiplies up to twice as fast as
//! f32.
//!
//! A tile's keys and values are rounded into the workspace once, for all queries. The queries always lie in panels,
//! which hold the rounded pairs of each block and then the blocks' scales.

mod product;
mod round;

use std::ops::Range;

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::cpu::int16::{KEY_BLOCK, MOST_WIDTH};
use dsc_abi::cpu::{AttendBegin, AttendTile, WORKSPACE_BYTES};

use self::product::{Product, Scores, Sums};
use self::round::{Rows, paired_len, round_weights};
use super::tile::Tile;
use super::{State, query_of};
use crate::matrix::{F32, Format, Matrix};
use crate::outer::tile_columns;
use crate::prefetch::Prefetcher;
use crate::simd::{Int16Vector, MAX_LANES};

/// The lanes that a whole block of a query or a key takes, at two numbers to a lane.
const BLOCK_LANES: usize = KEY_BLOCK / 2;

/// The number of queries in the widest panel.
const PANEL: usize = 4 * MAX_LANES;

/// The layout of the workspace while a tile is added.
#[repr(C, align(64))]
struct Workspace {
    scores: [[f32; PANEL]; PAGE_POSITIONS],
    weights: [[u32; PANEL]; PAGE_POSITIONS / 2],
    /// The scale of each query's rounded softmax weights.
    units: [f32; PANEL],
    key_scales: [[f32; PAGE_POSITIONS]; MOST_WIDTH / KEY_BLOCK],
    value_scales: [f32; PAGE_POSITIONS],
    keys: [[[u32; BLOCK_LANES]; PAGE_POSITIONS]; MOST_WIDTH / KEY_BLOCK],
    /// The rounded values, in strips of [`PANEL`] columns, so that the strip being multiplied fills its cache lines.
    values: [[[u32; PANEL]; PAGE_POSITIONS / 2]; MOST_WIDTH / PANEL],
}

const _: () = assert!(size_of::<Workspace>() <= WORKSPACE_BYTES);

/// A field of the [`Workspace`] as a matrix with rows of `$stride` lanes.
macro_rules! field {
    ($workspace:expr, $field:ident, $stride:expr) => {
        Matrix::<F32>::new($workspace.wrapping_add(std::mem::offset_of!(Workspace, $field)), $stride)
    };
}

pub(crate) unsafe extern "C" fn begin<V: Int16Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendBegin` that describes its memory. Pairs take no more lanes than numbers
    // would, and leave room for the scales of all blocks but one.
    unsafe {
        let begin = arguments.cast::<AttendBegin>().read_unaligned();
        let (state, factor) = (State::begin(&begin, 1), f32::from_bits(begin.scale_bits as u32));
        V::enable(
            #[inline(always)]
            move || {
                for first in (0..state.count()).step_by(V::LANES) {
                    let lane = first % tile_columns::<V>();
                    let mut target = state.panel::<V>(first - lane).0.at(0, lane);
                    for block in state.blocks() {
                        let query = |query| query_of(&begin, query).at(0, block.start);
                        let rows = Rows::new(first, state.count(), block.len(), query);
                        let scales = rows.key_scales::<V>();
                        let inverses = scales.map(f32::recip).to_array();
                        for lane in (0..paired_len::<V>(block.len())).step_by(V::LANES) {
                            let mut square = [scales; MAX_LANES];
                            for (row, vector) in square[..V::LANES].iter_mut().enumerate() {
                                *vector = rows.key_pairs(row, lane, V::splat(inverses[row]));
                            }
                            V::transpose(&mut square);
                            for vector in &square[..V::LANES] {
                                vector.store(target.address(0, 0));
                                target = target.at(1, 0);
                            }
                        }
                        scales.mul(V::splat(factor)).store(target.address(0, 0));
                        target = target.at(1, 0);
                    }
                }
            },
        );
    }
}

pub(crate) unsafe extern "C" fn tile<V: Int16Vector, S: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendTile` that describes its memory, with a state from `begin` whose widths are
    // at most `MOST_WIDTH`.
    unsafe {
        let arguments = arguments.cast::<AttendTile>().read_unaligned();
        let (state, workspace) = (&mut *arguments.state.cast::<State>(), arguments.workspace);
        let Some(tile) = state.take::<S>(&arguments) else { return };
        state.round_tile::<V, S>(tile, workspace);
        for first in state.panels_from::<V>(tile.position) {
            let queries = first..state.count().min(first + tile_columns::<V>());
            let seen = state.seen(queries.end - 1, &tile);
            let rows_ahead = if queries.end == state.count() && tile.jump != 0 { PAGE_POSITIONS } else { 0 };
            let [keys, values] = tile.next();

            let ticks = state.blocks().len() * seen.div_ceil(2);
            state.score::<V>(first, seen, workspace, Prefetcher::new(keys, rows_ahead, state.key_width, ticks));
            state.softmax_of_panel::<V, S>(first, field!(workspace, scores, PANEL), &tile);

            let rows_ahead = if tile.has_own_values() { rows_ahead } else { 0 };
            let ticks = queries.len().div_ceil(2) * state.value_width.div_ceil(PANEL);
            state.add_weighted::<V>(
                queries,
                seen,
                workspace,
                Prefetcher::new(values, rows_ahead, state.value_width, ticks),
            );
        }
    }
}

impl State {
    /// The blocks of a query or a key: the ranges of numbers that share a scale.
    #[inline(always)]
    fn blocks(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let width = self.key_width;
        (0..width).step_by(KEY_BLOCK).map(move |start| start..width.min(start + KEY_BLOCK))
    }

    /// Fills the workspace's keys and values, for whole vectors of positions.
    unsafe fn round_tile<V: Int16Vector, S: Format>(&self, tile: Tile<S>, workspace: *mut u8) {
        // SAFETY: the caller vouches for the tile, and the workspace has room for a page.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for first in (0..tile.count).step_by(V::LANES) {
                        for (index, block) in self.blocks().enumerate() {
                            let rows = Rows::new(first, tile.count, block.len(), |row| tile.keys.at(row, block.start));
                            let scales = rows.key_scales::<V>();
                            scales.store(field!(workspace, key_scales, PAGE_POSITIONS).address(index, first));
                            let keys = field!(workspace, keys, BLOCK_LANES).at(index * PAGE_POSITIONS + first, 0);
                            for (row, &inverse) in scales.map(f32::recip).to_array()[..V::LANES].iter().enumerate() {
                                for lane in (0..paired_len::<V>(block.len())).step_by(V::LANES) {
                                    rows.key_pairs(row, lane, V::splat(inverse)).store(keys.address(row, lane));
                                }
                            }
                        }
                        let rows = Rows::new(first, tile.count, self.value_width, |row| tile.values.at(row, 0));
                        let scales = rows.value_scales::<V>();
                        scales.store(field!(workspace, value_scales, 0).address(0, first));
                        let inverses = scales.map(f32::recip).to_array();
                        for row in (0..V::LANES).step_by(2) {
                            let inverses = [V::splat(inverses[row]), V::splat(inverses[row + 1])];
                            for column in (0..self.value_width).step_by(V::LANES) {
                                let target = values_at(workspace, column).address((first + row) / 2, 0);
                                rows.value_pairs(row, column, inverses).store(target);
                            }
                        }
                    }
                },
            );
        }
    }

    /// Fills the workspace's scores of the first `seen` keys, for the panel that starts at query `first`.
    unsafe fn score<V: Int16Vector>(&self, first: usize, seen: usize, workspace: *mut u8, mut ahead: Prefetcher) {
        let (mut panel, width) = self.panel::<V>(first);
        for (index, block) in self.blocks().enumerate() {
            let depth = paired_len::<V>(block.len());
            let product = Product {
                left: field!(workspace, keys, BLOCK_LANES).at(index * PAGE_POSITIONS, 0),
                right: panel,
                output: field!(workspace, scores, PANEL),
                rows: seen,
                depth,
                row_scales: field!(workspace, key_scales, PAGE_POSITIONS).at(index, 0),
                finish: Scores { column_scales: panel.at(depth, 0), accumulates: index > 0 },
            };
            // SAFETY: the caller vouches for the keys, which have been rounded in whole vectors of positions.
            unsafe { product.run::<V>(width, &mut ahead) };
            panel = panel.at(depth + 1, 0);
        }
    }

    /// Adds the first `seen` values to the sums of a panel's `queries`. The softmax weights are in the workspace's
    /// scores.
    unsafe fn add_weighted<V: Int16Vector>(
        &self,
        queries: Range<usize>,
        seen: usize,
        workspace: *mut u8,
        mut ahead: Prefetcher,
    ) {
        let (weights, units, count) = (field!(workspace, weights, PANEL), field!(workspace, units, 0), queries.len());
        // SAFETY: the caller vouches for the scores and the values, and the sums have room for whole vectors of queries
        // and of columns.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let (scores, scales) = (field!(workspace, scores, PANEL), field!(workspace, value_scales, 0));
                    for lane in (0..count).step_by(V::LANES) {
                        round_weights::<V>(scores.at(0, lane), scales, seen, weights.at(0, lane))
                            .store(units.address(0, lane));
                    }
                },
            );
            for column in (0..self.value_width).step_by(PANEL) {
                let product = Product {
                    left: weights,
                    right: values_at(workspace, column),
                    output: self.value_sums.at(queries.start, column),
                    rows: count,
                    depth: seen.div_ceil(2),
                    row_scales: units,
                    finish: Sums { corrections: self.corrections.at(0, queries.start) },
                };
                product.run::<V>(PANEL.min(self.value_width - column), &mut ahead);
            }
        }
    }
}

/// The workspace's values from `column` to the end of its strip, with a row for each pair of positions.
#[inline(always)]
fn values_at(workspace: *mut u8, column: usize) -> Matrix<F32> {
    field!(workspace, values, PANEL).at(column / PANEL * (PAGE_POSITIONS / 2), column % PANEL)
}
