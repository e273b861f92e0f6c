//! Operations on vectors that hold two 16-bit integers in each lane.

use super::{Portable, Vector};

/// A constant that, added to a number, leaves the nearest integer in the low bits of the sum.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;

/// A [`Vector`] that multiplies pairs of 16-bit integers. Sums of them are 32-bit integers, which start as zero bits.
pub(crate) trait Int16Vector: Vector {
    /// Pairs the low half of each lane with that of the same lane of `second`.
    fn pair_with(self, second: Self) -> Self;
    /// Adds both products of each lane to a sum.
    fn add_pairs(self, left: Self, right: Self) -> Self;
    fn total_of_pairs(self) -> Self;
    /// The larger of `self`, which has no sign, and the magnitude of `other`. NaN is the largest.
    fn max_magnitude(self, other: Self) -> Self;
}

impl Portable<4> {
    #[inline(always)]
    fn of_words(word: impl Fn(usize) -> u32) -> Self {
        Self::lanes(|lane| f32::from_bits(word(lane)))
    }
}

impl Int16Vector for Portable<4> {
    #[inline(always)]
    fn pair_with(self, second: Self) -> Self {
        Self::of_words(|lane| self.0[lane].to_bits() & 0xffff | second.0[lane].to_bits() << 16)
    }

    #[inline(always)]
    fn add_pairs(self, left: Self, right: Self) -> Self {
        Self::of_words(|lane| {
            let half = |vector: Self, shift: u32| i32::from((vector.0[lane].to_bits() >> shift) as i16);
            let [first, second] = [0, 16].map(|shift| half(left, shift) * half(right, shift));
            self.0[lane].to_bits().wrapping_add_signed(first).wrapping_add_signed(second)
        })
    }

    #[inline(always)]
    fn total_of_pairs(self) -> Self {
        Self::lanes(|lane| self.0[lane].to_bits().cast_signed() as f32)
    }

    #[inline(always)]
    fn max_magnitude(self, other: Self) -> Self {
        Self::of_words(|lane| self.0[lane].to_bits().max(other.0[lane].abs().to_bits()))
    }
}
