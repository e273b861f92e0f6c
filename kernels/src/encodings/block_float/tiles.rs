//! AMX matmuls of bf16 inputs with FP8 or FP4 weights.

use dsc_abi::cpu::{DotEncoded, PrimitiveFn};
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use super::quads::Aligned;
use super::stored::Stored;
use super::{CodeKind, E2M1, E4M3, E8M0, ScaleKind, dot};
use crate::amx::Tiles;
use crate::amx::pairs::{Scales, multiply};
use crate::decoded;
use crate::matmul::{Paired, STEP};
use crate::matrix::{Bf16, F32};
use crate::simd::{CodeVector, PairVector};

/// The matmul for weights of this format. If their blocks do not suit tiles, it uses vectors for any number of rows.
pub(crate) fn dot_on_tiles<V: CodeVector + PairVector, T: Tiles>(format: BlockFloat) -> PrimitiveFn {
    match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => scaled_first::<V, T, E4M3, E8M0>,
        (Code::E4M3, Scale::E4M3) => scaled_first::<V, T, E4M3, E4M3>,
        (Code::E2M1, Scale::E8M0) => scaled_first::<V, T, E2M1, E8M0>,
        (Code::E2M1, Scale::E4M3) => scaled_first::<V, T, E2M1, E4M3>,
        (Code::E4M3, Scale::F32) => scaled_last::<V, T, E4M3>,
        (Code::E2M1, Scale::F32) => scaled_last::<V, T, E2M1>,
    }
}

/// A matmul that scales the weights as it decodes them. With a scale of one byte, a weight is exact in bf16.
unsafe extern "C" fn scaled_first<V: CodeVector + PairVector, T: Tiles, C: CodeKind, S: ScaleKind>(
    arguments: *const u8,
) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and the pairs make up its depth.
    unsafe {
        let described = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Aligned::<C>::new(Stored::new(&described, C::CODE, S::SCALE));
        match decoded::matmul(&described).in_pairs().zip(weights) {
            Some((matmul, weights)) => multiply::<V, T, _>(matmul, Paired(weights), None),
            None => dot::<V, C, S, Bf16>(arguments),
        }
    }
}

/// A matmul that scales the sums of each block. With a scale in f32, only the codes are exact in bf16.
unsafe extern "C" fn scaled_last<V: CodeVector + PairVector, T: Tiles, C: CodeKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and each scale is that of one of its weights.
    unsafe {
        let described = arguments.cast::<DotEncoded>().read_unaligned();
        let DotEncoded { block_columns, first_column, depth, .. } = described;
        let stored = Stored::new(&described, C::CODE, Scale::F32);
        let is_whole = [block_columns, depth].iter().all(|len| len.is_multiple_of(2 * STEP));
        let codes = Aligned::<C, false>::new(stored).filter(|_| is_whole && first_column.is_multiple_of(block_columns));
        let at = &|column, pairs: usize| stored.scales(column).get((first_column + 2 * pairs) / block_columns);
        match decoded::matmul(&described).in_pairs().zip(codes) {
            Some((matmul, codes)) => {
                multiply::<V, T, _>(matmul, Paired(codes), Some(Scales { depth: block_columns / 2, at }))
            }
            None => dot::<V, C, F32, Bf16>(arguments),
        }
    }
}
