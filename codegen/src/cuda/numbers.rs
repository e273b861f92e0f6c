//! Writes arithmetic, and conversions between number formats, as C++ expressions on one number at a time.

use dsc_ir::{Format, Map, Real, Reduction};

/// The type that holds one number of `format`, or one byte of encoded ones.
pub(super) fn number_type(format: Format) -> &'static str {
    match format {
        Format::F32 => "float",
        Format::F16 => "f16",
        Format::Bf16 => "bf16",
        Format::I32 => "int",
        Format::I64 => "int64",
        Format::Encoded(_) => "unsigned char",
    }
}

/// The expression for an element-wise function of real numbers. No operand may need brackets.
pub(super) fn map(function: Map, operands: &[String]) -> String {
    let (x, y) = (&operands[0], &operands[operands.len().min(2) - 1]);
    match function {
        Map::Neg => format!("-{x}"),
        Map::Abs => format!("fabsf({x})"),
        Map::Sqrt => format!("sqrtf({x})"),
        Map::Exp => format!("exponential({x})"),
        Map::Log => format!("logf({x})"),
        Map::Sin => format!("sinf({x})"),
        Map::Cos => format!("cosf({x})"),
        Map::Tanh => format!("tanhf({x})"),
        Map::Round(format) => widened(format, rounded(format, x)),
        Map::Add => format!("{x} + {y}"),
        Map::Sub => format!("{x} - {y}"),
        // The compiler may not fuse this with a sum, as the IR rounds after each operation.
        Map::Mul => format!("__fmul_rn({x}, {y})"),
        Map::Div => format!("{x} / {y}"),
        Map::Max => format!("maximum({x}, {y})"),
        Map::Min => format!("minimum({x}, {y})"),
        Map::AtLeast => format!("{x} >= {y} ? 1.0f : 0.0f"),
        Map::Where => format!("{x} != 0.0f ? {y} : {}", operands[2]),
        Map::Xor | Map::Rem => unreachable!("these take integers"),
    }
}

/// The expression for an element-wise function of integers. The arithmetic is unsigned, so that it may wrap around.
pub(super) fn integer_map(function: Map, operands: &[String]) -> String {
    let symbol = match function {
        Map::Round(_) => return format!("(int){}", operands[0]),
        Map::Add => '+',
        Map::Sub => '-',
        Map::Mul => '*',
        Map::Xor => '^',
        Map::Rem => {
            let [x, y] = [&operands[0], &operands[1]];
            return format!("(int64)((unsigned long long){x} % max((unsigned long long){y}, 1ull))");
        }
        _ => unreachable!("these take real numbers"),
    };
    format!("(int64)((unsigned long long){} {symbol} (unsigned long long){})", operands[0], operands[1])
}

/// The expression that rounds `value` to `format`. C++ converts to the 32-bit and 64-bit formats by itself.
pub(super) fn rounded(format: Format, value: &str) -> String {
    if format.bytes() == 2 { format!("to_{}({value})", number_type(format)) } else { value.to_owned() }
}

pub(super) fn widened(format: Format, stored: String) -> String {
    if format.bytes() == 2 { format!("widen({stored})") } else { stored }
}

pub(super) fn function_name(reduction: Reduction) -> &'static str {
    match reduction {
        Reduction::Sum => "sum",
        Reduction::Max => "maximum",
        Reduction::Min => "minimum",
    }
}

/// An expression that has the bits of `number`.
pub(super) fn literal(number: Real) -> String {
    match number.get() {
        f32::INFINITY => "infinity()".to_owned(),
        f32::NEG_INFINITY => "-infinity()".to_owned(),
        nan if nan.is_nan() => format!("__uint_as_float({:#x}u)", nan.to_bits()),
        _ => format!("{number}f"),
    }
}
