//! Inner products that decode their weights in registers, for few rows.
//!
//! The input is first copied to the workspace in the decoder's order. Each chunk's products are then summed within
//! their lanes, and scaled as sums. A result has the same bits however many rows and columns are computed beside it.

use std::marker::PhantomData;

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::Product;
use super::columns::{Column, Columns, GROUP};
use super::weights::Weights;
use crate::matrix::{F32, Format, Matrix};
use crate::prefetch::{self, LINE, prefetch, prefetch_near};
use crate::simd::{CodeVector, Decoder, MAX_LANES, MAX_PARTS};

/// The most rows whose sums the workspace has room for.
const MAX_ROWS: usize = 32;

/// The workspace holds a vector of sums for each row and each column of a group, then a row of f32 scales for each of
/// those columns, and then the input.
const SCALES_OFFSET: usize = MAX_ROWS * GROUP * LINE;
const INPUT_OFFSET: usize = 48 << 10;

/// Whether [`multiply`] can compute `product`. Its rows and columns play no part in that.
pub(super) fn can_multiply<D: Decoder, I>(product: &Product<I>) -> bool {
    let Product { weights, depth, .. } = *product;
    depth.is_multiple_of(D::CHUNK_CODES)
        && weights.block_columns.is_power_of_two()
        && weights.first_column.is_multiple_of(weights.block_columns)
        && SCALES_OFFSET + Columns::room_bytes(&weights, depth) <= INPUT_OFFSET
        && rows_that_fit::<D>(depth) > 0
}

fn rows_that_fit<D: Decoder>(depth: usize) -> usize {
    (WORKSPACE_BYTES - INPUT_OFFSET) / (depth / D::CHUNK_CODES * D::PARTS * D::CHUNK_BYTES)
}

/// The product must be one that this [`can_multiply`], and its matrices must have the stated sizes.
#[inline(never)]
pub(super) unsafe fn multiply<D: Decoder, I: Format<Lane = D::Lane>>(product: &Product<I>) {
    let Product { input, weights, output, rows, columns, depth, workspace } = *product;
    let pass_rows = rows.div_ceil(rows.div_ceil(rows_that_fit::<D>(depth).min(MAX_ROWS)));
    for row in (0..rows).step_by(pass_rows) {
        let pass = Pass::<D> {
            weights,
            output: output.at(row, 0),
            rows: pass_rows.min(rows - row),
            columns,
            chunks: depth / D::CHUNK_CODES,
            block_shift: weights.block_columns.ilog2(),
            workspace,
            decoder: PhantomData,
        };
        // SAFETY: the passes divide the rows between them, and each fits the workspace.
        unsafe {
            pass.arrange(input.at(row, 0));
            if pass.rows == 1 { pass.stream() } else { pass.tiles() }
        }
    }
}

/// The rows whose inputs are in the workspace at once.
struct Pass<D> {
    weights: Weights,
    output: Matrix<F32>,
    rows: usize,
    columns: usize,
    /// In the depth.
    chunks: usize,
    /// The logarithm of the columns in a block.
    block_shift: u32,
    workspace: *mut u8,
    decoder: PhantomData<D>,
}

/// One chunk of one column, in registers.
#[derive(Clone, Copy)]
struct Chunk<V> {
    parts: [V; MAX_PARTS],
    scales: V,
}

impl<V: CodeVector, D: Decoder<Vector = V>> Pass<D> {
    /// Bytes of one row's input for one chunk.
    const INPUT_BYTES: usize = D::PARTS * D::CHUNK_BYTES;

    /// Columns whose chunks fit half the registers.
    const TILE_COLUMNS: usize = if V::REGISTERS / 2 / D::PARTS < GROUP { V::REGISTERS / 2 / D::PARTS } else { GROUP };

    /// Whether there is room for a second chunk of each, which halves the trips of the sums through memory.
    const TILE_PAIRS_CHUNKS: bool = 2 * GROUP * D::PARTS <= V::REGISTERS / 2;

    /// Copies the input to the workspace as `[chunks, rows, parts]`, which is the order that it is read in.
    unsafe fn arrange<I: Format>(&self, input: Matrix<I>) {
        let (rows, chunks, target) = (self.rows, self.chunks, self.workspace.wrapping_add(INPUT_OFFSET));
        // SAFETY: the caller vouches for the input and for the room.
        unsafe {
            D::enable(
                #[inline(always)]
                move || {
                    for row in 0..rows {
                        for chunk in 0..chunks {
                            let mut parts = [V::splat(0.0); MAX_PARTS];
                            for (part, vector) in parts[..D::PARTS].iter_mut().enumerate() {
                                *vector = input.load(row, (chunk * D::PARTS + part) * V::LANES);
                            }
                            let target = target.add((chunk * rows + row) * Self::INPUT_BYTES);
                            for (part, vector) in D::arrange(parts)[..D::PARTS].iter().enumerate() {
                                vector.store(target.add(part * D::CHUNK_BYTES));
                            }
                        }
                    }
                },
            );
        }
    }

    /// One row. It reads one column after another, since memory serves a single ascending stream best.
    unsafe fn stream(&self) {
        // SAFETY: the caller vouches for the matrices, and no column past the last is read or written.
        unsafe {
            D::enable(
                #[inline(always)]
                move || {
                    let (choices, mut columns) = (self.scale_choices(), self.columns());
                    for first in (0..self.columns).step_by(GROUP) {
                        let mut sums = [V::splat(0.0); GROUP];
                        let group = columns.next_group::<V>();
                        for (sum, column) in sums.iter_mut().zip(group).take(self.columns - first) {
                            let mut input = self.workspace.add(INPUT_OFFSET);
                            for chunk in 0..self.chunks {
                                prefetch_near(column.codes.wrapping_add(chunk * D::CHUNK_BYTES + prefetch::DISTANCE));
                                *sum = Self::add_products(&self.load(column, chunk, choices), input, *sum);
                                input = input.add(Self::INPUT_BYTES);
                            }
                        }
                        self.write(0, first, sums);
                    }
                },
            );
        }
    }

    /// Several rows, with their sums in memory.
    unsafe fn tiles(&self) {
        let sums = Matrix::<F32>::new(self.workspace, GROUP * V::LANES);
        // SAFETY: the caller vouches for the matrices. Columns past the last are read as the last and not written.
        unsafe {
            D::enable(
                #[inline(always)]
                move || {
                    let (choices, mut columns) = (self.scale_choices(), self.columns());
                    self.workspace.write_bytes(0, self.rows * sums.row_bytes());
                    for first in (0..self.columns).step_by(GROUP) {
                        for (index, columns) in columns.next_group::<V>().chunks_exact(Self::TILE_COLUMNS).enumerate() {
                            let sums = sums.at(0, index * Self::TILE_COLUMNS * V::LANES);
                            let paired = if Self::TILE_PAIRS_CHUNKS { self.chunks & !1 } else { 0 };
                            for chunk in (0..paired).step_by(2) {
                                self.tile::<2>(columns, chunk, choices, sums);
                            }
                            for chunk in paired..self.chunks {
                                self.tile::<1>(columns, chunk, choices, sums);
                            }
                        }
                        for row in 0..self.rows {
                            let mut totals = [V::splat(0.0); GROUP];
                            for (c, total) in totals.iter_mut().enumerate() {
                                *total = sums.load(row, c * V::LANES);
                                V::splat(0.0).store(sums.address(row, c * V::LANES));
                            }
                            self.write(row, first, totals);
                        }
                    }
                },
            );
        }
    }

    /// Holds `CHUNKS` of each column in registers while every row passes by.
    #[inline(always)]
    unsafe fn tile<const CHUNKS: usize>(&self, columns: &[Column], first: usize, choices: V, sums: Matrix<F32>) {
        // The hints run straight through memory, at the pace that the tiles consume it.
        let ahead = Self::TILE_COLUMNS * (self.weights.row_bytes + first * D::CHUNK_BYTES) + prefetch::DISTANCE;
        // SAFETY: the caller vouches for the chunks and the sums, and each row's input is in the workspace.
        unsafe {
            let zero = V::splat(0.0);
            let mut tile = [[Chunk { parts: [zero; MAX_PARTS], scales: zero }; CHUNKS]; GROUP];
            for (c, chunks) in tile[..Self::TILE_COLUMNS].iter_mut().enumerate() {
                for (index, chunk) in chunks.iter_mut().enumerate() {
                    prefetch(columns[0].codes.wrapping_add(ahead + (c * CHUNKS + index) * D::CHUNK_BYTES));
                    *chunk = self.load(columns[c], first + index, choices);
                }
            }
            let (rows, input) = (self.rows, self.workspace.add(INPUT_OFFSET));
            for row in 0..rows {
                let mut totals = [zero; GROUP];
                for (c, total) in totals[..Self::TILE_COLUMNS].iter_mut().enumerate() {
                    *total = sums.load(row, c * V::LANES);
                    for (index, chunk) in tile[c].iter().enumerate() {
                        let input = input.add(((first + index) * rows + row) * Self::INPUT_BYTES);
                        *total = Self::add_products(chunk, input, *total);
                    }
                }
                for (c, total) in totals[..Self::TILE_COLUMNS].iter().enumerate() {
                    total.store(sums.address(row, c * V::LANES));
                }
            }
        }
    }

    /// For each lane, how many scales its own lies past the first of its chunk.
    #[inline(always)]
    unsafe fn scale_choices(&self) -> V {
        let choices: [u32; MAX_LANES] =
            std::array::from_fn(|lane| ((lane * D::CHUNK_CODES / V::LANES) >> self.block_shift) as u32);
        // SAFETY: the array fills any vector.
        unsafe { V::load(choices.as_ptr().cast()) }
    }

    #[inline(always)]
    fn columns(&self) -> Columns {
        let room = self.workspace.wrapping_add(SCALES_OFFSET);
        Columns::new(self.weights, self.columns, self.chunks * D::CHUNK_CODES, room)
    }

    #[inline(always)]
    unsafe fn load(&self, column: Column, chunk: usize, choices: V) -> Chunk<V> {
        // SAFETY: the caller vouches for the chunk, and each row of scales has room after its last.
        unsafe {
            Chunk {
                parts: D::decode(V::load(column.codes.add(chunk * D::CHUNK_BYTES))),
                scales: V::load_chosen(column.scales.add(4 * ((chunk * D::CHUNK_CODES) >> self.block_shift)), choices),
            }
        }
    }

    #[inline(always)]
    unsafe fn add_products(chunk: &Chunk<V>, input: *const u8, sum: V) -> V {
        // SAFETY: the caller vouches for the input of one chunk.
        unsafe {
            let mut unscaled = V::splat(-0.0);
            for (part, &weights) in chunk.parts[..D::PARTS].iter().enumerate() {
                unscaled = D::Lane::mul_add(weights, V::load(input.add(part * D::CHUNK_BYTES)), unscaled);
            }
            unscaled.mul_add(chunk.scales, sum)
        }
    }

    #[inline(always)]
    unsafe fn write(&self, row: usize, first: usize, sums: [V; GROUP]) {
        for (c, total) in V::sums(sums).into_iter().enumerate().take(self.columns - first) {
            // SAFETY: the caller vouches for the row, and the column is one of the product's.
            unsafe { self.output.set(row, first + c, total * D::FACTOR) };
        }
    }
}
