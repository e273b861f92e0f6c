//! The reference decoders of the I-quants whose blocks have 256 numbers.
//!
//! Below four bits, a code stands for eight or four magnitudes at once: a point of one of the [grids](super::grids).

use half::f16;

use super::grids::{self, Grid};
use super::{Block, IQ4_LEVELS};

/// The sign bit of number `index`. Seven bits give the signs of eight numbers, as an even count of them is negative.
fn sign_by_parity(seven: usize, index: usize) -> usize {
    (seven | (seven.count_ones() as usize % 2) << 7) >> (index % 8) & 1
}

/// Decodes number `index` of a block from its grid `point`, its integer `scale` and its `sign` bit.
fn signed<const N: usize>(factor: f32, scale: usize, grid: &Grid<N>, point: usize, index: usize, sign: usize) -> f32 {
    factor * (2 * scale + 1) as f32 * f32::from(grid.level(point, index % grid.len)) * [1.0, -1.0][sign]
}

pub(super) fn iq2_xxs(block: Block<'_>, index: usize) -> f32 {
    let (at, octet) = (2 + index / 32 * 8, index / 8 % 4);
    let sign = sign_by_parity(block.item(at + 4, octet, 7), index);
    signed(block.f16(0) / 8.0, block.bits(at + 4, 28, 4), &grids::IQ2_XXS, block.item(at, octet, 8), index, sign)
}

pub(super) fn iq2_xs(block: Block<'_>, index: usize) -> f32 {
    let code = block.item(2, index / 8, 16);
    let sign = sign_by_parity(code >> 9, index);
    signed(block.f16(0) / 8.0, block.item(66, index / 16, 4), &grids::IQ2_XS, code % 512, index, sign)
}

pub(super) fn iq2_s(block: Block<'_>, index: usize) -> f32 {
    let point = block.item(2, index / 8, 8) | block.item(66, index / 8, 2) << 8;
    signed(block.f16(0) / 8.0, block.item(74, index / 16, 4), &grids::IQ2_S, point, index, block.item(34, index, 1))
}

pub(super) fn iq3_xxs(block: Block<'_>, index: usize) -> f32 {
    let at = 66 + index / 32 * 4;
    let sign = sign_by_parity(block.item(at, index / 8 % 4, 7), index);
    signed(block.f16(0) / 4.0, block.bits(at, 28, 4), &grids::IQ3_XXS, block.item(2, index / 4, 8), index, sign)
}

pub(super) fn iq3_s(block: Block<'_>, index: usize) -> f32 {
    let point = block.item(2, index / 4, 8) | block.item(66, index / 4, 1) << 8;
    signed(block.f16(0), block.item(106, index / 32, 4), &grids::IQ3_S, point, index, block.item(74, index, 1))
}

/// Like [`signed`], for a grid of -1, 0 and 1. Here `sign` says whether 1/8 is added to the level or subtracted.
fn shifted(factor: f32, scale: usize, point: usize, index: usize, sign: usize) -> f32 {
    factor * (2 * scale + 1) as f32 * (f32::from(grids::IQ1.level(point, index % 8)) + [0.125, -0.125][sign])
}

pub(super) fn iq1_s(block: Block<'_>, index: usize) -> f32 {
    let at = 34 + index / 32 * 2;
    let point = block.item(2, index / 8, 8) | block.item(at, index / 8 % 4, 3) << 8;
    shifted(block.f16(0), block.bits(at, 12, 3), point, index, block.bits(at, 15, 1))
}

pub(super) fn iq1_m(block: Block<'_>, index: usize) -> f32 {
    let factor: usize = (0..4).map(|nibble| block.bits(48 + 2 * nibble, 12, 4) << (4 * nibble)).sum();
    let (high, scale) = (block.item(32, index / 8, 4), block.item(48 + index / 64 * 2, index / 16 % 4, 3));
    let point = block.item(0, index / 8, 8) | (high % 8) << 8;
    shifted(f16::from_bits(factor as u16).to_f32(), scale, point, index, high / 8)
}

pub(super) fn iq4_xs(block: Block<'_>, index: usize) -> f32 {
    let scale = block.item(4, index / 32, 4) | block.item(2, index / 32, 2) << 4;
    block.f16(0) * (scale as f32 - 32.0) * f32::from(IQ4_LEVELS[block.striped(8, 16, index, 4)])
}
