//! How attention quantises its operands to int16.
//!
//! Each operand is divided by a power of two and rounded. The powers are the least that keep every sum of products
//! within 32 bits, so sums are exact, and the error of a number is about that of an f16. A number that is not finite
//! makes its scale NaN.

use crate::PAGE_POSITIONS;

/// How many numbers of a query or a key share a scale. MLA's latent ends on such a boundary, so the far larger numbers
/// of its RoPE part do not coarsen it.
pub const KEY_BLOCK: usize = 128;

/// The greatest width of a key or a value.
pub const MOST_WIDTH: usize = 1024;

/// The most that the softmax weights of one tile may add up to before they are rounded. Their products with values of
/// up to 2¹⁴ then sum to within 32 bits.
pub const WEIGHT_SUM: f32 = ((1 << 17) - PAGE_POSITIONS) as f32;

/// The least scale. It keeps a block of zeros from being divided by zero.
const FLOOR: f32 = 1.0 / (1u64 << 50) as f32;

/// The scale of a block of a query or key, given its sum of squares. The scaled block has a Euclidean norm of at most
/// 30,000, and the product of two norms bounds their dot product.
#[inline(always)]
pub fn key_scale(squares: f32) -> f32 {
    // The bound is no power of two, because normalised vectors would then lie just between two scales, and the order of
    // summing their squares would decide which they get.
    power_below(squares.sqrt() * (2.0 / 30_000.0))
}

/// The scale of a value whose largest magnitude is this. It leaves no number beyond 2¹⁴.
#[inline(always)]
pub fn value_scale(largest: f32) -> f32 {
    power_below(largest * (2.0 / 16_384.0))
}

/// The greatest power of two that is at most `number`, but no less than [`FLOOR`]. It is NaN unless `number` is finite.
#[inline(always)]
fn power_below(number: f32) -> f32 {
    let power = f32::from_bits(number.to_bits() & f32::INFINITY.to_bits());
    if power == f32::INFINITY { f32::NAN } else { power.max(FLOOR) }
}
