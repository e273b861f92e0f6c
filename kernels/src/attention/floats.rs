//! Attention whose products are in f32.
//!
//! With many queries, the queries run across the lanes, in panels. Few queries would leave lanes empty, so then the
//! positions run across the lanes instead. Both layouts give a query the same bits, so its result does not depend on
//! the other queries.

use std::ops::Range;

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::cpu::{AttendBegin, AttendTile, WORKSPACE_BYTES};

use super::tile::Tile;
use super::{State, query_of};
use crate::matrix::{F32, Format, Matrix};
use crate::outer::{self, OuterProduct, Start};
use crate::prefetch::Prefetcher;
use crate::simd::{MAX_LANES, Vector};

/// The bytes at the start of the workspace that hold scores. The rest holds keys that have been widened to f32.
const SCORE_BYTES: usize = 32 << 10;

/// The greatest width of keys at which a page of them fits the workspace.
const MOST_TRANSPOSED_WIDTH: usize = (WORKSPACE_BYTES - SCORE_BYTES) / (4 * PAGE_POSITIONS);

pub(crate) unsafe extern "C" fn begin<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendBegin` that describes its memory.
    unsafe {
        let begin = arguments.cast::<AttendBegin>().read_unaligned();
        let (state, scale) = (State::begin(&begin, 0), f32::from_bits(begin.scale_bits as u32));
        V::enable(
            #[inline(always)]
            move || {
                if state.is_in_panels::<V>() {
                    return state.fill_panels::<V>(|query| query_of(&begin, query), scale);
                }
                for query in 0..state.count() {
                    let source = query_of(&begin, query);
                    for d in 0..state.key_width {
                        state.queries.set(query, d, source.get(0, d) * scale);
                    }
                }
            },
        );
    }
}

pub(crate) unsafe extern "C" fn tile<V: Vector, S: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendTile` that describes its memory, with a state from `begin`.
    unsafe {
        let arguments = arguments.cast::<AttendTile>().read_unaligned();
        let state = &mut *arguments.state.cast::<State>();
        match state.take::<S>(&arguments) {
            Some(tile) if state.is_in_panels::<V>() => state.attend_by_panels::<V, S>(tile, arguments.workspace),
            Some(tile) => state.attend_by_rows::<V, S>(tile, arguments.workspace),
            None => {}
        }
    }
}

impl State {
    fn is_in_panels<V: Vector>(&self) -> bool {
        self.count() > V::LANES / 2 || self.key_width > MOST_TRANSPOSED_WIDTH
    }

    /// Stores the queries in panels, scaled and transposed. `source` gives the query that has a number.
    #[inline(always)]
    unsafe fn fill_panels<V: Vector>(&self, source: impl Fn(usize) -> Matrix<F32>, scale: f32) {
        let (count, key_width) = (self.count(), self.key_width);
        // SAFETY: the caller vouches for the queries, and the panels have room for whole vectors of them.
        unsafe {
            let whole = key_width - key_width % V::LANES;
            for first in (0..count).step_by(V::LANES) {
                // Spare lanes repeat the last query.
                let sources: [_; MAX_LANES] = std::array::from_fn(|lane| source((first + lane).min(count - 1)));
                let lane = first % outer::tile_columns::<V>();
                let target = self.panel::<V>(first - lane).0.at(0, lane);
                for d in (0..whole).step_by(V::LANES) {
                    let mut square = [V::splat(scale); MAX_LANES];
                    for (vector, source) in square[..V::LANES].iter_mut().zip(&sources) {
                        *vector = vector.mul(source.load(0, d));
                    }
                    V::transpose(&mut square);
                    for (row, vector) in square[..V::LANES].iter().enumerate() {
                        vector.store(target.address(d + row, 0));
                    }
                }
                for d in whole..key_width {
                    for (lane, source) in sources[..V::LANES].iter().enumerate() {
                        target.set(d, lane, source.get(0, d) * scale);
                    }
                }
            }
        }
    }

    unsafe fn attend_by_rows<V: Vector, S: Format<Lane = F32>>(&self, tile: Tile<S>, workspace: *mut u8) {
        let scores = Matrix::new(workspace, PAGE_POSITIONS);
        let first = self.first_to_see(tile.position);
        // SAFETY: the caller vouches for the tile, and the scores of few queries fit the workspace.
        unsafe {
            self.score_in_order::<V, S>(first, scores, tile, workspace);
            V::enable(
                #[inline(always)]
                move || {
                    for query in first..self.count() {
                        self.softmax_along_lanes::<V>(query, scores.at(query, 0), self.seen(query, &tile), tile.count);
                    }
                },
            );
            self.add_values::<V, S>(first..self.count(), scores.at(first, 0), 1, tile);
        }
    }

    /// Scores the queries from `first` on, summing in order of depth as a panel does. This needs the keys transposed.
    unsafe fn score_in_order<V: Vector, S: Format<Lane = F32>>(
        &self,
        first: usize,
        scores: Matrix<F32>,
        tile: Tile<S>,
        workspace: *mut u8,
    ) {
        let keys = Matrix::<F32>::new(workspace.wrapping_add(SCORE_BYTES), PAGE_POSITIONS);
        let product = OuterProduct {
            left: self.queries.at(first, 0),
            left_step: 1,
            right: keys,
            output: scores.at(first, 0),
            rows: self.count() - first,
            // The softmax masks the spare lanes.
            columns: tile.count.next_multiple_of(V::LANES),
            depth: self.key_width,
            start: Start::Zero,
        };
        let squares = tile.count * self.key_width * S::BYTES / (4 * V::LANES * V::LANES);
        let mut ahead = Prefetcher::new(
            tile.next()[0],
            if tile.jump == 0 { 0 } else { tile.count },
            self.key_width,
            squares + product.ticks::<V>(),
        );
        // SAFETY: the caller vouches for the tile and the scores, and keys of this width fit the workspace.
        unsafe {
            tile.keys.transpose::<V>(keys, tile.count, self.key_width, || ahead.tick());
            product.run::<V>(&mut ahead);
        }
    }

    unsafe fn attend_by_panels<V: Vector, S: Format<Lane = F32>>(&self, tile: Tile<S>, workspace: *mut u8) {
        let stride = self.key_width.next_multiple_of(MAX_LANES) + MAX_LANES;
        let widened = Matrix::new(workspace.wrapping_add(SCORE_BYTES), stride);
        let most = if S::BYTES == 4 { tile.count } else { (WORKSPACE_BYTES - SCORE_BYTES) / (4 * stride) };
        for skipped in (0..tile.count).step_by(most) {
            let part = Tile {
                keys: tile.keys.at(skipped, 0),
                values: tile.values.at(skipped, 0),
                count: most.min(tile.count - skipped),
                position: tile.position + skipped,
                ..tile
            };
            // SAFETY: the caller vouches for the tile, and this part's keys fit the workspace.
            unsafe {
                let keys = if S::BYTES == 4 {
                    part.keys.cast()
                } else {
                    part.keys.widen::<V>(widened, part.count, self.key_width);
                    widened
                };
                for first in self.panels_from::<V>(part.position) {
                    self.attend_panel::<V, S>(first, keys, part, workspace);
                }
            }
        }
    }

    /// Adds a tile to the sums of one panel of queries. `keys` are the tile's keys, as f32.
    unsafe fn attend_panel<V: Vector, S: Format<Lane = F32>>(
        &self,
        first: usize,
        keys: Matrix<F32>,
        tile: Tile<S>,
        workspace: *mut u8,
    ) {
        let (panel, width) = self.panel::<V>(first);
        let end = self.count().min(first + width);
        let seen = self.seen(end - 1, &tile);
        let scores = Matrix::new(workspace, width);
        let product = OuterProduct {
            left: keys,
            left_step: 1,
            right: panel,
            output: scores,
            rows: seen,
            columns: width,
            depth: self.key_width,
            start: Start::Zero,
        };
        let is_last = end == self.count();
        let mut ahead =
            Prefetcher::new(tile.next()[0], if is_last { tile.count } else { 0 }, self.key_width, product.ticks::<V>());
        // SAFETY: the caller vouches for the tile, and the scores of one panel fit the workspace.
        unsafe {
            product.run::<V>(&mut ahead);
            self.softmax_of_panel::<V, S>(first, scores, &tile);
            // On the diagonal, short runs of queries skip most of the positions that they do not see.
            let run = if self.seen(first, &tile) < seen { 2 * outer::TILE_ROWS } else { width };
            for query in (first.max(self.first_to_see(tile.position))..end).step_by(run) {
                let weights = Matrix::new(scores.address(0, query - first), 1);
                self.add_values::<V, S>(query..end.min(query + run), weights, width, tile);
            }
        }
    }

    /// Adds the tile's weighted values to the sums. `weights` has a row for each of `queries`, with `step` elements
    /// between positions.
    unsafe fn add_values<V: Vector, S: Format<Lane = F32>>(
        &self,
        queries: Range<usize>,
        weights: Matrix<F32>,
        step: usize,
        tile: Tile<S>,
    ) {
        let product = OuterProduct {
            left: weights,
            left_step: step,
            right: tile.values,
            output: self.value_sums.at(queries.start, 0),
            rows: queries.len(),
            columns: self.value_width,
            depth: self.seen(queries.end - 1, &tile),
            start: Start::ScaledOutput(self.corrections.at(0, queries.start)),
        };
        let rows_ahead = if queries.end == self.count() && tile.has_own_values() { tile.count } else { 0 };
        let mut ahead = Prefetcher::new(tile.next()[1], rows_ahead, self.value_width, product.ticks::<V>());
        // SAFETY: the caller vouches for the weights and the tile.
        unsafe { product.run::<V>(&mut ahead) };
    }
}
