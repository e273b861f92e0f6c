//! The integer matmul for many rows, on CPUs with 32 wide registers. Some blocks of four strips are unpacked into the
//! workspace, as a *panel*, and the sums of a few rows stay in registers while they are multiplied with it.

use std::ops::Range;

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::product::Product;
use super::weights::{Block, IntegerCodes, Packed};
use crate::matrix::{F32, Matrix};
use crate::prefetch::Prefetcher;
use crate::simd::{BLOCK_WORDS, INPUT_BYTES, INPUT_SCALE, INPUT_START, Int8Vector, MAX_LANES, WORD_BYTES};

/// The number of strips in a panel. A broadcast word of input costs more to load than a vector of weights, so a
/// register tile is wide.
pub(super) const STRIPS: usize = 4;

/// The fewest rows that repay writing a panel.
pub(super) const LEAST_ROWS: usize = 16;

/// The rows of a register tile. A sum takes two registers: one for the current block, in integers, and one for the
/// blocks before it.
const TILE_ROWS: usize = 3;

/// The vectors of one block of a panel: each word of every strip, and then their scales.
const BLOCK_VECTORS: usize = (BLOCK_WORDS + 1) * STRIPS;

/// The most blocks of a panel, at which it takes 36 KiB and so fits a first-level cache of 48 KiB.
const PANEL_BLOCKS: usize = 16;

/// The blocks between two ticks of the prefetchers.
const TICK_BLOCKS: usize = 2;

/// The offset in the workspace of a pass's sums, which follow the panel.
const SUMS_OFFSET: usize = size_of::<f32>() * MAX_LANES * BLOCK_VECTORS * PANEL_BLOCKS;
const PASS_ROWS: usize = 512;

const _: () = assert!(SUMS_OFFSET + size_of::<f32>() * MAX_LANES * STRIPS * PASS_ROWS <= WORKSPACE_BYTES);

impl<V: Int8Vector, W: IntegerCodes, const GROUP: usize> Product<'_, V, W, GROUP> {
    /// Multiplies with the [`STRIPS`] that start at the matrix's row `first`. The input has at least [`LEAST_ROWS`].
    pub(super) unsafe fn by_panels(&self, first: usize) {
        let (rows, blocks) = (self.dot.rows, self.matrix.blocks);
        let part = blocks.div_ceil(blocks.div_ceil(PANEL_BLOCKS));
        let passes = rows.div_ceil(PASS_ROWS);
        for pass in 0..passes {
            let rows = pass * rows / passes..(pass + 1) * rows / passes;
            let ticks = rows.len().div_ceil(TILE_ROWS) * blocks.div_ceil(TICK_BLOCKS);
            let mut ahead = self.next_strips(first + STRIPS * V::LANES, ticks);
            for first_block in (0..blocks).step_by(part) {
                let blocks = first_block..blocks.min(first_block + part);
                // SAFETY: the caller vouches for the operands, and a panel and the sums of a pass fit the workspace.
                unsafe {
                    self.fill(first, blocks.clone());
                    // A last tile of one row would be bound by the latency of its sums, so it takes a row from the tile
                    // before.
                    let split = rows.end - [0, 4, 2][rows.len() % TILE_ROWS];
                    self.tiles::<TILE_ROWS>(first, rows.start..split, blocks.clone(), &mut ahead);
                    self.tiles::<2>(first, split..rows.end, blocks, &mut ahead);
                }
            }
        }
    }

    /// Prefetchers for the codes and the scales of the strips that start at `first`, which take about so many `ticks`.
    fn next_strips(&self, first: usize, ticks: usize) -> [Prefetcher; 2] {
        let (next, blocks) = (Packed::<W, GROUP>::row(self.matrix, first), STRIPS * V::LANES * self.matrix.blocks);
        [(next.codes, W::BYTES), (next.scales, W::SCALE_BYTES)].map(|(start, bytes)| {
            Prefetcher::new(Matrix::<F32>::new(start, 0), 1, blocks * bytes / size_of::<f32>(), ticks)
        })
    }

    /// The panel, as a matrix with a row for each block.
    fn panel(&self) -> Matrix<F32> {
        Matrix::new(self.dot.workspace, BLOCK_VECTORS * V::LANES)
    }

    unsafe fn fill(&self, first: usize, blocks: Range<usize>) {
        let (matrix, lane_step, panel) = (self.matrix, self.lane_step, self.panel());
        // SAFETY: the caller vouches for these blocks, and for the room.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let table = V::level_table(Self::CODEBOOK);
                    for index in 0..STRIPS {
                        let strip = Packed::<W, GROUP>::row(matrix, first + index * V::LANES);
                        for block in blocks.clone() {
                            let Block { words, scales } = Packed::<W, GROUP>::load(strip, lane_step, block, table);
                            let target = panel.at(block - blocks.start, index * V::LANES);
                            for (word, vector) in words.into_iter().enumerate() {
                                vector.store(target.address(0, word * STRIPS * V::LANES));
                            }
                            scales.store(target.address(0, BLOCK_WORDS * STRIPS * V::LANES));
                        }
                    }
                },
            );
        }
    }

    /// Multiplies the panel, which holds `blocks`, with `rows`, which are whole register tiles.
    #[inline(always)]
    unsafe fn tiles<const ROWS: usize>(
        &self,
        first: usize,
        rows: Range<usize>,
        blocks: Range<usize>,
        ahead: &mut [Prefetcher; 2],
    ) {
        let kept = Matrix::<F32>::new(self.dot.workspace.wrapping_add(SUMS_OFFSET), STRIPS * V::LANES);
        let (input, output) = (Matrix::<F32>::with_row_bytes(self.dot.input, self.dot.input_stride), self.output());
        let (panel, is_last) = (self.panel(), blocks.end == self.matrix.blocks);
        // SAFETY: the caller vouches for the rows, the panel and the sums that earlier panels have kept.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for first_row in rows.step_by(ROWS) {
                        let kept = |row: usize| kept.at((first_row + row) % PASS_ROWS, 0);
                        let mut sums = [[V::splat(0.0); STRIPS]; ROWS];
                        for (row, sums) in sums.iter_mut().enumerate().filter(|_| blocks.start > 0) {
                            *sums = load_strips(kept(row));
                        }
                        let input = std::array::from_fn(|row| input.at(first_row + row, 0));
                        for (index, block) in blocks.clone().enumerate() {
                            if block.is_multiple_of(TICK_BLOCKS) {
                                ahead.iter_mut().for_each(Prefetcher::tick);
                            }
                            Self::add_block(&mut sums, &input, block * INPUT_BYTES, panel.at(index, 0));
                        }
                        unrolled!(for row in 0..(ROWS) {
                            unrolled!(for strip in 0..(STRIPS) {
                                match is_last {
                                    true => output.write::<V, W>(
                                        first_row + row,
                                        first + strip * V::LANES,
                                        sums[row][strip],
                                    ),
                                    false => sums[row][strip].store(kept(row).address(0, strip * V::LANES)),
                                }
                            });
                        });
                    }
                },
            );
        }
    }

    /// Adds the products of the block that is `offset` bytes into each row with the first block of `panel`.
    #[inline(always)]
    unsafe fn add_block<const ROWS: usize>(
        sums: &mut [[V; STRIPS]; ROWS],
        input: &[Matrix<F32>; ROWS],
        offset: usize,
        panel: Matrix<F32>,
    ) {
        // SAFETY: the caller vouches for both.
        unsafe {
            let mut products = [[V::splat(0.0); STRIPS]; ROWS];
            for (products, input) in products.iter_mut().zip(input) {
                *products = [V::load_word(input.address(0, 0).add(offset + INPUT_START)); STRIPS];
            }
            for word in 0..BLOCK_WORDS {
                let weights = load_strips(panel.at(0, word * STRIPS * V::LANES));
                for (products, input) in products.iter_mut().zip(input) {
                    let inputs = V::load_word(input.address(0, 0).add(offset + word * WORD_BYTES));
                    for (product, weights) in products.iter_mut().zip(weights) {
                        *product = Self::add_word(*product, weights, inputs);
                    }
                }
            }
            let scales = load_strips::<V>(panel.at(0, BLOCK_WORDS * STRIPS * V::LANES));
            for ((sums, products), input) in sums.iter_mut().zip(products).zip(input) {
                let scale = V::load_word(input.address(0, 0).add(offset + INPUT_SCALE));
                for strip in 0..STRIPS {
                    sums[strip] = Self::total(products[strip]).mul_add(scales[strip].mul(scale), sums[strip]);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn load_strips<V: Int8Vector>(row: Matrix<F32>) -> [V; STRIPS] {
    // SAFETY: the caller vouches for a vector of each strip.
    unsafe { [row.load(0, 0), row.load(0, V::LANES), row.load(0, 2 * V::LANES), row.load(0, 3 * V::LANES)] }
}
