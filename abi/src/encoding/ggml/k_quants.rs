//! The reference decoders of the K-quants. A block has 256 numbers and an f16 factor, and each 16 or 32 numbers have a
//! short integer scale of their own. Some have minima too, with a second factor.

use super::Block;

pub(super) fn q2(block: Block<'_>, index: usize) -> f32 {
    let [scale, minimum] = [0, 4].map(|bit| block.bits(index / 16, bit, 4) as f32);
    block.f16(80) * scale * block.striped(16, 32, index, 2) as f32 - block.f16(82) * minimum
}

pub(super) fn q3(block: Block<'_>, index: usize) -> f32 {
    let scale = block.striped(96, 8, index / 16, 4) | block.striped(104, 4, index / 16, 2) << 4;
    let code = block.striped(32, 32, index, 2) | block.striped(0, 32, index, 1) << 2;
    block.f16(108) * (scale as f32 - 32.0) * (code as f32 - 4.0)
}

pub(super) fn q4(block: Block<'_>, index: usize) -> f32 {
    with_six_bit_scales(block, index / 32, block.striped(16, 32, index, 4))
}

pub(super) fn q5(block: Block<'_>, index: usize) -> f32 {
    with_six_bit_scales(block, index / 32, block.striped(48, 32, index, 4) | block.striped(16, 32, index, 1) << 4)
}

pub(super) fn q6(block: Block<'_>, index: usize) -> f32 {
    let code = block.striped(0, 64, index, 4) | block.striped(128, 32, index, 2) << 4;
    block.f16(208) * f32::from(block.0[192 + index / 16].cast_signed()) * (code as f32 - 32.0)
}

/// Decodes `code` with the six-bit scale and minimum of its `group`. Twelve bytes hold eight of each. The first four
/// scales and minima have a byte each, whose two spare bits are the top bits of the last four.
fn with_six_bit_scales(block: Block<'_>, group: usize, code: usize) -> f32 {
    let [scale, minimum] = [0, 1].map(|kind| match (4 + 4 * kind + group % 4, group < 4) {
        (own, true) => block.bits(own, 0, 6),
        (shared, false) => block.item(12 + group % 4, kind, 4) | block.bits(shared, 6, 2) << 4,
    });
    block.f16(0) * scale as f32 * code as f32 - block.f16(2) * minimum as f32
}
