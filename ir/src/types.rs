//! What a value is: how its numbers are stored, its constant shape, and what its leading axis ranges over.

use half::{bf16, f16};

/// The type of a value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type {
    pub class: Class,
    pub format: Format,
    /// The constant axes. For a value with rows, this is the shape of one row.
    pub shape: Vec<usize>,
}

/// How a value is laid out, and so which operations accept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// The same in every step: a weight, a constant, or something computed from those.
    Fixed,
    /// One tensor for each row of a step.
    Rows(Rows),
    /// `[count, out, in]`: matrices that lie apart in memory, reached through a table of addresses.
    Stack,
    /// One version of a cache, which holds `[groups, width]` for each position of each sequence.
    Cache,
    /// `[choices, groups]`: each row's choices of a group, sorted by group.
    Groups(Space),
}

/// A row space: a run-time count, with a sequence and a position for each row. Any may be empty.
///
/// The rows of one sequence are adjacent, and at consecutive positions that end with the sequence's newest token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    /// Every token of the step.
    Tokens,
    /// The tokens whose logits are asked for.
    Wanted,
    /// The tokens of sequences that bring at least this many to the step.
    Long(usize),
    /// The tokens of sequences that bring fewer than this many.
    Short(usize),
}

/// The leading axis of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rows {
    pub space: Space,
    /// If set, there is a row for each of this many choices of each row of `space`, in the order of a sort.
    pub choices: Option<usize>,
}

impl Rows {
    /// How many of these rows each row of the space gives.
    pub fn fan_out(self) -> usize {
        self.choices.unwrap_or(1)
    }
}

impl From<Space> for Rows {
    fn from(space: Space) -> Self {
        Self { space, choices: None }
    }
}

/// How numbers are stored. Arithmetic is in f32 whatever the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// Indices and positions.
    I32,
}

impl Format {
    /// Bytes in one number.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    pub fn is_real(self) -> bool {
        self != Self::I32
    }

    /// The nearest number that this format holds, by way of f32 and with ties to even.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f64::from(value as f32),
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::Bf16 => bf16::from_f32(value as f32).to_f64(),
            Self::I32 => f64::from(value as i32),
        }
    }

    /// The numbers in little-endian `bytes`.
    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&number| read(number)).collect()
        }
        match self {
            Self::F32 => each(bytes, |number| f32::from_le_bytes(number).into()),
            Self::F16 => each(bytes, |number| f16::from_le_bytes(number).into()),
            Self::Bf16 => each(bytes, |number| bf16::from_le_bytes(number).to_f32().into()),
            Self::I32 => each(bytes, |number| i32::from_le_bytes(number).into()),
        }
    }
}

impl Type {
    pub fn new(class: Class, format: Format, shape: &[usize]) -> Self {
        Self { class, format, shape: shape.to_vec() }
    }

    /// An activation over `rows`.
    pub fn over(rows: impl Into<Rows>, format: Format, shape: &[usize]) -> Self {
        Self::new(Class::Rows(rows.into()), format, shape)
    }

    pub fn rows(&self) -> Option<Rows> {
        match self.class {
            Class::Rows(rows) => Some(rows),
            _ => None,
        }
    }

    /// Numbers in the constant axes.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Bytes in the constant axes: one row, one cached position, or a whole weight.
    pub fn bytes(&self) -> usize {
        self.elements() * self.format.bytes()
    }
}
