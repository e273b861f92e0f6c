//! Decodes FP8 and FP4 numbers to f32 in memory, in the order that they are stored in.

use std::ops::Range;

use dsc_abi::cpu::Packed;
use dsc_abi::encoding::Code;

use super::stored::{Scales, Stored};
use super::{CodeKind, ScaleKind};
use crate::matrix::{F32, Matrix};
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES, E8M0_VALUES};
use crate::simd::CodeVector;

pub(super) unsafe extern "C" fn unpack<V: CodeVector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `Packed` that describes its memory.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                let Packed { numbers, codes, scales, len, block } = arguments.cast::<Packed>().read_unaligned();
                let row = Row { codes, scales: Scales::new(scales, S::SCALE, &E8M0_VALUES), block };
                row.decode::<V, C>(0..len, Matrix::new(numbers, 0));
            },
        );
    }
}

/// Decodes a part of the weights, which must lie within them, to the start of `target`.
pub(super) unsafe fn decode<V: CodeVector, C: CodeKind>(
    weights: &Stored,
    rows: Range<usize>,
    columns: Range<usize>,
    target: Matrix<F32>,
) {
    let columns = weights.first_column + columns.start..weights.first_column + columns.end;
    // SAFETY: the caller vouches for the part and the target.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                for (index, row) in rows.enumerate() {
                    let (codes, scales) = (weights.codes(row), weights.scales(row));
                    let row = Row { codes, scales, block: weights.block_columns };
                    row.decode::<V, C>(columns.clone(), target.at(index, 0));
                }
            },
        );
    }
}

/// A row of codes, with a scale for each `block` of them. `block` is even.
#[derive(Clone, Copy)]
struct Row {
    codes: *const u8,
    scales: Scales,
    block: usize,
}

impl Row {
    #[inline(always)]
    unsafe fn decode<V: CodeVector, C: CodeKind>(self, range: Range<usize>, target: Matrix<F32>) {
        // SAFETY: the caller vouches for the range and the target, and the two steps divide them between them.
        unsafe {
            let done = match self.block {
                16 => self.whole_blocks::<V, C, 16>(range.clone(), target),
                32 => self.whole_blocks::<V, C, 32>(range.clone(), target),
                _ => 0,
            };
            if done < range.len() {
                self.any_part::<V, C>(range.start + done..range.end, target.at(0, done));
            }
        }
    }

    /// Decodes the whole blocks that `range` starts with, and returns how many numbers that is. The usual blocks are
    /// too short for a loop of their own.
    #[inline(always)]
    unsafe fn whole_blocks<V: CodeVector, C: CodeKind, const BLOCK: usize>(
        self,
        range: Range<usize>,
        target: Matrix<F32>,
    ) -> usize {
        let blocks = if range.start.is_multiple_of(BLOCK) { range.len() / BLOCK } else { 0 };
        let codes = self.codes.wrapping_add(C::CODE.bytes(range.start));
        for block in 0..blocks {
            // SAFETY: the block lies within the range.
            unsafe {
                let scale = V::splat(self.scales.get(range.start / BLOCK + block));
                for step in 0..BLOCK / V::LANES {
                    let offset = block * C::CODE.bytes(BLOCK) + step * C::CODE.bytes(V::LANES);
                    let numbers = load::<V, C>(codes.add(offset)).mul(scale);
                    numbers.store(target.address(0, block * BLOCK + step * V::LANES));
                }
            }
        }
        blocks * BLOCK
    }

    #[inline(always)]
    unsafe fn any_part<V: CodeVector, C: CodeKind>(self, range: Range<usize>, target: Matrix<F32>) {
        let (mut index, mut block) = (range.start, range.start / self.block);
        while index < range.end {
            // SAFETY: nothing past the end of the block or of the range is touched.
            unsafe {
                let (scale, end) = (self.scales.get(block), range.end.min((block + 1) * self.block));
                while index < end {
                    let target = target.at(0, index - range.start);
                    if index.is_multiple_of(2) && index + V::LANES <= end {
                        let numbers = load::<V, C>(self.codes.add(C::CODE.bytes(index))).mul(V::splat(scale));
                        numbers.store(target.address(0, 0));
                        index += V::LANES;
                    } else {
                        target.set(0, 0, get::<C>(self.codes, index) * scale);
                        index += 1;
                    }
                }
            }
            block += 1;
        }
    }
}

#[inline(always)]
unsafe fn load<V: CodeVector, C: CodeKind>(codes: *const u8) -> V {
    // SAFETY: the caller vouches for the pointer.
    unsafe {
        match C::CODE {
            Code::E4M3 => V::load_e4m3(codes),
            Code::E2M1 => V::load_e2m1(codes),
        }
    }
}

#[inline(always)]
unsafe fn get<C: CodeKind>(codes: *const u8, index: usize) -> f32 {
    // SAFETY: the caller vouches for the index.
    unsafe {
        match C::CODE {
            Code::E4M3 => E4M3_VALUES[usize::from(codes.add(index).read())],
            Code::E2M1 => E2M1_VALUES[usize::from(codes.add(index / 2).read() >> (index % 2 * 4) & 0xf)],
        }
    }
}
