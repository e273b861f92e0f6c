//! Packed numbers: a short code for each, and a scale that a block of them shares.

use std::sync::LazyLock;

use half::bf16;

use crate::quantized::LEVELS;

/// A number is its code times its block's scale. The last block along either axis may be partial.
///
/// A weight keeps its codes and its scales in two tensors. A row of a cache is its codes and then its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scaled {
    pub code: Code,
    pub scale: Scale,
    /// The height of a block.
    pub rows: usize,
    /// The width of a block.
    pub columns: usize,
}

/// A short number: a float with so many bits of exponent and of mantissa and no infinity, or an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Code {
    E4M3,
    /// Two to a byte, the first in its low half.
    E2M1,
    /// From -127 to 127.
    I8,
    /// One of the [`LEVELS`]. Two to a byte, the first in its low half.
    L4,
}

/// How a block's scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scale {
    /// A power of two.
    E8M0,
    E4M3,
    Bf16,
    F32,
}

impl Code {
    /// The greatest magnitude that it holds.
    pub fn largest(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E2M1 => 6.0,
            Self::I8 => 127.0,
            Self::L4 => 16.0,
        }
    }

    /// The width of one code.
    pub fn bits(self) -> usize {
        match self {
            Self::E4M3 | Self::I8 => 8,
            Self::E2M1 | Self::L4 => 4,
        }
    }

    /// The step between the largest codes is about two to the minus this, of their size.
    pub fn mantissa_bits(self) -> i32 {
        match self {
            Self::E4M3 => 3,
            Self::E2M1 => 1,
            Self::I8 => 7,
            Self::L4 => 2,
        }
    }

    /// The exponent of a float's smallest normal number.
    fn least_exponent(self) -> i32 {
        if self == Self::E4M3 { -6 } else { 0 }
    }

    fn decode(self, bits: u8) -> f64 {
        let sign = match self {
            Self::E4M3 => 0x80,
            Self::E2M1 => 0x08,
            Self::I8 => return bits.cast_signed().into(),
            Self::L4 => return LEVELS[usize::from(bits & 0xf)].into(),
        };
        let (magnitude, one) = (i32::from(bits & (sign - 1)), 1 << self.mantissa_bits());
        let (exponent, mantissa) = (magnitude / one, magnitude % one);
        let significand = if exponent == 0 { mantissa } else { one + mantissa };
        let value = f64::from(significand) * two_to(exponent.max(1) - 1 + self.least_exponent() - self.mantissa_bits());
        match (magnitude, bits & sign) {
            (0x7f, _) => f64::NAN,
            (_, 0) => value,
            _ => -value,
        }
    }

    /// The nearest code, with ties to even.
    fn round(self, value: f32) -> f32 {
        let value = value.clamp(-self.largest(), self.largest());
        let step = match self {
            Self::E4M3 | Self::E2M1 => two_to(exponent(value).max(self.least_exponent()) - self.mantissa_bits()) as f32,
            Self::I8 => 1.0,
            Self::L4 => unreachable!("only weights have levels, and no operation writes weights"),
        };
        (value / step).round_ties_even() * step
    }
}

impl Scale {
    /// The width of one scale.
    pub fn bytes(self) -> usize {
        match self {
            Self::E8M0 | Self::E4M3 => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    fn decode(self, bytes: &[u8]) -> f64 {
        match (self, bytes) {
            (Self::E8M0, [255]) => f64::NAN,
            (Self::E8M0, _) => two_to(i32::from(bytes[0]) - 127),
            (Self::E4M3, _) => Code::E4M3.decode(bytes[0]),
            (Self::Bf16, _) => bf16::from_le_bytes(bytes.try_into().expect("one scale")).into(),
            (Self::F32, _) => f32::from_le_bytes(bytes.try_into().expect("one scale")).into(),
        }
    }
}

impl Scaled {
    /// Blocks of `columns` numbers within a row.
    pub const fn by_row(code: Code, scale: Scale, columns: usize) -> Self {
        Self { code, scale, rows: 1, columns }
    }

    /// The bytes that the codes of `len` numbers take.
    pub fn code_bytes(self, len: usize) -> usize {
        (self.padded([1, len])[1] * self.code.bits()).div_ceil(8)
    }

    /// The shape of the scales of a matrix.
    pub fn scale_shape(self, rows: usize, len: usize) -> [usize; 2] {
        [rows.div_ceil(self.rows), len.div_ceil(self.columns)]
    }

    /// The bytes that the scales of a matrix take.
    pub fn scale_bytes(self, rows: usize, len: usize) -> usize {
        self.scale_shape(rows, len).iter().product::<usize>() * self.scale.bytes()
    }

    /// The bytes of a cached row, which starts on a word.
    pub fn row_bytes(self, len: usize) -> usize {
        (self.code_bytes(len) + self.scale_bytes(1, len)).next_multiple_of(4)
    }

    /// A row of `len` numbers, whose codes and scales start these slices.
    pub fn decode(self, codes: &[u8], scales: &[u8], len: usize) -> Vec<f64> {
        /// What each byte stands for, in the order of the variants of [`Code`].
        static VALUES: LazyLock<[[f64; 256]; 4]> = LazyLock::new(|| {
            [Code::E4M3, Code::E2M1, Code::I8, Code::L4].map(|code| std::array::from_fn(|bits| code.decode(bits as u8)))
        });
        let values = &VALUES[self.code as usize];
        let bits = |i: usize| if self.code.bits() == 4 { codes[i / 2] >> (i % 2 * 4) } else { codes[i] };
        let mut row: Vec<f64> = (0..len).map(|i| values[usize::from(bits(i))]).collect();
        for (block, scale) in row.chunks_mut(self.columns).zip(scales.chunks(self.scale.bytes())) {
            let scale = self.scale.decode(scale);
            block.iter_mut().for_each(|number| *number *= scale);
        }
        row
    }

    /// `row` as it reads once it has been packed. A block with a number that is not finite becomes NaN.
    pub fn round(self, row: &[f64]) -> Vec<f64> {
        let block = |numbers: &[f64]| {
            let numbers: Vec<f32> = numbers.iter().map(|&number| number as f32).collect();
            let scale = self.scale_for(&numbers);
            numbers.into_iter().map(move |number| f64::from(self.code.round(number / scale) * scale))
        };
        row.chunks(self.columns).flat_map(block).collect()
    }

    /// The scale that takes the block's largest number to about the largest code.
    fn scale_for(self, block: &[f32]) -> f32 {
        if !block.iter().all(|number| number.is_finite()) {
            return f32::NAN;
        }
        // Keeps the scale of a block of zeros above zero.
        let floor = match (self.code, self.scale) {
            (Code::E4M3, _) => 1e-4,
            (Code::E2M1, Scale::E4M3) => 6.0 * two_to(-9) as f32,
            (Code::E2M1, _) => 6.0 * f32::MIN_POSITIVE,
            (Code::I8 | Code::L4, _) => two_to(-64) as f32,
        };
        let exact = block.iter().fold(floor, |largest: f32, number| largest.max(number.abs())) / self.code.largest();
        match self.scale {
            Scale::E8M0 => f32::from_bits(exact.to_bits().next_multiple_of(1 << 23)),
            Scale::E4M3 => Code::E4M3.round(exact).max(two_to(-9) as f32),
            Scale::Bf16 => bf16::from_f32(exact).into(),
            Scale::F32 => exact,
        }
    }
}

fn exponent(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xff) as i32 - 127
}

fn two_to(exponent: i32) -> f64 {
    2f64.powi(exponent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_have_the_values_of_their_definitions() {
        assert_eq!(
            [0, 1, 2, 3, 4, 5, 6, 7, 15].map(|bits| Code::E2M1.decode(bits)),
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -6.0]
        );
        assert_eq!(
            [0x01, 0x08, 0x38, 0x7e, 0xb9].map(|bits| Code::E4M3.decode(bits)),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]
        );
        assert!(Code::E4M3.decode(0xff).is_nan());
        let fp4 = Scaled::by_row(Code::E2M1, Scale::E8M0, 2);
        assert_eq!(fp4.decode(&[0x71, 0x2a], &[120, 128], 4), [0.5 / 128.0, 6.0 / 128.0, -2.0, 2.0]);
    }

    #[test]
    fn ties_go_to_the_even_code() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -6.0];
        let rounded = Scaled::by_row(Code::E2M1, Scale::E8M0, 8).round(&ties);
        assert_eq!(rounded, [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, -6.0]);
    }

    #[test]
    fn a_power_of_two_rounds_up_and_a_finer_scale_may_clamp() {
        assert_eq!(Scaled::by_row(Code::E2M1, Scale::E8M0, 2).round(&[6.1, 0.6, 0.0]), [6.0, 1.0, 0.0]);
        assert_eq!(Scaled::by_row(Code::E2M1, Scale::E4M3, 2).round(&[6.3, 0.6]), [6.0, 0.5]);
        assert!(Scaled::by_row(Code::E4M3, Scale::E8M0, 2).round(&[1.0, f64::INFINITY])[0].is_nan());
    }
}
