//! The primitives for numbers that are stored as codes and scales.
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
pub(super) mod vbmi;
mod weights;

use self::weights::Weights;
use super::matrix::{Bf16, F32, Format, Matrix};
use super::simd::{CodeVector, Decoder, E2M1Lanes, E4M3Lanes};
use crate::abi::{Code, DotScaled, PrimitiveFn, Scale, Scaled};

/// A primitive, without its format.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Dot,
    DotBf16,
    DotTransposed,
    Pack,
    Unpack,
}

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

pub(super) fn resolve<V: CodeVector, const INVARIANT: bool>(operation: Operation, format: Scaled) -> PrimitiveFn {
    match (format.code, format.scale) {
        (Code::E4M3, Scale::E8M0) => resolve_for::<V, E4M3, E8M0, INVARIANT>(operation),
        (Code::E4M3, Scale::E4M3) => resolve_for::<V, E4M3, E4M3, INVARIANT>(operation),
        (Code::E4M3, Scale::F32) => resolve_for::<V, E4M3, F32, INVARIANT>(operation),
        (Code::E2M1, Scale::E8M0) => resolve_for::<V, E2M1, E8M0, INVARIANT>(operation),
        (Code::E2M1, Scale::E4M3) => resolve_for::<V, E2M1, E4M3, INVARIANT>(operation),
        (Code::E2M1, Scale::F32) => resolve_for::<V, E2M1, F32, INVARIANT>(operation),
    }
}

fn resolve_for<V: CodeVector, C: CodeKind, S: ScaleKind, const INVARIANT: bool>(operation: Operation) -> PrimitiveFn {
    match operation {
        Operation::Dot => dot::<V, C, S, F32, C::Decoder<V>, INVARIANT>,
        Operation::DotBf16 => dot::<V, C, S, Bf16, C::Decoder<V>, INVARIANT>,
        Operation::DotTransposed => dot_transposed::<V, C, S>,
        Operation::Pack => pack::pack::<V, C, S>,
        Operation::Unpack => decode::unpack::<V, C, S>,
    }
}

/// A [`DotScaled`], with types. `depth` counts codes.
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
    /// `arguments` must point to a [`DotScaled`].
    unsafe fn read(arguments: *const u8, format: Scaled) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let dot = unsafe { arguments.cast::<DotScaled>().read_unaligned() };
        Self {
            input: Matrix::new(dot.input, dot.input_stride),
            weights: Weights::new(&dot, format),
            output: Matrix::new(dot.output, dot.output_stride),
            rows: dot.rows,
            columns: dot.columns,
            depth: dot.depth,
            workspace: dot.workspace,
        }
    }
}

/// [`DotScaled`] in f32 lanes, with weights stored as `[columns, depth]`.
unsafe extern "C" fn dot<V, C, S, I, D, const INVARIANT: bool>(arguments: *const u8)
where
    V: CodeVector,
    C: CodeKind,
    S: ScaleKind,
    I: Format<Lane = F32>,
    D: Decoder<Lane = F32>,
{
    // SAFETY: the caller passes a `DotScaled` that describes its memory.
    unsafe {
        let product = Product::<I>::read(arguments, Scaled { code: C::CODE, scale: S::SCALE });
        if fused::can_multiply::<D, I>(&product) && (INVARIANT || product.rows <= D::MOST_ROWS) {
            fused::multiply::<D, I>(&product);
        } else {
            staged::multiply::<V, C, I>(&product);
        }
    }
}

/// [`DotScaled`] with weights stored as `[depth, columns]`.
unsafe extern "C" fn dot_transposed<V: CodeVector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotScaled` that describes its memory.
    unsafe { staged::multiply_transposed::<V, C>(&Product::read(arguments, Scaled { code: C::CODE, scale: S::SCALE })) }
}
