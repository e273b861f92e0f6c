//! Views a matmul's operands as pairs of bf16, for CPUs that multiply two such numbers in each lane.

use std::ops::Range;

use super::{MAX_READ, Matmul, Part, Weights};
use crate::matrix::{Bf16, F32, Matrix, Pair};
use crate::simd::{MAX_QUADS, PairVector};

impl Matmul<Bf16> {
    /// This matmul with two bf16 inputs in each lane, and so half the depth. An odd depth gives `None`.
    pub(crate) fn in_pairs(self) -> Option<Matmul<Pair>> {
        self.depth.is_multiple_of(2).then(|| Matmul { depth: self.depth / 2, ..self.with_input(self.input.cast()) })
    }
}

/// Weights that are exact in bf16, two to a lane. Their scratch memory must have room for a part of twice the depth.
#[derive(Clone, Copy)]
pub(crate) struct Paired<W>(pub(crate) W);

impl<V: PairVector, W: Weights<V, Lane = F32>> Weights<V> for Paired<W> {
    type Lane = Pair;
    type Column = W::Column;
    const READ: usize = W::READ / 2;
    const STEP_BYTES: usize = 2 * W::STEP_BYTES;

    #[inline(always)]
    fn memory(self) -> Matrix<F32> {
        self.0.memory()
    }

    #[inline(always)]
    fn column(self, index: usize) -> W::Column {
        self.0.column(index)
    }

    #[inline(always)]
    unsafe fn open(self, columns: &[W::Column; MAX_QUADS], depths: Range<usize>, scratch: *mut u8) -> Part {
        // SAFETY: the caller vouches for these pairs.
        unsafe { self.0.open(columns, 2 * depths.start..2 * depths.end, scratch) }
    }

    #[inline(always)]
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ] {
        let reads = MAX_READ / W::READ;
        // SAFETY: a step of pairs is two steps of numbers, for which the caller vouches.
        let mut quads = unsafe { W::read(part, 2 * step + index / reads, index % reads) };
        for pair in 0..Self::READ {
            quads[pair] = quads[2 * pair].narrow_to_bf16(quads[2 * pair + 1]);
        }
        quads
    }

    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<Pair>) {
        let mut number = 0.0f32;
        for (index, d) in (2 * depths.start..2 * depths.end).enumerate() {
            // SAFETY: the caller vouches for both, and each lane of them is two numbers.
            unsafe {
                self.0.copy(column, d..d + 1, Matrix::new(&raw mut number, 0));
                let target = target.cast::<Bf16>().address(0, index);
                target.cast::<u16>().write_unaligned((number.to_bits() >> 16) as u16);
            }
        }
    }
}
