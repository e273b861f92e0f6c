//! A tile's softmax, in each layout of scores. It also updates the state's largest scores and sums of weights.

use super::State;
use super::tile::Tile;
use crate::math::softmax_weight;
use crate::matrix::{F32, Matrix};
use crate::simd::Vector;

/// The number of partial sums over which a query's weights are spread, round-robin. Both layouts use the same number,
/// so that their totals have the same bits.
const CHAINS: usize = 4;

impl State {
    /// Turns the first `seen` of one query's `count` scores into weights, and the rest into zeros.
    #[inline(always)]
    pub(super) unsafe fn softmax_along_lanes<V: Vector>(
        &self,
        query: usize,
        scores: Matrix<F32>,
        seen: usize,
        count: usize,
    ) {
        let count = count.next_multiple_of(V::LANES.max(CHAINS));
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
            let largest = largest_lane(largest);
            for key in (0..count).step_by(V::LANES) {
                softmax_weight(scores.load::<V>(0, key).sub(V::splat(largest))).store(scores.address(0, key));
            }
            let mut sums = [0.0; CHAINS];
            for key in (0..count).step_by(CHAINS) {
                sums.iter_mut().enumerate().for_each(|(chain, sum)| *sum += scores.get(0, key + chain));
            }
            let sum = V::splat((sums[0] + sums[1]) + (sums[2] + sums[3]));
            let correction = softmax_weight(before.sub(V::splat(largest)));
            self.largest.set(0, query, largest);
            self.corrections.set(0, query, correction.to_array()[0]);
            self.weight_sums.set(
                0,
                query,
                V::splat(self.weight_sums.get(0, query)).mul_add(correction, sum).to_array()[0],
            );
        }
    }

    /// Turns the scores of the panel that starts at query `first` into weights. They have a row for each position that
    /// its last query sees.
    pub(super) unsafe fn softmax_of_panel<V: Vector, S>(&self, first: usize, scores: Matrix<F32>, tile: &Tile<S>) {
        let width = self.panel::<V>(first).1;
        let seen = self.seen(self.count().min(first + width) - 1, tile);
        // SAFETY: the caller vouches for the scores.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for key in self.seen(first, tile)..seen {
                        for lane in 0..self.first_to_see(tile.position + key) - first {
                            scores.set(key, lane, f32::NEG_INFINITY);
                        }
                    }
                    for lane in (0..width).step_by(V::LANES) {
                        self.softmax_across_lanes::<V>(first + lane, scores.at(0, lane), seen);
                    }
                },
            );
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
            let mut sums = [V::splat(0.0); CHAINS];
            for first in (0..count).step_by(CHAINS) {
                for (chain, sum) in sums.iter_mut().enumerate() {
                    if first + chain < count {
                        let weights = softmax_weight(scores.load::<V>(first + chain, 0).sub(largest));
                        weights.store(scores.address(first + chain, 0));
                        *sum = sum.add(weights);
                    }
                }
            }
            let sum = sums[0].add(sums[1]).add(sums[2].add(sums[3]));
            let correction = softmax_weight(before.sub(largest));
            largest.store(self.largest.address(0, query));
            correction.store(self.corrections.address(0, query));
            self.weight_sums.load::<V>(0, query).mul_add(correction, sum).store(self.weight_sums.address(0, query));
        }
    }
}

/// The largest lane of `vector`, none of which may be NaN. A tree of halves takes a few vector instructions, where a
/// fold would take one for each lane.
#[inline(always)]
fn largest_lane<V: Vector>(vector: V) -> f32 {
    let mut lanes = vector.to_array();
    unrolled!(for level in 0..(V::LANES.ilog2() as usize) {
        let half = V::LANES >> (level + 1);
        for lane in 0..half {
            lanes[lane] = if lanes[lane] > lanes[half + lane] { lanes[lane] } else { lanes[half + lane] };
        }
    });
    lanes[0]
}
