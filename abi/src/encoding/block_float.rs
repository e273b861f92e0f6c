//! Block-scaled floats: the FP8 and FP4 of checkpoints and of caches.

use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{Declaration, Geometry, INT8_BLOCK, Plane};
use crate::Dtype;

/// A block-scaled float format, in which a number is its code times its block's scale. The last block along either axis
/// may be partial.
///
/// A weight keeps its codes and its scales in two tensors. A row of a KV cache is its codes and then its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlockFloat {
    pub code: Code,
    pub scale: Scale,
    /// The height of a block.
    pub rows: usize,
    /// The width of a block.
    pub columns: usize,
}

/// The small float that each number is stored as, named for its bits of exponent and of mantissa. It has no infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Code {
    /// One byte, up to ±448. `0x7F` and `0xFF` are NaN.
    E4M3,
    /// Two to a byte, low nibble first, up to ±6.
    E2M1,
}

/// How a block's scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scale {
    /// The byte `b` means `2^(b - 127)`, but 255 is NaN.
    E8M0,
    /// One byte, read as a [`Code::E4M3`].
    E4M3,
    F32,
}

impl Code {
    /// The greatest magnitude that a code can have.
    pub fn largest(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E2M1 => 6.0,
        }
    }

    /// The width of one code.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::E4M3 => 8,
            Self::E2M1 => 4,
        }
    }

    /// The bytes that `count` codes take. For [`Self::E2M1`] the count is even.
    #[inline]
    pub const fn bytes(self, count: usize) -> usize {
        count * self.bits() / 8
    }

    /// The number of mantissa bits, `m`. Neighbouring large codes differ by about `2^-m` of their size.
    pub fn mantissa_bits(self) -> i32 {
        match self {
            Self::E4M3 => 3,
            Self::E2M1 => 1,
        }
    }

    /// The exponent of a float's smallest normal number.
    fn least_exponent(self) -> i32 {
        if self == Self::E4M3 { -6 } else { 0 }
    }

    /// The number that `bits` stand for. Bits above the width of a code are ignored.
    pub fn decode(self, bits: u8) -> f64 {
        let sign = 1 << (self.bits() - 1);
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
        let step = two_to(exponent(value).max(self.least_exponent()) - self.mantissa_bits()) as f32;
        (value / step).round_ties_even() * step
    }
}

impl Scale {
    /// The width of one scale.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::E8M0 | Self::E4M3 => 1,
            Self::F32 => 4,
        }
    }

    fn decode(self, bytes: &[u8]) -> f64 {
        match (self, bytes) {
            (Self::E8M0, [255]) => f64::NAN,
            (Self::E8M0, _) => two_to(i32::from(bytes[0]) - 127),
            (Self::E4M3, _) => Code::E4M3.decode(bytes[0]),
            (Self::F32, _) => f32::from_le_bytes(bytes.try_into().expect("one scale")).into(),
        }
    }
}

impl BlockFloat {
    /// The FP4 of the Open Compute Project's microscaling formats.
    pub const MXFP4: Self = Self::by_row(Code::E2M1, Scale::E8M0, INT8_BLOCK);

    /// Blocks of `columns` numbers within a row.
    pub const fn by_row(code: Code, scale: Scale, columns: usize) -> Self {
        Self { code, scale, rows: 1, columns }
    }

    /// The format that displays as `name`, such as `e2m1_e8m0_1x32`.
    pub fn named(name: &str) -> Option<Self> {
        let (rows, columns) = name.rsplit_once('_')?.1.split_once('x')?;
        let (rows, columns) = (rows.parse().ok()?, columns.parse().ok()?);
        let with_code = |code| [Scale::E8M0, Scale::E4M3, Scale::F32].map(|scale| Self { code, scale, rows, columns });
        [Code::E4M3, Code::E2M1].into_iter().flat_map(with_code).find(|format| format.to_string() == name)
    }

    /// Whether its block has a size that kernels can work with.
    pub fn is_valid(self) -> bool {
        (1..1 << 32).contains(&self.rows) && (1..1 << 32).contains(&self.columns) && self.columns.is_multiple_of(2)
    }

    /// The bytes that the codes of `len` numbers take.
    pub fn code_bytes(self, len: usize) -> usize {
        self.geometry().code_bytes(len)
    }

    /// The bytes of one row of a KV cache, padded so that each row starts on a four-byte boundary.
    pub fn row_bytes(self, len: usize) -> usize {
        self.geometry().matrix_bytes(1, len).next_multiple_of(4)
    }

    /// Encodes `row` and decodes it again. A block with a number that is not finite becomes NaN.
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
        // The floor keeps the scale of a block of zeros above zero.
        let floor = match (self.code, self.scale) {
            (Code::E4M3, _) => 1e-4,
            (Code::E2M1, Scale::E4M3) => 6.0 * two_to(-9) as f32,
            (Code::E2M1, _) => 6.0 * f32::MIN_POSITIVE,
        };
        let exact = block.iter().fold(floor, |largest: f32, number| largest.max(number.abs())) / self.code.largest();
        match self.scale {
            Scale::E8M0 => f32::from_bits(exact.to_bits().next_multiple_of(1 << 23)),
            Scale::E4M3 => Code::E4M3.round(exact).max(two_to(-9) as f32),
            Scale::F32 => exact,
        }
    }
}

impl Declaration for BlockFloat {
    fn name(&self) -> String {
        self.to_string()
    }

    fn geometry(&self) -> Geometry {
        let code_types: &[Dtype] = match self.code {
            Code::E4M3 => &[Dtype::F8E4M3],
            Code::E2M1 => &[Dtype::I8, Dtype::U8],
        };
        let scale_types: &[Dtype] = match self.scale {
            Scale::E8M0 => &[Dtype::F8E8M0],
            Scale::E4M3 => &[Dtype::F8E4M3],
            Scale::F32 => &[Dtype::F32],
        };
        Geometry {
            block_rows: self.rows,
            block_columns: self.columns,
            is_padded: false,
            codes: Plane { dtypes: code_types, block_bytes: (self.columns * self.code.bits()).div_ceil(8) },
            scales: Some(Plane { dtypes: scale_types, block_bytes: self.scale.bytes() }),
        }
    }

    fn decode(&self, codes: &[u8], scales: &[u8], numbers: &mut [f64]) {
        /// What each byte stands for, in the order of the variants of [`Code`].
        static VALUES: LazyLock<[[f64; 256]; 2]> =
            LazyLock::new(|| [Code::E4M3, Code::E2M1].map(|code| std::array::from_fn(|bits| code.decode(bits as u8))));
        let (values, scale) = (&VALUES[self.code as usize], self.scale.decode(scales));
        for (index, number) in numbers.iter_mut().enumerate() {
            let bits = match self.code {
                Code::E4M3 => codes[index],
                Code::E2M1 => codes[index / 2] >> (index % 2 * 4),
            };
            *number = values[usize::from(bits)] * scale;
        }
    }

    /// FP4 codes are integers once they are doubled.
    fn has_integer_codes(&self) -> bool {
        *self == Self::MXFP4
    }

    fn make_typical(&self, codes: &mut [u8], _: f32) {
        match self.code {
            // A quantiser mostly keeps to the upper eight exponents, and never gives NaN.
            Code::E4M3 => codes.iter_mut().for_each(|code| *code = if *code & 0x3f == 0x3f { 0 } else { *code | 0x40 }),
            Code::E2M1 => {}
        }
    }

    fn typical_mean_square(&self) -> f64 {
        let mut codes: [u8; 256] = std::array::from_fn(|bits| bits as u8);
        self.make_typical(&mut codes, 1.0);
        codes.iter().map(|&code| self.code.decode(code).powi(2)).sum::<f64>() / 256.0
    }
}

impl fmt::Display for BlockFloat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = format!("{:?}_{:?}", self.code, self.scale).to_lowercase();
        write!(f, "{types}_{}x{}", self.rows, self.columns)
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
        let fp4 = BlockFloat::by_row(Code::E2M1, Scale::E8M0, 2);
        assert_eq!(fp4.decode_row(&[0x71, 0x2a], &[120, 128], 4), [0.5 / 128.0, 6.0 / 128.0, -2.0, 2.0]);
    }

    #[test]
    fn ties_go_to_the_even_code() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -6.0];
        let rounded = BlockFloat::by_row(Code::E2M1, Scale::E8M0, 8).round(&ties);
        assert_eq!(rounded, [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, -6.0]);
    }

    #[test]
    fn a_power_of_two_rounds_up_and_a_finer_scale_may_clamp() {
        assert_eq!(BlockFloat::by_row(Code::E2M1, Scale::E8M0, 2).round(&[6.1, 0.6, 0.0]), [6.0, 1.0, 0.0]);
        assert_eq!(BlockFloat::by_row(Code::E2M1, Scale::E4M3, 2).round(&[6.3, 0.6]), [6.0, 0.5]);
        assert!(BlockFloat::by_row(Code::E4M3, Scale::E8M0, 2).round(&[1.0, f64::INFINITY])[0].is_nan());
    }
}
