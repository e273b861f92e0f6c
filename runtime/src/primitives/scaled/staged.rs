//! Products that decode their weights to memory, a part at a time. They take any shape.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::decode::{Target, decode};
use super::weights::Weights;
use super::{CodeKind, Product};
use crate::abi::WORKSPACE_BYTES;
use crate::primitives::matrix::{F32, Format, Matrix};
use crate::primitives::outer::{OuterProduct, Start};
use crate::primitives::panels::{Panel, PanelProduct, Source};
use crate::primitives::prefetch::Prefetcher;
use crate::primitives::simd::{CodeVector, MAX_LANES};

/// The lanes of a row that are decoded before they are transposed. So few stay in the first-level cache.
const STAGE_DEPTH: usize = 256;

#[repr(align(64))]
struct Stage(#[expect(dead_code, reason = "used through a pointer")] [[f32; STAGE_DEPTH]; MAX_LANES]);

/// Weights that reach their panels as numbers of the format `T`.
pub(super) struct Staged<C, T> {
    weights: Weights,
    formats: PhantomData<(C, T)>,
}

impl<C: CodeKind, T: Format> Staged<C, T> {
    const CODES_PER_LANE: usize = 4 / T::BYTES;

    pub(super) fn new(weights: Weights) -> Self {
        Self { weights, formats: PhantomData }
    }
}

impl<V: CodeVector, C: CodeKind, T: Target<V>> Source<V, <T::Stage as Format>::Lane> for Staged<C, T> {
    fn prefetcher(&self, panel: Panel, turns: usize) -> Prefetcher {
        let [first, depth] = [panel.first, panel.depth].map(|lanes| lanes * Self::CODES_PER_LANE);
        prefetcher(&self.weights, [panel.column, first], [panel.columns, depth], turns)
    }

    unsafe fn fill(&self, panel: Panel, target: Matrix<<T::Stage as Format>::Lane>, ahead: &mut Prefetcher) {
        let mut stage = MaybeUninit::<Stage>::uninit();
        let stage = Matrix::<T::Stage>::new(stage.as_mut_ptr(), STAGE_DEPTH);
        for column in (0..panel.columns).step_by(V::LANES) {
            let width = V::LANES.min(panel.columns - column);
            for first in (0..panel.depth).step_by(STAGE_DEPTH) {
                let depth = STAGE_DEPTH.min(panel.depth - first);
                let (row, code) = (panel.column + column, (panel.first + first) * Self::CODES_PER_LANE);
                let codes = code..code + depth * Self::CODES_PER_LANE;
                // SAFETY: the part lies within the panel and fits the stage, and only what was decoded is read.
                unsafe {
                    decode::<V, C, T>(&self.weights, row..row + width, codes, stage.cast());
                    stage.transpose::<V>(target.at(first, column), width, depth, ahead);
                }
            }
        }
    }
}

fn prefetcher(weights: &Weights, [row, column]: [usize; 2], [rows, columns]: [usize; 2], turns: usize) -> Prefetcher {
    let bytes = weights.format.code.bytes(columns);
    Prefetcher::over_bytes(weights.address(row, column), weights.row_bytes, rows, bytes, turns)
}

/// With weights stored as `[columns, depth]`. The matrices must have the stated sizes.
#[inline(never)]
pub(super) unsafe fn multiply<V: CodeVector, C: CodeKind, I: Format<Lane = F32>>(product: &Product<I>) {
    let Product { input, weights, output, rows, columns, depth, workspace } = *product;
    // SAFETY: the caller vouches for the matrices.
    unsafe { PanelProduct { input, output, rows, columns, depth, workspace }.run::<V>(&Staged::<C, F32>::new(weights)) }
}

/// With weights stored as `[depth, columns]`. The matrices must have the stated sizes.
#[inline(never)]
pub(super) unsafe fn multiply_transposed<V: CodeVector, C: CodeKind>(product: &Product<F32>) {
    const BLOCK_DEPTH: usize = 32;
    const BLOCK_COLUMNS: usize = 256;
    const { assert!(4 * BLOCK_DEPTH * BLOCK_COLUMNS <= WORKSPACE_BYTES) };

    let weights = &product.weights;
    for column in (0..product.columns).step_by(BLOCK_COLUMNS) {
        let columns = BLOCK_COLUMNS.min(product.columns - column);
        for first in (0..product.depth).step_by(BLOCK_DEPTH) {
            let depth = BLOCK_DEPTH.min(product.depth - first);
            let block = OuterProduct {
                left: product.input.at(0, first),
                left_step: 1,
                right: Matrix::<F32>::new(product.workspace, columns),
                output: product.output.at(0, column),
                rows: product.rows,
                columns,
                depth,
                start: if first == 0 { Start::Zero } else { Start::Output },
            };
            let mut ahead = prefetcher(weights, [first + depth, column], [depth, columns], block.turns::<V>());
            // SAFETY: the block lies within the weights, and fits the workspace.
            unsafe {
                decode::<V, C, F32>(weights, first..first + depth, column..column + columns, block.right);
                block.run::<V>(&mut ahead);
            }
        }
    }
}
