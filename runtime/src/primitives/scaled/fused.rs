//! Inner products that decode their weights in registers, for few rows.
//!
//! The input is first copied to the workspace in the decoder's order. Each chunk's products are then summed within
//! their lanes, and scaled as sums. A result has the same bits however many rows and columns are computed beside it.

use std::marker::PhantomData;
use std::ptr;

use super::Product;
use super::weights::{Scales, Weights};
use crate::abi::{Scale, WORKSPACE_BYTES};
use crate::primitives::matrix::{F32, Format, Matrix};
use crate::primitives::prefetch::{self, LINE, prefetch, prefetch_near};
use crate::primitives::simd::{CodeVector, Decoder, MAX_LANES, MAX_PARTS};

/// Columns whose sums are finished together.
const GROUP: usize = 4;

/// The most rows of one pass over the weights.
const MAX_ROWS: usize = 32;

/// Bytes of scales to ask for ahead. There are far fewer of them than of codes.
const SCALE_DISTANCE: usize = 1 << 10;

/// The workspace holds a vector of sums for each row and each column of a group, then a row of f32 scales for each of
/// those columns, and then the input.
const SCALES_OFFSET: usize = MAX_ROWS * GROUP * LINE;
const INPUT_OFFSET: usize = 48 << 10;

/// Whether [`multiply`] can compute `product`, and is the faster way.
pub(super) fn suits<D: Decoder, I>(product: &Product<I>) -> bool {
    let Product { weights, rows, depth, .. } = *product;
    rows <= MAX_ROWS
        && depth.is_multiple_of(D::CHUNK_CODES)
        && weights.block_columns.is_power_of_two()
        && weights.first_column.is_multiple_of(weights.block_columns)
        && SCALES_OFFSET + 4 * GROUP * scale_stride(depth.div_ceil(weights.block_columns)) <= INPUT_OFFSET
        && rows_that_fit::<D>(depth) > 0
}

/// Leaves room for [`CodeVector::load_chosen`] to start at the last scale.
fn scale_stride(scales: usize) -> usize {
    (scales + 7).next_multiple_of(MAX_LANES)
}

fn rows_that_fit<D: Decoder>(depth: usize) -> usize {
    (WORKSPACE_BYTES - INPUT_OFFSET) / (depth / D::CHUNK_CODES * D::PARTS * D::CHUNK_BYTES)
}

/// The product must be one that this [`suits`], and its matrices must have the stated sizes.
#[inline(never)]
pub(super) unsafe fn multiply<D: Decoder, I: Format<Lane = D::Lane>>(product: &Product<I>) {
    let Product { input, weights, output, rows, columns, depth, workspace } = *product;
    let pass_rows = rows.div_ceil(rows.div_ceil(rows_that_fit::<D>(depth)));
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

/// The weights of one column of the product.
#[derive(Clone, Copy)]
struct Column {
    codes: *const u8,
    /// As f32, in the workspace.
    scales: *const u8,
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
                    let (choices, mut widened) = (self.scale_choices(), [ptr::null(); GROUP]);
                    for first in (0..self.columns).step_by(GROUP) {
                        let mut sums = [V::splat(0.0); GROUP];
                        let group = self.group(first, &mut widened);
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

    /// Several rows. A few columns' chunks stay in registers while every row passes by, with its sums in memory.
    unsafe fn tiles(&self) {
        let sums = Matrix::<F32>::new(self.workspace, GROUP * V::LANES);
        // SAFETY: the caller vouches for the matrices. Columns past the last are read as the last and not written.
        unsafe {
            D::enable(
                #[inline(always)]
                move || {
                    let (choices, mut widened, zero) = (self.scale_choices(), [ptr::null(); GROUP], V::splat(0.0));
                    let (rows, row_bytes) = (self.rows, self.weights.row_bytes);
                    self.workspace.write_bytes(0, rows * sums.row_bytes());
                    for first in (0..self.columns).step_by(GROUP) {
                        let group = self.group(first, &mut widened);
                        for (tile, columns) in group.chunks_exact(Self::TILE_COLUMNS).enumerate() {
                            let sums = sums.at(0, tile * Self::TILE_COLUMNS * V::LANES);
                            let mut input = self.workspace.add(INPUT_OFFSET);
                            let mut ahead =
                                columns[0].codes.wrapping_add(Self::TILE_COLUMNS * row_bytes + prefetch::DISTANCE);
                            for index in 0..self.chunks {
                                let mut chunks = [Chunk { parts: [zero; MAX_PARTS], scales: zero }; GROUP];
                                for (chunk, &column) in chunks.iter_mut().zip(columns) {
                                    prefetch(ahead);
                                    ahead = ahead.wrapping_add(D::CHUNK_BYTES);
                                    *chunk = self.load(column, index, choices);
                                }
                                for row in 0..rows {
                                    let mut totals = [zero; GROUP];
                                    for c in 0..Self::TILE_COLUMNS {
                                        totals[c] = Self::add_products(&chunks[c], input, sums.load(row, c * V::LANES));
                                    }
                                    for (c, total) in totals[..Self::TILE_COLUMNS].iter().enumerate() {
                                        total.store(sums.address(row, c * V::LANES));
                                    }
                                    input = input.add(Self::INPUT_BYTES);
                                }
                            }
                        }
                        for row in 0..rows {
                            let mut totals = [zero; GROUP];
                            for (c, total) in totals.iter_mut().enumerate() {
                                *total = sums.load(row, c * V::LANES);
                                zero.store(sums.address(row, c * V::LANES));
                            }
                            self.write(row, first, totals);
                        }
                    }
                },
            );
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

    /// The columns from `first`, with the last repeated if they run out. `widened` tells which scales each place in
    /// the workspace holds, since neighbouring columns often share theirs.
    #[inline(always)]
    unsafe fn group(&self, first: usize, widened: &mut [*const u8; GROUP]) -> [Column; GROUP] {
        let weights = &self.weights;
        let skipped = weights.first_column >> self.block_shift;
        let count = ((self.chunks * D::CHUNK_CODES - 1) >> self.block_shift) + 1;
        let targets = Matrix::<F32>::new(self.workspace.wrapping_add(SCALES_OFFSET), scale_stride(count));
        let mut group = [Column { codes: ptr::null(), scales: ptr::null() }; GROUP];
        let mut place = 0;
        for (c, column) in group.iter_mut().enumerate() {
            let row = (first + c).min(self.columns - 1);
            let mut scales = weights.scales(row);
            scales.start = scales.start.wrapping_add(skipped * weights.scale.bytes());
            place += usize::from(c > 0 && widened[place] != scales.start);
            if widened[place] != scales.start {
                widened[place] = scales.start;
                // SAFETY: these are the scales of a column of the product, and the workspace has room for them.
                unsafe { widen::<V>(scales, weights.scale, count, targets.at(place, 0)) };
            }
            let codes = weights.codes(row).wrapping_add(D::CODE.bytes(weights.first_column));
            *column = Column { codes, scales: targets.address(place, 0) };
        }
        group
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

/// Copies `count` scales to `target`, as f32.
#[inline(always)]
unsafe fn widen<V: CodeVector>(scales: Scales, kind: Scale, count: usize, target: Matrix<F32>) {
    // SAFETY: the caller vouches for both, and the last vector ends where they do.
    unsafe {
        if count < V::LANES {
            return (0..count).for_each(|index| target.set(0, index, scales.get(index)));
        }
        for index in (0..count).step_by(V::LANES) {
            let index = index.min(count - V::LANES);
            let source = scales.start.add(index * kind.bytes());
            prefetch_near(source.wrapping_add(SCALE_DISTANCE));
            let vector = match kind {
                Scale::E8M0 => {
                    // The byte for NaN gives infinity, which this turns into NaN.
                    let powers = V::load_exponents(source);
                    powers.mul_add(V::splat(0.0), powers)
                }
                Scale::E4M3 => V::load_e4m3(source),
                Scale::F32 => V::load(source),
            };
            vector.store(target.address(0, index));
        }
    }
}
