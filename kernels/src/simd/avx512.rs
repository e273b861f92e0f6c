//! Vectors of sixteen lanes, with AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::bytes::{self, ByteVector};
use super::{CodeVector, MAX_LANES, MAX_QUADS, PairVector, QUAD, QuadVector, Vector};
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES};

/// A vector on a CPU that has AVX-512 F, BW, DQ and VL, and the given [extension].
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const EXTENSION: u8>(pub(super) __m512);

pub(crate) type Avx512F = Avx512<{ extension::NONE }>;
pub(crate) type Avx512Vnni = Avx512<{ extension::VNNI }>;
pub(crate) type Avx512Bf16 = Avx512<{ extension::BF16 }>;

/// The further instructions that an [`Avx512`] may use.
pub(crate) mod extension {
    pub(crate) const NONE: u8 = 0;
    /// VNNI, which multiplies bytes.
    pub(crate) const VNNI: u8 = 1;
    /// BF16, which multiplies pairs of bf16.
    pub(crate) const BF16: u8 = 2;
    /// VBMI, which permutes bytes across a whole vector.
    pub(crate) const VBMI: u8 = 4;
    pub(crate) const BF16_VBMI: u8 = BF16 | VBMI;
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

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")]
fn with_vbmi(body: impl FnOnce()) {
    body();
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vbmi")]
fn with_bf16_vbmi(body: impl FnOnce()) {
    body();
}

/// The low and the high bytes of the bf16 number of each E4M3 code that has no sign.
const E4M3_BYTES: [[__m512i; 2]; 2] = {
    let (mut tables, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        [tables[0][code], tables[1][code]] = bytes::bf16_bytes(E4M3_VALUES[code]);
        code += 1;
    }
    // SAFETY: any bytes make a vector.
    unsafe { transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(tables) }
};

impl<const EXTENSION: u8> Avx512<EXTENSION> {
    #[inline(always)]
    pub(crate) fn bits(self) -> __m512i {
        // SAFETY: the vector proves the instructions.
        unsafe { _mm512_castps_si512(self.0) }
    }

    #[inline(always)]
    pub(crate) unsafe fn of_bits(bits: __m512i) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { Self(_mm512_castsi512_ps(bits)) }
    }
}

impl<const EXTENSION: u8> Vector for Avx512<EXTENSION> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Single = super::Portable<1, true>;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) {
            match EXTENSION {
                extension::BF16 => with_bf16(body),
                extension::VBMI => with_vbmi(body),
                extension::BF16_VBMI => with_bf16_vbmi(body),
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

        fn transpose(square: &mut [Self; MAX_LANES]) {
            // Each 4 x 4 block is transposed where it lies, and then the blocks change places.
            for four in square.as_chunks_mut::<4>().0 {
                *four = Self::transpose_quads(*four);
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
            if EXTENSION & extension::BF16 == 0 {
                return super::mul_add_split_pairs(self, factor, addend);
            }
            let (left, right) = (transmute::<__m512, __m512bh>(self.0), transmute::<__m512, __m512bh>(factor.0));
            Self(_mm512_dpbf16_ps(addend.0, left, right))
        }
    }
}

impl<const EXTENSION: u8> QuadVector for Avx512<EXTENSION> {
    intrinsics! {
        unsafe fn splat_quad(source: *const u8) -> Self { Self(_mm512_broadcast_f32x4(_mm_loadu_ps(source.cast()))) }

        unsafe fn load_quads(sources: [*const u8; MAX_QUADS]) -> Self {
            let mut quads = _mm512_castps128_ps512(_mm_loadu_ps(sources[0].cast()));
            quads = _mm512_mask_broadcast_f32x4(quads, 0x00f0, _mm_loadu_ps(sources[1].cast()));
            quads = _mm512_mask_broadcast_f32x4(quads, 0x0f00, _mm_loadu_ps(sources[2].cast()));
            Self(_mm512_mask_broadcast_f32x4(quads, 0xf000, _mm_loadu_ps(sources[3].cast())))
        }

        unsafe fn load_two_quads(sources: [*const u8; MAX_QUADS]) -> [Self; 2] {
            let [a, b, c, d] = sources;
            let first = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(_mm256_loadu_ps(a.cast())), _mm256_loadu_ps(b.cast()));
            let last = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(_mm256_loadu_ps(c.cast())), _mm256_loadu_ps(d.cast()));
            [Self(_mm512_shuffle_f32x4::<0x88>(first, last)), Self(_mm512_shuffle_f32x4::<0xdd>(first, last))]
        }

        unsafe fn fill_quads(numbers: [f32; MAX_QUADS]) -> Self {
            let four = _mm512_castps128_ps512(_mm_loadu_ps(numbers.as_ptr()));
            Self(_mm512_permutexvar_ps(_mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3), four))
        }

        fn widen_bf16(self) -> [Self; 2] {
            let zero = _mm512_setzero_si512();
            [Self::of_bits(_mm512_unpacklo_epi16(zero, self.bits())), Self::of_bits(_mm512_unpackhi_epi16(zero, self.bits()))]
        }

        fn widen_f16(self) -> [Self; 2] {
            let halves = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), self.bits());
            [Self(_mm512_cvtph_ps(_mm512_castsi512_si256(halves))), Self(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(halves)))]
        }

        fn e4m3_to_bf16(self) -> [Self; 2] {
            if EXTENSION & extension::VBMI == 0 {
                return bytes::e4m3_to_bf16(self);
            }
            let [[a, b], [c, d]] = E4M3_BYTES;
            let low = Self::of_bits(_mm512_permutex2var_epi8(a, self.bits(), b));
            let high = Self::of_bits(_mm512_permutex2var_epi8(c, self.bits(), d));
            low.interleave(high.xor(self.and(Self::of_table([0x80; 16]))))
        }

        fn bytes_to_exponents(self) -> [Self; 4] {
            let (bits, mask) = (self.bits(), Self::splat(f32::INFINITY));
            [
                Self::of_bits(_mm512_slli_epi32::<23>(bits)).and(mask),
                Self::of_bits(_mm512_slli_epi32::<15>(bits)).and(mask),
                Self::of_bits(_mm512_slli_epi32::<7>(bits)).and(mask),
                Self::of_bits(_mm512_srli_epi32::<1>(bits)).and(mask),
            ]
        }

        fn sum_quads(vectors: [Self; QUAD]) -> Self {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            Self(_mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd)))
        }
    }

    #[inline(always)]
    fn e2m1_to_bf16(self) -> [Self; 4] {
        bytes::e2m1_to_bf16(self)
    }
}

impl<const EXTENSION: u8> PairVector for Avx512<EXTENSION> {
    intrinsics! {
        fn narrow_to_bf16(self, last: Self) -> Self {
            Self::of_bits(_mm512_packus_epi32(_mm512_srli_epi32::<16>(self.bits()), _mm512_srli_epi32::<16>(last.bits())))
        }

        fn transpose_quads(vectors: [Self; QUAD]) -> [Self; QUAD] {
            let [a, b, c, d] = vectors;
            let (ab_low, ab_high) = (_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let (cd_low, cd_high) = (_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            [
                Self(_mm512_shuffle_ps::<0x44>(ab_low, cd_low)),
                Self(_mm512_shuffle_ps::<0xee>(ab_low, cd_low)),
                Self(_mm512_shuffle_ps::<0x44>(ab_high, cd_high)),
                Self(_mm512_shuffle_ps::<0xee>(ab_high, cd_high)),
            ]
        }
    }
}

impl<const EXTENSION: u8> ByteVector for Avx512<EXTENSION> {
    intrinsics! {
        unsafe fn of_table(bytes: [u8; 16]) -> Self { Self::splat_quad(bytes.as_ptr()) }

        fn and(self, other: Self) -> Self { Self::of_bits(_mm512_and_si512(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of_bits(_mm512_xor_si512(self.bits(), other.bits())) }
        fn wrapping_add(self, other: Self) -> Self { Self::of_bits(_mm512_add_epi8(self.bits(), other.bits())) }
        fn select(self, table: Self) -> Self { Self::of_bits(_mm512_shuffle_epi8(table.bits(), self.bits())) }

        fn select_or_zero(self, table: Self) -> Self {
            // The shuffle gives zero for a byte whose top bit is set.
            Self::of_bits(_mm512_adds_epu8(self.bits(), _mm512_set1_epi8(0x70))).select(table)
        }

        fn shift_nibbles(self) -> [Self; 2] {
            let (up, down) = (_mm512_slli_epi16::<4>(self.bits()), _mm512_srli_epi16::<4>(self.bits()));
            [Self::of_bits(up).and(Self::of_table([0xf0; 16])), Self::of_bits(down).and(Self::of_table([0xf; 16]))]
        }

        fn interleave(self, other: Self) -> [Self; 2] {
            let (a, b) = (self.bits(), other.bits());
            [Self::of_bits(_mm512_unpacklo_epi8(a, b)), Self::of_bits(_mm512_unpackhi_epi8(a, b))]
        }
    }
}

impl<const EXTENSION: u8> CodeVector for Avx512<EXTENSION> {
    intrinsics! {
        unsafe fn load_e4m3(source: *const u8) -> Self {
            let halves = super::avx2::e4m3_to_f16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source.cast())));
            Self(_mm512_cvtph_ps(halves)).mul(Self::splat(256.0))
        }

        unsafe fn load_e2m1(source: *const u8) -> Self {
            let [first, second] = source.cast::<[i32; 2]>().read_unaligned();
            let words = _mm512_mask_set1_epi32(_mm512_set1_epi32(first), 0xff00, second);
            let places = _mm512_broadcast_i32x8(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            Self(_mm512_permutexvar_ps(_mm512_srlv_epi32(words, places), _mm512_loadu_ps(E2M1_VALUES.as_ptr())))
        }

        unsafe fn load_exponents(source: *const u8) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(_mm_loadu_si128(source.cast())))))
        }
    }
}
