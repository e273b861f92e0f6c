//! Unpacks the I-quants whose blocks have 256 numbers. Their codes are indices into a *grid*, a codebook of *points*
//! that each have four or eight numbers.
//!
//! A point fits half of a lane, as one index of a level for each of its numbers. Each index, with its sign as one more
//! bit, then selects a byte from a table. The indices are extracted in whichever order is cheapest, and the inputs are
//! put into the same order.

use dsc_abi::encoding::Ggml;
use dsc_abi::encoding::ggml::grids::{self, Grid};

use super::layout::{Block, Layout, Part, Signed, Unsigned, scale_of};
use super::small::iq4_levels;
use crate::simd::{BLOCK_WORDS, WordVector};

/// The order in which [`octets`] gives sixteen numbers.
const BY_PAIRS: [u8; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];

/// The order in which [`quartets`] gives sixteen numbers.
const EVEN_FIRST: [u8; 16] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

/// The points of a grid of eight numbers, with their fields moved to where [`octets`] has their signs.
const fn beside_signs<const N: usize>(grid: &Grid<N>) -> [u16; N] {
    const FIELDS: [usize; 8] = [2, 0, 6, 4, 3, 1, 7, 5];
    let (mut points, mut nth) = ([0; N], 0);
    while nth < 8 * N {
        points[nth / 8] |= (grid.points[nth / 8] >> (2 * FIELDS[nth % 8]) & 3) << (nth % 8 * 2);
        nth += 1;
    }
    points
}

static IQ1: [u16; 2048] = beside_signs(&grids::IQ1);
static IQ2_XXS: [u16; 256] = beside_signs(&grids::IQ2_XXS);
static IQ2_XS: [u16; 512] = beside_signs(&grids::IQ2_XS);
static IQ2_S: [u16; 1024] = beside_signs(&grids::IQ2_S);

/// The levels of a grid plus `bias`, and then from entry 8 on their negations plus `bias`.
const fn with_signs(levels: &[i8], bias: u8) -> [u8; 16] {
    let (mut table, mut index) = ([0; 16], 0);
    while index < levels.len() {
        (table[index], table[8 + index]) =
            (bias.wrapping_add_signed(levels[index]), bias.wrapping_add_signed(-levels[index]));
        index += 1;
    }
    table
}

/// Makes the two tables for [`octets`] from one like that of [`with_signs`]. The first is for nibbles whose index is
/// above their sign, and the second for those where it is below.
const fn by_nibbles(signed: [u8; 16]) -> [[u8; 16]; 2] {
    let (mut tables, mut nibble) = ([[0; 16]; 2], 0);
    while nibble < 16 {
        (tables[0][nibble], tables[1][nibble]) =
            (signed[nibble / 4 + nibble % 2 * 8], signed[nibble % 4 + nibble / 4 % 2 * 8]);
        nibble += 1;
    }
    tables
}

const IQ2_BIAS: u8 = 43;
const IQ2_TABLES: [[u8; 16]; 2] = by_nibbles(with_signs(grids::IQ2_XXS.levels, IQ2_BIAS));

/// The tables for IQ1, whose levels are -1, 0 and 1, shifted up or down by an eighth. They hold eight times those
/// levels, plus the bias.
const IQ1_TABLES: [[u8; 16]; 2] = by_nibbles([2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16, 0, 0, 0, 0, 0]);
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

/// Adds the eighth sign to the seven in each byte, such that an even number of them is set.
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

/// The f16 scale that starts a block, divided by `divisor`.
#[inline(always)]
fn factor<V: WordVector>(block: Block<V>, divisor: f32) -> V {
    let factor = block.first_f16();
    factor.mul(factor.filled(divisor.recip().to_bits()))
}

/// The codes for four `points` of eight numbers. In each half of a lane of `signs`, the even bits of the first byte are
/// the signs of the even numbers of that point, and those of the second byte the signs of the odd ones.
#[inline(always)]
fn octets<V: WordVector>(points: [V; 2], signs: [V; 2], tables: [[u8; 16]; 2]) -> [V; BLOCK_WORDS] {
    array_of!(8, |word| {
        let nibbles = points[word / 4].merge(signs[word / 4], [0xcccc_cccc, 0x3333_3333][word % 2]);
        nibbles.fields(word / 2 % 2 * 4, 4, 0).select(nibbles.table(tables[word % 2]))
    })
}

/// [`octets`] for the encodings of two bits. Both bytes of each half of `signs` have the signs of that half of
/// `points`.
#[inline(always)]
fn iq2<V: WordVector>(points: [V; 2], signs: [V; 2]) -> [V; BLOCK_WORDS] {
    octets(points, array_of!(2, |half| signs[half].merge(signs[half].shr(1), 0x00ff_00ff)), IQ2_TABLES)
}

/// The codes for eight `points` of four numbers. Each byte of `signs` serves one pair of points.
#[inline(always)]
fn quartets<V: WordVector>(points: [V; 4], signs: V, table: [u8; 16]) -> [V; BLOCK_WORDS] {
    array_of!(8, |word| {
        let is_negative = signs.pick([Some(word / 2); 4]).has_bits(signs.filled(0x4010_0401 << (word % 2)));
        points[word / 2].fields(word % 2 * 4, 3, 0).or(is_negative.fields(3, 1, 3)).select(signs.table(table))
    })
}

/// The points that the codes of each part of a block stand for.
#[inline(always)]
fn looked_up<V: WordVector, const N: usize, const EACH: usize>(
    mut codes: [[V; EACH]; 8],
    grid: &[u16; N],
) -> [[V; EACH]; 8] {
    V::look_up_halves(codes.as_flattened_mut(), grid);
    codes
}

pub(super) enum Iq1S {}

impl Layout for Iq1S {
    const ENCODING: Ggml = Ggml::Iq1S;
    type Form = Unsigned<1>;
    const BIAS: u8 = IQ1_BIAS;
    const ORDER: [u8; 16] = BY_PAIRS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, low, rest) = (factor(block, 8.0), block.eight(2), block.four(34));
        let rest = array_of!(8, |part| rest[part / 2].shr(part % 2 * 16));
        let codes = array_of!(8, |part| array_of!(2, |half| widened(low[part], half).or(high_bits(
            rest[part],
            6 * half,
            3,
            3
        ))));
        for (part, &points) in looked_up(codes, &IQ1).iter().enumerate() {
            let signs = rest[part].pick([Some(1); 4]).has_bits(factor.filled(0x8080_8080));
            emit(part, Part::new(octets(points, [signs; 2], IQ1_TABLES), odd_scale(factor, rest[part], 12, 3)));
        }
    }
}

pub(super) enum Iq1M {}

impl Layout for Iq1M {
    const ENCODING: Ggml = Ggml::Iq1M;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ1_BIAS;
    const ORDER: [u8; 16] = BY_PAIRS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (low, high, [_, _, early, late]) = (block.eight(0), block.four(32), block.four(40));
        let (scales, high) = ([early, late], array_of!(8, |part| high[part / 2].shr(part % 2 * 16)));
        let [a, b, c, d] = array_of!(4, |nth| scales[nth / 2].moved(nth % 2 * 16 + 12, 4 * nth, 0xf << (4 * nth)));
        let factor = a.or(b).or(c).or(d).halves()[0].mul(a.filled(0.125f32.to_bits()));
        let codes = array_of!(8, |part| array_of!(2, |half| widened(low[part], half).or(high_bits(
            high[part],
            8 * half,
            3,
            4
        ))));
        for (part, &points) in looked_up(codes, &IQ1).iter().enumerate() {
            let signs = array_of!(2, |half| high[part].pick([Some(half); 4]).has_bits(factor.filled(0x8080_0808)));
            let scales = scales[part / 4].shr(part / 2 % 2 * 16 + part % 2 * 6);
            let scales = array_of!(2, |half| odd_scale(factor, scales, 3 * half, 3));
            emit(part, Part::of_halves(octets(points, signs, IQ1_TABLES), scales));
        }
    }
}

pub(super) enum Iq2Xxs {}

impl Layout for Iq2Xxs {
    const ENCODING: Ggml = Ggml::Iq2Xxs;
    type Form = Unsigned<1>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_PAIRS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves) = (factor(block, 8.0), array_of!(2, |half| block.eight(2 + 32 * half)));
        let words = halves.as_flattened();
        let codes = array_of!(8, |part| array_of!(2, |half| widened(words[2 * part], half)));
        for (part, &points) in looked_up(codes, &IQ2_XXS).iter().enumerate() {
            let (rest, signs) = (words[2 * part + 1], packed_signs(words[2 * part + 1]));
            emit(
                part,
                Part::new(iq2(points, array_of!(2, |half| doubled(signs, half))), odd_scale(factor, rest, 28, 4)),
            );
        }
    }
}

pub(super) enum Iq2Xs {}

impl Layout for Iq2Xs {
    const ENCODING: Ggml = Ggml::Iq2Xs;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_PAIRS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, halves, last) =
            (factor(block, 8.0), array_of!(2, |half| block.eight(2 + 32 * half)), block.four(58));
        let words = halves.as_flattened();
        let codes = array_of!(8, |part| array_of!(2, |half| words[2 * part + half].moved(0, 0, 0x01ff_01ff)));
        for (part, &points) in looked_up(codes, &IQ2_XS).iter().enumerate() {
            let signs =
                with_parity(words[2 * part].moved(9, 0, 0x007f_007f).or(words[2 * part + 1].moved(9, 8, 0x7f00_7f00)));
            let signs = array_of!(2, |half| signs.pick([Some(half), Some(half), Some(half + 2), Some(half + 2)]));
            let scales = last[2 + part / 4].shr(part % 4 * 8);
            emit(
                part,
                Part::of_halves(iq2(points, signs), array_of!(2, |half| odd_scale(factor, scales, 4 * half, 4))),
            );
        }
    }
}

pub(super) enum Iq2S {}

impl Layout for Iq2S {
    const ENCODING: Ggml = Ggml::Iq2S;
    type Form = Unsigned<2>;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: [u8; 16] = BY_PAIRS;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (factor, low, signs, last) = (factor(block, 8.0), block.eight(2), block.eight(34), block.four(66));
        let codes = array_of!(8, |part| {
            array_of!(2, |half| widened(low[part], half).or(high_bits(last[part / 4], part % 4 * 8 + 4 * half, 2, 2)))
        });
        for (part, &points) in looked_up(codes, &IQ2_S).iter().enumerate() {
            let (words, scales) =
                (iq2(points, array_of!(2, |half| doubled(signs[part], half))), last[2 + part / 4].shr(part % 4 * 8));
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
        let codes =
            array_of!(8, |part| array_of!(4, |pair| widened(halves.as_flattened()[2 * part + pair / 2], pair % 2)));
        for (part, &points) in looked_up(codes, &grids::IQ3_XXS.points).iter().enumerate() {
            let words =
                quartets(points, packed_signs(rest[part]), const { with_signs(grids::IQ3_XXS.levels, Self::BIAS) });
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
        let codes = array_of!(8, |part| {
            let (low, high) = (&halves.as_flattened()[2 * part..], high[part / 4]);
            array_of!(4, |pair| widened(low[pair / 2], pair % 2).or(high_bits(high, part % 4 * 8 + 2 * pair, 1, 1)))
        });
        for (part, &points) in looked_up(codes, &grids::IQ3_S.points).iter().enumerate() {
            let words = quartets(points, signs[part], const { with_signs(grids::IQ3_S.levels, Self::BIAS) });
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
