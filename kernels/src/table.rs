//! The key and the entries of the table of kernels, which each encoding fills in.

use dsc_abi::Packing;
use dsc_abi::cpu::PrimitiveFn;

use crate::Isa;

/// The instruction set and the packing that kernels are looked up by.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) isa: Isa,
    /// The packing that the weights are in, unless that is still to be chosen.
    pub(crate) packing: Option<Packing>,
}

/// The primitives for one encoding in one packing.
pub(crate) struct Kernels {
    pub(crate) packing: Packing,
    pub(crate) dot_f32: PrimitiveFn,
    pub(crate) dot_bf16: PrimitiveFn,
    pub(crate) dot_transposed: PrimitiveFn,
    pub(crate) decode_row: PrimitiveFn,
    /// The integer kernels, which an encoding has if its codes are integers.
    pub(crate) int8: Option<Int8Kernels>,
}

/// The two halves of an integer matmul, which agree on a layout of the activations.
pub(crate) struct Int8Kernels {
    pub(crate) round: PrimitiveFn,
    pub(crate) dot: PrimitiveFn,
}
