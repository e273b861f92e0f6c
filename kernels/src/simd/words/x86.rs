//! The operations on words, for AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::{Codes, WordVector, look_up_in_memory};
use crate::simd::avx2::Avx;
use crate::simd::{Avx512, Avx512Vnni, Int8Vector, vnni};

impl<const VNNI: bool> WordVector for Avx<VNNI> {
    const SIGNED_BIAS: i32 = if VNNI { vnni::BIAS as i32 } else { 0 };

    intrinsics! {
        fn filled(self, word: u32) -> Self { Self::of_bits(_mm256_set1_epi32(word.cast_signed())) }
        fn table(self, bytes: [u8; 16]) -> Self {
            Self::of_bits(_mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast())))
        }

        fn and(self, other: Self) -> Self { Self::of_bits(_mm256_and_si256(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::of_bits(_mm256_or_si256(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of_bits(_mm256_xor_si256(self.bits(), other.bits())) }
        fn shl(self, bits: usize) -> Self { Self::of_bits(_mm256_sllv_epi32(self.bits(), self.filled(bits as u32).bits())) }
        fn shr(self, bits: usize) -> Self { Self::of_bits(_mm256_srlv_epi32(self.bits(), self.filled(bits as u32).bits())) }
        fn add_words(self, other: Self) -> Self { Self::of_bits(_mm256_add_epi32(self.bits(), other.bits())) }
        fn has_bits(self, bits: Self) -> Self { Self::of_bits(_mm256_cmpeq_epi8(self.and(bits).bits(), bits.bits())) }
        fn select(self, table: Self) -> Self { Self::of_bits(_mm256_shuffle_epi8(table.bits(), self.bits())) }
        fn to_float(self) -> Self { Self::of_bits(_mm256_castps_si256(_mm256_cvtepi32_ps(self.bits()))) }

        fn first_sum(start: Self, codes: Codes) -> Self {
            if !VNNI && codes == Codes::Small { Self::of_bits(_mm256_setzero_si256()) } else { start }
        }

        fn add_codes(self, weights: Self, inputs: Self, codes: Codes) -> Self {
            let pairs = _mm256_maddubs_epi16(weights.bits(), inputs.bits());
            match (VNNI, codes) {
                (true, _) | (_, Codes::Signed) => self.add_bytes(weights, inputs),
                (_, Codes::Small) => Self::of_bits(_mm256_add_epi16(self.bits(), pairs)),
                (_, Codes::Unsigned) => self.add_words(Self::of_bits(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))),
            }
        }

        fn total_of_codes(self, start: Self, codes: Codes) -> Self {
            let joined = Self::of_bits(_mm256_madd_epi16(self.bits(), _mm256_set1_epi16(1)));
            if !VNNI && codes == Codes::Small { joined.add_words(start).to_float() } else { self.to_float() }
        }
    }
}

impl WordVector for Avx512Vnni {
    const SIGNED_BIAS: i32 = vnni::BIAS as i32;

    intrinsics! {
        fn filled(self, word: u32) -> Self { Self::of_bits(_mm512_set1_epi32(word.cast_signed())) }
        fn table(self, bytes: [u8; 16]) -> Self {
            Self::of_bits(_mm512_broadcast_i32x4(_mm_loadu_si128(bytes.as_ptr().cast())))
        }

        fn and(self, other: Self) -> Self { Self::of_bits(_mm512_and_si512(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::of_bits(_mm512_or_si512(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::of_bits(_mm512_xor_si512(self.bits(), other.bits())) }
        fn shl(self, bits: usize) -> Self { Self::of_bits(_mm512_sllv_epi32(self.bits(), self.filled(bits as u32).bits())) }
        fn shr(self, bits: usize) -> Self { Self::of_bits(_mm512_srlv_epi32(self.bits(), self.filled(bits as u32).bits())) }
        fn add_words(self, other: Self) -> Self { Self::of_bits(_mm512_add_epi32(self.bits(), other.bits())) }
        fn has_bits(self, bits: Self) -> Self { Self::of_bits(_mm512_movm_epi8(_mm512_test_epi8_mask(self.bits(), bits.bits()))) }
        fn select(self, table: Self) -> Self { Self::of_bits(_mm512_shuffle_epi8(table.bits(), self.bits())) }
        fn to_float(self) -> Self { Avx512(_mm512_cvtepi32_ps(self.bits())) }

        fn look_up_halves<const N: usize>(vectors: &mut [Self], entries: &[u16; N]) {
            if N > MOST_PERMUTED {
                return look_up_in_memory(vectors, entries);
            }
            // A permutation covers 64 entries, and each further bit of an index chooses between two results.
            for vector in vectors {
                let indices = vector.bits();
                let has = array_of!(4, |bit| _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64 << bit)));
                let pages = array_of!(4, |page| {
                    let [a, b, c, d] = array_of!(4, |quarter| {
                        let pair = entries.as_ptr().add((256 * page + 64 * quarter) % N).cast::<__m512i>();
                        _mm512_permutex2var_epi16(pair.read_unaligned(), indices, pair.add(1).read_unaligned())
                    });
                    _mm512_mask_blend_epi16(has[1], _mm512_mask_blend_epi16(has[0], a, b), _mm512_mask_blend_epi16(has[0], c, d))
                });
                // Pages past the last repeat the first ones, and the optimiser drops a choice between equals.
                let [low, high] = array_of!(2, |pair| _mm512_mask_blend_epi16(has[2], pages[2 * pair], pages[2 * pair + 1]));
                *vector = Self::of_bits(_mm512_mask_blend_epi16(has[3], low, high));
            }
        }
    }
}

/// The most entries that permutations look up faster than loads do.
const MOST_PERMUTED: usize = 1024;
