//! Operations on vectors as *quads*, which are runs of four lanes. No operation here moves anything from one quad to
//! another, which would be slow.

use super::{MAX_LANES, Vector};

/// The lanes of a quad.
pub(crate) const QUAD: usize = 4;

pub(crate) const QUAD_BYTES: usize = size_of::<[f32; QUAD]>();

/// The quads of the widest [`Vector`].
pub(crate) const MAX_QUADS: usize = MAX_LANES / QUAD;

/// A [`Vector`] of whole quads. Where an array has an item for each quad, any further items are ignored.
pub(crate) trait QuadVector: Vector {
    const QUADS: usize = Self::LANES / QUAD;

    /// Loads sixteen bytes from `source`, and repeats them in every quad.
    unsafe fn splat_quad(source: *const u8) -> Self;
    /// Loads each quad from its own source.
    unsafe fn load_quads(sources: [*const u8; MAX_QUADS]) -> Self;
    /// Like [`Self::load_quads`], for the first and the second quad of each source.
    #[inline(always)]
    unsafe fn load_two_quads(sources: [*const u8; MAX_QUADS]) -> [Self; 2] {
        // SAFETY: the caller vouches for both quads.
        unsafe { [Self::load_quads(sources), Self::load_quads(sources.map(|source| source.wrapping_add(QUAD_BYTES)))] }
    }
    /// Makes a vector that has each number in all the lanes of its quad.
    unsafe fn fill_quads(numbers: [f32; MAX_QUADS]) -> Self;

    /// Reads each quad as eight bf16 numbers, and widens the first four and the last four.
    fn widen_bf16(self) -> [Self; 2];
    /// Like [`Self::widen_bf16`], for f16.
    fn widen_f16(self) -> [Self; 2];
    /// Reads each quad as sixteen E4M3 codes, and gives them as bf16, eight at a time.
    fn e4m3_to_bf16(self) -> [Self; 2];
    /// Like [`Self::e4m3_to_bf16`], for thirty-two E2M1 codes.
    fn e2m1_to_bf16(self) -> [Self; 4];
    /// Reads each lane as four bytes, and moves the first ones, the second ones and so on into its exponent bits.
    fn bytes_to_exponents(self) -> [Self; 4];

    /// Sums the lanes of each quad. Lane `v` of a quad of the result is `(a + c) + (b + d)`, for the lanes `[a, b, c,
    /// d]` of that quad of vector `v`.
    fn sum_quads(vectors: [Self; QUAD]) -> Self;
}

/// A [`QuadVector`] that can arrange pairs of bf16 for the instructions that multiply them.
#[cfg(target_arch = "x86_64")]
pub(crate) trait PairVector: QuadVector {
    /// Undoes [`QuadVector::widen_bf16`].
    fn narrow_to_bf16(self, last: Self) -> Self;
    /// Transposes quads: lane `v` of each quad of result `l` is lane `l` of that quad of vector `v`.
    fn transpose_quads(vectors: [Self; QUAD]) -> [Self; QUAD];
}

#[cfg(all(test, target_arch = "x86_64"))]
impl PairVector for super::Portable<4> {
    fn narrow_to_bf16(self, last: Self) -> Self {
        let half = |index: usize| [self, last][index / QUAD].0[index % QUAD].to_bits() >> 16;
        Self::lanes(|lane| f32::from_bits(half(2 * lane) | half(2 * lane + 1) << 16))
    }

    fn transpose_quads(vectors: [Self; QUAD]) -> [Self; QUAD] {
        std::array::from_fn(|lane| Self::lanes(|vector| vectors[vector].0[lane]))
    }
}
