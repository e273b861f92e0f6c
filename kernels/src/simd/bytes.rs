//! Decodes floats of eight and four bits with tables of sixteen bytes, which every instruction set can look up quickly.

use super::Vector;
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES};

/// A [`Vector`] whose quads are sixteen bytes each.
pub(super) trait ByteVector: Vector {
    /// A vector that has a copy of `bytes` in every quad.
    unsafe fn of_table(bytes: [u8; 16]) -> Self;

    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn wrapping_add(self, other: Self) -> Self;
    /// `byte << 4` and `byte >> 4`.
    fn shift_nibbles(self) -> [Self; 2];
    /// Replaces each byte, which must be less than 16, with the entry of `table` at that index.
    fn select(self, table: Self) -> Self;
    /// Like [`Self::select`], but any larger byte gives zero.
    fn select_or_zero(self, table: Self) -> Self;
    /// Interleaves the bytes of each quad with those of `other`'s, and returns the first sixteen and the last sixteen.
    fn interleave(self, other: Self) -> [Self; 2];
}

/// The low and the high byte of a number that is exact in bf16.
pub(super) const fn bf16_bytes(number: f32) -> [u8; 2] {
    let [_, _, low, high] = number.to_le_bytes();
    [low, high]
}

/// The high byte of a normal E4M3 number, by the high nibble of its code. The low byte is the low nibble, shifted.
const E4M3_HIGH: [u8; 16] = {
    let (mut table, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        table[nibble] = bf16_bytes(E4M3_VALUES[nibble << 4 | 8])[1];
        nibble += 1;
    }
    table
};

/// The bits in which each byte of a number differs from that rule, by the magnitude of its code plus one. The nine
/// exceptions, NaN and the subnormals, then come first.
const E4M3_EXCEPTIONS: [[u8; 16]; 2] = {
    let (mut tables, mut index) = ([[0; 16]; 2], 0);
    while index < 16 {
        let code = (index + 0x7f) % 0x80;
        let [low, high] = bf16_bytes(E4M3_VALUES[code]);
        (tables[0][index], tables[1][index]) = (low ^ (code << 4) as u8, high ^ E4M3_HIGH[code >> 4]);
        index += 1;
    }
    tables
};

/// The low and the high byte of each E2M1 number.
const E2M1_BYTES: [[u8; 16]; 2] = {
    let (mut tables, mut code) = ([[0; 16]; 2], 0);
    while code < 16 {
        [tables[0][code], tables[1][code]] = bf16_bytes(E2M1_VALUES[code]);
        code += 1;
    }
    tables
};

/// Decodes the sixteen E4M3 codes of each quad to bf16, eight to each vector of the result.
#[inline(always)]
pub(super) fn e4m3_to_bf16<V: ByteVector>(codes: V) -> [V; 2] {
    // SAFETY: having a vector proves that the CPU has its instructions.
    unsafe {
        let [low, high_nibbles] = codes.shift_nibbles();
        let high = high_nibbles.select(V::of_table(E4M3_HIGH));
        let exception = codes.wrapping_add(V::of_table([1; 16])).and(V::of_table([0x7f; 16]));
        let low = low.xor(exception.select_or_zero(V::of_table(E4M3_EXCEPTIONS[0])));
        low.interleave(high.xor(exception.select_or_zero(V::of_table(E4M3_EXCEPTIONS[1]))))
    }
}

/// Decodes the thirty-two E2M1 codes of each quad to bf16, eight to each vector of the result.
#[inline(always)]
pub(super) fn e2m1_to_bf16<V: ByteVector>(codes: V) -> [V; 4] {
    // SAFETY: having a vector proves that the CPU has its instructions.
    unsafe {
        let (low, high) = (V::of_table(E2M1_BYTES[0]), V::of_table(E2M1_BYTES[1]));
        let [first, last] = codes.and(V::of_table([0xf; 16])).interleave(codes.shift_nibbles()[1]);
        let [a, b] = first.select(low).interleave(first.select(high));
        let [c, d] = last.select(low).interleave(last.select(high));
        [a, b, c, d]
    }
}
