//! The reference decoders of the encodings whose blocks have 32 numbers.

use super::Block;

/// The level that each code of IQ4_NL and IQ4_XS stands for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the number that each code of MXFP4 stands for.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The low four bits of a code, from the sixteen bytes that end every such block.
fn nibble(block: Block<'_>, index: usize) -> usize {
    block.striped(block.0.len() - 16, 16, index, 4)
}

pub(super) fn q4_0(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * (nibble(block, index) as f32 - 8.0)
}

pub(super) fn q4_1(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * nibble(block, index) as f32 + block.f16(2)
}

pub(super) fn q5_0(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * ((nibble(block, index) | block.item(2, index, 1) << 4) as f32 - 16.0)
}

pub(super) fn q5_1(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * (nibble(block, index) | block.item(4, index, 1) << 4) as f32 + block.f16(2)
}

pub(super) fn q8_0(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * f32::from(block.0[2 + index].cast_signed())
}

pub(super) fn iq4_nl(block: Block<'_>, index: usize) -> f32 {
    block.f16(0) * f32::from(IQ4_LEVELS[nibble(block, index)])
}

pub(super) fn mxfp4(block: Block<'_>, index: usize) -> f32 {
    2f64.powi(i32::from(block.0[0]) - 128) as f32 * f32::from(MXFP4_LEVELS[nibble(block, index)])
}
