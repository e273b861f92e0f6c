//! Products of activations with weights that are used where they lie.

use dsc_abi::cpu::Dot;

use super::matmul::Matmul;
use super::matrix::{F32, Format, Matrix};
use super::outer::{OuterProduct, Start};
use super::prefetch::Prefetcher;
use super::simd::{QuadVector, Vector};
#[cfg(target_arch = "x86_64")]
use super::{
    amx::{Tiles, pairs},
    matrix::{Bf16, Pair},
    simd::PairVector,
};

/// [`Dot`] with weights stored as `[columns, depth]`.
pub(crate) unsafe extern "C" fn dot<V: QuadVector, I: Format, W: Format<Lane = I::Lane>>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        matmul::<I>(&dot).run::<V, _>(Matrix::<W>::new(dot.weights, dot.weight_stride));
    }
}

/// [`Dot`] of bf16 with bf16, in pairs if the depth is even.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe extern "C" fn dot_pairs<V: QuadVector>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory, and the pairs make up its depth.
    unsafe {
        let described = arguments.cast::<Dot>().read_unaligned();
        let weights = Matrix::<Bf16>::new(described.weights, described.weight_stride);
        match matmul(&described).in_pairs() {
            Some(matmul) => matmul.run::<V, _>(weights.cast::<Pair>()),
            None => dot::<super::simd::Avx512F, Bf16, Bf16>(arguments),
        }
    }
}

/// [`Dot`] of bf16 with bf16, on tiles if the depth is even.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe extern "C" fn dot_on_tiles<V: PairVector, T: Tiles>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory, and the pairs make up its depth.
    unsafe {
        let described = arguments.cast::<Dot>().read_unaligned();
        let weights = Matrix::<Bf16>::new(described.weights, described.weight_stride);
        match matmul(&described).in_pairs() {
            Some(matmul) => pairs::multiply::<V, T, _>(matmul, weights.cast::<Pair>(), None),
            None => dot::<V, Bf16, Bf16>(arguments),
        }
    }
}

fn matmul<I: Format>(dot: &Dot) -> Matmul<I> {
    let Dot { rows, columns, depth, prefetch, workspace, .. } = *dot;
    let (input, output) = (Matrix::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
    Matmul { input, output, rows, columns, depth, prefetch, workspace }
}

/// [`Dot`] with weights stored as `[depth, columns]`.
pub(crate) unsafe extern "C" fn dot_transposed<V: Vector, W: Format<Lane = F32>>(arguments: *const u8) {
    /// Rows of weights that are multiplied while as many more are prefetched.
    const BLOCK_DEPTH: usize = 128;
    /// From so many rows on, it pays to widen weights once, before they are multiplied.
    const WIDENING_ROWS: usize = 16;
    /// The columns that are widened at a time, which then fit the first-level cache.
    const WIDENED_COLUMNS: usize = 64;

    // SAFETY: the caller passes a `Dot`.
    let dot = unsafe { arguments.cast::<Dot>().read_unaligned() };
    let (input, weights) = (Matrix::new(dot.input, dot.input_stride), Matrix::<W>::new(dot.weights, dot.weight_stride));
    let output = Matrix::new(dot.output, dot.output_stride);

    let widens = W::BYTES < F32::BYTES && dot.rows >= WIDENING_ROWS;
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
