//! Element types, as safetensors headers spell them.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

/// The type of a tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// Brain floating point: the upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// One byte: a sign, four bits of exponent and three of mantissa.
    F8E4M3,
    /// One byte of exponent, which stands for a power of two.
    F8E8M0,
    /// Signed bytes, which may hold pairs of four-bit codes.
    I8,
    /// Unsigned bytes, which may hold pairs of four-bit codes.
    U8,
    /// Signed 32-bit integers.
    I32,
    /// Signed 64-bit integers.
    I64,
    /// Any other type, by its name in the header. A file opens even if the name is unknown, since the model may
    /// never use that tensor.
    Other(String),
}

impl Dtype {
    pub(crate) fn named(name: String) -> Dtype {
        match name.as_str() {
            "BF16" => Dtype::Bf16,
            "F16" => Dtype::F16,
            "F32" => Dtype::F32,
            "F8_E4M3" => Dtype::F8E4M3,
            "F8_E8M0" => Dtype::F8E8M0,
            "I8" => Dtype::I8,
            "U8" => Dtype::U8,
            "I32" => Dtype::I32,
            "I64" => Dtype::I64,
            _ => Dtype::Other(name),
        }
    }

    /// The width of one element, if the format defines this type.
    pub(crate) fn bits(&self) -> Option<usize> {
        let dtype = safetensors::Dtype::deserialize(StrDeserializer::<Error>::new(self.name())).ok()?;
        Some(dtype.bitsize())
    }

    fn name(&self) -> &str {
        match self {
            Dtype::Bf16 => "BF16",
            Dtype::F16 => "F16",
            Dtype::F32 => "F32",
            Dtype::F8E4M3 => "F8_E4M3",
            Dtype::F8E8M0 => "F8_E8M0",
            Dtype::I8 => "I8",
            Dtype::U8 => "U8",
            Dtype::I32 => "I32",
            Dtype::I64 => "I64",
            Dtype::Other(name) => name,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
