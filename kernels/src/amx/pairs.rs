//! AMX matmuls of bf16 inputs with weights that are exact in bf16, or would be without their scales.
//!
//! The left tiles are loaded straight from the input. The weights are decoded and transposed into a panel of right
//! tiles, which stays in the first-level cache while every row is multiplied with it. AMX rounds sums differently from
//! vector instructions, so for invariance any number of rows takes this path, and each sum runs along the depth in
//! order.

use std::ops::Range;

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::{SIDE, Shape, Tiles};
use crate::matmul::{MAX_READ, Matmul, STEP, Scratch, Weights};
use crate::matrix::{F32, Matrix, Pair};
use crate::prefetch::Prefetcher;
use crate::simd::{MAX_QUADS, PairVector, QUAD};

/// The side of a square of 2 × 2 tiles of sums, in which each tile of operands is used twice.
const SQUARE: usize = 2 * SIDE;

/// The greatest depth of a panel, at which it takes 32 KiB.
const PART_DEPTH: usize = 256;

/// The most rows of one pass, whose sums are kept in the workspace.
const PASS_ROWS: usize = 512;

/// The scales of weights whose codes are multiplied unscaled. They are applied to the sums instead.
#[derive(Clone, Copy)]
pub(crate) struct Scales<'a> {
    /// The run of depth that shares one scale. It is a power of two, and a whole number of steps.
    pub depth: usize,
    /// A function from a column and a depth to the scale there.
    pub at: &'a dyn Fn(usize, usize) -> f32,
}

/// The buffers into which the workspace is divided.
#[derive(Clone, Copy)]
struct Stages {
    panel: Matrix<F32>,
    sums: Matrix<F32>,
    /// The sums of a part, before they are scaled.
    unscaled: Matrix<F32>,
    /// A copy of the last rows of the input, which are too few to fill a square.
    last_rows: Matrix<F32>,
}

impl Stages {
    fn new(workspace: *mut u8) -> Self {
        const { assert!(4 * SQUARE * (2 * PART_DEPTH + 2 * PASS_ROWS) <= WORKSPACE_BYTES) };
        let panel = Matrix::new(workspace, SQUARE);
        let [sums, unscaled, end] = [0, 1, 2].map(|nth| panel.at(PART_DEPTH + nth * PASS_ROWS, 0));
        Self { panel, sums, unscaled, last_rows: Matrix::new(end.address(0, 0), PART_DEPTH) }
    }
}

/// Computes `matmul`. With `scales`, its depth must be a whole number of steps.
pub(crate) unsafe fn multiply<V: PairVector, T: Tiles, W: Weights<V, Lane = Pair>>(
    matmul: Matmul<Pair>,
    weights: W,
    scales: Option<Scales<'_>>,
) {
    let (depth, stages) = (matmul.depth - matmul.depth % STEP, Stages::new(matmul.workspace));
    let part_depth = scales.map_or(PART_DEPTH, |scales| scales.depth.min(PART_DEPTH));
    // SAFETY: the caller vouches for the operands, and the stages have room for a pass.
    unsafe {
        let mut tiles = T::configure([Shape::FULL; 8]);
        for (row, rows) in pieces(matmul.rows, PASS_ROWS).map(|rows| (rows.start, rows.len())) {
            for columns in pieces(matmul.columns, SQUARE) {
                stages.sums.address(0, 0).write_bytes(0, rows.next_multiple_of(SIDE) * stages.sums.row_bytes());
                for part in pieces(depth, part_depth) {
                    let next = match part.end < depth {
                        true => weights.memory().at(columns.start, 0).shifted(part.end / STEP * W::STEP_BYTES),
                        false => weights.memory().at(columns.end, 0),
                    };
                    let ticks = part.len() / STEP * (SQUARE / V::QUADS + rows.div_ceil(SQUARE));
                    let mut ahead = Prefetcher::new(next, SQUARE, part_depth / STEP * W::STEP_BYTES / 4, ticks);
                    fill(stages.panel, weights, columns.clone(), part.clone(), &mut ahead);

                    let input = matmul.input.at(row, part.start).cast();
                    let product = PanelProduct { input, rows, depth: part.len(), stages, is_scaled: scales.is_some() };
                    product.run(&mut tiles, &mut ahead);
                    if let Some(scales) = scales {
                        let scale =
                            |index: usize| (scales.at)((columns.start + index).min(columns.end - 1), part.start);
                        add_scaled::<V>(stages, rows, std::array::from_fn(scale));
                    }
                }
                stages.sums.widen::<V>(matmul.output.at(row, columns.start), rows, columns.len());
            }
        }
        if depth < matmul.depth {
            matmul.add_one_by_one(weights, depth..matmul.depth);
        }
    }
}

fn pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}

/// Decodes the weights into the panel, with a row for each pair of depths in `part`. Spare columns repeat the last.
unsafe fn fill<V: PairVector, W: Weights<V>>(
    panel: Matrix<F32>,
    weights: W,
    columns: Range<usize>,
    part: Range<usize>,
    ahead: &mut Prefetcher,
) {
    // SAFETY: the caller vouches for the weights and the panel.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                let mut scratch = [Scratch::<V>::NEW; QUAD];
                for first in (0..SQUARE).step_by(V::LANES) {
                    // Quad `q` of vector `v` is read from column `4q + v`, and so is transposed into that lane.
                    let opened: [_; QUAD] = std::array::from_fn(|vector| {
                        let column = |quad: usize| (columns.start + first + quad * QUAD + vector).min(columns.end - 1);
                        let sources: [_; MAX_QUADS] = std::array::from_fn(|quad| weights.column(column(quad)));
                        weights.open(&sources, part.clone(), scratch[vector].pointer())
                    });
                    let mut target = panel.at(0, first);
                    for step in 0..part.len() / STEP {
                        (0..QUAD).for_each(|_| ahead.tick());
                        for index in 0..MAX_READ / W::READ {
                            let mut read = [[V::splat(0.0); MAX_READ]; QUAD];
                            unrolled!(for vector in 0..(QUAD) {
                                read[vector] = W::read(&opened[vector], step, index);
                            });
                            unrolled!(for quad in 0..(W::READ) {
                                for pairs in
                                    V::transpose_quads([read[0][quad], read[1][quad], read[2][quad], read[3][quad]])
                                {
                                    pairs.store(target.address(0, 0));
                                    target = target.at(1, 0);
                                }
                            });
                        }
                    }
                }
            },
        );
    }
}

/// The product of some rows with the panel.
struct PanelProduct {
    input: Matrix<F32>,
    rows: usize,
    depth: usize,
    stages: Stages,
    /// Whether the result goes to the unscaled sums, instead of being added to the others.
    is_scaled: bool,
}

impl PanelProduct {
    unsafe fn run<T: Tiles>(&self, tiles: &mut T, ahead: &mut Prefetcher) {
        for rows in pieces(self.rows, SQUARE) {
            let mut input = self.input.at(rows.start, 0);
            // SAFETY: the caller vouches for the input, and a tile that would reach past its rows reads a copy of them.
            unsafe {
                if !rows.len().is_multiple_of(SIDE) {
                    for row in 0..rows.len() {
                        self.stages.last_rows.address(row, 0).copy_from(input.address(row, 0), 4 * self.depth);
                    }
                    input = self.stages.last_rows;
                }
                match rows.len() > SIDE {
                    true => self.square::<T, true>(tiles, input, rows.start, ahead),
                    false => self.square::<T, false>(tiles, input, rows.start, ahead),
                }
            }
        }
    }

    /// Multiplies one square. Tiles 0 to 3 hold the sums, 4 and 5 the input, and 6 and 7 the weights. Unless it
    /// `IS_WHOLE`, the lower half is left out.
    #[inline(always)]
    unsafe fn square<T: Tiles, const IS_WHOLE: bool>(
        &self,
        tiles: &mut T,
        input: Matrix<F32>,
        row: usize,
        ahead: &mut Prefetcher,
    ) {
        let Stages { panel, sums, unscaled, .. } = self.stages;
        let sums = if self.is_scaled { unscaled } else { sums }.at(row, 0);
        // SAFETY: the caller vouches for whole tiles of input, the stages have room for them, and all shapes are equal.
        unsafe {
            if self.is_scaled {
                tiles.zero::<0>();
                tiles.zero::<1>();
                tiles.zero::<2>();
                tiles.zero::<3>();
            } else {
                tiles.load::<0>(sums);
                tiles.load::<1>(sums.at(0, SIDE));
                if IS_WHOLE {
                    tiles.load::<2>(sums.at(SIDE, 0));
                    tiles.load::<3>(sums.at(SIDE, SIDE));
                }
            }
            for d in (0..self.depth).step_by(SIDE) {
                if d.is_multiple_of(STEP) {
                    ahead.tick();
                }
                tiles.load::<4>(input.at(0, d));
                tiles.load::<6>(panel.at(d, 0));
                tiles.add_pairs::<0, 4, 6>();
                tiles.load::<7>(panel.at(d, SIDE));
                tiles.add_pairs::<1, 4, 7>();
                if IS_WHOLE {
                    tiles.load::<5>(input.at(SIDE, d));
                    tiles.add_pairs::<2, 5, 6>();
                    tiles.add_pairs::<3, 5, 7>();
                }
            }
            tiles.store::<0>(sums);
            tiles.store::<1>(sums.at(0, SIDE));
            if IS_WHOLE {
                tiles.store::<2>(sums.at(SIDE, 0));
                tiles.store::<3>(sums.at(SIDE, SIDE));
            }
        }
    }
}

/// Adds the first `rows` of the unscaled sums to the other sums, multiplying each column by its scale.
unsafe fn add_scaled<V: PairVector>(Stages { sums, unscaled, .. }: Stages, rows: usize, scales: [f32; SQUARE]) {
    // SAFETY: the caller vouches for the rows of both stages.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                for column in (0..SQUARE).step_by(V::LANES) {
                    let scales = V::load(scales[column..].as_ptr().cast());
                    for row in 0..rows {
                        let sum = unscaled.load::<V>(row, column).mul_add(scales, sums.load(row, column));
                        sum.store(sums.address(row, column));
                    }
                }
            },
        );
    }
}
