//! Number formats: how the elements of a weight, an activation or a KV cache are stored.

use std::collections::BTreeMap;
use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::encoding::BlockFloat;
use crate::{Dtype, Encoding, Packing};

/// The storage format of a tensor's numbers. Arithmetic is in f32 or i64 whatever the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// Indices and positions.
    I32,
    /// The results of integer arithmetic. Code that holds all numbers as f64 carries an i64 in the bits of one.
    I64,
    /// A quantised format. Only weights and KV caches have one, and they are decoded as they are read.
    Encoded(Encoding),
}

impl Format {
    const PLAIN: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::I32, Self::I64];

    /// The format that displays as `name`.
    pub fn named(name: &str) -> Option<Self> {
        let plain = Self::PLAIN.into_iter().find(|format| format.to_string() == name);
        plain.or_else(|| Encoding::named(name).map(Self::Encoded))
    }

    /// The type that a checkpoint declares for such numbers, unless they are encoded.
    pub fn dtype(self) -> Option<Dtype> {
        match self {
            Self::F32 => Some(Dtype::F32),
            Self::F16 => Some(Dtype::F16),
            Self::Bf16 => Some(Dtype::Bf16),
            Self::I32 => Some(Dtype::I32),
            Self::I64 => Some(Dtype::I64),
            Self::Encoded(_) => None,
        }
    }

    /// The format's encoding, if it has one.
    pub fn encoding(self) -> Option<Encoding> {
        if let Self::Encoded(encoding) = self { Some(encoding) } else { None }
    }

    /// The format's encoding, if that is a block float. Kernels can write no other, so an encoded KV cache has to be
    /// one.
    pub fn block_float(self) -> Option<BlockFloat> {
        if let Self::Encoded(Encoding::BlockFloat(format)) = self { Some(format) } else { None }
    }

    /// Bytes in one number. Encoded numbers are addressed by the byte.
    pub fn bytes(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Encoded(_) => 1,
        }
    }

    /// Whether this is a plain floating-point format, with no shared scales.
    pub fn is_real(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether it holds indices or the results of integer arithmetic.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// Whether this is a quantised format, whose numbers share scales.
    pub fn is_encoded(self) -> bool {
        matches!(self, Self::Encoded(_))
    }

    /// Whether a weight of this format keeps its scales in a second tensor.
    pub fn has_scale_plane(self) -> bool {
        self.encoding().is_some_and(|encoding| encoding.geometry().scales.is_some())
    }

    /// The format that its numbers have once they are read.
    pub fn widened(self) -> Self {
        if self.is_integer() { self } else { Self::F32 }
    }

    /// The nearest number that this format holds, by way of f32 and with ties to even. An encoded format returns
    /// `value` unchanged, since it can round only whole blocks: see [`BlockFloat::round`].
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f64::from(value as f32),
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::Bf16 => bf16::from_f32(value as f32).to_f64(),
            Self::I32 => f64::from(value as i32),
            Self::I64 | Self::Encoded(_) => value,
        }
    }

    /// The numbers in little-endian `bytes`.
    ///
    /// # Panics
    /// If the format is encoded, as its bytes mean nothing without a shape.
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
            Self::Encoded(_) => panic!("encoded numbers are decoded by rows"),
        }
    }

    /// Decodes one row of a KV cache, which has `len` numbers.
    pub fn decode_row(self, bytes: &[u8], len: usize) -> Vec<f64> {
        match self.encoding() {
            Some(encoding) => encoding.decode_row(bytes, &bytes[encoding.geometry().code_bytes(len)..], len),
            None => self.decode(&bytes[..len * self.bytes()]),
        }
    }
}

impl From<BlockFloat> for Format {
    fn from(format: BlockFloat) -> Self {
        Self::Encoded(Encoding::BlockFloat(format))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Encoded(encoding) => return encoding.fmt(f),
        })
    }
}

/// The packing of each encoding in a model. All weights of an encoding share one, as they share their kernels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packings(BTreeMap<Encoding, Packing>);

impl Packings {
    /// The packing of the weights that have this format. It is [`Packing::AsStored`] unless another was chosen.
    pub fn of(&self, format: Format) -> Packing {
        format.encoding().and_then(|encoding| self.0.get(&encoding).copied()).unwrap_or_default()
    }
}

impl FromIterator<(Encoding, Packing)> for Packings {
    fn from_iter<I: IntoIterator<Item = (Encoding, Packing)>>(pairs: I) -> Self {
        Self(pairs.into_iter().filter(|&(_, packing)| packing != Packing::AsStored).collect())
    }
}
