//! Element types, as the headers of checkpoints spell them.

use std::fmt;

use super::Ggml;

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
    /// One block of an encoding of GGUF files. The last extent of a tensor's shape then counts blocks.
    Block(Ggml),
    /// Any other type, by its name in the header. A file opens even if the name is unknown, since the model may
    /// never use that tensor.
    Other(String),
}

impl Dtype {
    /// The type that a header calls `name`.
    pub fn named(name: String) -> Dtype {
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
            _ => match Ggml::ALL.iter().find(|encoding| encoding.label() == name) {
                Some(&encoding) => Dtype::Block(encoding),
                None => Dtype::Other(name),
            },
        }
    }

    /// The size of one element, unless the type is [`Self::Other`].
    pub fn bytes(&self) -> Option<usize> {
        match self {
            Dtype::I64 => Some(8),
            Dtype::F32 | Dtype::I32 => Some(4),
            Dtype::Bf16 | Dtype::F16 => Some(2),
            Dtype::F8E4M3 | Dtype::F8E8M0 | Dtype::I8 | Dtype::U8 => Some(1),
            Dtype::Block(encoding) => Some(encoding.block_bytes()),
            Dtype::Other(_) => None,
        }
    }

    /// The type's name in a header.
    pub fn name(&self) -> &str {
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
            Dtype::Block(encoding) => encoding.label(),
            Dtype::Other(name) => name,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
