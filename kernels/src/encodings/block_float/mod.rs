//! The kernels for [`BlockFloat`]: the FP8 and FP4 of checkpoints and of caches.
//!
//! A product with few rows decodes its weights in registers ([`fused`]). Any other decodes them to memory, in their
//! own order ([`decode`]), and goes on as products with plain weights do ([`staged`]).
//!
//! Only the entry points are compiled for each kind of scale; the loops take it as a value.

mod columns;
mod decode;
mod fused;
mod pack;
mod staged;
#[cfg(target_arch = "x86_64")]
mod vbmi;
mod weights;

use dsc_abi::Packing;
use dsc_abi::cpu::{DecodeRow, DotEncoded, Packed, PrimitiveFn};
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use self::weights::Weights;
use super::{Kernels, Request};
use crate::int8::{self, IntegerCodes, ScaleType};
use crate::isa::with_vector;
use crate::matrix::{Bf16, F32, Format, Matrix};
use crate::simd::{CodeVector, Decoder, E2M1Lanes, E4M3Lanes};
use crate::{Isa, decoded};

/// A [`Code`] as a type.
trait CodeKind {
    const CODE: Code;
    /// The one that every instruction set has.
    type Decoder<V: CodeVector>: Decoder<Vector = V, Lane = F32>;
}

/// A [`Scale`] as a type.
trait ScaleKind {
    const SCALE: Scale;
}

enum E4M3 {}
enum E2M1 {}
enum E8M0 {}

impl CodeKind for E4M3 {
    const CODE: Code = Code::E4M3;
    type Decoder<V: CodeVector> = E4M3Lanes<V>;
}

impl CodeKind for E2M1 {
    const CODE: Code = Code::E2M1;
    type Decoder<V: CodeVector> = E2M1Lanes<V>;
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
enum Mxfp4 {}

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

/// These weights are used where they lie in a checkpoint, which may be too large to copy.
pub(super) fn kernels(format: BlockFloat, request: Request) -> Kernels {
    let int8 = (format == BlockFloat::MXFP4).then(|| int8::kernels::<Mxfp4, 1>(request.isa));
    let kernels = Kernels { int8, ..select(format, request.isa, request.invariant).0 };
    // Of the CPUs that multiply bf16 pairs, only the very first lacks these permutations of bytes.
    #[cfg(target_arch = "x86_64")]
    if request.isa == Isa::Avx512Bf16 && !request.invariant && std::arch::is_x86_feature_detected!("avx512vbmi") {
        let dot_f32 = vbmi::resolve_f32(format).unwrap_or(kernels.dot_f32);
        return Kernels { dot_f32, dot_bf16: vbmi::resolve_bf16(format), ..kernels };
    }
    kernels
}

pub(crate) fn conversions(format: BlockFloat, isa: Isa) -> Conversions {
    select(format, isa, false).1
}

fn select(format: BlockFloat, isa: Isa, invariant: bool) -> (Kernels, Conversions) {
    with_vector!(isa, V => match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => select_for::<V, E4M3, E8M0>(invariant),
        (Code::E4M3, Scale::E4M3) => select_for::<V, E4M3, E4M3>(invariant),
        (Code::E4M3, Scale::F32) => select_for::<V, E4M3, F32>(invariant),
        (Code::E2M1, Scale::E8M0) => select_for::<V, E2M1, E8M0>(invariant),
        (Code::E2M1, Scale::E4M3) => select_for::<V, E2M1, E4M3>(invariant),
        (Code::E2M1, Scale::F32) => select_for::<V, E2M1, F32>(invariant),
    })
}

fn select_for<V: CodeVector, C: CodeKind, S: ScaleKind>(invariant: bool) -> (Kernels, Conversions) {
    let [dot_f32, dot_bf16]: [PrimitiveFn; 2] = match invariant {
        true => [dot::<V, C, S, F32, C::Decoder<V>, true>, dot::<V, C, S, Bf16, C::Decoder<V>, true>],
        false => [dot::<V, C, S, F32, C::Decoder<V>, false>, dot::<V, C, S, Bf16, C::Decoder<V>, false>],
    };
    let kernels = Kernels {
        packing: Packing::AsStored,
        dot_f32,
        dot_bf16,
        dot_transposed: dot_transposed::<V, C, S>,
        decode_row: decode_row::<V, C, S>,
        int8: None,
    };
    (kernels, Conversions { pack: pack::pack::<V, C, S>, unpack: decode::unpack::<V, C, S> })
}

/// A [`DotEncoded`], with types. `depth` counts codes.
#[derive(Clone, Copy)]
struct Product<I> {
    input: Matrix<I>,
    weights: Weights,
    output: Matrix<F32>,
    rows: usize,
    columns: usize,
    depth: usize,
    workspace: *mut u8,
}

impl<I: Format> Product<I> {
    /// `arguments` must point to a [`DotEncoded`].
    unsafe fn read(arguments: *const u8, code: Code, scale: Scale) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let dot = unsafe { arguments.cast::<DotEncoded>().read_unaligned() };
        Self {
            input: Matrix::new(dot.input, dot.input_stride),
            weights: Weights::new(&dot, code, scale),
            output: Matrix::new(dot.output, dot.output_stride),
            rows: dot.rows,
            columns: dot.columns,
            depth: dot.depth,
            workspace: dot.workspace,
        }
    }
}

/// [`DotEncoded`] in f32 lanes, with weights stored as `[columns, depth]`.
unsafe extern "C" fn dot<V, C, S, I, D, const INVARIANT: bool>(arguments: *const u8)
where
    V: CodeVector,
    C: CodeKind,
    S: ScaleKind,
    I: Format<Lane = F32>,
    D: Decoder<Lane = F32>,
{
    // SAFETY: the caller passes a `DotEncoded` that describes its memory.
    unsafe {
        let product = Product::<I>::read(arguments, C::CODE, S::SCALE);
        if fused::can_multiply::<D, I>(&product) && (INVARIANT || product.rows <= D::MOST_ROWS) {
            fused::multiply::<D, I>(&product);
        } else {
            staged::multiply::<V, C, I>(&product);
        }
    }
}

/// [`DotEncoded`] with weights stored as `[depth, columns]`.
unsafe extern "C" fn dot_transposed<V: CodeVector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and each block lies within the weights.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Weights::new(&dot, C::CODE, S::SCALE);
        decoded::multiply_transposed::<V>(&dot, |rows, columns, target, turns| {
            let ahead = staged::prefetcher(&weights, [rows.end, columns.start], [rows.len(), columns.len()], turns);
            decode::decode::<V, C, F32>(&weights, rows, columns, target);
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
