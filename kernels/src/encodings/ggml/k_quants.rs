//! Unpacks the K-quants, Q2_K to Q6_K. A block has 256 numbers, in groups of 16 or 32 that each have a quantised scale.

use dsc_abi::encoding::Ggml;

use super::layout::{Block, Layout, Part, Small, SmallWithOffsets, Unsigned, UnsignedWithOffsets, scale_of};
use crate::simd::WordVector;

#[inline(always)]
fn negated<V: WordVector>(numbers: V) -> V {
    numbers.xor(numbers.filled(1 << 31))
}

/// Extracts a field of each byte as a code, and returns the codes with their scale. Where the CPU multiplies unsigned
/// bytes of any size, the field is masked but not shifted, and `factor` is divided by that power of two instead. This
/// changes no bit of a result.
#[inline(always)]
fn in_place<V: WordVector>(bytes: [V; 8], from: usize, count: usize, factor: V) -> ([V; 8], V) {
    let to = if V::SIGNED_BIAS > 0 { from } else { 0 };
    let lessened = factor.mul(factor.filled((1.0 / (1 << to) as f32).to_bits()));
    (array_of!(8, |word| bytes[word].fields(from, count, to)), lessened)
}

pub(super) enum Q2 {}

impl Layout for Q2 {
    const ENCODING: Ggml = Ggml::Q2K;
    type Form = SmallWithOffsets<2>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        // The last load overlaps the one before it by three words.
        let loaded = [block.eight(0), block.eight(32), block.eight(52)];
        let (both, [of_scales, of_minima]) = (loaded[0], loaded[2][7].halves());
        unrolled!(for half in 0..(2) {
            let codes = array_of!(8, |word| if word < 4 {
                loaded[half][4 + word]
            } else {
                loaded[half + 1][word - 4 + 3 * half]
            });
            unrolled!(for quarter in 0..(4) {
                let (part, byte) = (4 * half + quarter, quarter % 2 * 2);
                let [scales, minima] = array_of!(2, |kind| both[part / 2].fields(4 * kind, 4, 0));
                let (words, of_scales) = in_place(codes, 2 * quarter, 2, of_scales);
                emit(
                    part,
                    Part {
                        words,
                        scales: array_of!(2, |group| of_scales.mul(scales.byte(byte + group))),
                        offsets: array_of!(2, |group| negated(of_minima).mul(minima.byte(byte + group))),
                    },
                );
            });
        });
    }
}

pub(super) enum Q3 {}

impl Layout for Q3 {
    const ENCODING: Ggml = Ggml::Q3K;
    type Form = Small<2>;
    const BIAS: u8 = 4;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let (high, last) = (block.eight(0), block.four(94));
        let (packed, factor) =
            (array_of!(4, |word| last[word.saturating_sub(1)].shr(16).or(last[word].shl(16))), last[3].halves()[1]);
        let scales =
            array_of!(4, |four| packed[1 + four % 2].fields(four / 2 * 4, 4, 0).or(packed[3].fields(2 * four, 2, 4)));
        unrolled!(for half in 0..(2) {
            let low = block.eight(32 + 32 * half);
            unrolled!(for quarter in 0..(4) {
                let part = 4 * half + quarter;
                let words = array_of!(8, |word| low[word].fields(2 * quarter, 2, 0).or(high[word].fields(part, 1, 2)));
                let scales = array_of!(2, |group| scale_of(factor, scales[part / 2].byte(part % 2 * 2 + group), 32.0));
                emit(part, Part::of_halves(words, scales));
            });
        });
    }
}

/// Unpacks a block of Q4_K, or of Q5_K if it `HAS_FIFTH` bits.
#[inline(always)]
fn with_six_bit_scales<V: WordVector, const HAS_FIFTH: bool>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
    let head = block.four(0);
    let [of_scales, of_minima] = head[0].halves();
    let [scales, minima] = array_of!(2, |kind| {
        [head[1 + kind].fields(0, 6, 0), head[3].fields(4 * kind, 4, 0).or(head[1 + kind].fields(6, 2, 4))]
    });
    let high = block.eight(16);
    unrolled!(for pair in 0..(4) {
        let low = block.eight(if HAS_FIFTH { 48 } else { 16 } + 32 * pair);
        unrolled!(for nibble in 0..(2) {
            let part = 2 * pair + nibble;
            let (words, of_scales) = match HAS_FIFTH {
                true => (
                    array_of!(8, |word| low[word].fields(4 * nibble, 4, 0).or(high[word].fields(part, 1, 4))),
                    of_scales,
                ),
                false => in_place(low, 4 * nibble, 4, of_scales),
            };
            let offset = negated(of_minima).mul(minima[part / 4].byte(part % 4));
            emit(part, Part::new(words, of_scales.mul(scales[part / 4].byte(part % 4))).with_offset(offset));
        });
    });
}

pub(super) enum Q4 {}

impl Layout for Q4 {
    const ENCODING: Ggml = Ggml::Q4K;
    type Form = SmallWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, emit: impl FnMut(usize, Part<V>)) {
        with_six_bit_scales::<V, false>(block, emit);
    }
}

pub(super) enum Q5 {}

impl Layout for Q5 {
    const ENCODING: Ggml = Ggml::Q5K;
    type Form = UnsignedWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, emit: impl FnMut(usize, Part<V>)) {
        with_six_bit_scales::<V, true>(block, emit);
    }
}

pub(super) enum Q6 {}

impl Layout for Q6 {
    const ENCODING: Ggml = Ggml::Q6K;
    type Form = Unsigned<2>;
    const BIAS: u8 = 32;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        // The scales start two bytes into the fourth of these words.
        let last = block.eight(178);
        let factor = last[7].halves()[1];
        unrolled!(for half in 0..(2) {
            let (low, high) = (array_of!(2, |run| block.eight(64 * half + 32 * run)), block.eight(128 + 32 * half));
            unrolled!(for quarter in 0..(4) {
                let part = 4 * half + quarter;
                let words = array_of!(8, |word| {
                    low[quarter % 2][word].fields(quarter / 2 * 4, 4, 0).or(high[word].fields(2 * quarter, 2, 4))
                });
                let raised = last[(7 + part) / 2].xor(factor.filled(0x8080_8080));
                let scales = array_of!(2, |group| scale_of(factor, raised.byte((7 + part) % 2 * 2 + group), 128.0));
                emit(part, Part::of_halves(words, scales));
            });
        });
    }
}
