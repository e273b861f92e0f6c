//! Decoding a register of codes in whichever order is cheapest. An inner product does not mind the order, as long as
//! its other operand has the same.

use std::marker::PhantomData;

use dsc_abi::encoding::Code;

use super::{CodeVector, Vector};
use crate::matrix::{F32, Format};

/// The most vectors that one register of codes fills.
pub(crate) const MAX_PARTS: usize = 8;

/// Turns a *chunk*, which is one register of codes, into [`Self::PARTS`] vectors.
///
/// A lane's numbers, in all parts, come from the same run of 16 codes as the codes that the lane held. So they share a
/// scale, which can be applied once, to their sum. The unsafe functions require a CPU that can run the decoder.
pub(crate) trait Decoder {
    type Vector: CodeVector;
    /// What a decoded lane holds.
    type Lane: Format;
    const CODE: Code;
    /// A power of two.
    const PARTS: usize;
    /// What the decoded numbers are left to be multiplied by.
    const FACTOR: f32 = 1.0;
    /// The most rows for which decoding in registers is faster than decoding panels to memory.
    const MOST_ROWS: usize = 16;
    const CHUNK_BYTES: usize = 4 * Self::Vector::LANES;
    const CHUNK_CODES: usize = 2 * Self::CHUNK_BYTES / Self::CODE.bytes(2);

    /// As [`Vector::enable`].
    #[inline(always)]
    unsafe fn enable(body: impl FnOnce()) {
        // SAFETY: the caller vouches for the CPU.
        unsafe { Self::Vector::enable(body) }
    }

    /// Only the first [`Self::PARTS`] mean anything.
    unsafe fn decode(chunk: Self::Vector) -> [Self::Vector; MAX_PARTS];

    /// One step of [`Self::arrange`].
    #[inline(always)]
    unsafe fn unzip(first: Self::Vector, second: Self::Vector) -> [Self::Vector; 2] {
        first.unzip(second)
    }

    /// Puts [`Self::PARTS`] vectors of consecutive numbers in the order that [`Self::decode`] gives.
    #[inline(always)]
    unsafe fn arrange(mut parts: [Self::Vector; MAX_PARTS]) -> [Self::Vector; MAX_PARTS] {
        for _ in 0..Self::PARTS.ilog2() {
            let before = parts;
            for pair in 0..Self::PARTS / 2 {
                // SAFETY: the caller vouches for the CPU.
                [parts[pair], parts[Self::PARTS / 2 + pair]] =
                    unsafe { Self::unzip(before[2 * pair], before[2 * pair + 1]) };
            }
        }
        parts
    }
}

/// E4M3 codes to f32, on any instruction set.
pub(crate) struct E4M3Lanes<V>(PhantomData<V>);

impl<V: CodeVector> Decoder for E4M3Lanes<V> {
    type Vector = V;
    type Lane = F32;
    const CODE: Code = Code::E4M3;
    const PARTS: usize = 4;
    const FACTOR: f32 = V::E4M3_FACTOR;

    #[inline(always)]
    unsafe fn decode(chunk: V) -> [V; MAX_PARTS] {
        let [a, b, c, d] = chunk.split_e4m3();
        [a, b, c, d, chunk, chunk, chunk, chunk]
    }
}

/// E2M1 codes to f32, on any instruction set.
pub(crate) struct E2M1Lanes<V>(PhantomData<V>);

impl<V: CodeVector> Decoder for E2M1Lanes<V> {
    type Vector = V;
    type Lane = F32;
    const CODE: Code = Code::E2M1;
    const PARTS: usize = 8;

    #[inline(always)]
    unsafe fn decode(chunk: V) -> [V; MAX_PARTS] {
        let mut parts = [chunk; MAX_PARTS];
        for (place, part) in parts.iter_mut().enumerate() {
            *part = chunk.pick_e2m1(place);
        }
        parts
    }
}
