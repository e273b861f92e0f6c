//! Quantised matrices as f32: for looking rows up, and for products whose inputs are not to be rounded.

use std::marker::PhantomData;

use half::bf16;

use super::weights::{Blocks, Row, WORD_STEP};
use crate::abi::{BLOCK, DotBlocks, GROUP_ROWS, UnpackRow, WORD_BYTES};
use crate::primitives::matrix::{F32, Format, Matrix};
use crate::primitives::panels::{Panel, PanelProduct, Source};
use crate::primitives::prefetch::Prefetcher;
use crate::primitives::simd::Vector;

pub(super) unsafe extern "C" fn unpack_row<W: Blocks>(arguments: *const u8) {
    // SAFETY: the caller passes an `UnpackRow` that describes its memory.
    unsafe {
        let UnpackRow { codes, scales, row, len, numbers } = arguments.cast::<UnpackRow>().read_unaligned();
        let row = W::row(Row { codes, scales, blocks: len.div_ceil(BLOCK) }, row);
        decode::<W>(row, 0, len, Matrix::new(numbers, 1));
    }
}

pub(super) unsafe extern "C" fn dot<V: Vector, I: Format<Lane = F32>, W: Blocks>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotBlocks` that describes its memory.
    unsafe {
        let dot = arguments.cast::<DotBlocks>().read_unaligned();
        let DotBlocks { codes, scales, first_row, rows, columns, depth, workspace, .. } = dot;
        let matrix = Row { codes, scales, blocks: depth.div_ceil(BLOCK) };
        let (input, output) =
            (Matrix::<I>::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
        let weights = Decoded::<W> { matrix, first_row, format: PhantomData };
        PanelProduct { input, output, rows, columns, depth, workspace }.run::<V>(&weights);
    }
}

struct Decoded<W> {
    matrix: Row,
    first_row: usize,
    format: PhantomData<W>,
}

impl<V: Vector, W: Blocks> Source<V, F32> for Decoded<W> {
    /// Decoding is slow enough for the hardware to keep ahead of it.
    fn prefetcher(&self, _: Panel, turns: usize) -> Prefetcher {
        Prefetcher::over_bytes(self.matrix.codes, 0, 0, 0, turns)
    }

    unsafe fn fill(&self, panel: Panel, target: Matrix<F32>, _: &mut Prefetcher) {
        for column in 0..panel.columns {
            let row = W::row(self.matrix, self.first_row + panel.column + column);
            // SAFETY: the caller vouches for the panel and the target.
            unsafe { decode::<W>(row, panel.first, panel.depth, target.at(0, column)) };
        }
    }
}

/// Writes `len` numbers of `row`, from `first` on, down the first column of `target`.
unsafe fn decode<W: Blocks>(row: Row, first: usize, len: usize, target: Matrix<F32>) {
    for block in first / BLOCK..(first + len).div_ceil(BLOCK) {
        // SAFETY: the caller vouches for these numbers of the row, and for the target.
        unsafe {
            let scale = row.scales.cast::<bf16>().add(block * GROUP_ROWS).read_unaligned().to_f32();
            for index in first.max(block * BLOCK)..(first + len).min((block + 1) * BLOCK) {
                let byte = index * W::BYTES / BLOCK;
                let byte = row.codes.add(byte / WORD_BYTES * WORD_STEP + byte % WORD_BYTES).read();
                let nibble = usize::from(byte >> (index % 2 * 4) & 0xf);
                let code = if W::HAS_NIBBLES { W::LEVELS[nibble] } else { byte.cast_signed() };
                target.set(index - first, 0, f32::from(code) * scale);
            }
        }
    }
}
