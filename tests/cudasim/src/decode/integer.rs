//! Decodes instructions on integers, bits and predicates.

use super::opcode::Opcode;
use crate::lanes::{Compute, binary, quaternary, ternary, unary};
use crate::ptx::Type;

pub(super) fn decode(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    /// Decodes arithmetic on `$t`. `$wide` holds a whole product, and `$result` is the type of a `.wide` result.
    macro_rules! arithmetic {
        ($t:ty, $wide:ty, $result:ty) => {{
            let product = |a: $t, b: $t| <$wide>::from(a) * <$wide>::from(b);
            let high = move |a, b| (product(a, b) >> <$t>::BITS) as $t;
            match opcode.name {
                "add" => binary(<$t>::wrapping_add),
                "sub" => binary(<$t>::wrapping_sub),
                "neg" => unary(<$t>::wrapping_neg),
                "abs" => unary(|a: $t| a.abs_diff(0)),
                "min" => binary(<$t>::min),
                "max" => binary(<$t>::max),
                // Dividing by zero gives an unspecified value and no fault.
                "div" => binary(|a: $t, b: $t| if b == 0 { !0 } else { a.wrapping_div(b) }),
                "rem" => binary(|a: $t, b: $t| if b == 0 { !0 } else { a.wrapping_rem(b) }),
                "mul" => match opcode.take_first()? {
                    "lo" => binary(<$t>::wrapping_mul),
                    "hi" => binary(high),
                    "wide" => binary(move |a, b| product(a, b) as $result),
                    _ => return None,
                },
                "mad" => match opcode.take_first()? {
                    "lo" => ternary(|a: $t, b, c| a.wrapping_mul(b).wrapping_add(c)),
                    "hi" => ternary(move |a, b, c| high(a, b).wrapping_add(c)),
                    "wide" => ternary(move |a, b, c| (product(a, b) as $result).wrapping_add(c)),
                    _ => return None,
                },
                // The shift takes two steps, so that one by the whole width or more leaves only the fill.
                "shr" => binary(|a: $t, by: u32| a >> by.min(<$t>::BITS - 1) >> u32::from(by >= <$t>::BITS)),
                "bfe" => ternary(|a: $t, start: u32, length: u32| {
                    let (start, length) = ((start & 0xff).min(<$t>::BITS), length & 0xff);
                    let spare = <$t>::BITS.saturating_sub(start + length);
                    if length == 0 { 0 } else { (a << spare).unbounded_shr(spare + start) }
                }),
                "setp" => match opcode.take_first()? {
                    "eq" => binary(|a: $t, b: $t| a == b),
                    "ne" => binary(|a: $t, b: $t| a != b),
                    "lt" | "lo" => binary(|a: $t, b: $t| a < b),
                    "le" | "ls" => binary(|a: $t, b: $t| a <= b),
                    "gt" | "hi" => binary(|a: $t, b: $t| a > b),
                    "ge" | "hs" => binary(|a: $t, b: $t| a >= b),
                    _ => return None,
                },
                _ => return bitwise(opcode, ty),
            }
        }};
    }
    Some(match ty {
        Type::U16 => arithmetic!(u16, u32, u32),
        Type::S16 => arithmetic!(i16, i32, i32),
        Type::U32 => arithmetic!(u32, u64, u64),
        Type::S32 => arithmetic!(i32, i64, i64),
        Type::U64 => arithmetic!(u64, u128, u64),
        Type::S64 => arithmetic!(i64, i128, i64),
        Type::Pred => match opcode.name {
            "and" => binary(|a: bool, b: bool| a & b),
            "or" => binary(|a: bool, b: bool| a | b),
            "xor" => binary(|a: bool, b: bool| a ^ b),
            "not" => unary(|a: bool| !a),
            _ => return None,
        },
        _ => return None,
    })
}

fn bitwise(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    let name = opcode.name;
    macro_rules! bitwise {
        ($t:ty) => {
            match name {
                "and" => binary(|a: $t, b: $t| a & b),
                "or" => binary(|a: $t, b: $t| a | b),
                "xor" => binary(|a: $t, b: $t| a ^ b),
                "not" => unary(|a: $t| !a),
                "shl" => binary(<$t>::unbounded_shl),
                "popc" => unary(<$t>::count_ones),
                "clz" => unary(<$t>::leading_zeros),
                "brev" => unary(<$t>::reverse_bits),
                "bfind" if opcode.take("shiftamt") => unary(|a: $t| if a == 0 { !0 } else { a.leading_zeros() }),
                "bfind" => unary(|a: $t| a.checked_ilog2().unwrap_or(!0)),
                "bfi" => quaternary(|field: $t, into: $t, start: u32, length: u32| {
                    let mask = (!<$t>::MAX.unbounded_shl(length & 0xff)).unbounded_shl(start & 0xff);
                    into & !mask | field.unbounded_shl(start & 0xff) & mask
                }),
                _ => return None,
            }
        };
    }
    Some(match (name, ty) {
        ("prmt", Type::U32) => ternary(permute),
        ("lop3", Type::U32) => quaternary(look_up),
        ("szext", Type::U32 | Type::S32) => {
            let clamp = opcode.take_any(&["wrap", "clamp"])? == "clamp";
            binary(move |a: u32, bits: u32| field(a, 0, if clamp { bits.min(32) } else { bits & 31 }, ty))
        }
        ("bmsk", Type::U32) => {
            let clamp = opcode.take_any(&["wrap", "clamp"])? == "clamp";
            let limited = move |bits: u32| if clamp { bits } else { bits & 31 };
            binary(move |start, length| (!u32::MAX.unbounded_shl(limited(length))).unbounded_shl(limited(start)))
        }
        ("shf", Type::U32) => {
            let left = opcode.take_any(&["l", "r"])? == "l";
            let clamp = opcode.take_any(&["wrap", "clamp"])? == "clamp";
            ternary(move |low: u32, high: u32, by: u32| {
                let by = if clamp { by.min(32) } else { by & 31 };
                ((u64::from(high) << 32 | u64::from(low)) >> if left { 32 - by } else { by }) as u32
            })
        }
        (_, Type::U16) => bitwise!(u16),
        (_, Type::U32) => bitwise!(u32),
        (_, Type::U64) => bitwise!(u64),
        _ => return None,
    })
}

/// Decodes `dp4a` or `dp2a`, which add to their third operand the products of the first's bytes or halves with the
/// second's bytes.
pub(super) fn dot(opcode: &mut Opcode, a_type: Type, b_type: Type) -> Option<Compute> {
    let (terms, first_byte) = match (opcode.name, opcode.take_first()) {
        ("dp4a", None) => (4, 0),
        ("dp2a", Some("lo")) => (2, 0),
        ("dp2a", Some("hi")) => (2, 2),
        _ => return None,
    };
    let bits = 32 / terms;
    Some(ternary(move |a, b, c: u32| {
        let product = |at| field(a, at * bits, bits, a_type).wrapping_mul(field(b, (first_byte + at) * 8, 8, b_type));
        (0..terms).map(product).fold(c, u32::wrapping_add)
    }))
}

/// Extracts `bits` bits of `word` from `start` on, and sign-extends them if `ty` is signed.
fn field(word: u32, start: u32, bits: u32, ty: Type) -> u32 {
    let top = word.unbounded_shl(32 - start - bits);
    if ty.is_signed() { (top as i32).unbounded_shr(32 - bits) as u32 } else { top.unbounded_shr(32 - bits) }
}

/// Computes `prmt`, which picks four bytes out of eight.
#[inline(always)]
fn permute(low: u32, high: u32, selectors: u32) -> u32 {
    let byte = |index: u32| {
        let selector = selectors >> (4 * index);
        let byte = (if selector & 4 == 0 { low } else { high }) >> (8 * (selector & 3)) & 0xff;
        (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * index)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}

/// Computes `lop3`, the bitwise function of three operands that has this truth `table`.
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let literal = |value: u32, positive: u32| if positive != 0 { value } else { !value };
    let rows = (0..8).filter(|row| table >> row & 1 != 0);
    rows.fold(0, |result, row| result | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1))
}

/// The function of an atomic or a reduction, which gives the new value from the old one and two operands.
pub(super) fn update(name: &str, ty: Type) -> Option<fn(u64, u64, u64) -> u64> {
    Some(match (name, ty) {
        ("add", Type::F32) => |a, b, _| (f32::from_bits(a as u32) + f32::from_bits(b as u32)).to_bits().into(),
        _ if !ty.is_integer() => return None,
        ("add", _) => |a, b, _| a.wrapping_add(b),
        ("and", _) => |a, b, _| a & b,
        ("or", _) => |a, b, _| a | b,
        ("xor", _) => |a, b, _| a ^ b,
        ("exch", _) => |_, b, _| b,
        ("cas", _) => |a, expected, new| if a == expected { new } else { a },
        ("inc", _) => |a, limit, _| if a >= limit { 0 } else { a + 1 },
        ("dec", _) => |a, limit, _| if a == 0 || a > limit { limit } else { a - 1 },
        ("min", Type::S32) => |a, b, _| (a as i32).min(b as i32) as u64,
        ("max", Type::S32) => |a, b, _| (a as i32).max(b as i32) as u64,
        ("min", Type::S64) => |a, b, _| (a as i64).min(b as i64) as u64,
        ("max", Type::S64) => |a, b, _| (a as i64).max(b as i64) as u64,
        ("min", _) => |a, b, _| a.min(b),
        ("max", _) => |a, b, _| a.max(b),
        _ => return None,
    })
}
