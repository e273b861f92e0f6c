//! Quantises numbers to FP8 or FP4 codes and scales. The loops have no branches, so that the compiler vectorises them.

use std::slice;

use dsc_abi::cpu::Packed;
use dsc_abi::encoding::{Code, Scale};

use super::{CodeKind, ScaleKind};
use crate::minifloat::{E4M3_VALUES, E8M0_VALUES, Layout};
use crate::simd::Vector;

/// How many numbers are encoded at once.
const RUN: usize = 16;

/// An f32 that may lie at any address.
type Number = [u8; 4];

pub(super) unsafe extern "C" fn pack<V: Vector, C: CodeKind, S: ScaleKind>(arguments: *const u8) {
    // SAFETY: the caller passes a `Packed` that describes its memory.
    unsafe { pack_groups::<V, C>(arguments.cast::<Packed>().read_unaligned(), S::SCALE) }
}

unsafe fn pack_groups<V: Vector, C: CodeKind>(packed: Packed, kind: Scale) {
    let Packed { numbers, codes, scales, len, block } = packed;
    // SAFETY: the caller vouches for the three arrays, and for the CPU.
    unsafe {
        let numbers = slice::from_raw_parts(numbers.cast::<Number>(), len);
        let codes = slice::from_raw_parts_mut(codes, C::CODE.bytes(len));
        let scales = slice::from_raw_parts_mut(scales, len.div_ceil(block) * kind.bytes());
        V::enable(
            #[inline(always)]
            move || {
                let targets = codes.chunks_mut(C::CODE.bytes(block)).zip(scales.chunks_exact_mut(kind.bytes()));
                for (numbers, (codes, scale)) in numbers.chunks(block).zip(targets) {
                    let scale = write_scale(largest_magnitude(numbers), C::CODE, kind, scale);
                    if scale.is_nan() { codes.fill(0) } else { write_codes::<C>(numbers, scale, codes) }
                }
            },
        );
    }
}

/// The largest magnitude among `numbers`, where NaN counts as the largest.
#[inline(always)]
fn largest_magnitude(numbers: &[Number]) -> f32 {
    let bits = |number: &Number| f32::from_ne_bytes(*number).abs().to_bits();
    let (runs, rest) = numbers.as_chunks::<RUN>();
    let mut largest = rest.iter().map(bits).fold(0, u32::max);
    for run in runs {
        largest = largest.max(run.iter().map(bits).fold(0, u32::max));
    }
    f32::from_bits(largest)
}

/// Writes the scale for a block whose largest number has this `magnitude`, and returns the value of that scale.
#[inline(always)]
fn write_scale(magnitude: f32, code: Code, kind: Scale, target: &mut [u8]) -> f32 {
    let floor = match code {
        Code::E4M3 => 1e-4,
        Code::E2M1 => 6.0 * f32::MIN_POSITIVE,
    };
    let exact = if magnitude.is_finite() { magnitude.max(floor) / Layout::of(code).largest } else { f32::NAN };
    match kind {
        Scale::E8M0 => {
            // Any bit of the mantissa carries into the exponent.
            target[0] = ((exact.to_bits() + 0x7f_ffff) >> 23).min(255) as u8;
            E8M0_VALUES[usize::from(target[0])]
        }
        Scale::E4M3 => {
            let layout = Layout::of(Code::E4M3);
            target[0] = if exact.is_nan() { 0x7f } else { layout.encode(exact.max(layout.least())) as u8 };
            E4M3_VALUES[usize::from(target[0])]
        }
        Scale::F32 => {
            target.copy_from_slice(&exact.to_ne_bytes());
            exact
        }
    }
}

#[inline(always)]
fn write_codes<C: CodeKind>(numbers: &[Number], scale: f32, codes: &mut [u8]) {
    let (runs, rest) = numbers.as_chunks::<RUN>();
    let (whole, partial) = codes.split_at_mut(runs.len() * C::CODE.bytes(RUN));
    for (run, codes) in runs.iter().zip(whole.chunks_exact_mut(C::CODE.bytes(RUN))) {
        codes.copy_from_slice(&encode::<C>(run, scale)[..C::CODE.bytes(RUN)]);
    }
    if !rest.is_empty() {
        let mut padded = [[0; 4]; RUN];
        padded[..rest.len()].copy_from_slice(rest);
        partial.copy_from_slice(&encode::<C>(&padded, scale)[..partial.len()]);
    }
}

/// Encodes a run of numbers. Codes of four bits fill only the first half of the result.
#[inline(always)]
fn encode<C: CodeKind>(run: &[Number; RUN], scale: f32) -> [u8; RUN] {
    let mut codes = [0; RUN];
    for (code, number) in codes.iter_mut().zip(run) {
        *code = Layout::of(C::CODE).encode(f32::from_ne_bytes(*number) / scale) as u8;
    }
    if C::CODE == Code::E2M1 {
        for byte in 0..RUN / 2 {
            codes[byte] = codes[2 * byte] | codes[2 * byte + 1] << 4;
        }
    }
    codes
}
