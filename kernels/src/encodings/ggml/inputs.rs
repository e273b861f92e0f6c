//! Rounds activations to int8, in the layout that suits the parts of an encoding.
//!
//! A rounded block holds its bytes in the encoding's order, its scale, and a word for each group. If the encoding has
//! offsets, that word is the group's sum as an f32. Otherwise it is the i32 that the group's sum of products starts
//! from, which cancels the bias of the codes.

use dsc_abi::Encoding;
use dsc_abi::cpu::{RoundToInt8, int8_block_bytes};
use dsc_abi::encoding::{Ggml, INT8_BLOCK};

use super::layout::{Form, Layout};
use crate::simd::{INPUT_SCALE, WORD_BYTES, WordVector};

pub(super) const INPUT_BYTES: usize = int8_block_bytes(Encoding::Ggml(Ggml::Q8_0));

const GROUP_WORDS_AT: usize = INPUT_SCALE + WORD_BYTES;

pub(super) unsafe extern "C" fn round<V: WordVector, L: Layout>(arguments: *const u8) {
    // SAFETY: the caller passes a `RoundToInt8` that describes its memory, and a partial block goes through a copy.
    unsafe {
        let RoundToInt8 { numbers, len, output } = arguments.cast::<RoundToInt8>().read_unaligned();
        let mut padded = [0.0f32; INT8_BLOCK];
        padded.as_mut_ptr().cast::<u8>().copy_from(numbers.add(len - len % INT8_BLOCK).cast(), len % INT8_BLOCK * 4);
        V::enable(
            #[inline(always)]
            move || {
                for block in 0..len.div_ceil(INT8_BLOCK) {
                    let source =
                        if block < len / INT8_BLOCK { numbers.add(block * INT8_BLOCK) } else { padded.as_ptr() };
                    let target = output.add(block * INPUT_BYTES);
                    V::round_block(source, false, target);
                    let mut sums = [0; 2];
                    for (half, sum) in sums.iter_mut().enumerate() {
                        let bytes = &mut *target.cast::<[i8; 16]>().add(half);
                        let plain = *bytes;
                        for (byte, index) in bytes.iter_mut().zip(L::ORDER) {
                            *byte = plain[usize::from(index)];
                            *sum += i32::from(*byte);
                        }
                    }
                    let sums = if L::Form::GROUPS == 1 { [sums[0] + sums[1], 0] } else { sums };
                    let words = array_of!(2, |group| match L::Form::HAS_OFFSETS {
                        true => (sums[group] as f32).to_bits(),
                        false => (-L::bias::<V>() * sums[group]).cast_unsigned(),
                    });
                    target.add(GROUP_WORDS_AT).cast::<[u32; 2]>().write_unaligned(words);
                }
            },
        );
    }
}

/// One group of a block of inputs. Every integer matmul is made of this type's methods, so all give the same bits.
#[derive(Clone, Copy)]
pub(super) struct Group<V> {
    bytes: *const u8,
    scale: V,
    start: V,
    sum: V,
}

impl<V: WordVector> Group<V> {
    #[inline(always)]
    pub(super) unsafe fn load<F: Form>(block: *const u8, group: usize) -> Self {
        // SAFETY: the caller vouches for the block.
        unsafe {
            let (bytes, scale) = (block.add(group * F::GROUP_WORDS * WORD_BYTES), V::load_word(block.add(INPUT_SCALE)));
            let sum = V::load_word(block.add(GROUP_WORDS_AT + group * WORD_BYTES));
            Self { bytes, scale, start: if F::HAS_OFFSETS { sum.filled(0) } else { sum }, sum }
        }
    }

    /// The initial value of the integer sum of products.
    #[inline(always)]
    pub(super) fn begin<F: Form>(self) -> V {
        V::first_sum(self.start, F::CODES)
    }

    #[inline(always)]
    pub(super) unsafe fn word(self, word: usize) -> V {
        // SAFETY: the caller vouches that the group has this word.
        unsafe { V::load_word(self.bytes.add(word * WORD_BYTES)) }
    }

    /// Adds the integer sum of `products` to `total`, for weights with this scale and offset.
    #[inline(always)]
    pub(super) fn end<F: Form>(self, total: V, products: V, scale: V, offset: V) -> V {
        let products = products.total_of_codes(self.start, F::CODES);
        let scaled = if F::HAS_OFFSETS { products.mul_add(scale, offset.mul(self.sum)) } else { products.mul(scale) };
        scaled.mul_add(self.scale, total)
    }
}
