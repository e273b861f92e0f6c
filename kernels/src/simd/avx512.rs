//! Vectors of sixteen lanes, with AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{CodeVector, MAX_LANES, Vector};
use crate::minifloat::E2M1_VALUES;

/// A vector on a CPU that has AVX-512 F, BW, DQ and VL, and the given [extension].
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const EXTENSION: u8>(pub(super) __m512);

pub(crate) type Avx512F = Avx512<{ extension::NONE }>;
pub(crate) type Avx512Vnni = Avx512<{ extension::VNNI }>;
pub(crate) type Avx512Bf16 = Avx512<{ extension::BF16 }>;

/// The further instructions that an [`Avx512`] may use.
mod extension {
    pub(super) const NONE: u8 = 0;
    /// Products of bytes.
    pub(super) const VNNI: u8 = 1;
    /// Products of bf16 pairs.
    pub(super) const BF16: u8 = 2;
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_no_extension(body: impl FnOnce()) {
    body();
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_vnni(body: impl FnOnce()) {
    body();
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_bf16(body: impl FnOnce()) {
    body();
}

impl<const EXTENSION: u8> Vector for Avx512<EXTENSION> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Single = super::Portable<1, true>;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) {
            match EXTENSION {
                extension::BF16 => with_bf16(body),
                extension::VNNI => with_vnni(body),
                _ => with_no_extension(body),
            }
        }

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
            assert!(EXTENSION == extension::BF16, "pairs are multiplied only where the instruction exists");
            let (left, right) = (transmute::<__m512, __m512bh>(self.0), transmute::<__m512, __m512bh>(factor.0));
            Self(_mm512_dpbf16_ps(addend.0, left, right))
        }
    }
}

impl<const EXTENSION: u8> CodeVector for Avx512<EXTENSION> {
    const E4M3_FACTOR: f32 = 256.0;

    intrinsics! {
        unsafe fn load_e4m3(source: *const u8) -> Self {
            let halves = super::avx2::e4m3_to_f16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source.cast())));
            Self(_mm512_cvtph_ps(halves)).mul(Self::splat(Self::E4M3_FACTOR))
        }

        unsafe fn load_e2m1(source: *const u8) -> Self {
            let [first, second] = source.cast::<[i32; 2]>().read_unaligned();
            let words = _mm512_mask_set1_epi32(_mm512_set1_epi32(first), 0xff00, second);
            let places = _mm512_broadcast_i32x8(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            Self(_mm512_castsi512_ps(_mm512_srlv_epi32(words, places))).pick_e2m1(0)
        }

        unsafe fn load_exponents(source: *const u8) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast())))))
        }

        unsafe fn load_chosen(source: *const u8, indices: Self) -> Self {
            let numbers = _mm512_zextps256_ps512(_mm256_loadu_ps(source.cast()));
            Self(_mm512_permutexvar_ps(_mm512_castps_si512(indices.0), numbers))
        }

        fn split_e4m3(self) -> [Self; 4] {
            let order: [u16; 32] = std::array::from_fn(|word| (word % 16 * 2 + word / 16) as u16);
            let order = _mm512_loadu_epi16(order.as_ptr().cast());
            let words = _mm512_permutexvar_epi16(order, _mm512_castps_si512(self.0));
            let (even, odd) = (high_e4m3_to_f16(_mm512_slli_epi16::<8>(words)), high_e4m3_to_f16(words));
            [
                Self(_mm512_cvtph_ps(_mm512_castsi512_si256(even))),
                Self(_mm512_cvtph_ps(_mm512_castsi512_si256(odd))),
                Self(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(even))),
                Self(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(odd))),
            ]
        }

        fn pick_e2m1(self, place: usize) -> Self {
            let codes = _mm512_srlv_epi32(_mm512_castps_si512(self.0), _mm512_set1_epi32(4 * place as i32));
            Self(_mm512_permutexvar_ps(codes, _mm512_loadu_ps(E2M1_VALUES.as_ptr())))
        }

        fn unzip(self, next: Self) -> [Self; 2] {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [Self(_mm512_permutex2var_ps(self.0, even, next.0)), Self(_mm512_permutex2var_ps(self.0, odd, next.0))]
        }
    }
}

intrinsics! {
    // As `avx2::e4m3_to_f16`, for the high byte of each word.
    unsafe fn high_e4m3_to_f16(words: __m512i) -> __m512i {
        let shifted = _mm512_and_si512(_mm512_srai_epi16::<1>(words), _mm512_set1_epi16(!0x7f));
        let carried = _mm512_add_epi16(shifted, _mm512_set1_epi16(0x80));
        _mm512_xor_si512(shifted, _mm512_and_si512(carried, _mm512_set1_epi16(0x4000)))
    }
}
