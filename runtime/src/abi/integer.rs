//! Products in integers, and the quantised matrices that they read.
//!
//! A quantised matrix has a bf16 scale for each [`BLOCK`] of a row, and is padded to whole blocks and to whole groups
//! of [`GROUP_ROWS`] rows. A group's rows take turns, with [`WORD_BYTES`] of codes and with one scale at a time.

use serde::{Deserialize, Serialize};

/// The numbers that share a scale.
pub const BLOCK: usize = 32;

/// The rows of a quantised matrix that are interleaved.
pub const GROUP_ROWS: usize = 8;

/// The bytes of one row's codes that stay together.
pub const WORD_BYTES: usize = 4;

/// What each code of [`Quantized::Q4`] stands for.
pub const LEVELS: [i8; 16] = [-16, -13, -10, -8, -6, -4, -2, -1, 0, 1, 3, 5, 7, 9, 12, 16];

/// The size of a block of inputs that are [rounded to bytes](RoundToBytes). Its layout is the primitives' own.
pub const INPUT_BLOCK_BYTES: usize = BLOCK + 8;

/// The codes of a quantised matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Quantized {
    /// From -127 to 127.
    Q8,
    /// One of the [`LEVELS`]. Two to a byte, low nibble first.
    Q4,
}

impl Quantized {
    /// The bytes that the codes of one block take.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Q8 => BLOCK,
            Self::Q4 => BLOCK / 2,
        }
    }
}

/// Weights that can be multiplied in integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Integers {
    Quantized(Quantized),
    /// Row after row of E2M1 codes, with an E8M0 scale for each block. The matrix has whole blocks and whole groups.
    Fp4,
}

/// `output[r, c] = Σ input[r, d] · w[first_row + c, d]`, over whole stored rows. Every size is at least one.
///
/// A result has the same bits however many rows and columns are computed beside it.
#[repr(C)]
#[derive(Debug)]
pub struct DotBlocks {
    pub input: *const u8,
    /// In bytes if the input is.
    pub input_stride: usize,
    /// Those of the whole stored matrix.
    pub codes: *const u8,
    /// Those of the whole stored matrix.
    pub scales: *const u8,
    pub first_row: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How many bytes ahead to ask for weights.
    pub prefetch: usize,
    pub workspace: *mut u8,
}

/// Rounds adjacent numbers to [`INPUT_BLOCK_BYTES`] for each block of them. The last block may be partial.
///
/// A block's scale is its largest magnitude, or 2^-64 if that is more, over 127. Each number over the scale is rounded
/// to a whole one, with ties to even. A block with a NaN or an infinity gets a NaN scale.
#[repr(C)]
#[derive(Debug)]
pub struct RoundToBytes {
    pub numbers: *const f32,
    pub len: usize,
    pub output: *mut u8,
}

/// Writes one row of a quantised matrix, whose rows have `len` numbers, as adjacent f32.
#[repr(C)]
#[derive(Debug)]
pub struct UnpackRow {
    pub codes: *const u8,
    pub scales: *const u8,
    pub row: usize,
    pub len: usize,
    pub numbers: *mut f32,
}
