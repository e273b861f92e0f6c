//! Faster FP8 and FP4 matmuls for CPUs with AVX-512 VBMI, some of which also need BF16 or AMX.

use dsc_abi::cpu::{DotEncoded, PrimitiveFn};
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use super::quads::Aligned;
use super::stored::Stored;
use super::tiles::dot_on_tiles;
use super::{CodeKind, E2M1, E4M3, E8M0, ScaleKind, dot, exponents};
use crate::amx::Amx;
use crate::matmul::Paired;
use crate::matrix::{Bf16, F32};
use crate::simd::{Avx512, Avx512F, extension};
use crate::table::Kernels;
use crate::{Isa, decoded};

type Vbmi = Avx512<{ extension::VBMI }>;

/// Replaces the `kernels` for plain AVX-512 with faster ones, where `isa` has any.
pub(super) fn improve(kernels: Kernels, format: BlockFloat, isa: Isa) -> Kernels {
    let [dot_f32, dot_bf16] = match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => dots::<E8M0>(),
        (Code::E4M3, Scale::E4M3) => dots::<E4M3>(),
        (Code::E4M3, Scale::F32) => dots::<F32>(),
        (Code::E2M1, _) => [kernels.dot_f32, kernels.dot_bf16],
    };
    let in_pairs = match isa {
        Isa::Amx => Some(dot_on_tiles::<Vbmi, Amx>(format)),
        Isa::Avx512Bf16 if (format.code, format.scale) == (Code::E4M3, Scale::E8M0) => Some(exponents::dot as _),
        Isa::Avx512Bf16 => dot_in_pairs::<{ extension::BF16_VBMI }>(format),
        _ => None,
    };
    Kernels { dot_f32, dot_bf16: in_pairs.unwrap_or(dot_bf16), ..kernels }
}

fn dots<S: ScaleKind>() -> [PrimitiveFn; 2] {
    [dot::<Vbmi, E4M3, S, F32>, dot::<Vbmi, E4M3, S, Bf16>]
}

/// The matmul that takes bf16 inputs in pairs, if the weights are exact in bf16. They are when the scale is one byte,
/// since both it and a code then have at most four significant bits.
pub(crate) fn dot_in_pairs<const EXTENSION: u8>(format: BlockFloat) -> Option<PrimitiveFn> {
    match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => Some(dot_pairs::<EXTENSION, E4M3, E8M0>),
        (Code::E4M3, Scale::E4M3) => Some(dot_pairs::<EXTENSION, E4M3, E4M3>),
        (Code::E2M1, Scale::E8M0) => Some(dot_pairs::<EXTENSION, E2M1, E8M0>),
        (Code::E2M1, Scale::E4M3) => Some(dot_pairs::<EXTENSION, E2M1, E4M3>),
        (_, Scale::F32) => None,
    }
}

pub(super) unsafe extern "C" fn dot_pairs<const EXTENSION: u8, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and the pairs make up its depth.
    unsafe {
        let described = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Aligned::<C>::new(Stored::new(&described, C::CODE, S::SCALE));
        match decoded::matmul(&described).in_pairs().zip(weights) {
            Some((matmul, weights)) => matmul.run::<Avx512<EXTENSION>, _>(Paired(weights)),
            None => dot::<Avx512F, C, S, Bf16>(arguments),
        }
    }
}
