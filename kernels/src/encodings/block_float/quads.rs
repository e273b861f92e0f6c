//! FP8 and FP4 weights as a float matmul reads them: decoded in registers, with a quad for each column.

use std::marker::PhantomData;
use std::ops::Range;

use dsc_abi::encoding::{Code, Scale};

use super::CodeKind;
use super::decode::decode;
use super::stored::{Scales, Stored};
use crate::matmul::{MAX_READ, Part, STEP, Weights};
use crate::matrix::{F32, Matrix};
use crate::simd::{CodeVector, MAX_QUADS, QUAD_BYTES};

/// Weights whose blocks are aligned with a matmul's steps, so that each step has one scale. The scale is applied only
/// if they are `SCALED`.
#[derive(Clone, Copy)]
pub(super) struct Aligned<C, const SCALED: bool = true> {
    stored: Stored,
    /// The base-2 logarithm of the number of codes in a block.
    block_shift: u32,
    code: PhantomData<C>,
}

impl<C, const SCALED: bool> Aligned<C, SCALED> {
    pub(super) fn new(stored: Stored) -> Option<Self> {
        let Stored { block_columns, first_column, .. } = stored;
        let is_aligned = block_columns.is_power_of_two() && block_columns >= STEP && first_column.is_multiple_of(STEP);
        is_aligned.then(|| Self { stored, block_shift: block_columns.ilog2(), code: PhantomData })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Column {
    codes: *const u8,
    scales: *const u8,
}

impl<V: CodeVector, C: CodeKind, const SCALED: bool> Weights<V> for Aligned<C, SCALED> {
    type Lane = F32;
    type Column = Column;
    const READ: usize = MAX_READ * QUAD_BYTES / C::CODE.bytes(STEP);
    const STEP_BYTES: usize = C::CODE.bytes(STEP);

    #[inline(always)]
    fn memory(self) -> Matrix<F32> {
        self.stored.memory()
    }

    #[inline(always)]
    fn column(self, index: usize) -> Column {
        Column { codes: self.stored.address(index, 0), scales: self.stored.scales(index).start }
    }

    /// Writes a vector of scales for each step to the scratch memory.
    #[inline(always)]
    unsafe fn open(self, columns: &[Column; MAX_QUADS], depths: Range<usize>, scratch: *mut u8) -> Part {
        let Stored { first_column, first_scales, scale, block_columns, .. } = self.stored;
        let (mut d, end) = (first_column + depths.start, first_column + depths.end);
        let (mut target, mut stored) = (Matrix::<F32>::new(scratch, V::LANES), [0.0; MAX_QUADS]);
        // SAFETY: the caller vouches for these depths, whose scales these are, and for the scratch memory.
        unsafe {
            while SCALED && scale == Scale::E8M0 && block_columns == STEP && d + 4 * STEP <= end {
                for (four, column) in stored[..V::QUADS].iter_mut().zip(columns) {
                    *four = column.scales.add(d / STEP).cast::<f32>().read_unaligned();
                }
                for powers in V::fill_quads(stored).bytes_to_exponents() {
                    // The byte for NaN gives infinity, which this turns into NaN.
                    powers.mul_add(V::splat(0.0), powers).store(target.address(0, 0));
                    (d, target) = (d + STEP, target.at(1, 0));
                }
            }
            while SCALED && d < end {
                let block = d >> self.block_shift;
                for (scale, column) in stored[..V::QUADS].iter_mut().zip(columns) {
                    *scale = Scales { start: column.scales, ..first_scales }.get(block);
                }
                while d < end.min((block + 1) << self.block_shift) {
                    V::fill_quads(stored).store(target.address(0, 0));
                    (d, target) = (d + STEP, target.at(1, 0));
                }
            }
        }
        Part { sources: columns.map(|column| column.codes.wrapping_add(C::CODE.bytes(depths.start))), scratch }
    }

    #[inline(always)]
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ] {
        // SAFETY: the caller vouches for the step.
        unsafe {
            let codes: V = part.load(step * C::CODE.bytes(STEP) + index * QUAD_BYTES);
            let scales = if SCALED { Matrix::<F32>::new(part.scratch, V::LANES).load(step, 0) } else { V::splat(1.0) };
            let mut halves = [codes; MAX_READ / 2];
            match C::CODE {
                Code::E4M3 => [halves[0], halves[1]] = codes.e4m3_to_bf16(),
                Code::E2M1 => halves = codes.e2m1_to_bf16(),
            }
            let mut quads = [codes; MAX_READ];
            for (quads, halves) in quads.as_chunks_mut().0.iter_mut().zip(halves) {
                let [first, last] = halves.widen_bf16();
                *quads = [first.mul(scales), last.mul(scales)];
            }
            quads
        }
    }

    #[inline(always)]
    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<F32>) {
        // SAFETY: the caller vouches for both.
        unsafe { decode::<V, C>(&self.stored, column..column + 1, depths, target) }
    }
}
