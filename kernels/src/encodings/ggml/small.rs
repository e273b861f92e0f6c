//! Unpacks the encodings whose block has 32 numbers, and so is one part.

use dsc_abi::encoding::Ggml;
use dsc_abi::encoding::ggml::{IQ4_LEVELS, MXFP4_LEVELS};

use super::layout::{
    Block, Layout, Part, Signed, Small, SmallWithOffsets, Unsigned, UnsignedWithOffsets, levels, nibbles,
};
use crate::simd::{BLOCK_WORDS, WordVector};

pub(super) enum Q4_0 {}

impl Layout for Q4_0 {
    const ENCODING: Ggml = Ggml::Q4_0;
    type Form = Small<1>;
    const BIAS: u8 = 8;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let ([_, head], codes) = block.head_and_codes();
        emit(0, Part::new(nibbles(codes), head.halves()[1]));
    }
}

pub(super) enum Q4_1 {}

impl Layout for Q4_1 {
    const ENCODING: Ggml = Ggml::Q4_1;
    type Form = SmallWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let ([_, head], codes) = block.head_and_codes();
        let [scale, offset] = head.halves();
        emit(0, Part::new(nibbles(codes), scale).with_offset(offset));
    }
}

/// The nibbles of `codes`, each with a fifth bit from `high`.
#[inline(always)]
fn with_fifth_bits<V: WordVector>(codes: [V; 4], high: V) -> [V; BLOCK_WORDS] {
    let low = nibbles(codes);
    array_of!(8, |word| {
        let is_set = high.pick([Some(word / 2); 4]).has_bits(high.filled(0x0804_0201 << (word % 2 * 4)));
        low[word].or(is_set.fields(4, 1, 4))
    })
}

pub(super) enum Q5_0 {}

impl Layout for Q5_0 {
    const ENCODING: Ggml = Ggml::Q5_0;
    type Form = Unsigned<1>;
    const BIAS: u8 = 16;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let ([factor, high], codes) = block.head_and_codes();
        emit(0, Part::new(with_fifth_bits(codes, high), factor.halves()[1]));
    }
}

pub(super) enum Q5_1 {}

impl Layout for Q5_1 {
    const ENCODING: Ggml = Ggml::Q5_1;
    type Form = UnsignedWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let ([factors, high], codes) = block.head_and_codes();
        let [scale, offset] = factors.halves();
        emit(0, Part::new(with_fifth_bits(codes, high), scale).with_offset(offset));
    }
}

pub(super) enum Q8_0 {}

impl Layout for Q8_0 {
    const ENCODING: Ggml = Ggml::Q8_0;
    type Form = Signed<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let bytes = block.eight(2);
        emit(0, Part::new(array_of!(8, |word| bytes[word].hold_bytes()), block.first_f16()));
    }
}

/// The levels of IQ4_NL for the nibbles of sixteen bytes.
#[inline(always)]
pub(super) fn iq4_levels<V: WordVector>(bytes: [V; 4]) -> [V; BLOCK_WORDS] {
    levels(nibbles(bytes), bytes[0].table(const { biased(IQ4_LEVELS, 0) }).hold_bytes())
}

const fn biased(levels: [i8; 16], bias: u8) -> [u8; 16] {
    let (mut bytes, mut code) = ([0; 16], 0);
    while code < 16 {
        bytes[code] = bias.wrapping_add_signed(levels[code]);
        code += 1;
    }
    bytes
}

pub(super) enum Iq4Nl {}

impl Layout for Iq4Nl {
    const ENCODING: Ggml = Ggml::Iq4Nl;
    type Form = Signed<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let ([_, head], codes) = block.head_and_codes();
        emit(0, Part::new(iq4_levels(codes), head.halves()[1]));
    }
}

pub(super) enum Mxfp4 {}

impl Layout for Mxfp4 {
    const ENCODING: Ggml = Ggml::Mxfp4;
    type Form = Unsigned<1>;
    const BIAS: u8 = 12;

    /// The two scales that are subnormal in f32, and so are slow to multiply, count as zero.
    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        const ONE_EXPONENT: u32 = 1 << 23;
        let ([_, head], codes) = block.head_and_codes();
        let power = head.moved(24, 23, 0xff << 23);
        let halved = power.max(power.filled(ONE_EXPONENT)).add_words(power.filled(ONE_EXPONENT.wrapping_neg()));
        let table = power.table(const { biased(MXFP4_LEVELS, Self::BIAS) });
        emit(0, Part::new(levels(nibbles(codes), table), halved));
    }
}
