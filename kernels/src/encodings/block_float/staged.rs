//! Products that decode their weights to memory, a part at a time. They take any shape.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::decode::{Target, decode};
use super::weights::Weights;
use super::{CodeKind, Product};
use crate::matrix::{F32, Format, Matrix};
use crate::panels::{Panel, PanelProduct, Source};
use crate::prefetch::Prefetcher;
use crate::simd::{CodeVector, MAX_LANES};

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

pub(super) fn prefetcher(
    weights: &Weights,
    [row, column]: [usize; 2],
    [rows, columns]: [usize; 2],
    turns: usize,
) -> Prefetcher {
    let bytes = weights.code.bytes(columns);
    Prefetcher::over_bytes(weights.address(row, column), weights.row_bytes, rows, bytes, turns)
}

/// With weights stored as `[columns, depth]`. The matrices must have the stated sizes.
#[inline(never)]
pub(super) unsafe fn multiply<V: CodeVector, C: CodeKind, I: Format<Lane = F32>>(product: &Product<I>) {
    let Product { input, weights, output, rows, columns, depth, workspace } = *product;
    // SAFETY: the caller vouches for the matrices.
    unsafe { PanelProduct { input, output, rows, columns, depth, workspace }.run::<V>(&Staged::<C, F32>::new(weights)) }
}
