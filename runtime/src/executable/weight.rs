//! The weight table: the tensors that kernels read, and what each rank holds of them.

use serde::{Deserialize, Serialize};

/// A tensor that kernels read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    pub name: String,
    pub element: Element,
    /// That of the whole tensor, in elements, however many of them share a byte.
    pub shape: Vec<usize>,
    pub role: Role,
    pub part: Part,
}

/// What each rank holds of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Whole,
    /// Rank `r` has the part `r % parts` along this axis.
    Cut {
        axis: usize,
        parts: usize,
    },
    /// Only this rank has it. The stacks of the others go without.
    Owner(usize),
    /// Each is supplied with its own number, as an i32.
    Number,
}

/// How the elements of a weight are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    F32,
    F16,
    Bf16,
    E4M3,
    /// Two in a byte along the last axis, low bits first. Checkpoints declare these bytes as `I8` or `U8`.
    E2M1,
    /// A power of two.
    E8M0,
    I32,
    I64,
    /// The codes of a matrix that is [`crate::abi::Quantized`]. Its shape includes the padding.
    Q8,
    Q4,
}

/// Where a weight comes from and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Plain,
    /// Read by rows that tokens choose, so most of it may never be read.
    Table,
    /// The scales of the weight with this index. Their blocks follow from the two shapes.
    Scales(usize),
    /// Not in the checkpoint: whoever binds the weights gives its bytes.
    Supplied,
}

impl Weight {
    /// The size of the tensor, in a checkpoint as in memory.
    pub fn stored_bytes(&self) -> usize {
        let bits = self.shape.iter().fold(self.element.bits() as u128, |bits, &size| bits.saturating_mul(size as u128));
        usize::try_from(bits.div_ceil(8)).unwrap_or(usize::MAX)
    }
}

impl Element {
    /// The width of one element.
    pub const fn bits(self) -> usize {
        match self {
            Self::I64 => 64,
            Self::F32 | Self::I32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4M3 | Self::E8M0 | Self::Q8 => 8,
            Self::E2M1 | Self::Q4 => 4,
        }
    }
}
