//! Vectors of sixteen lanes, with AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{MAX_LANES, Vector};

/// `BF16` says whether the CPU also multiplies bf16 pairs.
#[derive(Clone, Copy)]
pub(in crate::primitives) struct Avx512<const BF16: bool>(__m512);

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn without_bf16(body: impl FnOnce()) {
    body();
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_bf16(body: impl FnOnce()) {
    body();
}

impl<const BF16: bool> Vector for Avx512<BF16> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) { if BF16 { with_bf16(body) } else { without_bf16(body) } }

        unsafe fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        unsafe fn load(source: *const u8) -> Self { Self(_mm512_loadu_ps(source.cast())) }
        unsafe fn load_f16(source: *const u8) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(source.cast()))) }
        unsafe fn load_bf16(source: *const u8) -> Self {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened)))
        }
        unsafe fn store(self, target: *mut u8) { _mm512_storeu_ps(target.cast(), self.0) }

        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(other.0, self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(other.0, self.0)) }
        fn scale(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }

        fn if_less(self, limit: Self, below: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0), otherwise.0, below.0))
        }

        fn sums(vectors: [Self; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            let quarters = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps::<1>(quarters));
            let sums = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            transmute::<__m128, [f32; 4]>(sums)
        }

        fn transpose(square: &mut [Self; MAX_LANES]) {
            // Each 4 x 4 block is transposed where it lies, and then the blocks change places.
            for four in square.as_chunks_mut::<4>().0 {
                let [a, b, c, d] = *four;
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
                four[0].0 = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                four[1].0 = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
                four[2].0 = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                four[3].0 = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for i in 0..4 {
                let (a, b, c, d) = (square[i].0, square[i + 4].0, square[i + 8].0, square[i + 12].0);
                let (ab_low, ab_high) = (_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xee>(a, b));
                let (cd_low, cd_high) = (_mm512_shuffle_f32x4::<0x44>(c, d), _mm512_shuffle_f32x4::<0xee>(c, d));
                square[i].0 = _mm512_shuffle_f32x4::<0x88>(ab_low, cd_low);
                square[i + 4].0 = _mm512_shuffle_f32x4::<0xdd>(ab_low, cd_low);
                square[i + 8].0 = _mm512_shuffle_f32x4::<0x88>(ab_high, cd_high);
                square[i + 12].0 = _mm512_shuffle_f32x4::<0xdd>(ab_high, cd_high);
            }
        }

        fn split_pairs(self) -> [Self; 2] {
            let bits = _mm512_castps_si512(self.0);
            let second = _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff));
            [Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))), Self(_mm512_castsi512_ps(second))]
        }

        fn mul_add_pairs(self, factor: Self, addend: Self) -> Self {
            assert!(BF16, "pairs are multiplied only where the instruction exists");
            let (left, right) = (transmute::<__m512, __m512bh>(self.0), transmute::<__m512, __m512bh>(factor.0));
            Self(_mm512_dpbf16_ps(addend.0, left, right))
        }
    }
}
