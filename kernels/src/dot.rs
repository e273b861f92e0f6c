//! Matmuls with unencoded weights that are stored as `[columns, depth]`, and are read in place.

use dsc_abi::cpu::Dot;

use super::matmul::Matmul;
use super::matrix::{F32, Format, Matrix};
use super::simd::{MAX_QUADS, QuadVector};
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

/// [`Dot`] of f32 with f32. If the columns are so few that they would leave most of a panel empty, the operands change
/// places, which gives the same bits.
pub(crate) unsafe extern "C" fn dot_f32<V: QuadVector>(arguments: *const u8) {
    const CHUNK_ROWS: usize = 64;
    // SAFETY: the caller passes a `Dot` that describes its memory, and the results of a chunk fit the array.
    unsafe {
        let described = arguments.cast::<Dot>().read_unaligned();
        if described.columns > V::QUADS || described.rows < V::LANES {
            return dot::<V, F32, F32>(arguments);
        }
        let (whole, mut results) = (matmul::<F32>(&described), [0.0f32; MAX_QUADS * CHUNK_ROWS]);
        let (input, output) = (
            Matrix::<F32>::new(described.weights, described.weight_stride),
            Matrix::new(results.as_mut_ptr(), CHUNK_ROWS),
        );
        for first in (0..whole.rows).step_by(CHUNK_ROWS) {
            let (rows, columns) = (whole.columns, CHUNK_ROWS.min(whole.rows - first));
            Matmul { input, output, rows, columns, ..whole }.run::<V, _>(whole.input.at(first, 0));
            for column in 0..columns {
                (0..rows).for_each(|row| whole.output.set(first + column, row, output.get(row, column)));
            }
        }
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
