//! Numbers that are stored as short codes, with a scale for each block of them.

use serde::{Deserialize, Serialize};

/// A format in which a number is its code times the scale of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scaled {
    pub code: Code,
    pub scale: Scale,
}

/// How a code is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Code {
    /// One byte, up to ±448. `0x7F` and `0xFF` are NaN.
    E4M3,
    /// Two to a byte, low nibble first, up to ±6.
    E2M1,
}

impl Code {
    /// Bytes in `count` codes. For [`Self::E2M1`] the count is even.
    pub const fn bytes(self, count: usize) -> usize {
        match self {
            Self::E4M3 => count,
            Self::E2M1 => count / 2,
        }
    }
}

/// How a scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scale {
    /// The byte `b` means `2^(b - 127)`, but 255 is NaN.
    E8M0,
    /// As [`Code::E4M3`].
    E4M3,
    F32,
}

impl Scale {
    /// Bytes in one scale.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E8M0 | Self::E4M3 => 1,
            Self::F32 => 4,
        }
    }
}

/// `output[r, c] = Σ input[r, d] · w[first_row + c, first_column + d]`, summed in f32. Every size is at least one.
///
/// Transposed, the weight is `w[first_row + d, first_column + c]`. The scale of `w[o, i]` is
/// `scales[o / block_rows * ceil(row_len / block_columns) + i / block_columns]`. The E8M0 scale 2^-127, which as an f32
/// is subnormal and so is slow to multiply, counts as zero.
#[repr(C)]
#[derive(Debug)]
pub struct DotScaled {
    pub input: *const u8,
    pub input_stride: usize,
    /// Those of the whole stored matrix.
    pub codes: *const u8,
    /// Those of the whole stored matrix.
    pub scales: *const u8,
    /// Codes in a stored row. Even for [`Code::E2M1`].
    pub row_len: usize,
    pub block_rows: usize,
    /// A multiple of 16.
    pub block_columns: usize,
    pub first_row: usize,
    pub first_column: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub workspace: *mut u8,
}

/// Adjacent numbers, and the same as codes with a scale for each group of `block`. The last group may be partial.
///
/// Packing divides a group's largest magnitude by the largest code, and rounds that to a scale: up for
/// [`Scale::E8M0`], to the nearest for [`Scale::E4M3`]. The magnitude counts as at least 1e-4 for [`Code::E4M3`] and
/// 6·2^-126 for [`Code::E2M1`], and an E4M3 scale stays between 2^-9 and 448. Each number over the scale is rounded to
/// the nearest code, with ties to the even one. A group with a NaN or an infinity gets a NaN scale.
#[repr(C)]
#[derive(Debug)]
pub struct Packed {
    pub numbers: *mut f32,
    pub codes: *mut u8,
    pub scales: *mut u8,
    /// Even for [`Code::E2M1`].
    pub len: usize,
    /// Even, and not zero.
    pub block: usize,
}
