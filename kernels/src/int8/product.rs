//! The entry point of the integer matmul, and its general loop, in which a block of weights stays in registers while it
//! is multiplied with each row of the input.

use std::marker::PhantomData;
use std::ops::Range;

use dsc_abi::cpu::{DotEncoded, WORKSPACE_BYTES};

use super::panels;
use super::weights::{Block, IntegerCodes, Packed, Row};
use crate::decoded::Planes;
use crate::matrix::{F32, Matrix};
use crate::prefetch::{LINE, prefetch_near};
use crate::simd::{BLOCK_WORDS, INPUT_BYTES, INPUT_SCALE, INPUT_START, Int8Vector, MAX_LANES, WORD_BYTES};

/// The most rows of one pass. They repay unpacking a block many times over.
const PASS_ROWS: usize = 64;

/// The most columns of one pass, whose sums are kept in the workspace.
const PASS_COLUMNS: usize = 256;

/// The most bytes of input that stay in the first-level cache from one strip to the next.
const RESIDENT_BYTES: usize = 16 << 10;

const _: () = assert!(4 * PASS_ROWS * PASS_COLUMNS <= WORKSPACE_BYTES);

pub(crate) unsafe extern "C" fn dot<V: Int8Vector, W: IntegerCodes, const GROUP: usize>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory. An interleaved matrix is padded to whole
    // strips, and the rows of any other are read only if they are asked for.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let (product, end) = (Product::<V, W, GROUP>::new(&dot), dot.first_row + dot.columns);
        if GROUP > 1 {
            return product.run(dot.first_row - dot.first_row % V::LANES..end);
        }
        let strips_end = end - dot.columns % V::LANES;
        product.run(dot.first_row..strips_end);
        // Each of the last few rows fills a strip by itself, and the next one overwrites its spare lanes.
        (strips_end..end).for_each(|row| Product { lane_step: 0, ..product }.run(row..row + 1));
    }
}

/// An integer matmul in progress. Its methods take ranges of the matrix's rows that start at the start of a strip.
pub(super) struct Product<'a, V, W, const GROUP: usize> {
    pub dot: &'a DotEncoded,
    pub matrix: Row,
    /// The distance in blocks between the rows of adjacent lanes, as [`Packed::load`] takes it.
    pub lane_step: usize,
    types: PhantomData<(V, W)>,
}

/// The work of one inner loop: some blocks of adjacent strips, multiplied with some rows of the input.
struct Sweep {
    /// The row of the matrix that the first strip starts with.
    first: usize,
    blocks: Range<usize>,
    input: *const u8,
    rows: usize,
    /// The running sums, with a row for each strip and a vector for each row of the input.
    sums: Matrix<F32>,
}

impl<'a, V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'a, V, W, GROUP> {
    pub(super) const CODEBOOK: [i8; 16] = if let Some(codebook) = W::CODEBOOK { codebook } else { [0; 16] };

    /// Whether there are the 32 registers of AVX-512, with which one word of input can serve several strips.
    pub(super) const IS_WIDE: bool = V::LANES == MAX_LANES;

    pub(super) fn new(dot: &'a DotEncoded) -> Self {
        let matrix = Row::from(Planes { codes: dot.codes, scales: dot.scales, row_len: dot.row_len });
        Self { dot, matrix, lane_step: matrix.blocks, types: PhantomData }
    }

    unsafe fn run(&self, mut columns: Range<usize>) {
        let rows = self.dot.rows;
        // SAFETY: the caller vouches for the operands, and the passes divide them between them.
        unsafe {
            if const { GROUP == 1 && W::HAS_NIBBLES && W::SCALE_BYTES == 1 } && self.try_as_stored(columns.clone()) {
                return;
            }
            if rows == 1 {
                return self.by_streams(columns);
            }
            while const { Self::IS_WIDE } && rows >= panels::LEAST_ROWS && Self::strips(&columns) >= panels::STRIPS {
                self.by_panels(columns.start);
                columns.start += panels::STRIPS * V::LANES;
            }
            let pass_rows = rows.div_ceil(rows.div_ceil(PASS_ROWS));
            for first in columns.clone().step_by(PASS_COLUMNS) {
                for row in (0..rows).step_by(pass_rows) {
                    self.pass(row..rows.min(row + pass_rows), first..columns.end.min(first + PASS_COLUMNS));
                }
            }
        }
    }

    pub(super) fn strips(columns: &Range<usize>) -> usize {
        columns.len().div_ceil(V::LANES)
    }

    /// How many blocks ahead each of so many strips is prefetched, when they are read side by side.
    pub(super) fn lead(&self, strips: usize) -> usize {
        let blocks = (self.dot.prefetch / 2).div_ceil(V::LANES * W::BYTES).min(self.matrix.blocks);
        // The rows of a strip that is not interleaved are read all at once, so prefetches have to be a whole strip
        // ahead.
        if GROUP > 1 { blocks } else { blocks + strips * self.matrix.blocks }
    }

    /// Prefetches a block of a strip. An index past the strip's end reaches into the strips after it.
    #[inline(always)]
    pub(super) fn prefetch_block(strip: Row, block: usize) {
        Self::advance(&mut Row {
            codes: strip.codes.wrapping_add(block * V::LANES * W::BYTES),
            scales: strip.scales.wrapping_add(block * V::LANES * W::SCALE_BYTES),
            ..strip
        });
    }

    /// Multiplies several rows, a part of the depth at a time.
    unsafe fn pass(&self, rows: Range<usize>, columns: Range<usize>) {
        let (matrix, count, first_column) = (self.matrix, rows.len(), columns.start);
        let (input, workspace) = (self.dot.input.wrapping_add(rows.start * self.dot.input_stride), self.dot.workspace);
        let part = matrix.blocks.div_ceil((matrix.blocks * count * INPUT_BYTES).div_ceil(RESIDENT_BYTES));
        // These columns are not read in the order of memory, so the next columns are prefetched instead.
        let mut ahead = Packed::<W, GROUP>::row(matrix, columns.end);
        let sums = Matrix::<F32>::new(workspace, count * V::LANES);
        // SAFETY: the caller vouches for the operands, and the sums of a pass fit the workspace.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let (table, strips) = (V::level_table(Self::CODEBOOK), columns.step_by(V::LANES).enumerate());
                    workspace.write_bytes(0, strips.len() * sums.row_bytes());
                    let paired = if Self::IS_WIDE { strips.len() / 2 * 2 } else { 0 };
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
                            self.output().write::<V, W>(rows.start + row, first, sums.load(index, row * V::LANES));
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
        let (is_whole, lead) = (blocks.len() == matrix.blocks, self.lead(STRIPS));
        // SAFETY: the caller vouches for the operands and the sums.
        unsafe {
            for block in blocks {
                // Past the end of a strip, prefetching goes on in the strip that will take its place.
                let has_ended = GROUP > 1 && block + lead >= matrix.blocks;
                let beside = block + lead + if has_ended { (STRIPS - 1) * matrix.blocks } else { 0 };
                let mut weights = [Block { words: [table; BLOCK_WORDS], scales: table }; STRIPS];
                for (strip, weights) in weights.iter_mut().enumerate() {
                    let strip = Packed::<W, GROUP>::row(matrix, first + strip * V::LANES);
                    match is_whole {
                        true => Self::prefetch_block(strip, beside),
                        false => Self::advance(ahead),
                    }
                    *weights = Packed::<W, GROUP>::load(strip, lane_step, block, table);
                }
                let mut input = input.add(block * INPUT_BYTES);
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
    pub(super) unsafe fn multiply<const STRIPS: usize>(weights: &[Block<V>; STRIPS], input: *const u8) -> [V; STRIPS] {
        // SAFETY: the caller vouches for one block of input.
        unsafe {
            let mut sums = [V::load_word(input.add(INPUT_START)); STRIPS];
            for word in 0..BLOCK_WORDS {
                let inputs = V::load_word(input.add(word * WORD_BYTES));
                for (sum, Block { words, .. }) in sums.iter_mut().zip(weights) {
                    *sum = Self::add_word(*sum, words[word], inputs);
                }
            }
            for sum in &mut sums {
                *sum = Self::total(*sum);
            }
            sums
        }
    }

    #[inline(always)]
    pub(super) fn add_word(sum: V, weights: V, inputs: V) -> V {
        if W::HAS_NIBBLES { sum.add_levels(weights, inputs) } else { sum.add_bytes(weights, inputs) }
    }

    #[inline(always)]
    pub(super) fn total(sum: V) -> V {
        if W::HAS_NIBBLES { sum.total_of_levels() } else { sum.total_of_bytes() }
    }

    /// Prefetches as much memory as one block of a strip takes, and moves past it.
    #[inline(always)]
    fn advance(ahead: &mut Row) {
        for line in 0..V::LANES * W::BYTES / LINE {
            prefetch_near(ahead.codes.wrapping_add(line * LINE));
        }
        prefetch_near(ahead.scales);
        ahead.codes = ahead.codes.wrapping_add(V::LANES * W::BYTES);
        ahead.scales = ahead.scales.wrapping_add(V::LANES * W::SCALE_BYTES);
    }

    #[inline(always)]
    pub(super) fn output(&self) -> Output {
        let DotEncoded { output, output_stride, first_row, columns, .. } = *self.dot;
        Output { numbers: Matrix::new(output, output_stride), start: first_row, end: first_row + columns }
    }
}

/// The place of the results for the matrix's rows from `start` to `end`.
#[derive(Clone, Copy)]
pub(super) struct Output {
    numbers: Matrix<F32>,
    start: usize,
    end: usize,
}

impl Output {
    /// Writes the sums of the strip that starts at `first`, except for any outside the range.
    #[inline(always)]
    pub(super) unsafe fn write<V: Int8Vector, W: IntegerCodes>(self, row: usize, first: usize, sums: V) {
        // SAFETY: the caller vouches for the row, and only wanted columns are written.
        unsafe {
            let sums = sums.mul(V::splat(W::FACTOR));
            if self.start <= first && first + V::LANES <= self.end {
                return sums.store(self.numbers.address(row, first - self.start));
            }
            let mut lanes = [0.0f32; MAX_LANES];
            sums.store(lanes.as_mut_ptr().cast());
            for column in first.max(self.start)..self.end.min(first + V::LANES) {
                self.numbers.set(row, column - self.start, lanes[column - first]);
            }
        }
    }
}
