//! The integer product. A block of weights stays in registers while the rows of the input pass by.

use std::marker::PhantomData;
use std::ops::Range;

use super::weights::{Block, Blocks, Row};
use crate::abi::{BLOCK, DotBlocks, INPUT_BLOCK_BYTES, WORD_BYTES, WORKSPACE_BYTES};
use crate::primitives::matrix::{F32, Matrix};
use crate::primitives::prefetch::{LINE, prefetch_near};
use crate::primitives::simd::{ByteVector, INPUT_SCALE, INPUT_START, MAX_LANES};

/// The most rows of one pass. They repay unpacking a block many times over.
const PASS_ROWS: usize = 64;

/// The most columns of one pass, whose sums are kept in the workspace.
const PASS_COLUMNS: usize = 256;

/// Inputs of this size stay in the first-level cache from one strip to the next.
const RESIDENT_BYTES: usize = 16 << 10;

const _: () = assert!(4 * PASS_ROWS * PASS_COLUMNS <= WORKSPACE_BYTES);

pub(super) unsafe extern "C" fn dot<V: ByteVector, W: Blocks>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotBlocks` that describes its memory, and the passes divide it between them.
    unsafe {
        let dot = arguments.cast::<DotBlocks>().read_unaligned();
        let (start, end) = (dot.first_row - dot.first_row % V::LANES, dot.first_row + dot.columns);
        let product = Product::<V, W> {
            matrix: Row { codes: dot.codes, scales: dot.scales, blocks: dot.depth.div_ceil(BLOCK) },
            dot: &dot,
            types: PhantomData,
        };
        if dot.rows == 1 {
            return product.stream(start..end);
        }
        let pass_rows = dot.rows.div_ceil(dot.rows.div_ceil(PASS_ROWS));
        for first in (start..end).step_by(PASS_COLUMNS) {
            for row in (0..dot.rows).step_by(pass_rows) {
                product.pass(row..dot.rows.min(row + pass_rows), first..end.min(first + PASS_COLUMNS));
            }
        }
    }
}

/// Its methods take ranges of the matrix's rows that start with a strip.
struct Product<'a, V, W> {
    dot: &'a DotBlocks,
    matrix: Row,
    types: PhantomData<(V, W)>,
}

impl<V: ByteVector, W: Blocks> Product<'_, V, W> {
    /// One row, with its sums in a register.
    unsafe fn stream(&self, columns: Range<usize>) {
        let (matrix, input, mut ahead) = (self.matrix, self.dot.input, self.ahead(columns.start, 0));
        // SAFETY: the caller vouches for the operands.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(W::LEVELS);
                    for first in columns.step_by(V::LANES) {
                        let (strip, mut sums) = (W::row(matrix, first), V::splat(0.0));
                        for block in 0..matrix.blocks {
                            Self::advance(&mut ahead);
                            sums = Self::add(&W::load(strip, block, table), input.add(block * INPUT_BLOCK_BYTES), sums);
                        }
                        self.write(0, first, sums);
                    }
                },
            );
        }
    }

    /// Several rows, a part of the depth at a time.
    unsafe fn pass(&self, rows: Range<usize>, columns: Range<usize>) {
        let (matrix, count, stride) = (self.matrix, rows.len(), self.dot.input_stride);
        let (input, workspace) = (self.dot.input.wrapping_add(rows.start * stride), self.dot.workspace);
        let part = matrix.blocks.div_ceil((matrix.blocks * count * INPUT_BLOCK_BYTES).div_ceil(RESIDENT_BYTES));
        // Parts jump about in these columns, so the hints are for the next ones.
        let mut ahead = self.ahead(columns.start, if part < matrix.blocks { columns.len() } else { 0 });
        let sums = Matrix::<F32>::new(workspace, count * V::LANES);
        // SAFETY: the caller vouches for the operands, and the sums of a pass fit the workspace.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let (table, strips) = (V::level_table(W::LEVELS), columns.step_by(V::LANES).enumerate());
                    workspace.write_bytes(0, strips.len() * sums.row_bytes());
                    for first_block in (0..matrix.blocks).step_by(part) {
                        for (index, first) in strips.clone() {
                            let (strip, sums) = (W::row(matrix, first), sums.at(index, 0));
                            for block in first_block..matrix.blocks.min(first_block + part) {
                                Self::advance(&mut ahead);
                                let (weights, mut input) =
                                    (W::load(strip, block, table), input.add(block * INPUT_BLOCK_BYTES));
                                for row in 0..count {
                                    let place = sums.address(0, row * V::LANES);
                                    Self::add(&weights, input, V::load(place)).store(place);
                                    input = input.wrapping_add(stride);
                                }
                            }
                        }
                    }
                    for (index, first) in strips {
                        for row in 0..count {
                            self.write(rows.start + row, first, sums.load(index, row * V::LANES));
                        }
                    }
                },
            );
        }
    }

    /// `sums` plus the products of one block.
    #[inline(always)]
    unsafe fn add(weights: &Block<V>, input: *const u8, sums: V) -> V {
        // SAFETY: the caller vouches for one block of input.
        unsafe {
            let mut exact = V::load_word(input.add(INPUT_START));
            for (word, &weights) in weights.words.iter().enumerate() {
                let inputs = V::load_word(input.add(word * WORD_BYTES));
                exact =
                    if W::HAS_NIBBLES { exact.add_levels(weights, inputs) } else { exact.add_bytes(weights, inputs) };
            }
            let total = if W::HAS_NIBBLES { exact.total_of_levels() } else { exact.total_of_bytes() };
            total.mul_add(weights.scales.mul(V::load_word(input.add(INPUT_SCALE))), sums)
        }
    }

    /// Where the hints start, for loops that start at the matrix's row `first` and jump about in `span` rows.
    fn ahead(&self, first: usize, span: usize) -> Row {
        let span = if W::IS_INTERLEAVED { span } else { span.max(V::LANES) };
        let (row, blocks) = (W::row(self.matrix, first + span), self.dot.prefetch / W::BYTES);
        Row {
            codes: row.codes.wrapping_add(blocks * W::BYTES),
            scales: row.scales.wrapping_add(blocks * W::SCALE_BYTES),
            ..row
        }
    }

    /// The hints run straight through memory, at the pace that blocks are used.
    #[inline(always)]
    fn advance(ahead: &mut Row) {
        for line in 0..V::LANES * W::BYTES / LINE {
            prefetch_near(ahead.codes.wrapping_add(line * LINE));
        }
        prefetch_near(ahead.scales);
        ahead.codes = ahead.codes.wrapping_add(V::LANES * W::BYTES);
        ahead.scales = ahead.scales.wrapping_add(V::LANES * W::SCALE_BYTES);
    }

    /// Writes those sums of the strip that starts at `first` which are asked for.
    #[inline(always)]
    unsafe fn write(&self, row: usize, first: usize, sums: V) {
        let DotBlocks { output, output_stride, first_row, columns, .. } = *self.dot;
        let (output, wanted) = (Matrix::<F32>::new(output, output_stride), first_row..first_row + columns);
        // SAFETY: the caller vouches for the row, and only wanted columns are written.
        unsafe {
            let sums = sums.mul(V::splat(W::FACTOR));
            if wanted.start <= first && first + V::LANES <= wanted.end {
                return sums.store(output.address(row, first - first_row));
            }
            let mut lanes = [0.0f32; MAX_LANES];
            sums.store(lanes.as_mut_ptr().cast());
            for column in first.max(wanted.start)..wanted.end.min(first + V::LANES) {
                output.set(row, column - first_row, lanes[column - first]);
            }
        }
    }
}
