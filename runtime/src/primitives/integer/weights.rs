//! How each format gives a product one block of a *strip*: as many rows of a matrix as a vector has lanes.

use crate::abi::{BLOCK, GROUP_ROWS, LEVELS, WORD_BYTES};
use crate::primitives::simd::{BLOCK_WORDS, ByteVector};

/// From one word of a row to the next.
pub(super) const WORD_STEP: usize = GROUP_ROWS * WORD_BYTES;

const BF16_BYTES: usize = 2;

/// Where a row of a matrix starts.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub codes: *const u8,
    pub scales: *const u8,
    /// In each row.
    pub blocks: usize,
}

/// One block of a strip, in registers. Each vector has four weights of each row.
#[derive(Clone, Copy)]
pub(super) struct Block<V> {
    pub words: [V; BLOCK_WORDS],
    pub scales: V,
}

/// A format of weights.
pub(super) trait Blocks {
    /// What the codes stand for, if they are nibbles.
    const LEVELS: [i8; 16];
    const HAS_NIBBLES: bool;
    /// What the levels are left to be multiplied by.
    const FACTOR: f32 = 1.0;
    const SCALE_BYTES: usize = BF16_BYTES;
    const IS_INTERLEAVED: bool = true;
    /// The codes of one block of one row.
    const BYTES: usize = if Self::HAS_NIBBLES { BLOCK / 2 } else { BLOCK };

    /// The row that is `row` past the first of a matrix.
    #[inline(always)]
    fn row(first: Row, row: usize) -> Row {
        let within = if Self::IS_INTERLEAVED { row % GROUP_ROWS } else { 0 };
        let before = (row - within) * first.blocks;
        Row {
            codes: first.codes.wrapping_add(before * Self::BYTES + within * WORD_BYTES),
            scales: first.scales.wrapping_add((before + within) * Self::SCALE_BYTES),
            ..first
        }
    }

    /// `strip` is the first of rows that all have this block. `table` holds the [`Self::LEVELS`].
    #[inline(always)]
    unsafe fn load<V: ByteVector>(strip: Row, block: usize, table: V) -> Block<V> {
        // SAFETY: the caller vouches for the block.
        unsafe {
            let codes = strip.codes.add(block * GROUP_ROWS * Self::BYTES);
            let mut words = [table; BLOCK_WORDS];
            for word in 0..Self::BYTES / WORD_BYTES {
                let stored = V::load(codes.add(word * WORD_STEP));
                if Self::HAS_NIBBLES {
                    [words[2 * word], words[2 * word + 1]] = stored.look_up(table);
                } else {
                    words[word] = stored;
                }
            }
            Block { words, scales: V::load_bf16(strip.scales.add(block * GROUP_ROWS * BF16_BYTES)) }
        }
    }
}

pub(super) enum Q8 {}
pub(super) enum Q4 {}
pub(super) enum Fp4 {}

impl Blocks for Q8 {
    const LEVELS: [i8; 16] = [0; 16];
    const HAS_NIBBLES: bool = false;
}

impl Blocks for Q4 {
    const LEVELS: [i8; 16] = LEVELS;
    const HAS_NIBBLES: bool = true;
}

/// It is used where it lies in a checkpoint, so it is interleaved as it is read.
impl Blocks for Fp4 {
    const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
    const HAS_NIBBLES: bool = true;
    const FACTOR: f32 = 0.5;
    const SCALE_BYTES: usize = 1;
    const IS_INTERLEAVED: bool = false;

    #[inline(always)]
    unsafe fn load<V: ByteVector>(strip: Row, block: usize, table: V) -> Block<V> {
        // SAFETY: the caller vouches for the block.
        unsafe {
            let mut words = [table; BLOCK_WORDS];
            let stored = V::load_interleaving(strip.codes.add(block * Self::BYTES), strip.blocks * Self::BYTES);
            for (word, stored) in stored.into_iter().enumerate() {
                [words[2 * word], words[2 * word + 1]] = stored.look_up(table);
            }
            // Collected in a register, as a vector cannot be loaded at once from bytes that were stored one by one.
            let mut exponents = 0u64;
            for lane in 0..V::LANES {
                exponents |= u64::from(strip.scales.add(lane * strip.blocks + block).read()) << (8 * lane);
            }
            Block { words, scales: V::load_exponents(exponents.to_le_bytes().as_ptr()) }
        }
    }
}
