//! The integer matmul on AMX, for at least a tile of rows.
//!
//! Tiles give the exact sums of one block at a time. Vectors then scale and add them just as [`crate::int8`] does, so
//! the bits are the same. Rows and columns that are too few for tiles are left to that module's vector loops.

use std::ops::Range;

use dsc_abi::cpu::{DotEncoded, WORKSPACE_BYTES};

use super::weights::{Block, IntegerCodes, Packed, Row};
use crate::amx::{SIDE, Shape, Tiles};
use crate::decoded::Planes;
use crate::matrix::{F32, Matrix};
use crate::prefetch::Prefetcher;
use crate::simd::{BLOCK_WORDS, INPUT_BYTES, INPUT_SCALE, Int8Vector, Int16Vector};

/// The columns of a panel: four tiles.
const COLUMNS: usize = 4 * SIDE;

/// The rows that a block takes in a panel: one for each word, and then its scales.
const BLOCK_ROWS: usize = BLOCK_WORDS + 1;

/// The most blocks of a panel. With the exact sums and a tile's inputs, it fits the first-level cache.
const PANEL_BLOCKS: usize = 12;

/// The most rows of one pass, whose sums are kept in the workspace.
const PASS_ROWS: usize = 512;

/// A vector whose integer weights can be converted for AMX's tiles.
pub(crate) trait TileVector: Int8Vector + Int16Vector {
    /// Converts bytes or levels from the form in which this vector holds them to plain signed bytes.
    fn signed(self) -> Self;
}

pub(crate) unsafe extern "C" fn dot<V: TileVector, T: Tiles, W: IntegerCodes, const GROUP: usize>(
    arguments: *const u8,
) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, whose columns the two ways divide.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let suits_tiles = dot.rows >= SIDE && dot.first_row.is_multiple_of(GROUP);
        let tiled = if suits_tiles { dot.columns - dot.columns % COLUMNS } else { 0 };
        if tiled > 0 {
            let (left, right) = (Shape { rows: SIDE, lanes: BLOCK_WORDS }, Shape { rows: BLOCK_WORDS, lanes: SIDE });
            let mut tiles =
                T::configure([Shape::FULL, Shape::FULL, Shape::FULL, Shape::FULL, left, left, right, right]);
            let passes = dot.rows.div_ceil(PASS_ROWS);
            for column in (0..tiled).step_by(COLUMNS) {
                for pass in 0..passes {
                    let rows = pass * dot.rows / passes..(pass + 1) * dot.rows / passes;
                    Pass::new(&dot, rows, column).run::<V, T, W, GROUP>(&mut tiles);
                }
            }
        }
        if tiled < dot.columns {
            let (first_row, output, columns) = (dot.first_row + tiled, dot.output.add(tiled), dot.columns - tiled);
            super::product::dot::<V, W, GROUP>(
                std::ptr::from_ref(&DotEncoded { first_row, output, columns, ..dot }).cast(),
            );
        }
    }
}

/// The product of at least a tile of rows with [`COLUMNS`].
#[derive(Clone, Copy)]
struct Pass {
    input: Matrix<F32>,
    rows: usize,
    matrix: Row,
    /// The row of the matrix that gives the first column.
    first: usize,
    output: Matrix<F32>,
    panel: Matrix<F32>,
    /// The exact sums of two blocks. Tiles fill one while vectors scale the other.
    exact: Matrix<F32>,
    sums: Matrix<F32>,
}

impl Pass {
    fn new(dot: &DotEncoded, rows: Range<usize>, column: usize) -> Self {
        const { assert!(4 * COLUMNS * (PANEL_BLOCKS * BLOCK_ROWS + 2 * SIDE + PASS_ROWS) <= WORKSPACE_BYTES) };
        let panel = Matrix::new(dot.workspace, COLUMNS);
        let exact = panel.at(PANEL_BLOCKS * BLOCK_ROWS, 0);
        Self {
            input: Matrix::with_row_bytes(dot.input, dot.input_stride).at(rows.start, 0),
            rows: rows.len(),
            matrix: Row::from(Planes { codes: dot.codes, scales: dot.scales, row_len: dot.row_len }),
            first: dot.first_row + column,
            output: Matrix::new(dot.output, dot.output_stride).at(rows.start, column),
            panel,
            exact,
            sums: exact.at(2 * SIDE, 0),
        }
    }

    unsafe fn run<V: TileVector, T: Tiles, W: IntegerCodes, const GROUP: usize>(self, tiles: &mut T) {
        let (next, blocks) = (Packed::<W, GROUP>::row(self.matrix, self.first + COLUMNS), self.matrix.blocks);
        let mut ahead = [(next.codes, W::BYTES), (next.scales, W::SCALE_BYTES)].map(|(start, bytes)| {
            Prefetcher::new(
                Matrix::<F32>::new(start, 0),
                1,
                COLUMNS * blocks * bytes / 4,
                self.rows.div_ceil(SIDE) * blocks,
            )
        });
        // SAFETY: the caller vouches for the operands, and the last tile of rows ends where they do.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    self.sums.address(0, 0).write_bytes(0, self.rows * self.sums.row_bytes());
                    for first_block in (0..blocks).step_by(PANEL_BLOCKS) {
                        let count = PANEL_BLOCKS.min(blocks - first_block);
                        self.fill::<V, W, GROUP>(first_block, count);
                        for row in (0..self.rows).step_by(SIDE) {
                            let tile_row = row.min(self.rows - SIDE);
                            let input = |index| self.input.at(tile_row, 0).shifted((first_block + index) * INPUT_BYTES);
                            self.multiply(tiles, input(0), 0);
                            for index in 0..count {
                                if index + 1 < count {
                                    self.multiply(tiles, input(index + 1), index + 1);
                                }
                                ahead.iter_mut().for_each(Prefetcher::tick);
                                self.add::<V>(input(index), index, tile_row, row - tile_row);
                            }
                        }
                    }
                    for row in 0..self.rows {
                        for column in (0..COLUMNS).step_by(V::LANES) {
                            self.sums
                                .load::<V>(row, column)
                                .mul(V::splat(W::FACTOR))
                                .store(self.output.address(row, column));
                        }
                    }
                },
            );
        }
    }

    #[inline(always)]
    unsafe fn fill<V: TileVector, W: IntegerCodes, const GROUP: usize>(self, first_block: usize, count: usize) {
        // SAFETY: the caller vouches for these blocks, which fit the panel.
        unsafe {
            let table = V::level_table(W::CODEBOOK.unwrap_or_default());
            for column in (0..COLUMNS).step_by(V::LANES) {
                let strip = Packed::<W, GROUP>::row(self.matrix, self.first + column);
                for index in 0..count {
                    let Block { words, scales } =
                        Packed::<W, GROUP>::load(strip, self.matrix.blocks, first_block + index, table);
                    let target = self.panel.at(index * BLOCK_ROWS, column);
                    for (word, vector) in words.into_iter().enumerate() {
                        vector.signed().store(target.address(word, 0));
                    }
                    scales.store(target.address(BLOCK_WORDS, 0));
                }
            }
        }
    }

    /// Writes the exact sums of one block of a tile of `input` with the panel's block `index`.
    #[inline(always)]
    unsafe fn multiply<T: Tiles>(self, tiles: &mut T, input: Matrix<F32>, index: usize) {
        #[inline(always)]
        unsafe fn start<T: Tiles, const SUMS: usize, const RIGHT: usize>(tiles: &mut T, weights: Matrix<F32>) {
            tiles.zero::<SUMS>();
            // SAFETY: the caller vouches for the weights, and these shapes were configured to fit.
            unsafe {
                tiles.load::<RIGHT>(weights.at(0, SUMS * SIDE));
                tiles.add_bytes::<SUMS, 4, RIGHT>();
            }
        }
        let (weights, exact) = (self.panel.at(index * BLOCK_ROWS, 0), self.exact.at(index % 2 * SIDE, 0));
        // SAFETY: the caller vouches for the input and the block.
        unsafe {
            tiles.load::<4>(input);
            start::<T, 0, 6>(tiles, weights);
            start::<T, 1, 7>(tiles, weights);
            start::<T, 2, 6>(tiles, weights);
            start::<T, 3, 7>(tiles, weights);
            tiles.store::<0>(exact);
            tiles.store::<1>(exact.at(0, SIDE));
            tiles.store::<2>(exact.at(0, 2 * SIDE));
            tiles.store::<3>(exact.at(0, 3 * SIDE));
        }
    }

    /// Scales what [`Self::multiply`] wrote, and adds it to the sums from `tile_row` on. It skips the tile's first
    /// `done` rows.
    #[inline(always)]
    unsafe fn add<V: TileVector>(self, input: Matrix<F32>, index: usize, tile_row: usize, done: usize) {
        let (scales, exact) = (self.panel.at(index * BLOCK_ROWS + BLOCK_WORDS, 0), self.exact.at(index % 2 * SIDE, 0));
        // SAFETY: the caller vouches for the input and the block.
        unsafe {
            for row in done..SIDE {
                let scale = V::load_word(input.address(row, 0).add(INPUT_SCALE));
                for column in (0..COLUMNS).step_by(V::LANES) {
                    let (sum, place) = (exact.load::<V>(row, column), self.sums.address(tile_row + row, column));
                    sum.total_of_pairs().mul_add(scales.load::<V>(0, column).mul(scale), V::load(place)).store(place);
                }
            }
        }
    }
}

impl TileVector for crate::simd::Avx512Vnni {
    #[inline(always)]
    fn signed(self) -> Self {
        // The bias is a flip of the top bit, which undoes itself.
        self.hold_bytes()
    }
}

#[cfg(test)]
impl TileVector for crate::simd::Portable<4> {
    fn signed(self) -> Self {
        self
    }
}
