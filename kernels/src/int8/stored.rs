//! The integer matmul for few rows with FP4 weights and E8M0 scales, as a checkpoint stores them. The sums of all rows
//! stay in registers.
//!
//! This loop is bound by its loads, since the rows of a strip are interleaved as they are read. So each load takes two
//! blocks of codes, or four scales.

use std::ops::Range;

use super::product::Product;
use super::weights::{Block, IntegerCodes, Packed};
use crate::matrix::{F32, Matrix};
use crate::prefetch::{LINE, insistent_lead, prefetch_insistently};
use crate::simd::{INPUT_BYTES, INPUT_SCALE, Int8Vector, QUAD_BYTES, WORD_BYTES};

impl<V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'_, V, W, GROUP> {
    /// Multiplies with these `columns`. Returns false, having done nothing, if the input has too many rows, or if a row
    /// has fewer than four blocks or an odd number.
    pub(super) unsafe fn try_as_stored(&self, columns: Range<usize>) -> bool {
        if self.matrix.blocks < QUAD_BYTES || !self.matrix.blocks.is_multiple_of(2) {
            return false;
        }
        // SAFETY: the caller vouches for the operands, and each arm has their rows.
        unsafe {
            match self.dot.rows {
                1 => self.as_stored::<1>(columns),
                2 if const { V::IS_SIMD } => self.as_stored::<2>(columns),
                3 if const { V::IS_SIMD } => self.as_stored::<3>(columns),
                4 if const { V::IS_SIMD } => self.as_stored::<4>(columns),
                5 if const { Self::IS_WIDE } => self.as_stored::<5>(columns),
                6 if const { Self::IS_WIDE } => self.as_stored::<6>(columns),
                7 if const { Self::IS_WIDE } => self.as_stored::<7>(columns),
                8 if const { Self::IS_WIDE } => self.as_stored::<8>(columns),
                _ => return false,
            }
        }
        true
    }

    unsafe fn as_stored<const ROWS: usize>(&self, columns: Range<usize>) {
        let (matrix, lane_step, output) = (self.matrix, self.lane_step, self.output());
        let input = Matrix::<F32>::with_row_bytes(self.dot.input, self.dot.input_stride).separate_rows::<ROWS>();
        let scales = Matrix::<F32>::new(self.dot.workspace, V::LANES);
        // The rows of a strip are read all at once, so the prefetches have to be a whole strip ahead.
        let lead = matrix.blocks + insistent_lead(self.dot.prefetch) / (V::LANES * W::BYTES);
        // SAFETY: the caller vouches for the operands, and the last quad of scales ends where its row does.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(Self::CODEBOOK);
                    for first in columns.step_by(V::LANES) {
                        let (strip, mut sums) = (Packed::<W, GROUP>::row(matrix, first), [V::splat(0.0); ROWS]);
                        for start in (0..matrix.blocks).step_by(QUAD_BYTES) {
                            let base = start.min(matrix.blocks - QUAD_BYTES);
                            let quads = V::load_interleaving(strip.scales.add(base), lane_step);
                            for (word, four) in quads.into_iter().enumerate() {
                                for (byte, powers) in four.bytes_to_exponents().into_iter().enumerate() {
                                    powers.store(scales.address(word * WORD_BYTES + byte, 0));
                                }
                            }
                            for pair in (start..base + QUAD_BYTES).step_by(2) {
                                let codes = V::load_eight_words(strip.codes.add(pair * W::BYTES), lane_step * W::BYTES);
                                prefetch_insistently(strip.scales.wrapping_add((lead + pair) * V::LANES));
                                unrolled!(for nth in 0..(2) {
                                    let block = pair + nth;
                                    let ahead = strip.codes.wrapping_add((lead + block) * V::LANES * W::BYTES);
                                    for line in 0..V::LANES * W::BYTES / LINE {
                                        prefetch_insistently(ahead.wrapping_add(line * LINE));
                                    }
                                    let levels = array_of!(4, |word| codes[4 * nth + word].look_up(table));
                                    let words = array_of!(8, |word| levels[word / 2][word % 2]);
                                    let weights = [Block { words, scales: scales.load(block - base, 0) }];
                                    unrolled!(for row in 0..(ROWS) {
                                        let input = input[row].address(0, 0).add(block * INPUT_BYTES);
                                        let scale = weights[0].scales.mul(V::load_word(input.add(INPUT_SCALE)));
                                        sums[row] = Self::multiply(&weights, input)[0].mul_add(scale, sums[row]);
                                    });
                                    sums[0] = sums[0].settled();
                                });
                            }
                        }
                        unrolled!(for row in 0..(ROWS) {
                            output.write::<V, W>(row, first, sums[row]);
                        });
                    }
                },
            );
        }
    }
}
