//! The interface between a GGUF encoding and the kernels, and helpers for unpacking its blocks.

use std::marker::PhantomData;

use dsc_abi::encoding::{Ggml, INT8_BLOCK};

use crate::simd::{BLOCK_WORDS, Codes, WordVector};

/// An encoding's method of unpacking a block into parts.
pub(super) trait Layout {
    const ENCODING: Ggml;
    type Form: Form;
    /// How much higher the codes are than the whole numbers that they stand for, unless they are [`Codes::Signed`].
    const BIAS: u8 = 0;
    /// The index, within each sixteen numbers, of the number that each code stands for. Inputs are put into the same
    /// order.
    const ORDER: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

    const BYTES: usize = Self::ENCODING.block_bytes();
    const PARTS: usize = Self::ENCODING.block_len() / INT8_BLOCK;

    /// Calls `emit` with each part of a block and its index, in order.
    fn unpack<V: WordVector>(block: Block<V>, emit: impl FnMut(usize, Part<V>));

    #[inline(always)]
    fn bias<V: WordVector>() -> i32 {
        if Self::Form::CODES == Codes::Signed { V::SIGNED_BIAS } else { Self::BIAS.into() }
    }
}

/// The structure of an encoding's parts. Encodings of one form share the loops that take unpacked parts.
pub(super) trait Form {
    /// The number of groups in a part, each of which has its own scale. It is one or two.
    const GROUPS: usize;
    /// Whether each group also has an offset. An encoding with offsets has no bias.
    const HAS_OFFSETS: bool;
    const CODES: Codes;

    const GROUP_WORDS: usize = BLOCK_WORDS / Self::GROUPS;
    /// The number of vectors that an unpacked part takes: its words, then the scales, then any offsets.
    const VECTORS: usize = BLOCK_WORDS + Self::GROUPS * (1 + Self::HAS_OFFSETS as usize);
}

macro_rules! forms {
    ($($name:ident: $codes:ident, $has_offsets:literal;)+) => {$(
        pub(super) enum $name<const GROUPS: usize> {}

        impl<const GROUPS: usize> Form for $name<GROUPS> {
            const GROUPS: usize = GROUPS;
            const HAS_OFFSETS: bool = $has_offsets;
            const CODES: Codes = Codes::$codes;
        }
    )+};
}

forms! {
    Small: Small, false;
    SmallWithOffsets: Small, true;
    Unsigned: Unsigned, false;
    UnsignedWithOffsets: Unsigned, true;
    Signed: Signed, false;
}

/// 32 numbers of each row of a strip. A number is `scale · (code - bias) + offset`, with the scale and offset of its
/// group.
#[derive(Clone, Copy)]
pub(super) struct Part<V> {
    pub words: [V; BLOCK_WORDS],
    pub scales: [V; 2],
    pub offsets: [V; 2],
}

impl<V: WordVector> Part<V> {
    /// A part that is one group, and has no offset.
    #[inline(always)]
    pub(super) fn new(words: [V; BLOCK_WORDS], scale: V) -> Self {
        Self::of_halves(words, [scale; 2])
    }

    #[inline(always)]
    pub(super) fn of_halves(words: [V; BLOCK_WORDS], scales: [V; 2]) -> Self {
        Self { words, scales, offsets: [scales[0].filled(0); 2] }
    }

    #[inline(always)]
    pub(super) fn with_offset(self, offset: V) -> Self {
        Self { offsets: [offset; 2], ..self }
    }
}

/// Adjacent rows of a matrix, one for each lane. They are all the same row if `row_bytes` is zero.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub start: *const u8,
    pub row_bytes: usize,
}

impl Strip {
    /// The block with this index in each row. The CPU must have the instructions of `V`, and each row must have that
    /// block of `L`.
    #[inline(always)]
    pub(super) unsafe fn block<V, L: Layout>(self, block: usize) -> Block<V> {
        let start = self.start.wrapping_add(block * L::BYTES);
        Block { strip: Self { start, ..self }, bytes: L::BYTES, is_first: block == 0, vector: PhantomData }
    }
}

/// One block of each row of a strip. Having it proves that they can be read, and that the CPU has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Block<V> {
    strip: Strip,
    bytes: usize,
    is_first: bool,
    vector: PhantomData<V>,
}

impl<V: WordVector> Block<V> {
    /// The four words from the byte `at` on.
    #[inline(always)]
    pub(super) fn four(self, at: usize) -> [V; 4] {
        assert!(at + 16 <= self.bytes);
        // SAFETY: the bytes are within the blocks.
        unsafe { V::load_interleaving(self.strip.start.add(at), self.strip.row_bytes) }
    }

    #[inline(always)]
    pub(super) fn eight(self, at: usize) -> [V; 8] {
        assert!(at + 32 <= self.bytes);
        // SAFETY: the bytes are within the blocks.
        unsafe { V::load_eight_words(self.strip.start.add(at), self.strip.row_bytes) }
    }

    /// Loads a block of at most 24 bytes. Returns two words that end with the bytes before its last sixteen, and those
    /// sixteen.
    #[inline(always)]
    pub(super) fn head_and_codes(self) -> ([V; 2], [V; 4]) {
        if self.is_first {
            let ([low, high, ..], gap) = (self.four(0), 8 * (24 - self.bytes));
            let head = match gap {
                0 => [low, high],
                1..32 => [low.shl(gap), high.shl(gap).or(low.shr(32 - gap))],
                _ => [low, low.shl(gap - 32)],
            };
            return (head, self.four(self.bytes - 16));
        }
        // SAFETY: these bytes end with the blocks, and start within those before them. One load is half the work of
        // two.
        let words = unsafe { V::load_eight_words(self.strip.start.add(self.bytes).sub(32), self.strip.row_bytes) };
        ([words[2], words[3]], array_of!(4, |word| words[4 + word]))
    }

    /// The f16 that starts the block.
    #[inline(always)]
    pub(super) fn first_f16(self) -> V {
        self.four(0)[0].halves()[0]
    }
}

/// `factor · (whole - less)`. It is exact for the few bits that a scale has.
#[inline(always)]
pub(super) fn scale_of<V: WordVector>(factor: V, whole: V, less: f32) -> V {
    factor.mul(whole.sub(whole.filled(less.to_bits())))
}

/// The low nibbles of sixteen bytes, and then the high ones.
#[inline(always)]
pub(super) fn nibbles<V: WordVector>(bytes: [V; 4]) -> [V; BLOCK_WORDS] {
    array_of!(8, |word| bytes[word % 4].fields(word / 4 * 4, 4, 0))
}

/// Replaces each code by its entry of `table`.
#[inline(always)]
pub(super) fn levels<V: WordVector>(codes: [V; BLOCK_WORDS], table: V) -> [V; BLOCK_WORDS] {
    array_of!(8, |word| codes[word].select(table))
}
