//! Decodes arithmetic on 16-bit floats, alone or in pairs.
//!
//! It goes by way of f32, so an `fma` whose terms differ greatly in size is rounded twice.

use ::half::f16;

use super::float::{HALF_NAN, max};
use super::opcode::Opcode;
use crate::lanes::{Compute, ternary};
use crate::ptx::Type;

pub(super) fn arithmetic(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    opcode.take("rn");
    Some(match opcode.name {
        "add" => lift(ty, |a, b, _| a + b),
        "sub" => lift(ty, |a, b, _| a - b),
        "mul" => lift(ty, |a, b, _| a * b),
        "fma" => lift(ty, f32::mul_add),
        "neg" => lift(ty, |a, _, _| -a),
        "abs" => lift(ty, |a, _, _| a.abs()),
        "min" => lift(ty, |a, b, _| -max(-a, -b)),
        "max" => lift(ty, |a, b, _| max(a, b)),
        _ => return None,
    })
}

/// Applies `f` to both numbers of a pair. A single number is computed as a pair too, since nothing reads the upper half
/// of its register.
fn lift(ty: Type, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Compute {
    if matches!(ty, Type::F16 | Type::F16x2) {
        let narrow = |a: f32| u32::from(if a.is_nan() { HALF_NAN } else { f16::from_f32_const(a).to_bits() });
        return pairs(|bits| f16::from_bits(bits as u16).to_f32_const(), f, narrow);
    }
    let narrow = |a: f32| match a.to_bits() {
        _ if a.is_nan() => HALF_NAN.into(),
        bits => (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
    };
    pairs(|bits| f32::from_bits(bits << 16), f, narrow)
}

fn pairs(
    widen: impl Fn(u32) -> f32 + Send + Sync + 'static,
    f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static,
    narrow: impl Fn(f32) -> u32 + Send + Sync + 'static,
) -> Compute {
    ternary(
        #[inline(always)]
        move |a: u32, b: u32, c: u32| {
            let low = narrow(f(widen(a), widen(b), widen(c)));
            low | narrow(f(widen(a >> 16), widen(b >> 16), widen(c >> 16))) << 16
        },
    )
}
