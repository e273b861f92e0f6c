//! The hand-written operations that generated kernels call, for each instruction set.
//!
//! Each algorithm is written once, over `simd::Vector`. `dot` and `attention` are built from two
//! register-tiled loops, `inner` and `outer`; `scaled` adds loops that decode their weights as they go, and
//! `integer` one that multiplies bytes. No primitive allocates or touches memory outside its arguments; only prefetch
//! hints reach further.
//!
//! Every unsafe function here asks two things of its caller, and its own comment adds any others: the CPU has the
//! instructions of its vector type, and each pointer or matrix covers the sizes that are given with it.

mod attention;
mod best;
mod dot;
mod inner;
mod integer;
mod math;
mod matrix;
mod minifloat;
mod outer;
mod panels;
mod prefetch;
mod routing;
mod scaled;
mod simd;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;

use crate::abi::{Function, Primitive, PrimitiveFn, Storage};
use matrix::{Bf16, F16, F32};
use scaled::Operation;
use simd::{ByteVector, CodeVector};

/// An instruction set that the primitives are compiled for.
// In order of speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Any CPU.
    Portable,
    /// Arm's NEON with products of bytes, from Armv8.2 on.
    Neon,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with products of bf16 pairs.
    Avx512Bf16,
}

impl Isa {
    const ALL: [Self; 5] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512, Self::Avx512Bf16];

    /// The fastest that this CPU can run.
    pub fn detect() -> Self {
        Self::ALL.into_iter().rfind(|isa| isa.is_supported()).unwrap_or(Self::Portable)
    }

    /// All that this CPU can run, slowest first.
    pub fn supported() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_supported()).collect()
    }

    #[cfg(target_arch = "x86_64")]
    fn is_supported(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            Self::Neon => false,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx512 => {
                Self::Avx2.is_supported() && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
            }
            Self::Avx512Bf16 => Self::Avx512.is_supported() && has!("avx512bf16"),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn is_supported(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        if self == Self::Neon {
            return std::arch::is_aarch64_feature_detected!("dotprod");
        }
        self == Self::Portable
    }

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = UnknownIsa;

    fn from_str(name: &str) -> Result<Self, UnknownIsa> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| UnknownIsa(name.to_owned()))
    }
}

/// A name that no [`Isa`] has.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[error("`{0}` is not a known instruction set")]
#[diagnostic(help("use portable, neon, avx2, avx512 or avx512-bf16"))]
pub struct UnknownIsa(String);

/// The fastest implementation of `primitive` for `isa`.
///
/// # Panics
/// If this CPU cannot run `isa`.
pub fn resolve(primitive: Primitive, isa: Isa) -> PrimitiveFn {
    resolve_as::<false>(primitive, isa)
}

/// Like [`resolve`], but a result has the same bits however many rows, columns or queries are computed beside it.
pub(crate) fn resolve_invariant(primitive: Primitive, isa: Isa) -> PrimitiveFn {
    resolve_as::<true>(primitive, isa)
}

fn resolve_as<const INVARIANT: bool>(primitive: Primitive, isa: Isa) -> PrimitiveFn {
    assert!(isa.is_supported(), "this CPU cannot run {isa}");
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 if !INVARIANT && let Some(function) = resolve_with_pairs(primitive) => function,
        // Quantised matrices are interleaved for eight lanes.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Bf16 => resolve_for::<simd::Avx512<false>, simd::Avx2, INVARIANT>(primitive),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => resolve_for::<simd::Avx2, simd::Avx2, INVARIANT>(primitive),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => resolve_for::<simd::Neon, simd::Neon, INVARIANT>(primitive),
        _ => resolve_for::<simd::Portable<4>, simd::Portable<4>, INVARIANT>(primitive),
    }
}

/// The primitives that are faster with [`Isa::Avx512Bf16`] than with plain AVX-512.
#[cfg(target_arch = "x86_64")]
fn resolve_with_pairs(primitive: Primitive) -> Option<PrimitiveFn> {
    // Of the CPUs that multiply pairs, only the very first lacks these permutations of bytes.
    let has_vbmi = std::arch::is_x86_feature_detected!("avx512vbmi");
    match primitive {
        Primitive::DotBf16 => Some(dot::dot_pairs::<simd::Avx512<true>>),
        Primitive::DotScaled(format) if has_vbmi => scaled::vbmi::resolve_f32(format),
        Primitive::DotScaledBf16(format) if has_vbmi => Some(scaled::vbmi::resolve_bf16(format)),
        _ => None,
    }
}

fn resolve_for<V: CodeVector, B: ByteVector, const INVARIANT: bool>(primitive: Primitive) -> PrimitiveFn {
    let scaled = scaled::resolve::<V, INVARIANT>;
    match primitive {
        Primitive::Dot(Storage::F32) => dot::dot::<V, F32, F32, INVARIANT>,
        Primitive::Dot(Storage::F16) => dot::dot::<V, F32, F16, INVARIANT>,
        Primitive::Dot(Storage::Bf16) => dot::dot::<V, F32, Bf16, INVARIANT>,
        Primitive::DotBf16 => dot::dot::<V, Bf16, Bf16, INVARIANT>,
        Primitive::DotTransposed(Storage::F32) => dot::dot_transposed::<V, F32>,
        Primitive::DotTransposed(Storage::F16) => dot::dot_transposed::<V, F16>,
        Primitive::DotTransposed(Storage::Bf16) => dot::dot_transposed::<V, Bf16>,
        Primitive::AttendBegin => attention::begin::<V, INVARIANT>,
        Primitive::AttendTile(Storage::F32) => attention::tile::<V, F32>,
        Primitive::AttendTile(Storage::F16) => attention::tile::<V, F16>,
        Primitive::AttendTile(Storage::Bf16) => attention::tile::<V, Bf16>,
        Primitive::AttendEnd => attention::end::<V>,
        Primitive::Apply(Function::Exp) => math::apply_exp::<V>,
        Primitive::Apply(Function::Log) => math::apply_log,
        Primitive::Apply(Function::Sin) => math::apply_sin,
        Primitive::Apply(Function::Cos) => math::apply_cos,
        Primitive::Apply(Function::Tanh) => math::apply_tanh,
        Primitive::TopK => routing::top_k,
        Primitive::SortGroups => routing::sort_groups,
        Primitive::DotScaled(format) => scaled(Operation::Dot, format),
        Primitive::DotScaledBf16(format) => scaled(Operation::DotBf16, format),
        Primitive::DotScaledTransposed(format) => scaled(Operation::DotTransposed, format),
        Primitive::Pack(format) => scaled(Operation::Pack, format),
        Primitive::Unpack(format) => scaled(Operation::Unpack, format),
        Primitive::BestBegin => best::begin,
        Primitive::BestOffer => best::offer,
        Primitive::BestEnd => best::end,
        Primitive::RoundToBytes(weights) => integer::round_to_bytes::<B>(weights),
        Primitive::DotBytes(weights) => integer::dot_bytes::<B>(weights),
        Primitive::DotQuantized(codes) => integer::dot_floats::<B, F32>(codes),
        Primitive::DotQuantizedBf16(codes) => integer::dot_floats::<B, Bf16>(codes),
        Primitive::UnpackRow(codes) => integer::unpack_row(codes),
    }
}
