//! Scalar conversions for the floats of eight and four bits: E4M3, E2M1 and E8M0.

use dsc_abi::encoding::Code;

/// The value of each E4M3 code.
pub(crate) const E4M3_VALUES: [f32; 256] = {
    let mut values = Layout::of(Code::E4M3).values();
    (values[0x7f], values[0xff]) = (f32::NAN, f32::NAN);
    values
};

/// The value of each E2M1 code.
pub(crate) const E2M1_VALUES: [f32; 16] = Layout::of(Code::E2M1).values();

/// The value of each E8M0 byte.
pub(crate) const E8M0_VALUES: [f32; 256] = {
    let mut values = [f32::NAN; 256];
    values[0] = f32::MIN_POSITIVE / 2.0;
    let mut byte = 1;
    while byte < 255 {
        values[byte] = power_of_two(byte as i32 - 127);
        byte += 1;
    }
    values
};

/// `2^exponent`, for the exponents of normal f32 numbers.
const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) << 23).cast_unsigned())
}

/// The bit layout of a small float: a sign, an exponent and a mantissa, with subnormals and without infinities.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    bits: u32,
    mantissa_bits: u32,
    bias: i32,
    pub largest: f32,
}

impl Layout {
    pub(crate) const fn of(code: Code) -> Self {
        match code {
            Code::E4M3 => Self { bits: 8, mantissa_bits: 3, bias: 7, largest: 448.0 },
            Code::E2M1 => Self { bits: 4, mantissa_bits: 1, bias: 1, largest: 6.0 },
        }
    }

    /// The least value above zero, which is also the step between subnormals.
    pub(crate) const fn least(self) -> f32 {
        power_of_two(1 - self.bias - self.mantissa_bits as i32)
    }

    const fn values<const CODES: usize>(self) -> [f32; CODES] {
        let mut values = [0.0; CODES];
        let mut code = 0;
        while code < CODES / 2 {
            let (exponent, mantissa) = (code >> self.mantissa_bits, code % (1 << self.mantissa_bits));
            let steps = if exponent == 0 { mantissa } else { (mantissa + (1 << self.mantissa_bits)) << (exponent - 1) };
            values[code] = steps as f32 * self.least();
            values[code + CODES / 2] = -values[code];
            code += 1;
        }
        values
    }

    /// The code nearest to `value`, with ties to the even one. It has no branch, so that loops over it vectorise.
    #[inline(always)]
    pub(crate) fn encode(self, value: f32) -> u32 {
        let magnitude = if value.abs() < self.largest { value.abs() } else { self.largest };
        // Adding a number whose last place is one step makes the CPU round to steps.
        let carrier = self.least() * power_of_two(23);
        let subnormal = (magnitude + carrier).to_bits() - carrier.to_bits();
        let (bits, dropped) = (magnitude.to_bits(), 23 - self.mantissa_bits);
        let rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        let normal = rounded.wrapping_sub((127 - self.bias).cast_unsigned() << self.mantissa_bits);
        let code = if magnitude < power_of_two(1 - self.bias) { subnormal } else { normal };
        code | (value.to_bits() >> 31) << (self.bits - 1)
    }
}
