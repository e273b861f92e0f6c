//! The I-quants whose blocks have 256 numbers.
//!
//! A point of a grid fits half of a lane, as indices of levels. Each index, with its sign as one more bit, then chooses a
//! byte from a table. The indices are cut out in the order that is cheapest, which the inputs follow.

use dsc_abi::encoding::Ggml;
use dsc_abi::encoding::ggml::grids::{self, Grid};

use super::layout::{Block, Layout, Part, Signed, Unsigned, scale_of};
use super::small::iq4_levels;
use crate::simd::{BLOCK_WORDS, WordVector};

/// The order in which [`octets`] gives sixteen numbers.
const BY_FOURS: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// The order in which [`quartets`] gives them.
const EVEN_FIRST: [u8; 16] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

/// A table with the levels of a grid plus `bias`, and from entry `negative` on, their negations plus `bias`.
const fn with_signs(levels: &[i8], negative: usize, bias: u8) -> [u8; 16] {
    let (mut table, mut index) = ([0; 16], 0);
    while index < levels.len() {
        table[index] = bias.wrapping_add_signed(levels[index]);
        table[negative + index] = bias.wrapping_add_signed(-levels[index]);
        index += 1;
    }
    table
}

const IQ2_BIAS: u8 = 43;
const IQ2_TABLE: [u8; 16] = with_signs(grids::IQ2_XXS.levels, 4, IQ2_BIAS);

/// Eight times -1, 0 and 1, with one more and then with one less.
const IQ1_TABLE: [u8; 16] = [2, 10, 18, 0, 0, 8, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ1_BIAS: u8 = 9;

/// Bytes `2 · pair` and `2 · pair + 1` of each lane, as its two halves.
#[inline(always)]
fn widened<V: WordVector>(bytes: V, pair: usize) -> V {
    bytes.pick([Some(2 * pair), None, Some(2 * pair + 1), None])
}

/// Like [`widened`], but each byte fills its half.
#[inline(always)]
fn doubled<V: WordVector>(bytes: V, pair: usize) -> V {
    bytes.pick([Some(2 * pair), Some(2 * pair), Some(2 * pair + 1), Some(2 * pair + 1)])
}

/// Two neighbouring fields of `count` bits, from bit `from` on, as the bits above the low byte of each half.
#[inline(always)]
fn high_bits<V: WordVector>(source: V, from: usize, count: usize, step: usize) -> V {
    let mask = (1 << count) - 1;
    source.moved(from, 8, mask << 8).or(source.moved(from + step, 24, mask << 24))
}

/// Completes the seven signs in each byte, so that an even number is set.
#[inline(always)]
fn with_parity<V: WordVector>(sevens: V) -> V {
    const ODD: u8 = 0x80;
    let parities = sevens.table([0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0]);
    sevens.or(sevens.xor(sevens.shr(4)).fields(0, 4, 0).select(parities))
}

/// The signs of 32 numbers, from a word with four fields of seven bits.
#[inline(always)]
fn packed_signs<V: WordVector>(word: V) -> V {
    let [a, b, c, d] = array_of!(4, |byte| word.moved(7 * byte, 8 * byte, 0x7f << (8 * byte)));
    with_parity(a.or(b).or(c).or(d))
}

/// `factor · (2 · s + 1)`, for the `count` bits `s` from bit `from` on.
#[inline(always)]
fn odd_scale<V: WordVector>(factor: V, source: V, from: usize, count: usize) -> V {
    source.moved(from, 1, ((1 << count) - 1) << 1).to_float().mul_add(factor, factor)
}

/// The factor that starts a block, over `divisor`.
#[inline(always)]
fn factor<V: WordVector>(block: Block<V>, divisor: f32) -> V {
    let factor = block.first_f16();
    factor.mul(factor.filled(divisor.recip().to_bits()))
}

/// The codes for four points of eight numbers. `are_negative` marks the bytes of each word of the result.
#[inline(always)]
fn octets<V: WordVector, const N: usize>(
    grid: &Grid<N>,
    points: [V; 2],
    are_negative: [V; BLOCK_WORDS],
    table: [u8; 16],
) -> [V; BLOCK_WORDS] {
    let indices = array_of!(2, |half| points[half].look_up_halves(&grid.points));
    array_of!(8, |word| {
        let signed = indices[word / 4].fields(word % 4 * 2, 2, 0).or(are_negative[word].fields(2, 1, 2));
        signed.select(signed.table(table))
    })
}

/// [`octets`] of two bits. Both bytes of each half of `signs` have the signs of that half of `points`.
#[inline(always)]
fn iq2<V: WordVector, const N: usize>(grid: &Grid<N>, points: [V; 2], signs: [V; 2]) -> [V; BLOCK_WORDS] {
    let are_negative = array_of!(8, |word| signs[word / 4].has_bits(signs[0].filled(0x1001_1001 << (word % 4))));
    octets(grid, points, are_negative, IQ2_TABLE)
}

/// The codes for eight points of four numbers. Each byte of `signs` serves one pair of points.
#[inline(always)]
fn quartets<V: WordVector, const N: usize>(
    grid: &Grid<N>,
    points: [V; 4],
    signs: V,
    table: [u8; 16],
) -> [V; BLOCK_WORDS] {
    let indices = array_of!(4, |pair| points[pair].look_up_halves(&grid.points));
    array_of!(8, |word| {
        let is_negative = signs.pick([Some(word / 2); 4]).has_bits(signs.filled(0x4010_0401 << (word % 2)));
        indices[word / 2].fields(word % 2 * 4, 3, 0).or(is_negative.fields(3, 1, 3)).select(signs.table(table))
    })
}

pub(super) enum Iq1S {}

impl Layout for Iq1S {
    const ENCODING: Ggml = Ggml::Iq1S;
    type Form = Unsigned<1>;
    const BIAS: u8 = IQ1_BIAS;
    const ORDER: [u8; 16] = BY_FOURS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, low, rest) = (factor(block, 8.0), block.eight(2), block.four(34));
        for part in 0..Self::PARTS {
            let rest = rest[part / 2].shr(part % 2 * 16);
            let points = array_of!(2, |half| widened(low[part], half).or(high_bits(rest, 6 * half, 3, 3)));
            let is_negative = rest.pick([Some(1); 4]).has_bits(rest.filled(0x8080_8080));
            let words = octets(&grids::IQ1, points, [is_negative; BLOCK_WORDS], IQ1_TABLE);
            emit(part, Part::new(words, odd_scale(factor, rest, 12, 3)));
        }
    }
}

pub(super) enum Iq1M {}

impl Layout for Iq1M {
    const ENCODING: Ggml = Ggml::Iq1M;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ1_BIAS;
    const ORDER: [u8; 16] = BY_FOURS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (low, high, [_, _, early, late]) = (block.eight(0), block.four(32), block.four(40));
        let scales = [early, late];
        let [a, b, c, d] = array_of!(4, |nth| scales[nth / 2].moved(nth % 2 * 16 + 12, 4 * nth, 0xf << (4 * nth)));
        let factor = a.or(b).or(c).or(d).halves()[0].mul(a.filled(0.125f32.to_bits()));
        for part in 0..Self::PARTS {
            let (high, scales) =
                (high[part / 2].shr(part % 2 * 16), scales[part / 4].shr(part / 2 % 2 * 16 + part % 2 * 6));
            let points = array_of!(2, |half| widened(low[part], half).or(high_bits(high, 8 * half, 3, 4)));
            let are_negative = array_of!(8, |word| high.pick([Some(word / 4); 4]).has_bits(high.filled(0x8080_0808)));
            let scales = array_of!(2, |half| odd_scale(factor, scales, 3 * half, 3));
            emit(part, Part::of_halves(octets(&grids::IQ1, points, are_negative, IQ1_TABLE), scales));
        }
    }
}

pub(super) enum Iq2Xxs {}

impl Layout for Iq2Xxs {
    const ENCODING: Ggml = Ggml::Iq2Xxs;
    type Form = Unsigned<1>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_FOURS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves) = (factor(block, 8.0), array_of!(2, |half| block.eight(2 + 32 * half)));
        for (part, &[points, rest]) in halves.as_flattened().as_chunks().0.iter().enumerate() {
            let (points, signs) = (array_of!(2, |half| widened(points, half)), packed_signs(rest));
            let words = iq2(&grids::IQ2_XXS, points, array_of!(2, |half| doubled(signs, half)));
            emit(part, Part::new(words, odd_scale(factor, rest, 28, 4)));
        }
    }
}

pub(super) enum Iq2Xs {}

impl Layout for Iq2Xs {
    const ENCODING: Ggml = Ggml::Iq2Xs;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_FOURS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves, last) =
            (factor(block, 8.0), array_of!(2, |half| block.eight(2 + 32 * half)), block.four(58));
        for (part, codes) in halves.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let signs = with_parity(codes[0].moved(9, 0, 0x007f_007f).or(codes[1].moved(9, 8, 0x7f00_7f00)));
            let signs = array_of!(2, |half| signs.pick([Some(half), Some(half), Some(half + 2), Some(half + 2)]));
            let words = iq2(&grids::IQ2_XS, array_of!(2, |half| codes[half].moved(0, 0, 0x01ff_01ff)), signs);
            let scales = last[2 + part / 4].shr(part % 4 * 8);
            emit(part, Part::of_halves(words, array_of!(2, |half| odd_scale(factor, scales, 4 * half, 4))));
        }
    }
}

pub(super) enum Iq2S {}

impl Layout for Iq2S {
    const ENCODING: Ggml = Ggml::Iq2S;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_FOURS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, low, signs, last) = (factor(block, 8.0), block.eight(2), block.eight(34), block.four(66));
        for part in 0..Self::PARTS {
            let [high, scales] = array_of!(2, |kind| last[2 * kind + part / 4].shr(part % 4 * 8));
            let points = array_of!(2, |half| widened(low[part], half).or(high_bits(high, 4 * half, 2, 2)));
            let words = iq2(&grids::IQ2_S, points, array_of!(2, |half| doubled(signs[part], half)));
            emit(part, Part::of_halves(words, array_of!(2, |half| odd_scale(factor, scales, 4 * half, 4))));
        }
    }
}

pub(super) enum Iq3Xxs {}

impl Layout for Iq3Xxs {
    const ENCODING: Ggml = Ggml::Iq3Xxs;
    type Form = Unsigned<1>;
    const BIAS: u8 = 62;
    const ORDER: [u8; 16] = EVEN_FIRST;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves, rest) =
            (factor(block, 4.0), array_of!(2, |half| block.eight(2 + 32 * half)), block.eight(66));
        for (part, bytes) in halves.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let points = array_of!(4, |pair| widened(bytes[pair / 2], pair % 2));
            let table = const { with_signs(grids::IQ3_XXS.levels, 8, Self::BIAS) };
            let words = quartets(&grids::IQ3_XXS, points, packed_signs(rest[part]), table);
            emit(part, Part::new(words, odd_scale(factor, rest[part], 28, 4)));
        }
    }
}

pub(super) enum Iq3S {}

impl Layout for Iq3S {
    const ENCODING: Ggml = Ggml::Iq3S;
    type Form = Unsigned<1>;
    const BIAS: u8 = 15;
    const ORDER: [u8; 16] = EVEN_FIRST;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves) = (block.first_f16(), array_of!(2, |half| block.eight(2 + 32 * half)));
        let (high, signs, scales) = (block.four(66), block.eight(74), block.four(94)[3]);
        for (part, low) in halves.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            let high = high[part / 4].shr(part % 4 * 8);
            let points = array_of!(4, |pair| widened(low[pair / 2], pair % 2).or(high_bits(high, 2 * pair, 1, 1)));
            let words =
                quartets(&grids::IQ3_S, points, signs[part], const { with_signs(grids::IQ3_S.levels, 8, Self::BIAS) });
            emit(part, Part::new(words, odd_scale(factor, scales.shr(4 * part), 0, 4)));
        }
    }
}

pub(super) enum Iq4Xs {}

impl Layout for Iq4Xs {
    const ENCODING: Ggml = Ggml::Iq4Xs;
    type Form = Signed<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let [first, low, ..] = block.four(0);
        unrolled!(for pair in 0..(4) {
            let bytes = block.eight(8 + 32 * pair);
            unrolled!(for nth in 0..(2) {
                let part = 2 * pair + nth;
                let whole = low.moved(4 * part, 0, 0xf).or(first.moved(16 + 2 * part, 4, 0x30)).to_float();
                let words = iq4_levels(array_of!(4, |word| bytes[4 * nth + word]));
                emit(part, Part::new(words, scale_of(first.halves()[0], whole, 32.0)));
            });
        });
    }
}
