//! Products of bytes and of 16-bit integers in sixteen lanes, with AVX-512 VNNI.
//!
//! `vpdpbusd` takes one unsigned factor, so every weight is held [`BIAS`] higher. A block's sums start from minus what
//! that bias will add, which is worked out once, as its inputs are rounded.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx512::{Avx512, Avx512Vnni};
use super::int8::scale_for;
use super::{INPUT_SCALE, INPUT_START, Int8Vector, Int16Vector, PairVector};

pub(super) const BIAS: u8 = 128;

impl Int8Vector for Avx512Vnni {
    intrinsics! {
        unsafe fn load_interleaving(first: *const u8, row_bytes: usize) -> [Self; 4] {
            let bases = two_bases(first, row_bytes);
            Self::transpose_quads(array_of!(4, |row| {
                let [a, b, c, d] = array_of!(4, |quad| _mm_loadu_ps(bases[quad / 2].add((quad % 2 * 4 + row) * row_bytes).cast()));
                Avx512(_mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(_mm512_insertf32x4::<1>(_mm512_castps128_ps512(a), b), c), d))
            }))
        }

        unsafe fn load_eight_words(first: *const u8, row_bytes: usize) -> [Self; 8] {
            let bases = two_bases(first, row_bytes);
            // A matmul of one row is bound by its loads, and this takes half as many as loading single quads would.
            let rows = array_of!(8, |pair| {
                let [low, high] = array_of!(2, |half| _mm256_loadu_ps(bases[pair / 4].add((half * 4 + pair % 4) * row_bytes).cast()));
                _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
            });
            let early = Self::transpose_quads(array_of!(4, |row| Avx512(_mm512_shuffle_f32x4::<0x88>(rows[row], rows[row + 4]))));
            let late = Self::transpose_quads(array_of!(4, |row| Avx512(_mm512_shuffle_f32x4::<0xdd>(rows[row], rows[row + 4]))));
            array_of!(8, |word| if word < 4 { early[word % 4] } else { late[word % 4] })
        }

        fn settled(self) -> Self { Self::of_bits(settle_512(self.bits())) }

        unsafe fn level_table(levels: [i8; 16]) -> Self {
            Self::of_bits(_mm512_broadcast_i32x4(_mm_loadu_si128(levels.as_ptr().cast()))).hold_bytes()
        }

        fn look_up(self, table: Self) -> [Self; 2] {
            let mask = _mm512_set1_epi8(0xf);
            let low = _mm512_and_si512(self.bits(), mask);
            let high = _mm512_and_si512(_mm512_srli_epi16::<4>(self.bits()), mask);
            [Self::of_bits(_mm512_shuffle_epi8(table.bits(), low)), Self::of_bits(_mm512_shuffle_epi8(table.bits(), high))]
        }

        fn hold_bytes(self) -> Self { Self::of_bits(_mm512_xor_si512(self.bits(), _mm512_set1_epi8(BIAS.cast_signed()))) }

        fn add_bytes(self, weights: Self, inputs: Self) -> Self {
            Self::of_bits(_mm512_dpbusd_epi32(self.bits(), weights.bits(), inputs.bits()))
        }

        fn total_of_bytes(self) -> Self { Avx512(_mm512_cvtepi32_ps(self.bits())) }

        unsafe fn round_block(numbers: *const f32, for_nibbles: bool, target: *mut u8) {
            let (low, high) = (_mm512_loadu_ps(numbers), _mm512_loadu_ps(numbers.add(16)));
            // Magnitudes are compared by their bits, so NaN is the largest.
            let largest = _mm512_max_epu32(_mm512_castps_si512(_mm512_abs_ps(low)), _mm512_castps_si512(_mm512_abs_ps(high)));
            let scale = scale_for(_mm512_reduce_max_epu32(largest));
            let low = _mm512_cvtps_epi32(_mm512_div_ps(low, _mm512_set1_ps(scale)));
            let high = _mm512_cvtps_epi32(_mm512_div_ps(high, _mm512_set1_ps(scale)));
            let mut bytes = _mm256_setr_m128i(_mm512_cvtepi32_epi8(low), _mm512_cvtepi32_epi8(high));
            if for_nibbles {
                let order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
                bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
            }
            let start = _mm512_reduce_add_epi32(_mm512_add_epi32(low, high)).wrapping_mul(-i32::from(BIAS));
            _mm256_storeu_si256(target.cast(), bytes);
            target.add(INPUT_SCALE).cast::<f32>().write_unaligned(scale);
            target.add(INPUT_START).cast::<i32>().write_unaligned(start);
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle_512(mut vector: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

/// The addresses of the first and the ninth of sixteen rows. If the optimiser knew how they are related, it would keep
/// an address for each row, which takes more registers than there are.
#[inline(always)]
fn two_bases(first: *const u8, row_bytes: usize) -> [*const u8; 2] {
    array_of!(2, |half| {
        let mut address = first.expose_provenance() + 8 * half * row_bytes;
        // SAFETY: the assembly is only a comment.
        unsafe { asm!("/* {} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
        std::ptr::with_exposed_provenance(address)
    })
}

/// `vpdpwssd`, in assembly. The optimiser would split its intrinsic into two instructions, to shorten a latency that
/// other sums hide anyway.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_pairs(mut sums: __m512i, left: __m512i, right: __m512i) -> __m512i {
    // SAFETY: the CPU has the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) left,
            in(zmm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Int16Vector for Avx512Vnni {
    intrinsics! {
        fn pair_with(self, second: Self) -> Self {
            Self::of_bits(_mm512_mask_blend_epi16(0xaaaa_aaaa, self.bits(), _mm512_slli_epi32::<16>(second.bits())))
        }

        fn add_pairs(self, left: Self, right: Self) -> Self {
            Self::of_bits(add_pairs(self.bits(), left.bits(), right.bits()))
        }

        fn total_of_pairs(self) -> Self { Avx512(_mm512_cvtepi32_ps(self.bits())) }

        fn max_magnitude(self, other: Self) -> Self {
            Self::of_bits(_mm512_max_epu32(self.bits(), _mm512_castps_si512(_mm512_abs_ps(other.0))))
        }
    }
}
