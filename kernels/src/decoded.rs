//! The fallback for any encoding: float matmuls that first decode their weights to memory, and lookups of rows.

use std::marker::PhantomData;
use std::ops::Range;

use dsc_abi::Packing;
use dsc_abi::cpu::{DecodeRow, DotEncoded, WORKSPACE_BYTES};

use crate::matmul::{Matmul, Staged};
use crate::matrix::{Bf16, F32, Format, Matrix};
use crate::outer::{OuterProduct, Start};
use crate::prefetch::Prefetcher;
use crate::simd::{QuadVector, Vector};
use crate::table::Kernels;

/// The addresses of a matrix's codes and scales, and the length of its rows.
#[derive(Clone, Copy)]
pub(crate) struct Planes {
    pub(crate) codes: *const u8,
    pub(crate) scales: *const u8,
    pub(crate) row_len: usize,
}

/// A decoder for the rows of one encoding in one packing.
pub(crate) trait RowDecoder {
    const PACKING: Packing;

    /// Calls `emit` with each number in these `columns` of a `row`, in order.
    unsafe fn decode(matrix: Planes, row: usize, columns: Range<usize>, emit: impl FnMut(f32));
}

/// Builds all the kernels that an encoding must have from its decoder.
pub(crate) fn kernels<V: QuadVector, D: RowDecoder>() -> Kernels {
    Kernels {
        packing: D::PACKING,
        dot_f32: dot::<V, F32, D>,
        dot_bf16: dot::<V, Bf16, D>,
        dot_transposed: dot_transposed::<V, D>,
        decode_row: decode_row::<D>,
        int8: None,
    }
}

unsafe extern "C" fn decode_row<D: RowDecoder>(arguments: *const u8) {
    // SAFETY: the caller passes a `DecodeRow` that describes its memory.
    unsafe {
        let DecodeRow { codes, scales, row_len, row, numbers, .. } = arguments.cast::<DecodeRow>().read_unaligned();
        let weights = Decoded::<D> { matrix: Planes { codes, scales, row_len }, first: [0, 0], decoder: PhantomData };
        weights.write(row, 0..row_len, Matrix::new(numbers, 1));
    }
}

unsafe extern "C" fn dot<V: QuadVector, I: Format<Lane = F32>, D: RowDecoder>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Decoded::<D>::of(&dot);
        matmul::<I>(&dot).run::<V, _>(Staged(&|column, depths, target| weights.write(column, depths, target)));
    }
}

/// The product that `dot` describes, if its weights are stored as `[columns, depth]`.
pub(crate) fn matmul<I: Format>(dot: &DotEncoded) -> Matmul<I> {
    let DotEncoded { rows, columns, depth, prefetch, workspace, .. } = *dot;
    let (input, output) = (Matrix::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
    Matmul { input, output, rows, columns, depth, prefetch, workspace }
}

unsafe extern "C" fn dot_transposed<V: Vector, D: RowDecoder>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and each block lies within the weights.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Decoded::<D>::of(&dot);
        multiply_transposed::<V>(&dot, |rows, columns, target, ticks| {
            for (index, row) in rows.enumerate() {
                weights.write(row, columns.clone(), target.at(index, 0));
            }
            // Decoding is slow enough for the hardware to keep ahead of it.
            Prefetcher::new(target, 0, 0, ticks)
        });
    }
}

/// Multiplies with weights that are stored as `[depth, columns]`, a block at a time.
///
/// `decode` writes some rows and columns of the weights. It returns a prefetcher for the rows below them, which is to
/// take the given number of ticks.
pub(crate) unsafe fn multiply_transposed<V: Vector>(
    dot: &DotEncoded,
    decode: impl Fn(Range<usize>, Range<usize>, Matrix<F32>, usize) -> Prefetcher,
) {
    const BLOCK_DEPTH: usize = 32;
    const BLOCK_COLUMNS: usize = 256;
    const { assert!(4 * BLOCK_DEPTH * BLOCK_COLUMNS <= WORKSPACE_BYTES) };

    let (input, output) = (Matrix::<F32>::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
    for column in (0..dot.columns).step_by(BLOCK_COLUMNS) {
        let columns = BLOCK_COLUMNS.min(dot.columns - column);
        for first in (0..dot.depth).step_by(BLOCK_DEPTH) {
            let depth = BLOCK_DEPTH.min(dot.depth - first);
            let block = OuterProduct {
                left: input.at(0, first),
                left_step: 1,
                right: Matrix::<F32>::new(dot.workspace, columns),
                output: output.at(0, column),
                rows: dot.rows,
                columns,
                depth,
                start: if first == 0 { Start::Zero } else { Start::Output },
            };
            let mut ahead = decode(first..first + depth, column..column + columns, block.right, block.ticks::<V>());
            // SAFETY: the caller vouches for the matrices, and the block fits the workspace.
            unsafe { block.run::<V>(&mut ahead) };
        }
    }
}

/// An encoded matrix, viewed from some row and column on.
struct Decoded<D> {
    matrix: Planes,
    first: [usize; 2],
    decoder: PhantomData<D>,
}

impl<D: RowDecoder> Decoded<D> {
    fn of(&DotEncoded { codes, scales, row_len, first_row, first_column, .. }: &DotEncoded) -> Self {
        Self { matrix: Planes { codes, scales, row_len }, first: [first_row, first_column], decoder: PhantomData }
    }

    /// Writes some numbers of a row to the first row of `target`.
    unsafe fn write(&self, row: usize, columns: Range<usize>, mut target: Matrix<F32>) {
        let [first_row, first_column] = self.first;
        // SAFETY: the caller vouches for these numbers of the row, and for the target.
        unsafe {
            D::decode(
                self.matrix,
                first_row + row,
                first_column + columns.start..first_column + columns.end,
                |number| {
                    target.set(0, 0, number);
                    target = target.at(0, 1);
                },
            );
        }
    }
}
