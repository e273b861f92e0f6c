//! The integer matmul for one row, which is bound by reading the weights.
//!
//! One core gets more bandwidth from several streams than from one. A call has few strips, so each is read in
//! *segments* side by side. The sums of all segments but the first wait in the workspace, to be added in order.

use std::array;
use std::ops::Range;

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::product::Product;
use super::weights::{IntegerCodes, Packed};
use crate::matrix::{F32, Matrix};
use crate::simd::{INPUT_BYTES, INPUT_SCALE, Int8Vector};

/// The most blocks of a segment. The sums of all segments then fit the first-level cache.
const SEGMENT_BLOCKS: usize = 32;

impl<V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'_, V, W, GROUP> {
    pub(super) unsafe fn by_streams(&self, mut columns: Range<usize>) {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            match const { (GROUP, Self::IS_WIDE) } {
                (1, _) => {}
                // Narrow vectors have strips enough for several streams, and no time to spare for storing sums.
                (_, false) => self.stream::<4, 1>(&mut columns),
                (_, true) => self.stream::<2, 4>(&mut columns),
            }
            self.stream::<1, 1>(&mut columns);
        }
    }

    /// Multiplies `STRIPS` strips at a time from the start of `columns`, for as long as so many are left.
    unsafe fn stream<const STRIPS: usize, const SEGMENTS: usize>(&self, columns: &mut Range<usize>) {
        let (matrix, input, lane_step, output) = (self.matrix, self.dot.input, self.lane_step, self.output());
        let rounds = if SEGMENTS == 1 { 1 } else { matrix.blocks.div_ceil(SEGMENTS * SEGMENT_BLOCKS) };
        let length = matrix.blocks.div_ceil(SEGMENTS * rounds);
        const { assert!(SEGMENTS * SEGMENT_BLOCKS * 2 * STRIPS * size_of::<V>() <= WORKSPACE_BYTES) };
        // This has a row for each block of a round, with the sums and then the scales of each strip.
        let waiting = Matrix::<F32>::new(self.dot.workspace, 2 * STRIPS * V::LANES);
        let lead = if GROUP == 1 { self.lead(STRIPS) } else { self.lead(STRIPS).min(length) };
        // SAFETY: the caller vouches for the operands, no block past the last is read, and a round fits the workspace.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(Self::CODEBOOK);
                    while Self::strips(columns) >= STRIPS {
                        let first = |strip| columns.start + strip * V::LANES;
                        let strips: [_; STRIPS] = array::from_fn(|strip| Packed::<W, GROUP>::row(matrix, first(strip)));
                        let mut sums = [V::splat(0.0); STRIPS];
                        for start in (0..matrix.blocks).step_by(SEGMENTS * length) {
                            let end = matrix.blocks.min(start + SEGMENTS * length);
                            // A segment goes on in the next round, or else in the strip that takes this one's place.
                            let next = if end < matrix.blocks { end } else { STRIPS * matrix.blocks };
                            for step in 0..length {
                                let ahead = match GROUP == 1 || step + lead < length {
                                    true => start + step + lead,
                                    false => next + step + lead - length,
                                };
                                for segment in 0..SEGMENTS {
                                    strips
                                        .iter()
                                        .for_each(|&strip| Self::prefetch_block(strip, ahead + segment * length));
                                    let block = start + segment * length + step;
                                    if block >= end {
                                        continue;
                                    }
                                    let input = input.add(block * INPUT_BYTES);
                                    unrolled!(for strip in 0..(STRIPS) {
                                        let weights =
                                            [Packed::<W, GROUP>::load(strips[strip], lane_step, block, table)];
                                        let scale = weights[0].scales.mul(V::load_word(input.add(INPUT_SCALE)));
                                        let [sum] = Self::multiply(&weights, input);
                                        if segment == 0 {
                                            sums[strip] = sum.mul_add(scale, sums[strip]);
                                        } else {
                                            let place = waiting.at(block - start, 2 * strip * V::LANES);
                                            sum.store(place.address(0, 0));
                                            scale.store(place.address(0, V::LANES));
                                        }
                                    });
                                }
                            }
                            for block in (length..end - start).filter(|_| SEGMENTS > 1) {
                                for (strip, sum) in sums.iter_mut().enumerate() {
                                    let place = waiting.at(block, 2 * strip * V::LANES);
                                    *sum = place.load::<V>(0, 0).mul_add(place.load(0, V::LANES), *sum);
                                }
                            }
                        }
                        for (strip, sums) in sums.into_iter().enumerate() {
                            output.write::<V, W>(0, first(strip), sums);
                        }
                        columns.start += STRIPS * V::LANES;
                    }
                },
            );
        }
    }
}
