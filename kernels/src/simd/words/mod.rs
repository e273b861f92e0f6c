//! Bit operations on vectors of 32-bit words, which extract the fields of packed weights.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::Int8Vector;

/// The range of a matmul's codes. Without VNNI, smaller codes are multiplied faster.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Codes {
    /// The codes are not negative, and the largest times the number of words in a sum is at most 129. Half of a lane
    /// then holds the sum.
    Small,
    /// The codes are from 0 to 127.
    Unsigned,
    /// The codes are any bytes, as [`Int8Vector::hold_bytes`] gives them.
    Signed,
}

/// An [`Int8Vector`] with operations on the bits of its lanes.
pub(crate) trait WordVector: Int8Vector {
    /// The bias that [`Int8Vector::hold_bytes`] adds to each byte.
    const SIGNED_BIAS: i32;

    /// A vector that has `word` in every lane. Having `self` proves that the CPU has the instructions.
    fn filled(self, word: u32) -> Self;
    /// A vector that has `bytes` in every quad.
    fn table(self, bytes: [u8; 16]) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn shl(self, bits: usize) -> Self;
    fn shr(self, bits: usize) -> Self;
    fn add_words(self, other: Self) -> Self;
    /// Makes each byte all ones if it has the bit that its byte of `bits` has, and otherwise zero.
    fn has_bits(self, bits: Self) -> Self;
    /// Replaces each byte with the one at that index in the same quad of `table`. An index must be below 16, or else at
    /// least 128, which gives zero.
    fn select(self, table: Self) -> Self;
    /// Converts each lane from an i32.
    fn to_float(self) -> Self;

    /// Replaces each half of each lane with the entry at that index, which must exist. `N` is a power of two from 256
    /// on.
    #[inline(always)]
    fn look_up_halves<const N: usize>(vectors: &mut [Self], entries: &[u16; N]) {
        look_up_in_memory(vectors, entries);
    }

    /// The sum that [`Self::add_codes`] begins with. Each lane of `start` is an i32 that the total is to include.
    #[inline(always)]
    fn first_sum(start: Self, _: Codes) -> Self {
        start
    }

    /// Adds each lane's four products to a sum.
    #[inline(always)]
    fn add_codes(self, codes: Self, inputs: Self, _: Codes) -> Self {
        self.add_bytes(codes, inputs)
    }

    /// The sum as an f32.
    #[inline(always)]
    fn total_of_codes(self, _start: Self, _: Codes) -> Self {
        self.to_float()
    }

    /// Shifts each lane down by `from` bits and up by `to`, and keeps the bits of `mask`.
    #[inline(always)]
    fn moved(self, from: usize, to: usize, mask: u32) -> Self {
        (if from < to { self.shl(to - from) } else { self.shr(from - to) }).and(self.filled(mask))
    }

    /// Extracts the `count` bits from bit `from` on of each byte, and moves them to bit `to`.
    #[inline(always)]
    fn fields(self, from: usize, count: usize, to: usize) -> Self {
        self.moved(from, to, (((1 << count) - 1) << to) * 0x0101_0101)
    }

    /// The bits of `self` that `mask` has, and the other bits of `other`.
    #[inline(always)]
    fn merge(self, other: Self, mask: u32) -> Self {
        self.and(self.filled(mask)).or(other.and(self.filled(!mask)))
    }

    /// Rearranges the bytes of each lane. `None` gives a zero.
    #[inline(always)]
    fn pick(self, bytes: [Option<usize>; 4]) -> Self {
        let mut places = [0x80; 16];
        for (at, place) in places.iter_mut().enumerate() {
            if let Some(byte) = bytes[at % 4] {
                *place = (at / 4 * 4 + byte) as u8;
            }
        }
        self.table(places).select(self)
    }

    /// One byte of each lane, as an f32.
    #[inline(always)]
    fn byte(self, byte: usize) -> Self {
        self.pick([Some(byte), None, None, None]).to_float()
    }

    /// Widens the f16 numbers in the low halves of the lanes, and those in the high halves.
    #[inline(always)]
    fn halves(self) -> [Self; 2] {
        self.table([0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]).select(self).widen_f16()
    }
}

/// [`WordVector::look_up_halves`] with scalar loads, which are faster than a gather on many CPUs. Doing a whole block's
/// at once leaves their stores time to finish before they are read as vectors.
#[inline(never)]
fn look_up_in_memory<V: WordVector, const N: usize>(vectors: &mut [V], entries: &[u16; N]) {
    // SAFETY: a vector is plain bits, with no padding and at least the alignment of these words.
    let words =
        unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast::<[u32; 4]>(), size_of_val(vectors) / 16) };
    for word in words.as_flattened_mut() {
        let [low, high] = [*word, *word >> 16].map(|index| u32::from(entries[index as usize % N]));
        // SAFETY: the pointer comes from a reference. A volatile store keeps the optimiser from assembling vectors,
        // which is slower.
        unsafe { std::ptr::write_volatile(word, low | high << 16) };
    }
}
