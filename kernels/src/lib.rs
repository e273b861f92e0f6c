//! The hand-written SIMD routines, called *primitives*, that dsc's generated CPU code calls. Each is compiled for every
//! instruction set.
//!
//! Each algorithm is written once, over `simd::Vector`. `dot`, `transposed` and `attention` are built from two
//! register-tiled loops, `matmul` and `outer`.
//! `encodings` has a module for each encoding of weights, and the table that leads from an encoding
//! and an instruction set to a packing and its kernels. Those build on `decoded`, which multiplies floats with any
//! encoding, and `int8`, which multiplies in integers. `amx` has the matmuls of tile registers.
//!
//! A result has the same bits however many rows, columns or queries are computed beside it.
//!
//! No primitive allocates or touches memory outside its arguments; only prefetches reach further. This crate knows
//! neither the IR nor sessions.
//!
//! Every unsafe function here asks two things of its caller, and its own comment adds any others: the CPU has the
//! instructions of its vector type, and each pointer or matrix covers the sizes that are given with it.

#[macro_use]
mod unroll;

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod best;
mod decoded;
mod dot;
mod encodings;
mod int8;
mod isa;
pub mod limits;
mod math;
mod matmul;
mod matrix;
mod minifloat;
mod outer;
mod prefetch;
mod routing;
mod simd;
mod table;
#[cfg(test)]
mod tests;
mod transposed;

use dsc_abi::cpu::{EncodedDot, Function, Primitive, PrimitiveFn, Storage};
use dsc_abi::{Format, Packings};

use crate::encodings::block_float;
pub use crate::encodings::{best_packing, has_kernels};
pub use crate::isa::{Isa, UnknownIsa};
use crate::isa::{with_integers, with_vector};
use crate::matrix::{Bf16, F16, F32};
use crate::simd::QuadVector;
use crate::table::Request;

/// The instruction set and the packings, which together decide the implementation of each primitive.
#[derive(Clone, Debug)]
pub struct Selection {
    pub isa: Isa,
    /// How the weights are arranged.
    pub packings: Packings,
}

impl From<Isa> for Selection {
    /// Selects the fastest primitives for weights that have not been repacked.
    fn from(isa: Isa) -> Self {
        Self { isa, packings: Packings::default() }
    }
}

impl Selection {
    /// The fastest implementation of `primitive`.
    ///
    /// # Panics
    /// If this CPU cannot run the instruction set, if an encoding [has no kernels](has_kernels) for its packing, or if
    /// int8 activations are asked for with codes that are not whole numbers.
    pub fn resolve(&self, primitive: Primitive) -> PrimitiveFn {
        assert!(self.isa.is_supported(), "this CPU cannot run {}", self.isa);
        with_vector!(self.isa, V => self.resolve_for::<V>(primitive))
    }

    fn resolve_for<V: QuadVector>(&self, primitive: Primitive) -> PrimitiveFn {
        let kernels = |encoding| {
            let packing = Some(self.packings.of(Format::Encoded(encoding)));
            let request = Request { isa: self.isa, packing };
            encodings::kernels(encoding, request).expect("the weights are in a packing that has kernels")
        };
        let int8 = |encoding| kernels(encoding).int8.expect("the codes are whole numbers");
        match primitive {
            Primitive::Dot(Storage::F32) => dot::dot_f32::<V>,
            Primitive::Dot(Storage::F16) => dot::dot::<V, F32, F16>,
            Primitive::Dot(Storage::Bf16) => dot::dot::<V, F32, Bf16>,
            #[cfg(target_arch = "x86_64")]
            Primitive::DotBf16 if self.isa == Isa::Avx512Bf16 => dot::dot_pairs::<simd::Avx512Bf16>,
            #[cfg(target_arch = "x86_64")]
            Primitive::DotBf16 if self.isa == Isa::Amx => dot::dot_on_tiles::<simd::Avx512F, amx::Amx>,
            Primitive::DotBf16 => dot::dot::<V, Bf16, Bf16>,
            Primitive::DotTransposed(Storage::F32) => transposed::dot::<V, F32>,
            Primitive::DotTransposed(Storage::F16) => transposed::dot::<V, F16>,
            Primitive::DotTransposed(Storage::Bf16) => transposed::dot::<V, Bf16>,
            #[cfg(target_arch = "x86_64")]
            Primitive::DotBf16Transposed if self.isa == Isa::Avx512Bf16 => transposed::dot_pairs::<simd::Avx512Bf16>,
            Primitive::DotBf16Transposed => transposed::dot_pairs::<V>,
            Primitive::AttendBegin => attention::floats::begin::<V>,
            Primitive::AttendTile(Storage::F32) => attention::floats::tile::<V, F32>,
            Primitive::AttendTile(Storage::F16) => attention::floats::tile::<V, F16>,
            Primitive::AttendTile(Storage::Bf16) => attention::floats::tile::<V, Bf16>,
            Primitive::AttendBeginInt16 => with_integers!(self.isa, I => attention::int16::begin::<I>),
            Primitive::AttendTileInt16(storage) => with_integers!(self.isa, I => match storage {
                Storage::F32 => attention::int16::tile::<I, F32>,
                Storage::F16 => attention::int16::tile::<I, F16>,
                Storage::Bf16 => attention::int16::tile::<I, Bf16>,
            }),
            Primitive::AttendNextPart => attention::next_part,
            Primitive::AttendEnd => attention::end::<V>,
            Primitive::Apply(Function::Exp) => math::apply_exp::<V>,
            Primitive::Apply(Function::Log) => math::apply_log,
            Primitive::Apply(Function::Sin) => math::apply_sin,
            Primitive::Apply(Function::Cos) => math::apply_cos,
            Primitive::Apply(Function::Tanh) => math::apply_tanh,
            Primitive::TopK => routing::top_k,
            Primitive::SortGroups => routing::sort_groups,
            Primitive::DotEncoded(encoding, EncodedDot::F32) => kernels(encoding).dot_f32,
            Primitive::DotEncoded(encoding, EncodedDot::Bf16) => kernels(encoding).dot_bf16,
            Primitive::DotEncoded(encoding, EncodedDot::Transposed) => kernels(encoding).dot_transposed,
            Primitive::DotEncoded(encoding, EncodedDot::Int8) => int8(encoding).dot,
            Primitive::RoundToInt8(encoding) => int8(encoding).round,
            Primitive::DecodeRow(encoding) => kernels(encoding).decode_row,
            Primitive::Pack(format) => block_float::conversions(format, self.isa).pack,
            Primitive::Unpack(format) => block_float::conversions(format, self.isa).unpack,
            Primitive::BestBegin => best::begin,
            Primitive::BestOffer => best::offer,
            Primitive::BestEnd => best::end,
        }
    }
}
