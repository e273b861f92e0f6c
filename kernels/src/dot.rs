//! Products of activations with weights that are used where they lie.
//!
//! Few rows read the weights once, as inner products. Many rows repay transposing them into panels. Callers walk a
//! matrix in order, so both ways prefetch past the last column.

use dsc_abi::cpu::Dot;

use super::inner::{self, InnerProduct};
use super::matrix::{F32, Format, Matrix};
use super::outer::{OuterProduct, Start};
use super::panels::PanelProduct;
use super::prefetch::Prefetcher;
use super::simd::Vector;

/// The most rows that are faster as inner products. Their register tiles suffer most when registers are few.
const fn most_inner_rows<V: Vector>() -> usize {
    if V::REGISTERS >= 32 { 60 } else { 16 }
}

/// [`Dot`] with weights stored as `[columns, depth]`.
pub(crate) unsafe extern "C" fn dot<V: Vector, I: Format, W: Format<Lane = I::Lane>, const INVARIANT: bool>(
    arguments: *const u8,
) {
    // SAFETY: the caller passes a `Dot` that describes its memory.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        let product = describe::<I, W>(&dot);
        if INVARIANT { product.run_invariant::<V>(dot.workspace) } else { multiply::<V, I, W>(product, dot.workspace) }
    }
}

/// [`Dot`] of bf16 with bf16, for CPUs that multiply them in pairs.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe extern "C" fn dot_pairs<V: Vector, const INVARIANT: bool>(arguments: *const u8) {
    use super::matrix::{Bf16, Pair};
    use super::prefetch::LINE;
    use dsc_abi::cpu::WORKSPACE_BYTES;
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
            if !INVARIANT
                && collide
                && (9..=most_inner_rows::<V>()).contains(&rows)
                && rows * row_bytes <= WORKSPACE_BYTES
            {
                let copy = Matrix::new(dot.workspace, row_bytes / Pair::BYTES);
                left.widen::<V>(copy, rows, depth / 2);
                left = copy;
            }
            let pairs = InnerProduct { left, right, output, rows, columns, depth: depth / 2, accumulate, ahead };
            if INVARIANT { pairs.run_invariant::<V>(dot.workspace) } else { multiply::<V, _, _>(pairs, dot.workspace) }
        }
        if depth % 2 == 1 {
            let (left, right) = (left.at(0, depth - 1), right.at(0, depth - 1));
            InnerProduct { left, right, depth: 1, accumulate: depth > 1, ..all }.run::<super::simd::Scalar>();
        }
    }
}

fn describe<I: Format, W: Format>(dot: &Dot) -> InnerProduct<I, W> {
    let weights = Matrix::new(dot.weights, dot.weight_stride);
    let rows_ahead = dot.prefetch.div_ceil(dot.depth * W::BYTES).next_multiple_of(inner::TILE_COLUMNS);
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
    let InnerProduct { left, right, output, rows, columns, depth, ahead, .. } = product;
    let transposed = if rows > most_inner_rows::<V>() { columns - columns % V::LANES } else { 0 };
    // SAFETY: the parts divide the product between them.
    unsafe {
        if rows == 1 {
            return product.stream::<V>(depth);
        }
        if transposed > 0 {
            PanelProduct { input: left, output, rows, columns: transposed, depth, workspace }.run::<V>(&right);
        }
        let (right, ahead, output) = (right.at(transposed, 0), ahead.at(transposed, 0), output.at(0, transposed));
        InnerProduct { right, ahead, output, columns: columns - transposed, ..product }.run::<V>();
    }
}

/// [`Dot`] with weights stored as `[depth, columns]`.
pub(crate) unsafe extern "C" fn dot_transposed<V: Vector, W: Format<Lane = F32>>(arguments: *const u8) {
    /// Rows of weights that are multiplied while as many more are prefetched.
    const BLOCK_DEPTH: usize = 128;
    /// The columns of those that are widened at a time, which then fit the first-level cache.
    const WIDENED_COLUMNS: usize = 64;

    // SAFETY: the caller passes a `Dot`.
    let dot = unsafe { arguments.cast::<Dot>().read_unaligned() };
    let (input, weights) = (Matrix::new(dot.input, dot.input_stride), Matrix::<W>::new(dot.weights, dot.weight_stride));
    let output = Matrix::new(dot.output, dot.output_stride);

    let widens = W::BYTES < F32::BYTES && dot.rows >= inner::WIDENING_ROWS;
    let block_columns = if widens { WIDENED_COLUMNS } else { dot.columns };
    for column in (0..dot.columns).step_by(block_columns) {
        for first in (0..dot.depth).step_by(BLOCK_DEPTH) {
            let (left, right, output) = (input.at(0, first), weights.at(first, column), output.at(0, column));
            let (rows, columns, depth) =
                (dot.rows, block_columns.min(dot.columns - column), BLOCK_DEPTH.min(dot.depth - first));
            let start = if first == 0 { Start::Zero } else { Start::Output };
            let product = OuterProduct { left, left_step: 1, right, output, rows, columns, depth, start };
            let mut ahead = Prefetcher::new(right.at(depth, 0), BLOCK_DEPTH, columns, product.turns::<V>());
            // SAFETY: the block lies within the memory that the caller describes, and widened it fits the workspace.
            unsafe {
                if widens {
                    let widened = Matrix::<F32>::new(dot.workspace, columns);
                    right.widen::<V>(widened, depth, columns);
                    OuterProduct { left, left_step: 1, right: widened, output, rows, columns, depth, start }
                        .run::<V>(&mut ahead);
                } else {
                    product.run::<V>(&mut ahead);
                }
            }
        }
    }
}
