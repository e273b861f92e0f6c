//! The integer matmul for few rows, on CPUs that get the most bandwidth from a single stream, as AMD's with AVX-512 do.
//! Strips are read one after another, and the sums of all rows stay in registers.

use std::ops::Range;

use dsc_abi::cpu::DotEncoded;

use super::product::{self, Product};
use super::weights::{IntegerCodes, Packed};
use crate::matrix::{F32, Matrix};
use crate::prefetch::one_stream_lead;
use crate::simd::{INPUT_BYTES, INPUT_SCALE, Int8Vector};

/// [`DotEncoded`] with weights whose rows are interleaved in groups of one strip.
pub(super) unsafe extern "C" fn dot<V: Int8Vector, W: IntegerCodes, const GROUP: usize>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, whose matrix is padded to whole strips, and
    // each arm has its rows.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let product = Product::<V, W, GROUP>::new(&dot);
        let columns = dot.first_row - dot.first_row % V::LANES..dot.first_row + dot.columns;
        match dot.rows {
            1 => product.in_order::<1>(columns),
            2 => product.in_order::<2>(columns),
            3 => product.in_order::<3>(columns),
            4 => product.in_order::<4>(columns),
            5 => product.in_order::<5>(columns),
            6 => product.in_order::<6>(columns),
            7 => product.in_order::<7>(columns),
            8 => product.in_order::<8>(columns),
            _ => product::dot::<V, W, GROUP>(arguments),
        }
    }
}

impl<V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'_, V, W, GROUP> {
    unsafe fn in_order<const ROWS: usize>(&self, columns: Range<usize>) {
        let (matrix, lane_step, output) = (self.matrix, self.lane_step, self.output());
        let input = Matrix::<F32>::with_row_bytes(self.dot.input, self.dot.input_stride).separate_rows::<ROWS>();
        let lead = one_stream_lead(self.dot.prefetch) / (V::LANES * W::BYTES);
        // SAFETY: the caller vouches for the operands.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(Self::CODEBOOK);
                    for first in columns.step_by(V::LANES) {
                        let (strip, mut sums) = (Packed::<W, GROUP>::row(matrix, first), [V::splat(0.0); ROWS]);
                        for block in 0..matrix.blocks {
                            Self::prefetch_block(strip, block + lead);
                            // Several rows of bytes leave gaps in the stream, which a second round of prefetches fills.
                            if ROWS > 1 && !W::HAS_NIBBLES {
                                Self::prefetch_block(strip, block + 2 * lead / 3);
                            }
                            let weights = [Packed::<W, GROUP>::load(strip, lane_step, block, table)];
                            unrolled!(for row in 0..(ROWS) {
                                let input = input[row].address(0, 0).add(block * INPUT_BYTES);
                                let scale = weights[0].scales.mul(V::load_word(input.add(INPUT_SCALE)));
                                sums[row] = Self::multiply(&weights, input)[0].mul_add(scale, sums[row]);
                            });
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
