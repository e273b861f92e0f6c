//! The integer product. A block of weights stays in registers while the rows of the input pass by.

use std::marker::PhantomData;
use std::ops::Range;

use dsc_abi::cpu::{DotEncoded, INT8_BLOCK_BYTES, WORKSPACE_BYTES};

use super::weights::{Block, IntegerCodes, Packed, Row};
use crate::decoded::Planes;
use crate::matrix::{F32, Matrix};
use crate::prefetch::{LINE, prefetch_near};
use crate::simd::{BLOCK_WORDS, INPUT_SCALE, INPUT_START, Int8Vector, MAX_LANES, WORD_BYTES};

/// The most rows of one pass. They repay unpacking a block many times over.
const PASS_ROWS: usize = 64;

/// The most columns of one pass, whose sums are kept in the workspace.
const PASS_COLUMNS: usize = 256;

/// Inputs of this size stay in the first-level cache from one strip to the next.
const RESIDENT_BYTES: usize = 16 << 10;

const _: () = assert!(4 * PASS_ROWS * PASS_COLUMNS <= WORKSPACE_BYTES);

pub(super) unsafe extern "C" fn dot<V: Int8Vector, W: IntegerCodes, const GROUP: usize>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory. An interleaved matrix is padded to whole
    // strips, and the rows of any other are read only if they are asked for.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let matrix = Row::from(Planes { codes: dot.codes, scales: dot.scales, row_len: dot.row_len });
        let product = Product::<V, W, GROUP> { dot: &dot, matrix, lane_step: matrix.blocks, types: PhantomData };
        let end = dot.first_row + dot.columns;
        if GROUP > 1 {
            return product.run(dot.first_row - dot.first_row % V::LANES..end);
        }
        let strips_end = end - dot.columns % V::LANES;
        product.run(dot.first_row..strips_end);
        // Each of the last few rows fills a strip by itself, and the next one overwrites its spare lanes.
        (strips_end..end).for_each(|row| Product { lane_step: 0, ..product }.run(row..row + 1));
    }
}

/// Its methods take ranges of the matrix's rows that start with a strip.
struct Product<'a, V, W, const GROUP: usize> {
    dot: &'a DotEncoded,
    matrix: Row,
    /// See [`Packed::load`].
    lane_step: usize,
    types: PhantomData<(V, W)>,
}

/// Some blocks of adjacent strips, against some rows of the input.
struct Sweep {
    /// The row of the matrix that the first strip starts with.
    first: usize,
    blocks: Range<usize>,
    input: *const u8,
    rows: usize,
    /// A row for each strip, with a vector for each row of the input.
    sums: Matrix<F32>,
}

impl<V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'_, V, W, GROUP> {
    const CODEBOOK: [i8; 16] = if let Some(codebook) = W::CODEBOOK { codebook } else { [0; 16] };

    /// Whether a block of two strips is held at once, as the 32 registers of AVX-512 allow.
    /// Each word of input that is loaded then serves both.
    const PAIRS_STRIPS: bool = V::LANES == MAX_LANES;

    unsafe fn run(&self, columns: Range<usize>) {
        let rows = self.dot.rows;
        // SAFETY: the caller vouches for the operands, and the passes divide them between them.
        unsafe {
            if rows == 1 {
                return self.stream(columns);
            }
            let pass_rows = rows.div_ceil(rows.div_ceil(PASS_ROWS));
            for first in columns.clone().step_by(PASS_COLUMNS) {
                for row in (0..rows).step_by(pass_rows) {
                    self.pass(row..rows.min(row + pass_rows), first..columns.end.min(first + PASS_COLUMNS));
                }
            }
        }
    }

    /// One row, with its sums in a register.
    unsafe fn stream(&self, columns: Range<usize>) {
        let (matrix, input, mut ahead) = (self.matrix, self.dot.input, self.ahead(columns.start, 0));
        let lane_step = self.lane_step;
        // SAFETY: the caller vouches for the operands.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(Self::CODEBOOK);
                    for first in columns.step_by(V::LANES) {
                        let (strip, mut sums) = (Packed::<W, GROUP>::row(matrix, first), V::splat(0.0));
                        for block in 0..matrix.blocks {
                            Self::advance(&mut ahead);
                            let weights = [Packed::<W, GROUP>::load(strip, lane_step, block, table)];
                            let input = input.add(block * INT8_BLOCK_BYTES);
                            let scale = weights[0].scales.mul(V::load_word(input.add(INPUT_SCALE)));
                            sums = Self::multiply(&weights, input)[0].mul_add(scale, sums);
                        }
                        self.write(0, first, sums);
                    }
                },
            );
        }
    }

    /// Several rows, a part of the depth at a time.
    unsafe fn pass(&self, rows: Range<usize>, columns: Range<usize>) {
        let (matrix, count, first_column) = (self.matrix, rows.len(), columns.start);
        let (input, workspace) = (self.dot.input.wrapping_add(rows.start * self.dot.input_stride), self.dot.workspace);
        let part = matrix.blocks.div_ceil((matrix.blocks * count * INT8_BLOCK_BYTES).div_ceil(RESIDENT_BYTES));
        // Parts jump about in these columns, so the hints are for the next ones.
        let mut ahead = self.ahead(columns.start, if part < matrix.blocks { columns.len() } else { 0 });
        let sums = Matrix::<F32>::new(workspace, count * V::LANES);
        // SAFETY: the caller vouches for the operands, and the sums of a pass fit the workspace.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let (table, strips) = (V::level_table(Self::CODEBOOK), columns.step_by(V::LANES).enumerate());
                    workspace.write_bytes(0, strips.len() * sums.row_bytes());
                    let paired = if Self::PAIRS_STRIPS { strips.len() / 2 * 2 } else { 0 };
                    for first_block in (0..matrix.blocks).step_by(part) {
                        let blocks = first_block..matrix.blocks.min(first_block + part);
                        let sweep = |index| Sweep {
                            first: first_column + index * V::LANES,
                            blocks: blocks.clone(),
                            input,
                            rows: count,
                            sums: sums.at(index, 0),
                        };
                        for index in (0..paired).step_by(2) {
                            self.sweep::<2>(sweep(index), table, &mut ahead);
                        }
                        for index in paired..strips.len() {
                            self.sweep::<1>(sweep(index), table, &mut ahead);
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

    #[inline(always)]
    unsafe fn sweep<const STRIPS: usize>(
        &self,
        Sweep { first, blocks, input, rows, sums }: Sweep,
        table: V,
        ahead: &mut Row,
    ) {
        let (matrix, lane_step, stride) = (self.matrix, self.lane_step, self.dot.input_stride);
        // SAFETY: the caller vouches for the operands and the sums.
        unsafe {
            for block in blocks {
                let mut weights = [Block { words: [table; BLOCK_WORDS], scales: table }; STRIPS];
                for (strip, weights) in weights.iter_mut().enumerate() {
                    Self::advance(ahead);
                    let strip = Packed::<W, GROUP>::row(matrix, first + strip * V::LANES);
                    *weights = Packed::<W, GROUP>::load(strip, lane_step, block, table);
                }
                let mut input = input.add(block * INT8_BLOCK_BYTES);
                for row in 0..rows {
                    let (products, scale) = (Self::multiply(&weights, input), V::load_word(input.add(INPUT_SCALE)));
                    for strip in 0..STRIPS {
                        let place = sums.address(strip, row * V::LANES);
                        products[strip].mul_add(weights[strip].scales.mul(scale), V::load(place)).store(place);
                    }
                    input = input.wrapping_add(stride);
                }
            }
        }
    }

    /// The exact sums of the products of one block of input with one block of each strip, before any scale.
    #[inline(always)]
    unsafe fn multiply<const STRIPS: usize>(weights: &[Block<V>; STRIPS], input: *const u8) -> [V; STRIPS] {
        // SAFETY: the caller vouches for one block of input.
        unsafe {
            let mut sums = [V::load_word(input.add(INPUT_START)); STRIPS];
            for word in 0..BLOCK_WORDS {
                let inputs = V::load_word(input.add(word * WORD_BYTES));
                for (sum, Block { words, .. }) in sums.iter_mut().zip(weights) {
                    *sum = if W::HAS_NIBBLES {
                        sum.add_levels(words[word], inputs)
                    } else {
                        sum.add_bytes(words[word], inputs)
                    };
                }
            }
            for sum in &mut sums {
                *sum = if W::HAS_NIBBLES { sum.total_of_levels() } else { sum.total_of_bytes() };
            }
            sums
        }
    }

    /// Where the hints start, for loops that start at the matrix's row `first` and jump about in `span` rows.
    fn ahead(&self, first: usize, span: usize) -> Row {
        let span = if GROUP > 1 { span } else { span.max(V::LANES) };
        let (row, blocks) = (Packed::<W, GROUP>::row(self.matrix, first + span), self.dot.prefetch / W::BYTES);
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
        let DotEncoded { output, output_stride, first_row, columns, .. } = *self.dot;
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
