//! Words with AVX2 and with AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Codes, WordVector, look_up_in_memory};
use crate::simd::avx2::Avx;
use crate::simd::{Avx512, Avx512Vnni, Int8Vector, PairVector, vnni};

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

        fn settled(self) -> Self { Self::of_bits(settle_256(self.bits())) }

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
        unsafe fn load_four_words(first: *const u8, row_bytes: usize) -> [Self; 4] {
            let bases = two_bases(first, row_bytes);
            Self::transpose_quads(array_of!(4, |row| {
                let [a, b, c, d] = array_of!(4, |quad| _mm_loadu_ps(bases[quad / 2].add((quad % 2 * 4 + row) * row_bytes).cast()));
                Avx512(_mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(_mm512_insertf32x4::<1>(_mm512_castps128_ps512(a), b), c), d))
            }))
        }

        unsafe fn load_eight_words(first: *const u8, row_bytes: usize) -> [Self; 8] {
            let bases = two_bases(first, row_bytes);
            // Loads limit a matmul of one row, and these are half as many as those of single quads.
            let rows = array_of!(8, |pair| {
                let [low, high] = array_of!(2, |half| _mm256_loadu_ps(bases[pair / 4].add((half * 4 + pair % 4) * row_bytes).cast()));
                _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
            });
            let early = Self::transpose_quads(array_of!(4, |row| Avx512(_mm512_shuffle_f32x4::<0x88>(rows[row], rows[row + 4]))));
            let late = Self::transpose_quads(array_of!(4, |row| Avx512(_mm512_shuffle_f32x4::<0xdd>(rows[row], rows[row + 4]))));
            array_of!(8, |word| if word < 4 { early[word % 4] } else { late[word % 4] })
        }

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

        fn settled(self) -> Self { Self::of_bits(settle_512(self.bits())) }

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

#[inline]
#[target_feature(enable = "avx2")]
fn settle_256(mut vector: __m256i) -> __m256i {
    // SAFETY: it is no instruction at all.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle_512(mut vector: __m512i) -> __m512i {
    // SAFETY: it is no instruction at all.
    unsafe { asm!("/* {} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

/// The most entries that permutations look up faster than loads do.
const MOST_PERMUTED: usize = 1024;

/// The first and the ninth of sixteen rows. If the optimiser knew how they are related, it would keep an address for each
/// row, which takes more registers than there are.
#[inline(always)]
fn two_bases(first: *const u8, row_bytes: usize) -> [*const u8; 2] {
    array_of!(2, |half| {
        let mut address = first.expose_provenance() + 8 * half * row_bytes;
        // SAFETY: it is no instruction at all.
        unsafe { asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
        std::ptr::with_exposed_provenance(address)
    })
}
