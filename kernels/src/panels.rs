//! Products with many rows. The weights are transposed, a panel at a time, into the workspace, while the next panel is
//! prefetched.

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::matrix::{F32, Format, Matrix};
use super::outer::{self, OuterProduct, Start};
use super::prefetch::{LINE, Prefetcher};
use super::simd::Vector;

/// The depth of a transposed panel, in lanes. A narrow panel fits the first-level cache. A wide one would not at any
/// useful depth, so it streams from the second, and the deeper it is the less often its output is revisited.
const fn most_panel_depth<V: Vector>() -> usize {
    if V::REGISTERS >= 32 { MAX_PANEL_DEPTH } else { MAX_PANEL_DEPTH / 2 }
}

const MAX_PANEL_DEPTH: usize = 512;

/// The most rows of 16-bit inputs that are widened at a time.
const WIDENED_ROWS: usize = 180;

/// Where widened inputs start in the workspace: after the panel.
const WIDENED_OFFSET: usize = 128 << 10;

/// Rows of widened inputs are a line longer than they need be, so that they fall into different cache sets.
const WIDENED_STRIDE: usize = MAX_PANEL_DEPTH + LINE / 4;

const _: () = assert!(WIDENED_OFFSET + 4 * WIDENED_ROWS * WIDENED_STRIDE <= WORKSPACE_BYTES);

/// A part of the weights. Depths count lanes.
#[derive(Clone, Copy)]
pub(crate) struct Panel {
    pub column: usize,
    pub first: usize,
    pub columns: usize,
    pub depth: usize,
}

/// Weights that are stored as `[columns, depth]`, and load as `Lane`.
pub(crate) trait Source<V, Lane> {
    /// Walks over the memory of `panel`, which may reach past the weights, in about `turns` turns.
    fn prefetcher(&self, panel: Panel, turns: usize) -> Prefetcher;

    /// Writes `panel`, which lies within the weights, to `target` as `[depth, columns]`.
    unsafe fn fill(&self, panel: Panel, target: Matrix<Lane>, ahead: &mut Prefetcher);
}

impl<V: Vector, W: Format> Source<V, W::Lane> for Matrix<W> {
    fn prefetcher(&self, panel: Panel, turns: usize) -> Prefetcher {
        Prefetcher::new(self.at(panel.column, panel.first), panel.columns, panel.depth, turns)
    }

    unsafe fn fill(&self, panel: Panel, target: Matrix<W::Lane>, ahead: &mut Prefetcher) {
        // SAFETY: the caller vouches for the panel and the target.
        unsafe { self.at(panel.column, panel.first).transpose::<V>(target, panel.columns, panel.depth, ahead) }
    }
}

/// `output[r, c] = Σ input[r, d] · weights[c, d]`.
#[derive(Clone, Copy)]
pub(crate) struct PanelProduct<I> {
    pub input: Matrix<I>,
    pub output: Matrix<F32>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub workspace: *mut u8,
}

impl<I: Format> PanelProduct<I> {
    /// The matrices must have the stated sizes.
    pub(crate) unsafe fn run<V: Vector>(self, weights: &impl Source<V, I::Lane>) {
        let block_rows = if I::BYTES == 4 { self.rows } else { WIDENED_ROWS };
        for row in (0..self.rows).step_by(block_rows) {
            let (input, output) = (self.input.at(row, 0), self.output.at(row, 0));
            // SAFETY: the blocks divide the rows between them.
            unsafe { Self { input, output, rows: block_rows.min(self.rows - row), ..self }.block(weights) };
        }
    }

    /// Inputs that need widening have at most [`WIDENED_ROWS`].
    unsafe fn block<V: Vector>(self, weights: &impl Source<V, I::Lane>) {
        let Self { input, output, rows, columns, depth, workspace } = self;
        let panel_columns = outer::tile_columns::<V>();
        const { assert!(4 * outer::tile_columns::<V>() * most_panel_depth::<V>() <= WIDENED_OFFSET) };
        let transposed = Matrix::<I::Lane>::new(workspace, panel_columns);
        // Panels of equal depth take equal time, which is the time that the next one has to arrive.
        let panel_depth = depth.div_ceil(depth.div_ceil(most_panel_depth::<V>())).next_multiple_of(2 * V::LANES);
        let whole = |column, first| Panel { column, first, columns: panel_columns, depth: panel_depth };
        for first in (0..depth).step_by(panel_depth) {
            let steps = panel_depth.min(depth - first);
            let mut left = input.at(0, first).cast();
            if I::BYTES < 4 {
                left = Matrix::new(workspace.wrapping_add(WIDENED_OFFSET), WIDENED_STRIDE);
                // SAFETY: the workspace has room for this many rows of a panel's depth.
                unsafe { input.at(0, first).widen::<V>(left, rows, steps) };
            }
            for column in (0..columns).step_by(panel_columns) {
                let width = panel_columns.min(columns - column);
                let next = if column + width < columns {
                    whole(column + width, first)
                } else if first + steps < depth {
                    whole(0, first + steps)
                } else {
                    whole(columns, 0)
                };
                let product = OuterProduct {
                    left: left.cast(),
                    left_step: 1,
                    right: transposed,
                    output: output.at(0, column),
                    rows,
                    columns: width,
                    depth: steps,
                    start: if first == 0 { Start::Zero } else { Start::Output },
                };
                let mut ahead = weights.prefetcher(next, product.turns::<V>());
                // SAFETY: the panel lies within the weights, and its transpose fits the workspace.
                unsafe {
                    weights.fill(Panel { column, first, columns: width, depth: steps }, transposed, &mut ahead);
                    product.run::<V>(&mut ahead);
                }
            }
        }
    }
}
