//! The arithmetic of tensor cores, and the layout of their matrices across lanes. The tests hold both to PTX from
//! another compiler.
//!
//! Lane `4 g + t` has pairs of numbers from row `g` of 8 x 8 matrices, at columns `2 t` and `2 t + 1`.

use crate::lanes::{LANES, each};
use crate::ptx::Type;

/// A register of each lane.
pub(super) type Word = [u32; LANES];
/// The left matrix of a product, as `[row, depth]`.
pub(super) type Left = [[f32; 16]; 16];
/// The right matrix of a product, as `[depth, column]`.
pub(super) type Right = [[f32; 8]; 16];

/// Deals four matrices out to the lanes as `ldmatrix` does. `words` has the row that each lane has read.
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

/// The inverse of [`deal_matrices`]: the row that each lane stores, as words.
#[inline(always)]
pub(super) fn collect_rows(matrices: &[Word; 4], is_transposed: bool) -> [Word; 4] {
    let matrices = if is_transposed { matrices.map(|matrix| transposed(&matrix)) } else { *matrices };
    [0, 1, 2, 3].map(|word| each(|lane| matrices[lane / 8][lane % 8 * 4 + word]))
}

#[inline(always)]
pub(super) fn transposed(matrix: &Word) -> Word {
    let half = |row: usize, column: usize| matrix[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
    each(|lane| half(lane % 4 * 2, lane / 4) | half(lane % 4 * 2 + 1, lane / 4) << 16)
}

/// The low and the high number of each lane.
#[inline(always)]
pub(super) fn widen(ty: Type, word: &Word) -> [[f32; LANES]; 2] {
    if ty == Type::Bf16 {
        return [each(|lane| f32::from_bits(word[lane] << 16)), each(|lane| f32::from_bits(word[lane] & !0xffff))];
    }
    [each(|lane| from_f16(word[lane] & 0xffff)), each(|lane| from_f16(word[lane] >> 16))]
}

/// Widens an f16 without branches, so that it vectorises.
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

/// Where a `wgmma` finds an operand in dynamic shared memory: the canonical layouts of the PTX manual.
pub(super) struct Layout {
    start: u32,
    leading: u32,
    stride: u32,
    /// The bytes of a row of the swizzle, or 16 if there is none.
    width: u32,
    /// Whether the 16 bytes of a row run across the depth, and not along it.
    is_transposed: bool,
}

impl Layout {
    /// The layout that `descriptor` describes, or `None` if it has a base offset.
    #[inline(always)]
    pub(super) fn new(descriptor: u64, is_transposed: bool) -> Option<Self> {
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as u32 * 16);
        let width = [16, 128, 64, 32][(descriptor >> 62) as usize];
        (descriptor << 2 >> 48 == 0).then_some(Self { start, leading, stride, width, is_transposed })
    }

    /// The offset of a row of the 8 x 8 matrix that has the `eight`th rows or columns and this `half` of the depth.
    #[inline(always)]
    pub(super) fn row(&self, [eight, half]: [usize; 2], row: usize) -> u32 {
        let (eight, half, across) = (eight as u32, half as u32, self.width / 16);
        let matrix = match (across, self.is_transposed) {
            (1, _) => eight * self.stride + half * self.leading,
            (_, false) => eight * self.stride + half * 16,
            (_, true) => eight % across * 16 + eight / across * self.leading + half * self.stride,
        };
        let plain = self.start + matrix + row as u32 * self.width;
        plain ^ (plain >> 7 & (across - 1)) << 4
    }
}
