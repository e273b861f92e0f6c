//! What tensor cores compute, and which lane holds which number. The tests hold both to PTX from another compiler.
//!
//! Lane `4 g + t` has pairs of numbers from row `g` of 8 x 8 matrices, at columns `2 t` and `2 t + 1`.

use super::lanes::{LANES, each};
use crate::ptx::Type;

/// A register of each lane.
pub(super) type Word = [u32; LANES];
/// `[16, 16]`.
pub(super) type Left = [[f32; 16]; 16];
/// `[depth, column]`.
pub(super) type Right = [[f32; 8]; 16];

/// The four matrices whose rows the lanes have read in turn, as `words`.
#[inline(always)]
pub(super) fn deal_matrices(words: &[Word], is_transposed: bool) -> [Word; 4] {
    let mut matrices = [[0; LANES]; 4];
    for (nth, matrix) in matrices.iter_mut().enumerate() {
        let half = |row: usize, column: usize| words[column / 2][8 * nth + row] >> (column % 2 * 16) & 0xffff;
        *matrix = match is_transposed {
            true => each(|lane| half(lane % 4 * 2, lane / 4) | half(lane % 4 * 2 + 1, lane / 4) << 16),
            false => each(|lane| words[lane % 4][8 * nth + lane / 4]),
        };
    }
    matrices
}

/// The low and the high number of each lane.
#[inline(always)]
pub(super) fn widen(ty: Type, word: &Word) -> [[f32; LANES]; 2] {
    if ty == Type::Bf16 {
        return [each(|lane| f32::from_bits(word[lane] << 16)), each(|lane| f32::from_bits(word[lane] & !0xffff))];
    }
    [each(|lane| from_f16(word[lane] & 0xffff)), each(|lane| from_f16(word[lane] >> 16))]
}

/// Without branches, so that it vectorises.
#[inline(always)]
fn from_f16(bits: u32) -> f32 {
    let size = bits & 0x7fff;
    let normal = (size << 13) + if size >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let size = if size < 0x400 { (size as i32 as f32 / 16_777_216.0).to_bits() } else { normal };
    f32::from_bits(size | (bits & 0x8000) << 16)
}

#[inline(always)]
pub(super) fn left(ty: Type, words: &[Word; 4]) -> Left {
    let mut left = [[0.0; 16]; 16];
    for (nth, word) in words.iter().enumerate() {
        let [low, high] = widen(ty, word);
        for lane in 0..LANES {
            left[nth % 2 * 8 + lane / 4][nth / 2 * 8 + lane % 4 * 2..][..2].copy_from_slice(&[low[lane], high[lane]]);
        }
    }
    left
}

#[inline(always)]
pub(super) fn right(ty: Type, words: &[Word; 2]) -> Right {
    let mut right = [[0.0; 8]; 16];
    for (nth, word) in words.iter().enumerate() {
        let [low, high] = widen(ty, word);
        for lane in 0..LANES {
            let depth = nth * 8 + lane % 4 * 2;
            (right[depth][lane / 4], right[depth + 1][lane / 4]) = (low[lane], high[lane]);
        }
    }
    right
}

/// Adds `left · right` to four registers of sums. Like the hardware, it rounds each new sum toward zero, so that long
/// chains show their drift.
#[inline(always)]
pub(super) fn add_product(left: &Left, right: &Right, sums: &mut [[f32; LANES]]) {
    let mut product = [[0f32; 8]; 16];
    for (row, factors) in product.iter_mut().zip(left) {
        for (&factor, numbers) in factors.iter().zip(right) {
            for column in 0..8 {
                row[column] = factor.mul_add(numbers[column], row[column]);
            }
        }
    }
    const SPARE_BITS: u64 = (1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) - 1;
    for (nth, sums) in sums.iter_mut().enumerate() {
        let added: [f32; LANES] = each(|lane| product[nth / 2 * 8 + lane / 4][lane % 4 * 2 + nth % 2]);
        let exact = |lane: usize| f64::from(sums[lane]) + f64::from(added[lane]);
        *sums = each(|lane| f64::from_bits(exact(lane).to_bits() & !SPARE_BITS) as f32);
    }
}

/// Where in dynamic shared memory the 16 bytes lie that are the `half` of the depth of `column`. `None` unless the
/// descriptor is for the 128-byte swizzle, with no base offset.
pub(super) fn described(descriptor: u64, column: usize, half: usize) -> Option<u64> {
    let bytes = |shift: u32| (descriptor >> shift & 0x3fff) << 4;
    let plain = bytes(0) + column as u64 / 8 * bytes(32) + column as u64 % 8 * 128 + half as u64 * 16;
    (descriptor >> 46 == 1 << 16).then_some(plain ^ (plain >> 7 & 7) << 4)
}
