//! The operations on words, for plain arrays. The longer ones are not inlined, since a copy for each use would take
//! minutes to compile.

use std::array;

use super::{Codes, WordVector};
use crate::simd::Portable;

impl Portable<4> {
    #[inline(always)]
    fn zip_words(self, other: Self, word: impl Fn(u32, u32) -> u32) -> Self {
        Self::lanes(|lane| f32::from_bits(word(self.0[lane].to_bits(), other.0[lane].to_bits())))
    }

    fn to_bytes(self) -> [u8; 16] {
        array::from_fn(|at| self.0[at / 4].to_le_bytes()[at % 4])
    }
}

impl WordVector for Portable<4> {
    const SIGNED_BIAS: i32 = 0;

    fn filled(self, word: u32) -> Self {
        Self([f32::from_bits(word); 4])
    }

    fn table(self, bytes: [u8; 16]) -> Self {
        Self::lanes(|lane| f32::from_le_bytes(bytes.as_chunks().0[lane]))
    }

    fn and(self, other: Self) -> Self {
        self.zip_words(other, |a, b| a & b)
    }

    fn or(self, other: Self) -> Self {
        self.zip_words(other, |a, b| a | b)
    }

    fn xor(self, other: Self) -> Self {
        self.zip_words(other, |a, b| a ^ b)
    }

    fn shl(self, bits: usize) -> Self {
        self.zip_words(self, |word, _| word << bits)
    }

    fn shr(self, bits: usize) -> Self {
        self.zip_words(self, |word, _| word >> bits)
    }

    fn add_words(self, other: Self) -> Self {
        self.zip_words(other, u32::wrapping_add)
    }

    #[inline(never)]
    fn has_bits(self, bits: Self) -> Self {
        self.table(self.and(bits).to_bytes().map(|byte| if byte == 0 { 0 } else { u8::MAX }))
    }

    #[inline(never)]
    fn select(self, table: Self) -> Self {
        let entries = table.to_bytes();
        self.table(self.to_bytes().map(|index| entries.get(usize::from(index)).copied().unwrap_or(0)))
    }

    fn to_float(self) -> Self {
        Self(self.0.map(|word| word.to_bits().cast_signed() as f32))
    }

    #[inline(never)]
    fn add_codes(self, codes: Self, inputs: Self, _: Codes) -> Self {
        let signed = |word: u32| word.to_le_bytes().map(|byte| i32::from(byte.cast_signed()));
        let dot = |a, b| signed(a).into_iter().zip(signed(b)).map(|(a, b)| a * b).sum::<i32>().cast_unsigned();
        self.add_words(codes.zip_words(inputs, dot))
    }
}
