//! The kernels for [`Ggml`]'s encodings, which read a matrix where a GGUF file has it.
//!
//! An encoding says only how a block becomes [parts](layout::Part): 32 bytes with a scale, and perhaps an offset, for
//! each 16 or 32 of them. As in [`crate::int8`], each lane is a row of the matrix, so the rows of a strip are interleaved
//! as they are read. All products are built on those parts, and the integer ones give the same bits for any number of
//! rows.

mod floats;
mod i_quants;
mod inputs;
mod k_quants;
mod layout;
mod panels;
mod product;
mod small;

use dsc_abi::Packing;
use dsc_abi::encoding::Ggml;

use self::layout::Layout;
use crate::Isa;
use crate::matrix::{Bf16, F32};
use crate::simd::{self, WordVector};
use crate::table::{Int8Kernels, Kernels};

pub(super) fn kernels(encoding: Ggml, isa: Isa) -> Kernels {
    match encoding {
        Ggml::Q4_0 => of::<small::Q4_0>(isa),
        Ggml::Q4_1 => of::<small::Q4_1>(isa),
        Ggml::Q5_0 => of::<small::Q5_0>(isa),
        Ggml::Q5_1 => of::<small::Q5_1>(isa),
        Ggml::Q8_0 => of::<small::Q8_0>(isa),
        Ggml::Iq4Nl => of::<small::Iq4Nl>(isa),
        Ggml::Mxfp4 => of::<small::Mxfp4>(isa),
        Ggml::Q2K => of::<k_quants::Q2>(isa),
        Ggml::Q3K => of::<k_quants::Q3>(isa),
        Ggml::Q4K => of::<k_quants::Q4>(isa),
        Ggml::Q5K => of::<k_quants::Q5>(isa),
        Ggml::Q6K => of::<k_quants::Q6>(isa),
        Ggml::Iq1S => of::<i_quants::Iq1S>(isa),
        Ggml::Iq1M => of::<i_quants::Iq1M>(isa),
        Ggml::Iq2Xxs => of::<i_quants::Iq2Xxs>(isa),
        Ggml::Iq2Xs => of::<i_quants::Iq2Xs>(isa),
        Ggml::Iq2S => of::<i_quants::Iq2S>(isa),
        Ggml::Iq3Xxs => of::<i_quants::Iq3Xxs>(isa),
        Ggml::Iq3S => of::<i_quants::Iq3S>(isa),
        Ggml::Iq4Xs => of::<i_quants::Iq4Xs>(isa),
    }
}

fn of<L: Layout>(isa: Isa) -> Kernels {
    fn on<V: WordVector, L: Layout>() -> Kernels {
        Kernels {
            packing: Packing::AsStored,
            dot_f32: floats::dot::<V, L, F32>,
            dot_bf16: floats::dot::<V, L, Bf16>,
            dot_transposed: floats::dot_transposed::<V, L>,
            decode_row: floats::decode_row::<V, L>,
            int8: Some(Int8Kernels { round: inputs::round::<V, L>, dot: product::dot::<V, L> }),
        }
    }
    match isa {
        #[cfg(target_arch = "x86_64")]
        _ if isa >= Isa::Avx512Vnni => on::<simd::Avx512Vnni, L>(),
        #[cfg(target_arch = "x86_64")]
        Isa::AvxVnni => on::<simd::AvxVnni, L>(),
        #[cfg(target_arch = "x86_64")]
        _ if isa >= Isa::Avx2 => on::<simd::Avx2, L>(),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => on::<simd::Neon, L>(),
        _ => on::<simd::Portable<4>, L>(),
    }
}
