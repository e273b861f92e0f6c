//! Decodes arithmetic on f32 and f64, and conversions. Approximate instructions are computed at full precision.

use half::{bf16, f16};

use super::opcode::Opcode;
use crate::lanes::{Compute, Value, binary, ternary, unary};
use crate::ptx::Type;

/// The NaN that the hardware produces. Its bits matter to code that rounds by adding to them.
const NAN: f32 = f32::from_bits(0x7fff_ffff);
pub(super) const HALF_NAN: u16 = 0x7fff;

pub(super) fn single(opcode: &mut Opcode) -> Option<Compute> {
    let modifiers = Modifiers::take(opcode);
    if let Some(direction) = opcode.take_with(Direction::named) {
        return Some(match opcode.name {
            "add" => modifiers.lift(move |a, b, _| direction.sum(a.into(), b.into())),
            "sub" => modifiers.lift(move |a, b, _| direction.sum(a.into(), (-b).into())),
            "mul" => modifiers.lift(move |a, b, _| direction.sum(f64::from(a) * f64::from(b), -0.0)),
            "fma" => modifiers.lift(move |a, b, c| direction.sum(f64::from(a) * f64::from(b), c.into())),
            _ => return None,
        });
    }
    opcode.take_any(&["rn", "approx", "full"]);
    let name = opcode.name;
    Some(match name {
        "add" => modifiers.lift(|a, b, _| a + b),
        "sub" => modifiers.lift(|a, b, _| a - b),
        "mul" => modifiers.lift(|a, b, _| a * b),
        "div" => modifiers.lift(|a, b, _| a / b),
        "fma" | "mad" => modifiers.lift(f32::mul_add),
        "neg" => modifiers.lift(|a, _, _| -a),
        "abs" => modifiers.lift(|a, _, _| a.abs()),
        "rcp" => modifiers.lift(|a, _, _| a.recip()),
        "sqrt" => modifiers.lift(|a, _, _| a.sqrt()),
        "rsqrt" => modifiers.lift(|a, _, _| f64::from(a).sqrt().recip() as f32),
        "ex2" => modifiers.lift(|a, _, _| a.exp2()),
        "lg2" => modifiers.lift(|a, _, _| a.log2()),
        "sin" => modifiers.lift(|a, _, _| a.sin()),
        "cos" => modifiers.lift(|a, _, _| a.cos()),
        "tanh" => modifiers.lift(|a, _, _| a.tanh()),
        "min" if opcode.take("NaN") => {
            modifiers.lift(|a, b, _| if a.is_nan() | b.is_nan() { NAN } else { -max(-a, -b) })
        }
        "max" if opcode.take("NaN") => modifiers.lift(|a, b, _| if a.is_nan() | b.is_nan() { NAN } else { max(a, b) }),
        "min" => modifiers.lift(|a, b, _| -max(-a, -b)),
        "max" => modifiers.lift(|a, b, _| max(a, b)),
        "copysign" => binary(|sign: f32, magnitude: f32| magnitude.copysign(sign)),
        "setp" => {
            let relation = Relation::named(opcode.take_first()?)?;
            binary(move |a, b| relation.holds(modifiers.flushed(a), modifiers.flushed(b)))
        }
        "testp" => match opcode.take_first()? {
            "finite" => unary(f32::is_finite),
            "infinite" => unary(f32::is_infinite),
            "notanumber" => unary(f32::is_nan),
            _ => return None,
        },
        _ => return None,
    })
}

pub(super) fn double(opcode: &mut Opcode) -> Option<Compute> {
    opcode.take("rn");
    Some(match opcode.name {
        "add" => binary(|a: f64, b: f64| a + b),
        "sub" => binary(|a: f64, b: f64| a - b),
        "mul" => binary(|a: f64, b: f64| a * b),
        "div" => binary(|a: f64, b: f64| a / b),
        "fma" => ternary(f64::mul_add),
        "neg" => unary(|a: f64| -a),
        "abs" => unary(f64::abs),
        "rcp" => unary(f64::recip),
        "sqrt" => unary(f64::sqrt),
        "min" => binary(f64::min),
        "max" => binary(f64::max),
        "setp" => {
            let relation = Relation::named(opcode.take_first()?)?;
            binary(move |a: f64, b| relation.holds(a, b))
        }
        _ => return None,
    })
}

pub(super) fn convert(opcode: &mut Opcode, to: Type, from: Type) -> Option<Compute> {
    macro_rules! with_integer {
        ($ty:expr, $t:ident => $body:expr) => {
            with_integer!($ty, $t => $body, U8 u8, U16 u16, U32 u32, U64 u64, S8 i8, S16 i16, S32 i32, S64 i64)
        };
        ($ty:expr, $t:ident => $body:expr, $($variant:ident $rust:ty),*) => {
            match $ty {
                $(Type::$variant => {
                    type $t = $rust;
                    $body
                })*
                _ => return None,
            }
        };
    }
    let to_bf16 = |a: f32| if a.is_nan() { HALF_NAN } else { bf16::from_f32(a).to_bits() };
    let to_f16 = |a: f32| if a.is_nan() { HALF_NAN } else { f16::from_f32(a).to_bits() };
    let pair = |high: u16, low: u16| u32::from(high) << 16 | u32::from(low);
    Some(match (to, from, opcode.take_any(&["rn", "rni", "rzi", "rmi", "rpi"])) {
        (Type::F32, Type::Bf16, None) => unary(|a: u32| a << 16),
        (Type::F32, Type::F16, None) => unary(|a| f16::from_bits(a).to_f32_const()),
        (Type::Bf16, Type::F32, Some("rn")) => unary(to_bf16),
        (Type::F16, Type::F32, Some("rn")) => unary(to_f16),
        (Type::Bf16x2, Type::F32, Some("rn")) => binary(move |a, b| pair(to_bf16(a), to_bf16(b))),
        (Type::F16x2, Type::F32, Some("rn")) => binary(move |a, b| pair(to_f16(a), to_f16(b))),
        (Type::F16x2, Type::E4m3x2, Some("rn")) => {
            let halves: [u16; 256] = std::array::from_fn(|code| to_f16(from_e4m3(code as u8)));
            unary(move |a: u16| pair(halves[usize::from(a >> 8)], halves[usize::from(a & 0xff)]))
        }
        (Type::Bf16, Type::F16, None | Some("rn")) => unary(move |a| to_bf16(f16::from_bits(a).to_f32_const())),
        (Type::F16, Type::Bf16, None | Some("rn")) => unary(move |a: u32| to_f16(f32::from_bits(a << 16))),
        (Type::F64, Type::F32, None) => unary(|a: f32| f64::from(a)),
        (Type::F32, Type::F64, Some("rn")) => unary(|a: f64| a as f32),
        (Type::F32, Type::F32, None) => Modifiers::take(opcode).lift(|a, _, _| a),
        (Type::F32, _, Some("rn")) => with_integer!(from, T => unary(|a: T| a as f32)),
        (Type::F64, _, Some("rn")) => with_integer!(from, T => unary(|a: T| a as f64)),
        (_, Type::F32, Some(rounding)) => {
            let (round, modifiers) = (to_whole(rounding)?, Modifiers::take(opcode));
            match to {
                Type::F32 => modifiers.lift(move |a, _, _| round(a.into()) as f32),
                _ => with_integer!(to, T => unary(move |a| round(modifiers.flushed(a).into()) as T)),
            }
        }
        (_, Type::F64, Some(rounding)) => {
            let round = to_whole(rounding)?;
            match to {
                Type::F64 => unary(round),
                _ => with_integer!(to, T => unary(move |a| round(a) as T)),
            }
        }
        (Type::U64 | Type::S64, _, None) => with_integer!(from, T => unary(T::bits)),
        (Type::U32 | Type::S32, _, None) => with_integer!(from, T => unary(|a: T| a.bits() as u32)),
        (_, _, None) if to.is_integer() => with_integer!(from, T => unary(move |a: T| to.extend(a.bits()) as u32)),
        _ => return None,
    })
}

fn from_e4m3(code: u8) -> f32 {
    let size = match (i32::from(code >> 3 & 15), f32::from(code & 7)) {
        (15, 7.0) => NAN,
        (0, mantissa) => mantissa / 512.0,
        (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7),
    };
    if code < 0x80 { size } else { -size }
}

fn to_whole(rounding: &str) -> Option<fn(f64) -> f64> {
    Some(match rounding {
        "rni" => f64::round_ties_even,
        "rzi" => f64::trunc,
        "rmi" => f64::floor,
        "rpi" => f64::ceil,
        _ => return None,
    })
}

/// The greater number, with +0 above -0.
#[inline(always)]
pub(super) fn max(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}

/// The modifiers `.ftz` and `.sat`, which act on an instruction's sources and result.
#[derive(Clone, Copy)]
struct Modifiers {
    flush: bool,
    saturate: bool,
}

impl Modifiers {
    fn take(opcode: &mut Opcode) -> Self {
        Self { flush: opcode.take("ftz"), saturate: opcode.take("sat") }
    }

    #[inline(always)]
    fn flushed(self, a: f32) -> f32 {
        if self.flush & (a.abs() < f32::MIN_POSITIVE) { 0f32.copysign(a) } else { a }
    }

    fn lift(self, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Compute {
        // NaNs are replaced as bits, because the compiler may treat one NaN as any other.
        let canonical = |a: f32| if a.is_nan() { NAN.to_bits() } else { a.to_bits() };
        if !self.flush && !self.saturate {
            return ternary(
                #[inline(always)]
                move |a, b, c| canonical(f(a, b, c)),
            );
        }
        ternary(
            #[inline(always)]
            move |a, b, c| {
                let result = self.flushed(f(self.flushed(a), self.flushed(b), self.flushed(c)));
                canonical(if self.saturate { max(result, 0.0).min(1.0) } else { result })
            },
        )
    }
}

/// A rounding other than to the nearest.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Zero,
    Down,
    Up,
}

impl Direction {
    fn named(name: &str) -> Option<Self> {
        match name {
            "rz" => Some(Self::Zero),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            _ => None,
        }
    }

    /// Rounds the exact sum once, using Knuth's two-sum to tell on which side of the nearest float it lies.
    #[inline(always)]
    fn sum(self, a: f64, b: f64) -> f32 {
        let sum = a + b;
        let lost = (a - (sum - (sum - a))) + (b - (sum - a));
        let nearest = sum as f32;
        let excess = (sum - f64::from(nearest)) + lost;
        let down = self == Self::Down || (self == Self::Zero && sum > 0.0);
        match down {
            true if excess < 0.0 => nearest.next_down(),
            false if excess > 0.0 => nearest.next_up(),
            _ => nearest,
        }
    }
}

/// A comparison, as the outcomes for which it holds.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn named(name: &str) -> Option<Self> {
        let (less, equal, greater) = match name.strip_suffix('u').unwrap_or(name) {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" => (true, false, false),
            "le" => (true, true, false),
            "gt" => (false, false, true),
            "ge" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: name.ends_with('u') || name == "nan" })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less | equal & self.equal | greater & self.greater | !(less | equal | greater) & self.unordered
    }
}
