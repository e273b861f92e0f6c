//! Matmuls of int8 activations with weights whose codes are integers.
//!
//! Each lane is a column of the result, which is a row of the matrix. A block's products are summed in integers, and so
//! exactly. The blocks are then scaled and added in order, so every loop gives the same bits.

#[cfg(target_arch = "x86_64")]
mod in_order;
mod panels;
mod product;
mod stored;
mod streams;
#[cfg(target_arch = "x86_64")]
pub(crate) mod tiles;
mod weights;

use dsc_abi::Packing;
use dsc_abi::cpu::RoundToInt8;
use dsc_abi::encoding::INT8_BLOCK;

use self::product::dot;
pub(crate) use self::weights::{IntegerCodes, Packed, ScaleType};
#[cfg(target_arch = "x86_64")]
use crate::amx;
use crate::isa::with_vector;
use crate::simd::{self, INPUT_BYTES, Int8Vector};
use crate::table::{Int8Kernels, Kernels, Request};
use crate::{Isa, decoded};

/// All kernels for an encoding that needs only the integer ones and those of [`decoded`].
pub(crate) fn all_kernels<W: IntegerCodes>(request: Request) -> Kernels {
    fn packed<W: IntegerCodes, const GROUP: usize>(isa: Isa) -> Kernels {
        let floats = with_vector!(isa, V => decoded::kernels::<V, Packed<W, GROUP>>());
        Kernels { int8: Some(kernels::<W, GROUP>(isa)), ..floats }
    }
    let fastest = if request.isa >= Isa::Avx512Vnni { Packing::Interleaved16 } else { Packing::Interleaved8 };
    match request.packing.unwrap_or(fastest) {
        Packing::AsStored => packed::<W, 1>(request.isa),
        Packing::Interleaved8 => packed::<W, 8>(request.isa),
        Packing::Interleaved16 => packed::<W, 16>(request.isa),
    }
}

/// The integer kernels for weights whose rows lie together in groups of `GROUP`.
pub(crate) fn kernels<W: IntegerCodes, const GROUP: usize>(isa: Isa) -> Int8Kernels {
    fn on<V: Int8Vector, W: IntegerCodes, const GROUP: usize>() -> Int8Kernels {
        Int8Kernels { round: round::<V, W>, dot: dot::<V, W, GROUP> }
    }
    match isa {
        // A group of eight rows would fill half a vector of AVX-512.
        #[cfg(target_arch = "x86_64")]
        Isa::Amx if const { GROUP != 8 } => Int8Kernels {
            dot: tiles::dot::<simd::Avx512Vnni, amx::Amx, W, GROUP>,
            ..on::<simd::Avx512Vnni, W, GROUP>()
        },
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 if const { GROUP == 16 } => {
            Int8Kernels { dot: in_order::dot::<simd::Avx512Vnni, W, GROUP>, ..on::<simd::Avx512Vnni, W, GROUP>() }
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Vnni | Isa::Avx512Bf16 if const { GROUP != 8 } => on::<simd::Avx512Vnni, W, GROUP>(),
        #[cfg(target_arch = "x86_64")]
        Isa::AvxVnni => on::<simd::AvxVnni, W, GROUP>(),
        #[cfg(target_arch = "x86_64")]
        _ if isa >= Isa::Avx2 => on::<simd::Avx2, W, GROUP>(),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => on::<simd::Neon, W, GROUP>(),
        _ => on::<simd::Portable<4>, W, GROUP>(),
    }
}

unsafe extern "C" fn round<V: Int8Vector, W: IntegerCodes>(arguments: *const u8) {
    // SAFETY: the caller passes a `RoundToInt8` that describes its memory, and a partial block goes through a copy.
    unsafe {
        let RoundToInt8 { numbers, len, output } = arguments.cast::<RoundToInt8>().read_unaligned();
        V::enable(
            #[inline(always)]
            move || {
                let whole = len / INT8_BLOCK;
                for block in 0..whole {
                    V::round_block(numbers.add(block * INT8_BLOCK), W::HAS_NIBBLES, output.add(block * INPUT_BYTES));
                }
                if whole * INT8_BLOCK < len {
                    let mut padded = [0.0f32; INT8_BLOCK];
                    padded
                        .as_mut_ptr()
                        .cast::<u8>()
                        .copy_from(numbers.add(whole * INT8_BLOCK).cast(), len % INT8_BLOCK * 4);
                    V::round_block(padded.as_ptr(), W::HAS_NIBBLES, output.add(whole * INPUT_BYTES));
                }
            },
        );
    }
}
