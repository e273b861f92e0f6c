//! Products of activations with weights that are used where they lie.
//!
//! Few rows read the weights once, as inner products. Many rows repay transposing them, a panel at a time, into the
//! workspace, while the next panel is prefetched. Callers walk a matrix in order, so both ways prefetch past the last
//! column.

use super::inner::{self, InnerProduct};
use super::matrix::{F32, Format, Matrix};
use super::outer::{self, OuterProduct, Start};
use super::prefetch::{self, LINE, Prefetcher};
use super::simd::Vector;
use crate::abi::{Dot, WORKSPACE_BYTES};

/// The most rows that are faster as inner products. Their register tiles suffer most when registers are few.
const fn most_inner_rows<V: Vector>() -> usize {
    if V::REGISTERS >= 32 { 60 } else { 16 }
}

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

/// [`Dot`] with weights stored as `[columns, depth]`.
pub(super) unsafe extern "C" fn dot<V: Vector, I: Format, W: Format<Lane = I::Lane>>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        multiply::<V, I, W>(describe(&dot), dot.workspace);
    }
}

/// [`Dot`] of bf16 with bf16, for CPUs that multiply them in pairs.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe extern "C" fn dot_pairs<V: Vector>(arguments: *const u8) {
    use super::matrix::{Bf16, Pair};
    // SAFETY: the caller passes a `Dot` that describes its memory. The pairs and the odd element make up its depth.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        let all = describe::<Bf16, Bf16>(&dot);
        let InnerProduct { left, right, output, rows, columns, depth, accumulate, ahead } = all;
        if depth > 1 {
            let (mut left, right, ahead) = (left.cast::<Pair>(), right.cast::<Pair>(), ahead.cast());
            // Rows that are a multiple of 4 KiB apart evict each other from the first-level cache, and these products
            // are too quick to hide that. Inner products leave the workspace free for a copy with another stride.
            let (collide, row_bytes) = (left.row_bytes() % 4096 == 0, (2 * depth + LINE).next_multiple_of(LINE));
            if collide && (9..=most_inner_rows::<V>()).contains(&rows) && rows * row_bytes <= WORKSPACE_BYTES {
                let copy = Matrix::new(dot.workspace, row_bytes / Pair::BYTES);
                left.widen::<V>(copy, rows, depth / 2);
                left = copy;
            }
            let pairs = InnerProduct { left, right, output, rows, columns, depth: depth / 2, accumulate, ahead };
            multiply::<V, _, _>(pairs, dot.workspace);
        }
        if depth % 2 == 1 {
            let (left, right) = (left.at(0, depth - 1), right.at(0, depth - 1));
            InnerProduct { left, right, depth: 1, accumulate: depth > 1, ..all }.run::<super::simd::Scalar>();
        }
    }
}

fn describe<I: Format, W: Format>(dot: &Dot) -> InnerProduct<I, W> {
    let weights = Matrix::new(dot.weights, dot.weight_stride);
    let rows_ahead = prefetch::DISTANCE.div_ceil(dot.depth * W::BYTES).next_multiple_of(inner::TILE_COLUMNS);
    InnerProduct {
        left: Matrix::new(dot.input, dot.input_stride),
        right: weights,
        output: Matrix::new(dot.output, dot.output_stride),
        rows: dot.rows,
        columns: dot.columns,
        depth: dot.depth,
        accumulate: false,
        ahead: weights.at(rows_ahead, 0),
    }
}

unsafe fn multiply<V: Vector, I: Format, W: Format<Lane = I::Lane>>(product: InnerProduct<I, W>, workspace: *mut u8) {
    let InnerProduct { left, right, output, rows, columns, ahead, .. } = product;
    let transposed = if rows > most_inner_rows::<V>() { columns - columns % V::LANES } else { 0 };
    // SAFETY: the parts divide the product between them.
    unsafe {
        let block_rows = if I::BYTES == 4 { rows } else { WIDENED_ROWS };
        if transposed > 0 {
            for row in (0..rows).step_by(block_rows) {
                let (left, output, rows) = (left.at(row, 0), output.at(row, 0), block_rows.min(rows - row));
                by_panels::<V, I, W>(InnerProduct { left, output, rows, columns: transposed, ..product }, workspace);
            }
        }
        let (right, ahead, output) = (right.at(transposed, 0), ahead.at(transposed, 0), output.at(0, transposed));
        InnerProduct { right, ahead, output, columns: columns - transposed, ..product }.run::<V>();
    }
}

unsafe fn by_panels<V: Vector, I: Format, W: Format<Lane = I::Lane>>(product: InnerProduct<I, W>, workspace: *mut u8) {
    let InnerProduct { left: input, right: weights, output, rows, columns, depth, .. } = product;
    let panel_columns = outer::tile_columns::<V>();
    const { assert!(4 * outer::tile_columns::<V>() * most_panel_depth::<V>() <= WIDENED_OFFSET) };
    let panel = Matrix::<I::Lane>::new(workspace, panel_columns);
    // Panels of equal depth take equal time, which is the time that the next one has to arrive.
    let panel_depth = depth.div_ceil(depth.div_ceil(most_panel_depth::<V>())).next_multiple_of(2 * V::LANES);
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
                weights.at(column + width, first)
            } else if first + steps < depth {
                weights.at(0, first + steps)
            } else {
                weights.at(columns, 0)
            };
            let start = if first == 0 { Start::Zero } else { Start::Output };
            let output = output.at(0, column);
            let product = OuterProduct {
                left: left.cast(),
                left_step: 1,
                right: panel,
                output,
                rows,
                columns: width,
                depth: steps,
                start,
            };
            let mut ahead = Prefetcher::new(next, panel_columns, panel_depth, product.turns::<V>());
            // SAFETY: the panel lies within the weights, and its transpose fits the workspace.
            unsafe {
                weights.at(column, first).transpose::<V>(panel, width, steps, &mut ahead);
                product.run::<V>(&mut ahead);
            }
        }
    }
}

/// [`Dot`] with weights stored as `[depth, columns]`.
pub(super) unsafe extern "C" fn dot_transposed<V: Vector, W: Format<Lane = F32>>(arguments: *const u8) {
    /// Rows of weights that are multiplied while as many more are prefetched.
    const BLOCK_DEPTH: usize = 64;

    // SAFETY: the caller passes a `Dot`.
    let dot = unsafe { arguments.cast::<Dot>().read_unaligned() };
    let (input, weights) = (Matrix::new(dot.input, dot.input_stride), Matrix::<W>::new(dot.weights, dot.weight_stride));

    for first in (0..dot.depth).step_by(BLOCK_DEPTH) {
        let product = OuterProduct {
            left: input.at(0, first),
            left_step: 1,
            right: weights.at(first, 0),
            output: Matrix::new(dot.output, dot.output_stride),
            rows: dot.rows,
            columns: dot.columns,
            depth: BLOCK_DEPTH.min(dot.depth - first),
            start: if first == 0 { Start::Zero } else { Start::Output },
        };
        let next = weights.at(first + product.depth, 0);
        // SAFETY: the block lies within the memory that the caller describes.
        unsafe { product.run::<V>(&mut Prefetcher::new(next, BLOCK_DEPTH, dot.columns, product.turns::<V>())) };
    }
}
