//! The products of CPUs with AVX-512 BF16 and VBMI.

use dsc_abi::cpu::PrimitiveFn;
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use super::decode::Target;
use super::staged::Staged;
use super::{CodeKind, E2M1, E4M3, E8M0, Product, ScaleKind, dot, fused, staged};
use crate::matrix::{Bf16, F32, Pair};
use crate::panels::PanelProduct;
use crate::simd::{Avx512Bf16, Avx512F, Decoder, E2M1Pairs, E4M3Pairs, E4M3Singles};

/// For f32 inputs, if plain AVX-512 would be slower.
pub(super) fn resolve_f32(format: BlockFloat) -> Option<PrimitiveFn> {
    match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => Some(dot::<Avx512F, E4M3, E8M0, F32, E4M3Singles, false>),
        (Code::E4M3, Scale::E4M3) => Some(dot::<Avx512F, E4M3, E4M3, F32, E4M3Singles, false>),
        (Code::E4M3, Scale::F32) => Some(dot::<Avx512F, E4M3, F32, F32, E4M3Singles, false>),
        (Code::E2M1, _) => None,
    }
}

/// For bf16 inputs.
pub(super) fn resolve_bf16(format: BlockFloat) -> PrimitiveFn {
    match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => dot_pairs::<E4M3, E8M0, E4M3Pairs>,
        (Code::E4M3, Scale::E4M3) => dot_pairs::<E4M3, E4M3, E4M3Pairs>,
        (Code::E4M3, Scale::F32) => dot_pairs::<E4M3, F32, E4M3Pairs>,
        (Code::E2M1, Scale::E8M0) => dot_pairs::<E2M1, E8M0, E2M1Pairs>,
        (Code::E2M1, Scale::E4M3) => dot_pairs::<E2M1, E4M3, E2M1Pairs>,
        (Code::E2M1, Scale::F32) => dot_pairs::<E2M1, F32, E2M1Pairs>,
    }
}

unsafe extern "C" fn dot_pairs<C: CodeKind, S: ScaleKind, D: Decoder<Lane = Pair>>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory. Pairs are used only if the depth is even.
    unsafe {
        let product = Product::<Bf16>::read(arguments, C::CODE, S::SCALE);
        let Product { input, weights, output, rows, columns, depth, workspace } = product;
        let pairs = Product { input: input.cast::<Pair>(), weights, output, rows, columns, depth, workspace };
        // A scale of one byte has at most four significant bits, as a code has, so their product is exact in bf16.
        let is_exact = S::SCALE != Scale::F32;
        if rows <= D::MOST_ROWS && fused::can_multiply::<D, Pair>(&pairs) {
            fused::multiply::<D, Pair>(&pairs);
        } else if is_exact && depth.is_multiple_of(2) {
            PanelProduct { input: pairs.input, output, rows, columns, depth: depth / 2, workspace }
                .run::<Avx512Bf16>(&Staged::<C, Bf16>::new(weights));
        } else {
            staged::multiply::<Avx512F, C, Bf16>(&product);
        }
    }
}

impl Target<Avx512Bf16> for Bf16 {
    type Stage = Pair;

    #[inline(always)]
    unsafe fn store(numbers: Avx512Bf16, target: *mut u8) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { numbers.store_bf16(target) }
    }

    #[inline(always)]
    unsafe fn store_one(number: f32, target: *mut u8) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { target.cast::<u16>().write_unaligned((number.to_bits() >> 16) as u16) }
    }
}
