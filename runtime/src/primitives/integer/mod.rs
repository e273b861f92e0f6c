//! Products of bytes with weights whose codes are whole numbers, and other uses of quantised matrices.
//!
//! Each lane is a column of the product, which is a row of the matrix. A block's products are summed in integers, and
//! so exactly. The blocks are then scaled and added in order, so one loop serves any number of rows with the same bits.

mod floats;
mod product;
mod weights;

use self::weights::{Blocks, Fp4, Q4, Q8};
use super::matrix::{F32, Format};
use super::simd::ByteVector;
use crate::abi::{BLOCK, INPUT_BLOCK_BYTES, Integers, PrimitiveFn, Quantized, RoundToBytes};

pub(super) fn round_to_bytes<V: ByteVector>(weights: Integers) -> PrimitiveFn {
    match weights {
        Integers::Quantized(Quantized::Q8) => round::<V, Q8>,
        Integers::Quantized(Quantized::Q4) => round::<V, Q4>,
        Integers::Fp4 => round::<V, Fp4>,
    }
}

pub(super) fn dot_bytes<V: ByteVector>(weights: Integers) -> PrimitiveFn {
    match weights {
        Integers::Quantized(Quantized::Q8) => product::dot::<V, Q8>,
        Integers::Quantized(Quantized::Q4) => product::dot::<V, Q4>,
        Integers::Fp4 => product::dot::<V, Fp4>,
    }
}

pub(super) fn dot_floats<V: ByteVector, I: Format<Lane = F32>>(codes: Quantized) -> PrimitiveFn {
    match codes {
        Quantized::Q8 => floats::dot::<V, I, Q8>,
        Quantized::Q4 => floats::dot::<V, I, Q4>,
    }
}

pub(super) fn unpack_row(codes: Quantized) -> PrimitiveFn {
    match codes {
        Quantized::Q8 => floats::unpack_row::<Q8>,
        Quantized::Q4 => floats::unpack_row::<Q4>,
    }
}

unsafe extern "C" fn round<V: ByteVector, W: Blocks>(arguments: *const u8) {
    // SAFETY: the caller passes a `RoundToBytes` that describes its memory, and a partial block goes through a copy.
    unsafe {
        let RoundToBytes { numbers, len, output } = arguments.cast::<RoundToBytes>().read_unaligned();
        V::enable(
            #[inline(always)]
            move || {
                let whole = len / BLOCK;
                for block in 0..whole {
                    V::round_block(numbers.add(block * BLOCK), W::HAS_NIBBLES, output.add(block * INPUT_BLOCK_BYTES));
                }
                if whole * BLOCK < len {
                    let mut padded = [0.0f32; BLOCK];
                    padded.as_mut_ptr().cast::<u8>().copy_from(numbers.add(whole * BLOCK).cast(), len % BLOCK * 4);
                    V::round_block(padded.as_ptr(), W::HAS_NIBBLES, output.add(whole * INPUT_BLOCK_BYTES));
                }
            },
        );
    }
}
