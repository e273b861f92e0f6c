//! The operations on words, for NEON.

use std::arch::aarch64::*;

use super::WordVector;
use crate::simd::Neon;

impl Neon {
    intrinsics! {
        fn words(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn octets(self) -> uint8x16_t { vreinterpretq_u8_f32(self.0) }
        unsafe fn of_words(words: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(words)) }
    }
}

impl WordVector for Neon {
    const SIGNED_BIAS: i32 = 0;

    intrinsics! {
        fn filled(self, word: u32) -> Self { Self::of_words(vdupq_n_u32(word)) }
        fn table(self, bytes: [u8; 16]) -> Self { Self(vreinterpretq_f32_u8(vld1q_u8(bytes.as_ptr()))) }

        fn and(self, other: Self) -> Self { Self::of_words(vandq_u32(self.words(), other.words())) }
        fn or(self, other: Self) -> Self { Self::of_words(vorrq_u32(self.words(), other.words())) }
        fn xor(self, other: Self) -> Self { Self::of_words(veorq_u32(self.words(), other.words())) }
        fn shl(self, bits: usize) -> Self { Self::of_words(vshlq_u32(self.words(), vdupq_n_s32(bits as i32))) }
        fn shr(self, bits: usize) -> Self { Self::of_words(vshlq_u32(self.words(), vdupq_n_s32(-(bits as i32)))) }
        fn add_words(self, other: Self) -> Self { Self::of_words(vaddq_u32(self.words(), other.words())) }
        fn has_bits(self, bits: Self) -> Self { Self(vreinterpretq_f32_u8(vtstq_u8(self.octets(), bits.octets()))) }
        fn select(self, table: Self) -> Self { Self(vreinterpretq_f32_u8(vqtbl1q_u8(table.octets(), self.octets()))) }
        fn to_float(self) -> Self { Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0))) }
    }
}
