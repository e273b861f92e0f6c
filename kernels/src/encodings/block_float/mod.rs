//! The kernels for [`BlockFloat`]: the FP8 and FP4 of checkpoints and of caches.
//!
//! A matmul decodes its weights in registers ([`quads`]) if their blocks allow it. All else is decoded to memory
//! ([`decode`]).
//!
//! Only the entry points are compiled for each kind of scale; the loops take it as a value.

mod decode;
#[cfg(target_arch = "x86_64")]
mod exponents;
mod pack;
mod quads;
mod stored;
#[cfg(target_arch = "x86_64")]
pub(crate) mod tiles;
#[cfg(target_arch = "x86_64")]
pub(crate) mod vbmi;

use dsc_abi::Packing;
use dsc_abi::cpu::{DecodeRow, DotEncoded, Packed, PrimitiveFn};
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use self::quads::Aligned;
use self::stored::Stored;
use crate::int8::{self, IntegerCodes, ScaleType};
use crate::isa::with_vector;
use crate::matmul::Staged;
use crate::matrix::{Bf16, F32, Format};
use crate::prefetch::Prefetcher;
use crate::simd::CodeVector;
use crate::table::Kernels;
use crate::{Isa, decoded};

/// A [`Code`] as a type.
trait CodeKind: Copy {
    const CODE: Code;
}

/// A [`Scale`] as a type.
trait ScaleKind {
    const SCALE: Scale;
}

#[derive(Clone, Copy)]
enum E4M3 {}
#[derive(Clone, Copy)]
enum E2M1 {}
enum E8M0 {}

impl CodeKind for E4M3 {
    const CODE: Code = Code::E4M3;
}

impl CodeKind for E2M1 {
    const CODE: Code = Code::E2M1;
}

impl ScaleKind for E8M0 {
    const SCALE: Scale = Scale::E8M0;
}

impl ScaleKind for E4M3 {
    const SCALE: Scale = Scale::E4M3;
}

impl ScaleKind for F32 {
    const SCALE: Scale = Scale::F32;
}

/// [`BlockFloat::MXFP4`], whose codes are whole numbers once they are doubled.
pub(crate) enum Mxfp4 {}

impl IntegerCodes for Mxfp4 {
    const CODEBOOK: Option<[i8; 16]> = Some([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);
    const SCALE: ScaleType = ScaleType::E8M0;
    const FACTOR: f32 = 0.5;
}

/// The primitives that write and read the rows of a cache.
pub(crate) struct Conversions {
    pub(crate) pack: PrimitiveFn,
    pub(crate) unpack: PrimitiveFn,
}

/// The kernels for `format`. They read weights as a checkpoint stores them, since it may be too large to repack.
pub(super) fn kernels(format: BlockFloat, isa: Isa) -> Kernels {
    let int8 = (format == BlockFloat::MXFP4).then(|| int8::kernels::<Mxfp4, 1>(isa));
    let kernels = Kernels { int8, ..select(format, isa).0 };
    // Of the CPUs with VNNI, only the very first ones lack these permutations of bytes.
    #[cfg(target_arch = "x86_64")]
    if isa >= Isa::Avx512Vnni && std::arch::is_x86_feature_detected!("avx512vbmi") {
        return vbmi::improve(kernels, format, isa);
    }
    kernels
}

pub(crate) fn conversions(format: BlockFloat, isa: Isa) -> Conversions {
    select(format, isa).1
}

fn select(format: BlockFloat, isa: Isa) -> (Kernels, Conversions) {
    with_vector!(isa, V => match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => select_for::<V, E4M3, E8M0>(),
        (Code::E4M3, Scale::E4M3) => select_for::<V, E4M3, E4M3>(),
        (Code::E4M3, Scale::F32) => select_for::<V, E4M3, F32>(),
        (Code::E2M1, Scale::E8M0) => select_for::<V, E2M1, E8M0>(),
        (Code::E2M1, Scale::E4M3) => select_for::<V, E2M1, E4M3>(),
        (Code::E2M1, Scale::F32) => select_for::<V, E2M1, F32>(),
    })
}

fn select_for<V: CodeVector, C: CodeKind, S: ScaleKind>() -> (Kernels, Conversions) {
    let kernels = Kernels {
        packing: Packing::AsStored,
        dot_f32: dot::<V, C, S, F32>,
        dot_bf16: dot::<V, C, S, Bf16>,
        dot_transposed: dot_transposed::<V, C, S>,
        decode_row: decode_row::<V, C, S>,
        int8: None,
    };
    (kernels, Conversions { pack: pack::pack::<V, C, S>, unpack: decode::unpack::<V, C, S> })
}

/// [`DotEncoded`] in f32 lanes, with weights stored as `[columns, depth]`.
unsafe extern "C" fn dot<V: CodeVector, C: CodeKind, S: ScaleKind, I: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and a matmul asks only for parts of that.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let (matmul, stored) = (decoded::matmul::<I>(&dot), Stored::new(&dot, C::CODE, S::SCALE));
        match Aligned::<C>::new(stored) {
            Some(weights) => matmul.run::<V, _>(weights),
            None => matmul.run::<V, _>(Staged(&|column, depths, target| {
                decode::decode::<V, C>(&stored, column..column + 1, depths, target);
            })),
        }
    }
}

/// [`DotEncoded`] with weights stored as `[depth, columns]`.
unsafe extern "C" fn dot_transposed<V: CodeVector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and each block lies within the weights.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Stored::new(&dot, C::CODE, S::SCALE);
        decoded::multiply_transposed::<V>(&dot, |rows, columns, target, ticks| {
            let below = weights.memory().at(rows.end, 0).shifted(C::CODE.bytes(columns.start));
            let ahead = Prefetcher::new(below, rows.len(), C::CODE.bytes(columns.len()) / F32::BYTES, ticks);
            decode::decode::<V, C>(&weights, rows, columns, target);
            ahead
        });
    }
}

unsafe extern "C" fn decode_row<V: CodeVector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DecodeRow` that describes its memory, and the row lies within the matrix.
    unsafe {
        let DecodeRow { codes, scales, row_len: len, block_rows, block_columns: block, row, numbers } =
            arguments.cast::<DecodeRow>().read_unaligned();
        let codes = codes.add(row * C::CODE.bytes(len)).cast_mut();
        let scales = scales.add(row / block_rows * len.div_ceil(block) * S::SCALE.bytes()).cast_mut();
        let packed = Packed { numbers, codes, scales, len, block };
        decode::unpack::<V, C, S>((&raw const packed).cast());
    }
}
