//! The encodings whose block is one part.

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
        emit(0, Part::new(nibbles(block.four(2)), block.first_f16()));
    }
}

pub(super) enum Q4_1 {}

impl Layout for Q4_1 {
    const ENCODING: Ggml = Ggml::Q4_1;
    type Form = SmallWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let [scale, offset] = block.four(0)[0].halves();
        emit(0, Part::new(nibbles(block.four(4)), scale).with_offset(offset));
    }
}

/// Gives each nibble a fifth bit. Each of `bytes` is a word and the index of its byte that has those of eight numbers.
#[inline(always)]
fn with_fifth_bits<V: WordVector>(low: [V; BLOCK_WORDS], bytes: [(V, usize); 4]) -> [V; BLOCK_WORDS] {
    array_of!(8, |word| {
        let (source, byte) = bytes[word / 2];
        let is_set = source.pick([Some(byte); 4]).has_bits(source.filled(0x0804_0201 << (word % 2 * 4)));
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
        let [first, second, ..] = block.four(0);
        let words = with_fifth_bits(nibbles(block.four(6)), [(first, 2), (first, 3), (second, 0), (second, 1)]);
        emit(0, Part::new(words, first.halves()[0]));
    }
}

pub(super) enum Q5_1 {}

impl Layout for Q5_1 {
    const ENCODING: Ggml = Ggml::Q5_1;
    type Form = UnsignedWithOffsets<1>;

    #[inline(always)]
    fn unpack<V: WordVector>(block: Block<V>, mut emit: impl FnMut(usize, Part<V>)) {
        let [factors, high, ..] = block.four(0);
        let ([scale, offset], high) = (factors.halves(), array_of!(4, |byte| (high, byte)));
        emit(0, Part::new(with_fifth_bits(nibbles(block.four(8)), high), scale).with_offset(offset));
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
        emit(0, Part::new(iq4_levels(block.four(2)), block.first_f16()));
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
        let power = block.four(0)[0].moved(0, 23, 0xff << 23);
        let halved = power.max(power.filled(ONE_EXPONENT)).add_words(power.filled(ONE_EXPONENT.wrapping_neg()));
        let table = power.table(const { biased(MXFP4_LEVELS, Self::BIAS) });
        emit(0, Part::new(levels(nibbles(block.four(1)), table), halved));
    }
}
