//! The table from an encoding and an instruction set to a packing and the kernels that read it.
//!
//! A new encoding is a module here and an arm in [`kernels`]. The least that it has to provide is a
//! [`crate::decoded::RowDecoder`], from which [`crate::decoded::kernels`] makes all that a model needs.

pub(crate) mod block_float;
mod ggml;
pub(crate) mod q4;
pub(crate) mod q8;

use dsc_abi::{Encoding, Packing};

use crate::table::{Kernels, Request};
use crate::{Isa, int8};

/// The kernels for `request`, unless there are none for its packing.
pub(crate) fn kernels(encoding: Encoding, request: Request) -> Option<Kernels> {
    let kernels = match encoding {
        Encoding::BlockFloat(format) => block_float::kernels(format, request.isa),
        Encoding::Q8 => int8::all_kernels::<q8::Q8>(request),
        Encoding::Q4 => int8::all_kernels::<q4::Q4>(request),
        Encoding::Ggml(encoding) => ggml::kernels(encoding, request.isa),
    };
    request.packing.is_none_or(|packing| packing == kernels.packing).then_some(kernels)
}

/// The packing in which `isa` multiplies weights of this encoding fastest.
pub fn best_packing(encoding: Encoding, isa: Isa) -> Packing {
    kernels(encoding, Request { isa, packing: None }).expect("any packing will do").packing
}

/// Whether weights of this encoding can be used in this packing. If one instruction set can use them, all can.
pub fn has_kernels(encoding: Encoding, packing: Packing) -> bool {
    kernels(encoding, Request { isa: Isa::Portable, packing: Some(packing) }).is_some()
}
