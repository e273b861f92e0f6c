//! Float matmuls with weights that are stored as `[columns, depth]`.
//!
//! Every result is summed in one order, which depends on the depth alone:
//!
//! 1. The depth is cut into equal [parts](Matmul::parts).
//! 2. A part's products are dealt out to four chains in turn, which are added up by [`QuadVector::sum_quads`].
//! 3. The parts are added in order, and then, one by one, the products that fill no [`STEP`].
//!
//! Four chains are the lanes of a quad, so a vector holds one quad of each of several columns. That order is cheap both
//! for [few rows](streams), which read the weights where they lie, and for [many](panels), which keep every lane busy.

#[cfg(target_arch = "x86_64")]
mod paired;
mod panels;
mod streams;
mod weights;

use std::ops::Range;

use dsc_abi::cpu::WORKSPACE_BYTES;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::paired::Paired;
pub(crate) use self::weights::{MAX_READ, Part, STEP, Scratch, Staged, Weights};
use crate::matrix::{F32, Format, Matrix};
use crate::simd::{QuadVector, Vector};

/// The greatest depth of a part. The widest panel then takes 36 KiB, which fits a first-level cache of 48 KiB.
const PART_DEPTH: usize = 576;

/// `output[r, c] = Σ input[r, d] · weights[c, d]`. The depth counts lanes.
#[derive(Clone, Copy)]
pub(crate) struct Matmul<I> {
    pub input: Matrix<I>,
    pub output: Matrix<F32>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How many bytes ahead to prefetch weights.
    pub prefetch: usize,
    pub workspace: *mut u8,
}

impl<I: Format> Matmul<I> {
    /// Computes the matmul. Callers go through a matrix in order, so this prefetches past the last column.
    pub(crate) unsafe fn run<V: QuadVector, W: Weights<V, Lane = I::Lane>>(self, weights: W) {
        let whole = Self { depth: self.depth - self.depth % STEP, ..self };
        let needs_widening = I::BYTES < F32::BYTES;
        let streams = self.rows <= streams::most_rows::<V, W>()
            && (!needs_widening || F32::BYTES * self.rows * whole.depth <= WORKSPACE_BYTES);
        // SAFETY: the caller vouches for the operands, the two steps divide the depth, and a widened input fits.
        unsafe {
            if whole.depth == 0 {
                (0..self.rows).for_each(|row| self.output.address(row, 0).write_bytes(0, F32::BYTES * self.columns));
            } else if const { W::STREAMS } && streams {
                let mut input = self.input.cast();
                if needs_widening {
                    input = Matrix::new(self.workspace, whole.depth);
                    self.input.widen::<V>(input, self.rows, whole.depth);
                }
                whole.with_input(input).by_streams(weights);
            } else {
                whole.by_panels(weights);
            }
            if whole.depth < self.depth {
                self.add_one_by_one(weights, whole.depth..self.depth);
            }
        }
    }

    /// This matmul with `input` in place of its own, which may be in another format.
    fn with_input<J>(self, input: Matrix<J>) -> Matmul<J> {
        let Self { output, rows, columns, depth, prefetch, workspace, .. } = self;
        Matmul { input, output, rows, columns, depth, prefetch, workspace }
    }

    /// Cuts the depth into equal parts. Each then takes the same time, in which the next one can arrive from memory.
    #[inline(always)]
    fn parts(&self) -> impl Iterator<Item = Range<usize>> + Clone + use<I> {
        let depth = self.depth;
        let part = depth.div_ceil(depth.div_ceil(PART_DEPTH)).next_multiple_of(STEP);
        (0..depth).step_by(part).map(move |first| first..depth.min(first + part))
    }

    /// Adds the products at the depths in `tail`, which is shorter than a step, to the output one at a time.
    pub(crate) unsafe fn add_one_by_one<V: QuadVector, W: Weights<V, Lane = I::Lane>>(
        self,
        weights: W,
        tail: Range<usize>,
    ) {
        let mut lanes = [0.0f32; STEP];
        let lanes = Matrix::<I::Lane>::new(lanes.as_mut_ptr(), 0);
        // SAFETY: the caller vouches for the operands, and the tail fits the array.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for column in 0..self.columns {
                        weights.copy(column, tail.clone(), lanes);
                        for row in 0..self.rows {
                            let mut sum: V::Single = self.output.load(row, column);
                            for d in tail.clone() {
                                sum = I::Lane::mul_add(self.input.load(row, d), lanes.load(0, d - tail.start), sum);
                            }
                            sum.store(self.output.address(row, column));
                        }
                    }
                },
            );
        }
    }
}
