//! Emits arithmetic, and conversions between number formats, on 128-bit vectors. A single number is held as a vector
//! with that number in every lane, except that an i64 is a scalar.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F32X4, I16X8, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{Endianness, InstBuilder, MemFlagsData, Type, Value};
use cranelift_frontend::FunctionBuilder;
use dsc_ir::{Format, Map};

pub(super) const LANES: usize = 4;

const F32_SIGN: u32 = 0x8000_0000;
const F32_INFINITY: u32 = 0x7f80_0000;
const F32_QUIET: u32 = 0x0040_0000;
const F16_INFINITY: u32 = 0x7c00;
const F16_NAN: u32 = 0x7e00;
/// How many more bits the fraction of an f32 has than that of an f16.
const F16_SHIFT: u32 = 13;
/// The difference of the two exponent biases, in the place of an f32's exponent.
const F16_REBIAS: u32 = (127 - 15) << 23;

/// The place in memory of a vector of adjacent numbers, or of a single number.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    pub(super) pointer: Value,
    pub(super) offset: i32,
    pub(super) format: Format,
    pub(super) is_vector: bool,
}

/// Emits operations on numbers into a function.
pub(super) struct Numbers<'a, 'f>(pub(super) &'a mut FunctionBuilder<'f>);

impl Numbers<'_, '_> {
    /// Loads one number or a vector of them. Real formats come back as f32.
    pub(super) fn load(&mut self, Lanes { pointer, offset, format, is_vector }: Lanes) -> Value {
        let ins = self.0.ins();
        let loaded = match (format, is_vector) {
            (Format::I64, _) => return ins.load(I64, unaligned(), pointer, offset),
            (Format::Encoded(_), _) => unreachable!("primitives read encoded numbers"),
            (Format::F32, true) => ins.load(F32X4, unaligned(), pointer, offset),
            (Format::F32, false) => ins.load(F32, unaligned(), pointer, offset),
            (Format::I32, true) => ins.load(I32X4, unaligned(), pointer, offset),
            (Format::I32, false) => ins.load(I32, unaligned(), pointer, offset),
            (Format::F16 | Format::Bf16, true) => ins.uload16x4(unaligned(), pointer, offset),
            (Format::F16 | Format::Bf16, false) => ins.uload16(I32, unaligned(), pointer, offset),
        };
        let vector_type = if format == Format::F32 { F32X4 } else { I32X4 };
        let vector = if is_vector { loaded } else { self.0.ins().splat(vector_type, loaded) };
        self.decode(format, vector)
    }

    pub(super) fn store(&mut self, Lanes { pointer, offset, format, is_vector }: Lanes, value: Value) {
        let encoded = self.encode(format, value);
        let stored = match (format.bytes(), is_vector) {
            (8, _) | (4, true) => encoded,
            (4, false) => self.0.ins().extractlane(encoded, 0),
            _ => {
                let halves = self.0.ins().unarrow(encoded, encoded);
                let packed = self.cast(if is_vector { I64X2 } else { I16X8 }, halves);
                self.0.ins().extractlane(packed, 0)
            }
        };
        self.0.ins().store(unaligned(), stored, pointer, offset);
    }

    pub(super) fn map(&mut self, function: Map, operands: &[Value]) -> Value {
        let x = operands[0];
        if self.0.func.dfg.value_type(x) != F32X4 && operands.len() == 2 {
            return self.integer_map(function, [x, operands[1]]);
        }
        match function {
            Map::Neg => self.0.ins().fneg(x),
            Map::Abs => self.0.ins().fabs(x),
            Map::Sqrt => self.0.ins().sqrt(x),
            Map::Round(format) => {
                let encoded = self.encode(format, x);
                self.decode(format, encoded)
            }
            Map::Add => self.0.ins().fadd(x, operands[1]),
            Map::Sub => self.0.ins().fsub(x, operands[1]),
            Map::Mul => self.0.ins().fmul(x, operands[1]),
            Map::Div => self.0.ins().fdiv(x, operands[1]),
            Map::Max => self.0.ins().fmax(x, operands[1]),
            Map::Min => self.0.ins().fmin(x, operands[1]),
            Map::AtLeast => {
                let (one, zero) = (self.real(1.0), self.real(0.0));
                self.select_real(FloatCC::GreaterThanOrEqual, [x, operands[1]], one, zero)
            }
            Map::Where => {
                let zero = self.real(0.0);
                self.select_real(FloatCC::NotEqual, [x, zero], operands[1], operands[2])
            }
            Map::Exp | Map::Log | Map::Sin | Map::Cos | Map::Tanh => unreachable!("these are primitives"),
            Map::Xor | Map::Rem => unreachable!("these take integers"),
        }
    }

    fn integer_map(&mut self, function: Map, operands: [Value; 2]) -> Value {
        let [x, y] = operands.map(|operand| self.encode(Format::I64, operand));
        match function {
            Map::Add => self.0.ins().iadd(x, y),
            Map::Sub => self.0.ins().isub(x, y),
            Map::Mul => self.0.ins().imul(x, y),
            Map::Xor => self.0.ins().bxor(x, y),
            Map::Rem => {
                // A divisor of zero would trap.
                let one = self.0.ins().iconst(I64, 1);
                let divisor = self.0.ins().umax(y, one);
                self.0.ins().urem(x, divisor)
            }
            _ => unreachable!("these take real numbers"),
        }
    }

    /// The whole number in the first lane of `value`.
    fn first_integer(&mut self, value: Value) -> Value {
        let ty = self.0.func.dfg.value_type(value);
        if ty == I64 {
            return value;
        }
        let first = self.0.ins().extractlane(value, 0);
        if ty == F32X4 { self.0.ins().fcvt_to_sint_sat(I64, first) } else { self.0.ins().sextend(I64, first) }
    }

    pub(super) fn real(&mut self, number: f32) -> Value {
        self.constant(F32X4, number.to_bits())
    }

    /// Widens the bits that `format` stores to their value. A 16-bit format is in the low half of each lane.
    fn decode(&mut self, format: Format, stored: Value) -> Value {
        match format {
            Format::F32 | Format::I32 | Format::I64 | Format::Encoded(_) => stored,
            Format::Bf16 => {
                let bits = self.shift_left(stored, 16);
                self.cast(F32X4, bits)
            }
            Format::F16 => self.decode_f16(stored),
        }
    }

    /// The bits that `format` stores for `value`, rounded to nearest with ties to even.
    fn encode(&mut self, format: Format, mut value: Value) -> Value {
        if format.is_real() && self.0.func.dfg.value_type(value) == I32X4 {
            value = self.0.ins().fcvt_from_sint(F32X4, value);
        }
        match format {
            Format::I32 if self.0.func.dfg.value_type(value) == I64 => {
                let low = self.0.ins().ireduce(I32, value);
                self.0.ins().splat(I32X4, low)
            }
            Format::F32 | Format::I32 => value,
            Format::I64 => self.first_integer(value),
            Format::Encoded(_) => unreachable!("primitives write encoded numbers"),
            Format::Bf16 => {
                let bits = self.cast(I32X4, value);
                let rounded = self.add_rounding(bits, 16);
                // Rounding could carry a NaN's fraction into its sign.
                let (is_nan, quiet) = (self.0.ins().fcmp(FloatCC::Unordered, value, value), self.or(bits, F32_QUIET));
                let bits = self.0.ins().bitselect(is_nan, quiet, rounded);
                self.shift_right(bits, 16)
            }
            Format::F16 => self.encode_f16(value),
        }
    }

    fn decode_f16(&mut self, half: Value) -> Value {
        let magnitude = self.and(half, 0x7fff);
        let moved = self.shift_left(magnitude, F16_SHIFT);
        // Multiplying moves the exponent to its new bias, and normalises a subnormal on the way.
        let (moved, factor) = (self.cast(F32X4, moved), self.constant(F32X4, 1.0f32.to_bits() + F16_REBIAS));
        let scaled = self.0.ins().fmul(moved, factor);
        let bits = self.cast(I32X4, scaled);
        let special = self.or(bits, F32_INFINITY);
        let bits = self.select_below(magnitude, F16_INFINITY, bits, special);

        let sign = self.and(half, 0x8000);
        let sign = self.shift_left(sign, 16);
        let bits = self.0.ins().bor(bits, sign);
        self.cast(F32X4, bits)
    }

    fn encode_f16(&mut self, value: Value) -> Value {
        let bits = self.cast(I32X4, value);
        let magnitude = self.and(bits, !F32_SIGN);

        let rebiased = self.add(magnitude, F16_REBIAS.wrapping_neg());
        let rounded = self.add_rounding(rebiased, F16_SHIFT);
        let normal = self.shift_right(rounded, F16_SHIFT);

        // The last place of the f32 0.5 is worth the smallest f16, so adding 0.5 rounds a small number to its subnormal
        // code.
        let (absolute, half) = (self.cast(F32X4, magnitude), self.real(0.5));
        let sum = self.0.ins().fadd(absolute, half);
        let sum = self.cast(I32X4, sum);
        let subnormal = self.add(sum, 0.5f32.to_bits().wrapping_neg());

        let (infinity, nan) = (self.constant(I32X4, F16_INFINITY), self.constant(I32X4, F16_NAN));
        let special = self.select_below(magnitude, F32_INFINITY + 1, infinity, nan);
        let finite = self.select_below(magnitude, 2.0f32.powi(-14).to_bits(), subnormal, normal);
        let code = self.select_below(magnitude, 65536.0f32.to_bits(), finite, special);

        let sign = self.and(bits, F32_SIGN);
        let sign = self.shift_right(sign, 16);
        self.0.ins().bor(code, sign)
    }

    /// Adds what makes dropping the low `dropped` bits round to nearest, with ties to even.
    fn add_rounding(&mut self, bits: Value, dropped: u32) -> Value {
        let kept = self.shift_right(bits, dropped);
        let (is_odd, almost_half) = (self.and(kept, 1), self.add(bits, (1 << (dropped - 1)) - 1));
        self.0.ins().iadd(almost_half, is_odd)
    }

    fn select_real(&mut self, comparison: FloatCC, [a, b]: [Value; 2], then: Value, otherwise: Value) -> Value {
        let mask = self.0.ins().fcmp(comparison, a, b);
        let mask = self.cast(F32X4, mask);
        self.0.ins().bitselect(mask, then, otherwise)
    }

    /// Selects `then` in the lanes where `x < limit`, and else `otherwise`. Both `x` and `limit` must be below 2³¹.
    fn select_below(&mut self, x: Value, limit: u32, then: Value, otherwise: Value) -> Value {
        let limit = self.constant(I32X4, limit);
        let mask = self.0.ins().icmp(IntCC::SignedLessThan, x, limit);
        self.0.ins().bitselect(mask, then, otherwise)
    }

    fn and(&mut self, x: Value, bits: u32) -> Value {
        let bits = self.constant(I32X4, bits);
        self.0.ins().band(x, bits)
    }

    fn or(&mut self, x: Value, bits: u32) -> Value {
        let bits = self.constant(I32X4, bits);
        self.0.ins().bor(x, bits)
    }

    fn add(&mut self, x: Value, addend: u32) -> Value {
        let addend = self.constant(I32X4, addend);
        self.0.ins().iadd(x, addend)
    }

    fn shift_left(&mut self, x: Value, places: u32) -> Value {
        let places = self.0.ins().iconst(I32, i64::from(places));
        self.0.ins().ishl(x, places)
    }

    fn shift_right(&mut self, x: Value, places: u32) -> Value {
        let places = self.0.ins().iconst(I32, i64::from(places));
        self.0.ins().ushr(x, places)
    }

    fn constant(&mut self, ty: Type, lane: u32) -> Value {
        let constant = self.0.func.dfg.constants.insert(lane.to_le_bytes().repeat(LANES).into());
        self.0.ins().vconst(ty, constant)
    }

    fn cast(&mut self, ty: Type, value: Value) -> Value {
        self.0.ins().bitcast(ty, MemFlagsData::new().with_endianness(Endianness::Little), value)
    }
}

fn unaligned() -> MemFlagsData {
    MemFlagsData::new().with_notrap()
}
