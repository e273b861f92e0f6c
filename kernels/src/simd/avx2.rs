//! Vectors of eight lanes, with AVX2, FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;

use super::bytes::{self, ByteVector};
use super::int8::scale_for;
use super::vnni;
use super::{
    CodeVector, INPUT_SCALE, INPUT_START, Int8Vector, Int16Vector, MAX_LANES, MAX_QUADS, Portable, QUAD, QuadVector,
    Vector,
};
use crate::minifloat::E2M1_VALUES;

/// A vector on a CPU that has AVX2, FMA and F16C, and perhaps AVX-VNNI.
#[derive(Clone, Copy)]
pub(crate) struct Avx<const VNNI: bool>(__m256);

pub(crate) type Avx2 = Avx<false>;
pub(crate) type AvxVnni = Avx<true>;

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn without_vnni(body: impl FnOnce()) {
    body();
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni(body: impl FnOnce()) {
    body();
}

impl<const VNNI: bool> Avx<VNNI> {
    #[inline(always)]
    pub(super) fn bits(self) -> __m256i {
        // SAFETY: the vector proves the instructions.
        unsafe { _mm256_castps_si256(self.0) }
    }

    #[inline(always)]
    pub(super) unsafe fn of_bits(bits: __m256i) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { Self(_mm256_castsi256_ps(bits)) }
    }
}

impl<const VNNI: bool> Vector for Avx<VNNI> {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Single = Portable<1, true>;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) { if VNNI { with_vnni(body) } else { without_vnni(body) } }

        unsafe fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        unsafe fn load(source: *const u8) -> Self { Self(_mm256_loadu_ps(source.cast())) }
        unsafe fn load_f16(source: *const u8) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(source.cast()))) }
        unsafe fn load_bf16(source: *const u8) -> Self {
            // This takes one shuffle of bytes, where extending and then shifting would take two operations.
            let places = _mm256_setr_m128i(
                _mm_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7),
                _mm_setr_epi8(-1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15),
            );
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(source.cast()));
            Self(_mm256_castsi256_ps(_mm256_shuffle_epi8(twice, places)))
        }
        unsafe fn store(self, target: *mut u8) { _mm256_storeu_ps(target.cast(), self.0) }

        fn add(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(_mm256_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(other.0, self.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(other.0, self.0)) }

        fn if_less(self, limit: Self, below: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, below.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0)))
        }

        fn scale(self, exponent: Self) -> Self {
            // The power is applied as two factors, because it may not itself be a normal number.
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent.0), _mm256_set1_epi32(2 * 127));
            let half = _mm256_srai_epi32::<1>(biased);
            let first = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(half));
            let second = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_sub_epi32(biased, half)));
            self.mul(Self(first)).mul(Self(second))
        }

        fn transpose(square: &mut [Self; MAX_LANES]) {
            // Each 4 x 4 block is transposed where it lies, and then the blocks change places.
            for four in square[..8].as_chunks_mut::<4>().0 {
                let [a, b, c, d] = *four;
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
                four[0].0 = _mm256_shuffle_ps::<0x44>(ab_low, cd_low);
                four[1].0 = _mm256_shuffle_ps::<0xee>(ab_low, cd_low);
                four[2].0 = _mm256_shuffle_ps::<0x44>(ab_high, cd_high);
                four[3].0 = _mm256_shuffle_ps::<0xee>(ab_high, cd_high);
            }
            for i in 0..4 {
                let (a, b) = (square[i].0, square[i + 4].0);
                square[i].0 = _mm256_permute2f128_ps::<0x20>(a, b);
                square[i + 4].0 = _mm256_permute2f128_ps::<0x31>(a, b);
            }
        }

        fn split_pairs(self) -> [Self; 2] {
            let bits = _mm256_castps_si256(self.0);
            let second = _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff));
            [Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))), Self(_mm256_castsi256_ps(second))]
        }
    }
}

impl<const VNNI: bool> QuadVector for Avx<VNNI> {
    intrinsics! {
        unsafe fn splat_quad(source: *const u8) -> Self { Self::load_quads([source; MAX_QUADS]) }
        unsafe fn load_quads(sources: [*const u8; MAX_QUADS]) -> Self {
            Self(_mm256_loadu2_m128(sources[1].cast(), sources[0].cast()))
        }
        unsafe fn fill_quads(numbers: [f32; MAX_QUADS]) -> Self {
            Self(_mm256_blend_ps::<0xf0>(_mm256_set1_ps(numbers[0]), _mm256_set1_ps(numbers[1])))
        }

        fn widen_bf16(self) -> [Self; 2] {
            let zero = _mm256_setzero_si256();
            [Self::of_bits(_mm256_unpacklo_epi16(zero, self.bits())), Self::of_bits(_mm256_unpackhi_epi16(zero, self.bits()))]
        }

        fn widen_f16(self) -> [Self; 2] {
            let halves = _mm256_permute4x64_epi64::<0xd8>(self.bits());
            [Self(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))), Self(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)))]
        }

        fn bytes_to_exponents(self) -> [Self; 4] {
            let (bits, mask) = (self.bits(), Self::splat(f32::INFINITY));
            [
                Self::of_bits(_mm256_slli_epi32::<23>(bits)).and(mask),
                Self::of_bits(_mm256_slli_epi32::<15>(bits)).and(mask),
                Self::of_bits(_mm256_slli_epi32::<7>(bits)).and(mask),
                Self::of_bits(_mm256_srli_epi32::<1>(bits)).and(mask),
            ]
        }

        fn sum_quads(vectors: [Self; QUAD]) -> Self {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
            Self(_mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd)))
        }
    }

    #[inline(always)]
    fn e4m3_to_bf16(self) -> [Self; 2] {
        bytes::e4m3_to_bf16(self)
    }

    #[inline(always)]
    fn e2m1_to_bf16(self) -> [Self; 4] {
        bytes::e2m1_to_bf16(self)
    }
}

impl<const VNNI: bool> ByteVector for Avx<VNNI> {
    intrinsics! {
        unsafe fn of_table(bytes: [u8; 16]) -> Self { Self::splat_quad(bytes.as_ptr()) }

        fn and(self, other: Self) -> Self { Self::of_bits(_mm256_and_si256(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of_bits(_mm256_xor_si256(self.bits(), other.bits())) }
        fn wrapping_add(self, other: Self) -> Self { Self::of_bits(_mm256_add_epi8(self.bits(), other.bits())) }
        fn select(self, table: Self) -> Self { Self::of_bits(_mm256_shuffle_epi8(table.bits(), self.bits())) }

        fn select_or_zero(self, table: Self) -> Self {
            // The shuffle gives zero for a byte whose top bit is set.
            Self::of_bits(_mm256_adds_epu8(self.bits(), _mm256_set1_epi8(0x70))).select(table)
        }

        fn shift_nibbles(self) -> [Self; 2] {
            let (up, down) = (_mm256_slli_epi16::<4>(self.bits()), _mm256_srli_epi16::<4>(self.bits()));
            [Self::of_bits(up).and(Self::of_table([0xf0; 16])), Self::of_bits(down).and(Self::of_table([0xf; 16]))]
        }

        fn interleave(self, other: Self) -> [Self; 2] {
            let (a, b) = (self.bits(), other.bits());
            [Self::of_bits(_mm256_unpacklo_epi8(a, b)), Self::of_bits(_mm256_unpackhi_epi8(a, b))]
        }
    }
}

impl<const VNNI: bool> CodeVector for Avx<VNNI> {
    intrinsics! {
        unsafe fn load_e4m3(source: *const u8) -> Self {
            let halves = e4m3_to_f16(_mm256_cvtepi8_epi16(_mm_loadl_epi64(source.cast())));
            Self(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))).mul(Self::splat(256.0))
        }

        unsafe fn load_e2m1(source: *const u8) -> Self {
            let word = _mm256_set1_epi32(source.cast::<i32>().read_unaligned());
            let codes = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            // The table has room for magnitudes only. Adding the sign at its place adds the other three bits too, so
            // the table holds them already, and they cancel.
            let indices = _mm256_slli_epi32::<28>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let table = _mm256_xor_si256(_mm256_loadu_si256(E2M1_VALUES.as_ptr().cast()), indices);
            Self::of_bits(_mm256_xor_si256(_mm256_permutevar8x32_epi32(table, codes), _mm256_slli_epi32::<28>(codes)))
        }

        unsafe fn load_exponents(source: *const u8) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source.cast())))))
        }
    }
}

/// The bias with which levels are held, because the instruction that multiplies bytes takes one unsigned factor.
const BIAS: i8 = 16;

/// Sums of levels are two i16 in each lane. They start from minus what the bias will add, and may wrap on the way. With
/// VNNI, levels and bytes alike are held and summed as in [`super::vnni`].
impl<const VNNI: bool> Int8Vector for Avx<VNNI> {
    intrinsics! {
        unsafe fn load_interleaving(first: *const u8, row_bytes: usize) -> [Self; 4] {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (row, both) in rows.iter_mut().enumerate() {
                *both = _mm256_loadu2_m128(first.add((row + 4) * row_bytes).cast(), first.add(row * row_bytes).cast());
            }
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                Self(_mm256_shuffle_ps::<0x44>(ab_low, cd_low)),
                Self(_mm256_shuffle_ps::<0xee>(ab_low, cd_low)),
                Self(_mm256_shuffle_ps::<0x44>(ab_high, cd_high)),
                Self(_mm256_shuffle_ps::<0xee>(ab_high, cd_high)),
            ]
        }

        fn settled(self) -> Self { Self::of_bits(settle_256(self.bits())) }

        unsafe fn level_table(levels: [i8; 16]) -> Self {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(levels.as_ptr().cast()));
            if VNNI { Self::of_bits(twice).hold_bytes() } else { Self::of_bits(_mm256_add_epi8(twice, _mm256_set1_epi8(BIAS))) }
        }

        fn hold_bytes(self) -> Self { if VNNI { self.xor(Self::of_table([vnni::BIAS; 16])) } else { self } }

        fn look_up(self, table: Self) -> [Self; 2] {
            let mask = _mm256_set1_epi8(0xf);
            let low = _mm256_and_si256(self.bits(), mask);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(self.bits()), mask);
            [Self::of_bits(_mm256_shuffle_epi8(table.bits(), low)), Self::of_bits(_mm256_shuffle_epi8(table.bits(), high))]
        }

        fn add_levels(self, levels: Self, inputs: Self) -> Self {
            if VNNI {
                return self.add_bytes(levels, inputs);
            }
            Self::of_bits(_mm256_add_epi16(self.bits(), _mm256_maddubs_epi16(levels.bits(), inputs.bits())))
        }

        fn total_of_levels(self) -> Self {
            Self(_mm256_cvtepi32_ps(if VNNI { self.bits() } else { _mm256_madd_epi16(self.bits(), _mm256_set1_epi16(1)) }))
        }

        fn add_bytes(self, weights: Self, inputs: Self) -> Self {
            if VNNI {
                return Self::of_bits(_mm256_dpbusd_avx_epi32(self.bits(), weights.bits(), inputs.bits()));
            }
            // No bias would fit, so the inputs take the weights' signs instead.
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights.bits()), _mm256_sign_epi8(inputs.bits(), weights.bits()));
            Self::of_bits(_mm256_add_epi32(self.bits(), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        }

        fn total_of_bytes(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }

        unsafe fn round_block(numbers: *const f32, for_nibbles: bool, target: *mut u8) {
            let (mut parts, mut largest) = ([_mm256_setzero_si256(); 4], _mm256_setzero_si256());
            for (index, part) in parts.iter_mut().enumerate() {
                *part = _mm256_loadu_si256(numbers.add(8 * index).cast());
                largest = _mm256_max_epu32(largest, _mm256_and_si256(*part, _mm256_set1_epi32(i32::MAX)));
            }
            let largest = _mm_max_epu32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256::<1>(largest));
            let largest = _mm_max_epu32(largest, _mm_shuffle_epi32::<0x4e>(largest));
            let scale = scale_for(_mm_cvtsi128_si32(_mm_max_epu32(largest, _mm_shuffle_epi32::<0xb1>(largest))).cast_unsigned());
            for part in &mut parts {
                *part = _mm256_cvtps_epi32(_mm256_div_ps(_mm256_castsi256_ps(*part), _mm256_set1_ps(scale)));
            }
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(parts[0], parts[1]), _mm256_packs_epi32(parts[2], parts[3]));
            let mut bytes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let mut start = _mm_setzero_si128();
            if for_nibbles {
                let order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
                bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
            }
            if VNNI {
                let added = _mm256_dpbusd_avx_epi32(_mm256_setzero_si256(), Self::of_table([vnni::BIAS; 16]).bits(), bytes);
                let added = _mm_add_epi32(_mm256_castsi256_si128(added), _mm256_extracti128_si256::<1>(added));
                let added = _mm_add_epi32(added, _mm_shuffle_epi32::<0x4e>(added));
                start = _mm_sub_epi32(start, _mm_add_epi32(added, _mm_shuffle_epi32::<0xb1>(added)));
            } else if for_nibbles {
                let added = _mm256_maddubs_epi16(_mm256_set1_epi8(BIAS), bytes);
                let added = _mm_add_epi16(_mm256_castsi256_si128(added), _mm256_extracti128_si256::<1>(added));
                let added = _mm_add_epi16(added, _mm_shuffle_epi32::<0x4e>(added));
                start = _mm_sub_epi16(start, _mm_add_epi16(added, _mm_shuffle_epi32::<0xb1>(added)));
            }
            _mm256_storeu_si256(target.cast(), bytes);
            target.add(INPUT_SCALE).cast::<f32>().write_unaligned(scale);
            target.add(INPUT_START).cast::<i32>().write_unaligned(_mm_cvtsi128_si32(start));
        }
    }
}

/// Turns sign-extended E4M3 codes into f16 numbers that are 256 times smaller, subnormals included.
///
/// The shift leaves a copy of the sign in the top bit of the exponent, which should be set only for NaN. Adding one to
/// the code flips that bit only for NaN, so the difference of the two is the bit that is wanted.
#[inline(always)]
pub(super) unsafe fn e4m3_to_f16(codes: __m256i) -> __m256i {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let shifted = _mm256_slli_epi16::<7>(codes);
        let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
        _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)))
    }
}

impl<const VNNI: bool> Int16Vector for Avx<VNNI> {
    intrinsics! {
        fn pair_with(self, second: Self) -> Self {
            Self::of_bits(_mm256_blend_epi16::<0xaa>(self.bits(), _mm256_slli_epi32::<16>(second.bits())))
        }

        fn add_pairs(self, left: Self, right: Self) -> Self {
            if VNNI {
                return Self::of_bits(_mm256_dpwssd_avx_epi32(self.bits(), left.bits(), right.bits()));
            }
            Self::of_bits(_mm256_add_epi32(self.bits(), _mm256_madd_epi16(left.bits(), right.bits())))
        }

        fn total_of_pairs(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }

        fn max_magnitude(self, other: Self) -> Self {
            Self::of_bits(_mm256_max_epu32(self.bits(), _mm256_and_si256(other.bits(), _mm256_set1_epi32(i32::MAX))))
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle_256(mut vector: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
    vector
}
