//! How numbers are stored.

use half::{bf16, f16};

use crate::Scaled;

/// How numbers are stored. Arithmetic is in f32 or i64 whatever the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// Indices and positions.
    I32,
    /// The results of integer arithmetic. Where numbers are f64, one of these is carried in its bits.
    I64,
    /// Only weights and caches are packed so, and they are decoded as they are read.
    Scaled(Scaled),
}

impl Format {
    /// Bytes in one number. Packed numbers are addressed by the byte.
    pub fn bytes(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Scaled(_) => 1,
        }
    }

    /// Whether it holds real numbers that each stand alone.
    pub fn is_real(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether it holds indices or the results of integer arithmetic.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// Whether its numbers share scales.
    pub fn is_packed(self) -> bool {
        matches!(self, Self::Scaled(_))
    }

    /// The format that its numbers have once they are read.
    pub fn widened(self) -> Self {
        if self.is_integer() { self } else { Self::F32 }
    }

    /// The nearest number that this format holds, by way of f32 and with ties to even. A packed number has none of
    /// its own: see [`Scaled::round`].
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f64::from(value as f32),
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::Bf16 => bf16::from_f32(value as f32).to_f64(),
            Self::I32 => f64::from(value as i32),
            Self::I64 | Self::Scaled(_) => value,
        }
    }

    /// The numbers in little-endian `bytes`.
    ///
    /// # Panics
    /// If the format is packed, as its bytes mean nothing without a shape.
    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&number| read(number)).collect()
        }
        match self {
            Self::F32 => each(bytes, |number| f32::from_le_bytes(number).into()),
            Self::F16 => each(bytes, |number| f16::from_le_bytes(number).into()),
            Self::Bf16 => each(bytes, |number| bf16::from_le_bytes(number).to_f32().into()),
            Self::I32 => each(bytes, |number| i32::from_le_bytes(number).into()),
            Self::I64 => each(bytes, f64::from_le_bytes),
            Self::Scaled(_) => panic!("packed numbers are decoded by rows"),
        }
    }

    /// The numbers of one row of a cache, which has `len` of them.
    pub fn decode_row(self, bytes: &[u8], len: usize) -> Vec<f64> {
        match self {
            Self::Scaled(scaled) => scaled.decode(bytes, &bytes[scaled.code_bytes(len)..], len),
            plain => plain.decode(&bytes[..len * plain.bytes()]),
        }
    }
}
