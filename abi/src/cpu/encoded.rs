//! The primitives that read encoded weights and caches.
//!
//! Generated code names an encoding and hands over the planes of a whole matrix. It never looks into them, so the
//! runtime is free to choose their [`crate::Packing`].

use serde::{Deserialize, Serialize};

use crate::encoding::{Encoding, INT8_BLOCK};

/// The size of a block of activations that are [rounded to int8](RoundToInt8) for `weights`. Its layout is private to
/// the primitives.
pub const fn int8_block_bytes(weights: Encoding) -> usize {
    match weights {
        Encoding::BlockFloat(_) | Encoding::Q8 | Encoding::Q4 => INT8_BLOCK + 8,
        Encoding::Ggml(_) => INT8_BLOCK + 12,
    }
}

/// What a [`DotEncoded`] takes as its input, and which way it reads its matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EncodedDot {
    F32,
    Bf16,
    /// The input is the int8 activations that [`RoundToInt8`] wrote, which are multiplied with whole rows of the
    /// matrix. Each block's products are summed exactly, so a result has the same bits in any packing, however many
    /// rows and columns are computed beside it.
    Int8,
    /// The input is f32, and the matrix is read transposed, as `w[first_row + d, first_column + c]`.
    Transposed,
}

/// A matmul of one tile with encoded weights: `output[r, c] = Σ input[r, d] · w[first_row + c, first_column + d]`,
/// summed in f32. Every size is at least one.
///
/// The E8M0 scale 2^-127, which as an f32 is subnormal and so is slow to multiply, counts as zero.
#[repr(C)]
#[derive(Debug)]
pub struct DotEncoded {
    pub input: *const u8,
    /// The distance between input rows: in elements, or in bytes if the input is int8.
    pub input_stride: usize,
    /// The start of the whole matrix.
    pub codes: *const u8,
    /// The start of the matrix's scales, or the same as `codes` if the encoding has one plane.
    pub scales: *const u8,
    /// Numbers in a row of the matrix.
    pub row_len: usize,
    pub block_rows: usize,
    /// The width of a block that shares a scale: a multiple of 16.
    pub block_columns: usize,
    pub first_row: usize,
    pub first_column: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How many bytes ahead to prefetch weights.
    pub prefetch: usize,
    pub workspace: *mut u8,
}

/// Quantises a run of activations to int8, writing [`int8_block_bytes`] for each block. The last block may be partial.
///
/// A block's scale is its largest magnitude, or 2^-64 if that is more, over 127. Each number over the scale is rounded
/// to a whole one, with ties to even. A block with a NaN or an infinity gets a NaN scale.
#[repr(C)]
#[derive(Debug)]
pub struct RoundToInt8 {
    pub numbers: *const f32,
    pub len: usize,
    pub output: *mut u8,
}

/// Writes one row of a matrix as adjacent f32. The matrix is described as in [`DotEncoded`].
#[repr(C)]
#[derive(Debug)]
pub struct DecodeRow {
    pub codes: *const u8,
    pub scales: *const u8,
    pub row_len: usize,
    pub block_rows: usize,
    pub block_columns: usize,
    pub row: usize,
    pub numbers: *mut f32,
}

/// The arguments of [`Pack`](super::Primitive::Pack) and [`Unpack`](super::Primitive::Unpack): a row as adjacent f32,
/// and the same row as codes with a scale for each group of `block` numbers. The last group may be partial.
///
/// Encoding divides a group's largest magnitude by the largest code, and rounds that to a scale: up for E8M0, to the
/// nearest for E4M3. The magnitude counts as at least 1e-4 for E4M3 and 6·2^-126 for E2M1, and an E4M3 scale stays
/// between 2^-9 and 448. Each number over the scale is rounded to the nearest code, with ties to the even one. A group
/// with a NaN or an infinity gets a NaN scale.
#[repr(C)]
#[derive(Debug)]
pub struct Packed {
    pub numbers: *mut f32,
    pub codes: *mut u8,
    pub scales: *mut u8,
    /// The length of the row, which is even for E2M1.
    pub len: usize,
    /// How many numbers share a scale. It is even, and not zero.
    pub block: usize,
}
