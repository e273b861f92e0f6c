//! Causal attention as an online softmax over tiles of positions.
//!
//! For each query the state keeps the largest score so far, and the sums of weights and of weighted values relative to
//! it. A tile is two products around a softmax. Many queries are stored transposed, in panels, so that they run across
//! the lanes of both the scores and the softmax. Few would leave lanes empty, so there the positions run across them.

use super::inner::InnerProduct;
use super::math::softmax_weight;
use super::matrix::{F32, Format, Matrix};
use super::outer::{self, OuterProduct, Start};
use super::prefetch::Prefetcher;
use super::simd::{MAX_LANES, Vector};
use crate::abi::{AttendBegin, AttendEnd, AttendTile, PAGE_POSITIONS, WORKSPACE_BYTES};

/// Bytes that [`crate::abi::attend_state_bytes`] sets aside for the [`State`] itself.
const HEADER_BYTES: usize = 256;

/// Bytes at the start of the workspace that hold scores. Widened keys have the rest.
const SCORE_BYTES: usize = 32 << 10;

const _: () = assert!(size_of::<State>() <= HEADER_BYTES);

/// The start of a state. The arrays follow it, with room for a multiple of [`MAX_LANES`] queries.
#[derive(Clone, Copy)]
struct State {
    rows: usize,
    heads: usize,
    key_width: usize,
    value_width: usize,
    position: usize,
    /// Whether `queries` is a run of panels, each `[key_width, queries of the panel]`, or one row for each query.
    in_panels: bool,
    /// Already multiplied by the scale.
    queries: Matrix<F32>,
    /// One row. It starts finite, so that subtracting it from a masked score is not NaN.
    largest: Matrix<F32>,
    /// One row.
    weight_sums: Matrix<F32>,
    /// One row: what the current tile's larger scores multiply the earlier sums by.
    corrections: Matrix<F32>,
    /// One row for each query.
    value_sums: Matrix<F32>,
}

/// Keys and values at consecutive positions.
#[derive(Clone, Copy)]
struct Tile<S> {
    keys: Matrix<S>,
    values: Matrix<S>,
    count: usize,
    position: usize,
}

pub(super) unsafe extern "C" fn begin<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendBegin`.
    let begin = unsafe { arguments.cast::<AttendBegin>().read_unaligned() };
    let AttendBegin { rows, heads, key_width, value_width, position, .. } = begin;
    let count = rows * heads;
    let [room, key_stride, value_stride] = [count, key_width, value_width].map(|size| size.next_multiple_of(MAX_LANES));
    let array = |offset: usize, stride| Matrix::new(begin.state.wrapping_add(HEADER_BYTES + 4 * room * offset), stride);
    let state = State {
        rows,
        heads,
        key_width,
        value_width,
        position,
        in_panels: count > 12,
        largest: array(0, 0),
        weight_sums: array(1, 0),
        corrections: array(2, 0),
        value_sums: array(3, value_stride),
        queries: array(3 + value_stride, key_stride),
    };
    let scale = f32::from_bits(begin.scale_bits as u32);
    // SAFETY: the arrays fit `attend_state_bytes`, and the caller describes its queries.
    unsafe {
        begin.state.cast::<State>().write(state);
        V::enable(
            #[inline(always)]
            move || {
                for query in 0..room {
                    state.largest.set(0, query, f32::MIN);
                    state.weight_sums.set(0, query, 0.0);
                }
                state.value_sums.address(0, 0).write_bytes(0, 4 * count * value_stride);
                for query in 0..count {
                    let source =
                        begin.queries.add(query / heads * begin.row_stride + query % heads * begin.head_stride);
                    let source = Matrix::<F32>::new(source, 0);
                    if state.in_panels {
                        let lane = query % outer::tile_columns::<V>();
                        let (panel, _) = state.panel::<V>(query - lane);
                        for d in 0..key_width {
                            panel.set(d, lane, source.get(0, d) * scale);
                        }
                    } else {
                        for d in 0..key_width {
                            state.queries.set(query, d, source.get(0, d) * scale);
                        }
                    }
                }
                if state.in_panels {
                    for query in count..count.next_multiple_of(V::LANES) {
                        let lane = query % outer::tile_columns::<V>();
                        let (panel, _) = state.panel::<V>(query - lane);
                        for d in 0..key_width {
                            panel.set(d, lane, 0.0);
                        }
                    }
                }
            },
        );
    }
}

pub(super) unsafe extern "C" fn tile<V: Vector, S: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendTile` that describes its memory, with a state from `begin`.
    unsafe {
        let arguments = arguments.cast::<AttendTile>().read_unaligned();
        let state = arguments.state.cast::<State>().read();
        let keys = Matrix::<S>::new(arguments.keys, arguments.key_stride);
        let values = Matrix::<S>::new(arguments.values, arguments.value_stride);
        let mut tile = Tile { keys, values, count: arguments.count, position: arguments.position };
        tile.count = state.seen(state.count() - 1, &tile);
        if tile.count == 0 {
            return;
        }
        if state.in_panels {
            state.attend_by_panels::<V, S>(tile, arguments.workspace);
        } else {
            state.attend_by_rows::<V, S>(tile, arguments.workspace);
        }
    }
}

pub(super) unsafe extern "C" fn end<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendEnd` that describes its memory, with a state from `begin`.
    unsafe {
        let end = arguments.cast::<AttendEnd>().read_unaligned();
        let state = end.state.cast::<State>().read();
        V::enable(
            #[inline(always)]
            move || {
                for query in 0..state.count() {
                    let offset = query / state.heads * end.row_stride + query % state.heads * end.head_stride;
                    let output = Matrix::<F32>::new(end.output.add(offset), 0);
                    let sum = state.weight_sums.get(0, query);
                    let factor = if sum == 0.0 { 0.0 } else { sum.recip() };
                    for d in 0..state.value_width {
                        output.set(0, d, state.value_sums.get(query, d) * factor);
                    }
                    if end.with_log_sum != 0 {
                        let log_sum = if sum == 0.0 { f32::MIN } else { state.largest.get(0, query) + sum.ln() };
                        output.set(0, state.value_width, log_sum);
                    }
                }
            },
        );
    }
}

impl State {
    fn count(&self) -> usize {
        self.rows * self.heads
    }

    /// How many of the tile's positions a query sees.
    fn seen<S>(&self, query: usize, tile: &Tile<S>) -> usize {
        (self.position + query / self.heads + 1).saturating_sub(tile.position).min(tile.count)
    }

    /// The first query that sees a position.
    fn first_to_see(&self, position: usize) -> usize {
        position.saturating_sub(self.position) * self.heads
    }

    /// The panel that starts at query `first`, and its width in whole vectors' lanes.
    fn panel<V: Vector>(&self, first: usize) -> (Matrix<F32>, usize) {
        let width = outer::tile_columns::<V>().min((self.count() - first).next_multiple_of(V::LANES));
        (Matrix::new(self.queries.address(first, 0), width), width)
    }

    unsafe fn attend_by_rows<V: Vector, S: Format<Lane = F32>>(&self, tile: Tile<S>, workspace: *mut u8) {
        let scores = Matrix::new(workspace, PAGE_POSITIONS);
        let first = self.first_to_see(tile.position);
        // SAFETY: the caller vouches for the tile, and the scores of few queries fit the workspace.
        unsafe {
            InnerProduct {
                left: self.queries.at(first, 0),
                right: tile.keys,
                output: scores.at(first, 0),
                rows: self.count() - first,
                columns: tile.count,
                depth: self.key_width,
                accumulate: false,
                ahead: tile.keys.at(8, 0),
            }
            .run::<V>();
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

    unsafe fn attend_by_panels<V: Vector, S: Format<Lane = F32>>(&self, tile: Tile<S>, workspace: *mut u8) {
        let stride = self.key_width.next_multiple_of(MAX_LANES) + MAX_LANES;
        let widened = Matrix::new(workspace.wrapping_add(SCORE_BYTES), stride);
        let most = if S::BYTES == 4 { tile.count } else { (WORKSPACE_BYTES - SCORE_BYTES) / (4 * stride) };
        let panel_width = outer::tile_columns::<V>();
        for skipped in (0..tile.count).step_by(most) {
            let part = Tile {
                keys: tile.keys.at(skipped, 0),
                values: tile.values.at(skipped, 0),
                count: most.min(tile.count - skipped),
                position: tile.position + skipped,
            };
            // SAFETY: the caller vouches for the tile, and this part's keys fit the workspace.
            unsafe {
                let keys = if S::BYTES == 4 {
                    part.keys.cast()
                } else {
                    part.keys.widen::<V>(widened, part.count, self.key_width);
                    widened
                };
                let first = self.first_to_see(part.position);
                for first in (first - first % panel_width..self.count()).step_by(panel_width) {
                    self.attend_panel::<V, S>(first, keys, part, workspace);
                }
            }
        }
    }

    /// `keys` are the tile's, as f32.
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
        let mut ahead = Prefetcher::IDLE;
        // SAFETY: the caller vouches for the tile, and the scores of one panel fit the workspace.
        unsafe {
            OuterProduct {
                left: keys,
                left_step: 1,
                right: panel,
                output: scores,
                rows: seen,
                columns: width,
                depth: self.key_width,
                start: Start::Zero,
            }
            .run::<V>(&mut ahead);
            V::enable(
                #[inline(always)]
                move || {
                    for key in self.seen(first, &tile)..seen {
                        for lane in 0..self.first_to_see(tile.position + key) - first {
                            scores.set(key, lane, f32::NEG_INFINITY);
                        }
                    }
                    for lane in (0..width).step_by(V::LANES) {
                        self.softmax_across_lanes::<V>(first + lane, scores.at(0, lane), seen);
                    }
                },
            );
            let first_seeing = first.max(self.first_to_see(tile.position));
            let weights = Matrix::new(scores.address(0, first_seeing - first), 1);
            self.add_values::<V, S>(first_seeing..end, weights, width, tile);
        }
    }

    /// Turns the first `seen` of one query's `count` scores into weights, and the rest into zeros.
    #[inline(always)]
    unsafe fn softmax_along_lanes<V: Vector>(&self, query: usize, scores: Matrix<F32>, seen: usize, count: usize) {
        let count = count.next_multiple_of(V::LANES);
        // SAFETY: a row of scores has room for a page, which is whole vectors.
        unsafe {
            for key in seen..count {
                scores.set(0, key, f32::NEG_INFINITY);
            }
            let before = V::splat(self.largest.get(0, query));
            let mut largest = before;
            for key in (0..count).step_by(V::LANES) {
                largest = largest.max(scores.load(0, key));
            }
            let largest = lanes(largest)[..V::LANES].iter().copied().fold(f32::MIN, f32::max);
            let mut sum = V::splat(0.0);
            for key in (0..count).step_by(V::LANES) {
                let weights = softmax_weight(scores.load::<V>(0, key).sub(V::splat(largest)));
                weights.store(scores.address(0, key));
                sum = sum.add(weights);
            }
            let correction = lanes(softmax_weight(before.sub(V::splat(largest))))[0];
            self.largest.set(0, query, largest);
            self.corrections.set(0, query, correction);
            self.weight_sums.set(0, query, self.weight_sums.get(0, query) * correction + V::sums([sum; 4])[0]);
        }
    }

    /// Turns `count` rows of scores, for the vector of queries that starts at `query`, into weights.
    #[inline(always)]
    unsafe fn softmax_across_lanes<V: Vector>(&self, query: usize, scores: Matrix<F32>, count: usize) {
        // SAFETY: the caller vouches for the scores, and the state has room for whole vectors of queries.
        unsafe {
            let before = self.largest.load::<V>(0, query);
            let mut largest = before;
            for key in 0..count {
                largest = largest.max(scores.load(key, 0));
            }
            let mut sum = V::splat(0.0);
            for key in 0..count {
                let weights = softmax_weight(scores.load::<V>(key, 0).sub(largest));
                weights.store(scores.address(key, 0));
                sum = sum.add(weights);
            }
            let correction = softmax_weight(before.sub(largest));
            largest.store(self.largest.address(0, query));
            correction.store(self.corrections.address(0, query));
            self.weight_sums.load::<V>(0, query).mul_add(correction, sum).store(self.weight_sums.address(0, query));
        }
    }

    /// `weights` has a row for each of `queries`, with `step` elements between positions.
    unsafe fn add_values<V: Vector, S: Format<Lane = F32>>(
        &self,
        queries: std::ops::Range<usize>,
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
        let mut ahead = Prefetcher::IDLE;
        // SAFETY: the caller vouches for the weights and the tile.
        unsafe { product.run::<V>(&mut ahead) };
    }
}

#[inline(always)]
fn lanes<V: Vector>(vector: V) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: no vector has more lanes.
    unsafe { vector.store(lanes.as_mut_ptr().cast()) };
    lanes
}
