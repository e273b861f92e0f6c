//! Operations on vectors that hold four bytes in each lane, and the rounding of a block of inputs to that form.

use dsc_abi::cpu::int8_block_bytes;
use dsc_abi::encoding::INT8_BLOCK;
use dsc_abi::{Encoding, Packing};

use super::CodeVector;

pub(crate) const WORD_BYTES: usize = Packing::CODE_WORD_BYTES;

/// The number of vectors that one block of a strip of weights fills.
pub(crate) const BLOCK_WORDS: usize = INT8_BLOCK / WORD_BYTES;

/// The offset of the scale in a rounded block of inputs. A block holds its bytes, then its scale as an f32, then the
/// lane that its integer sums start from.
pub(crate) const INPUT_SCALE: usize = INT8_BLOCK;
pub(crate) const INPUT_START: usize = INT8_BLOCK + 4;
pub(crate) const INPUT_BYTES: usize = int8_block_bytes(Encoding::Q8);

/// The largest byte.
const LARGEST: f32 = 127.0;

/// The least magnitude that a block counts as having.
const FLOOR: f32 = 1.0 / (1u128 << 64) as f32;

/// A [`CodeVector`] that multiplies bytes. Each implementation chooses how it represents weights and integer sums.
pub(crate) trait Int8Vector: CodeVector {
    /// Loads four bytes into every lane.
    #[inline(always)]
    unsafe fn load_word(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { Self::splat(source.cast::<f32>().read_unaligned()) }
    }

    /// Loads four words from each of as many rows as there are lanes. The vectors hold the first words, the second
    /// ones, and so on.
    unsafe fn load_interleaving(first: *const u8, row_bytes: usize) -> [Self; 4];

    /// Like [`Self::load_interleaving`], for eight words of each row.
    #[inline(always)]
    unsafe fn load_eight_words(first: *const u8, row_bytes: usize) -> [Self; 8] {
        // SAFETY: the caller vouches for the words.
        let halves = array_of!(2, |half| unsafe { Self::load_interleaving(first.add(16 * half), row_bytes) });
        array_of!(8, |word| halves[word / 4][word % 4])
    }

    /// An optimisation barrier, which has this vector computed before any later load or prefetch. The optimiser would
    /// otherwise mix the iterations of a long loop until they spill, and gather its prefetches into one burst.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }

    /// Makes the table for [`Self::look_up`] from a codebook. No level may be beyond ±16.
    unsafe fn level_table(levels: [i8; 16]) -> Self;
    /// The levels of the low nibbles, and those of the high ones.
    fn look_up(self, table: Self) -> [Self; 2];

    /// Converts weights of eight bits, none of which is -128, to the form that [`Self::add_bytes`] takes.
    #[inline(always)]
    fn hold_bytes(self) -> Self {
        self
    }

    /// Adds each lane's four products to a sum that has room for one block.
    fn add_bytes(self, weights: Self, inputs: Self) -> Self;
    fn total_of_bytes(self) -> Self;

    /// Like [`Self::add_bytes`], for what [`Self::look_up`] gives. Such small weights may allow a quicker way.
    #[inline(always)]
    fn add_levels(self, levels: Self, inputs: Self) -> Self {
        self.add_bytes(levels, inputs)
    }

    #[inline(always)]
    fn total_of_levels(self) -> Self {
        self.total_of_bytes()
    }

    /// Rounds a block of inputs to int8. For weights that are nibbles, each eight bytes have the even inputs first, and
    /// then the odd ones.
    #[inline(always)]
    unsafe fn round_block(numbers: *const f32, for_nibbles: bool, target: *mut u8) {
        // SAFETY: the caller vouches for both blocks.
        unsafe {
            let numbers = numbers.cast::<[f32; INT8_BLOCK]>().read_unaligned();
            // Magnitudes are compared by their bits, so NaN is the largest.
            let scale = scale_for(numbers.iter().map(|number| number.abs().to_bits()).fold(0, u32::max));
            let mut bytes = [0i8; INT8_BLOCK];
            for (place, byte) in bytes.iter_mut().enumerate() {
                let index = if for_nibbles { place / 8 * 8 + place % 4 * 2 + place / 4 % 2 } else { place };
                *byte = (numbers[index] / scale).round_ties_even() as i8;
            }
            target.cast::<[i8; INT8_BLOCK]>().write(bytes);
            target.add(INPUT_SCALE).cast::<[f32; 2]>().write_unaligned([scale, 0.0]);
        }
    }
}

/// The scale of a block whose largest magnitude has these bits.
#[inline(always)]
pub(super) fn scale_for(magnitude: u32) -> f32 {
    let magnitude = f32::from_bits(magnitude);
    if magnitude.is_finite() { magnitude.max(FLOOR) / LARGEST } else { f32::NAN }
}
