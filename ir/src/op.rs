//! The operations, with their operands and meaning. Shape rules are in `shape.rs`, exact definitions in `interp/`.
//!
//! Shapes below leave out the row axis. No operation mixes rows, except those that say so.

use crate::{Format, Space, Type};

/// An operation. Each gives one value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// The function's parameter with this index.
    Param(usize, Type),
    /// Each row's token id.
    Token(Space),
    /// Each row's position in its sequence.
    Position(Space),
    /// One number, as a scalar.
    Scalar(Real),
    /// An element-wise function of operands that have the same shape. Fixed operands serve every row.
    Map(Map),
    /// `(x)`: combines along this axis, which goes away.
    Reduce(Reduction, usize),
    /// `(x)`: the same numbers, indexed another way.
    View(View),
    /// `(a, b)`: joins along this axis.
    Concat(usize),
    /// `(x: [..., n]) -> [..., k]`: the indices of the k largest, best first. Ties go to the lower index.
    TopK(usize),
    /// `(x: [..., n], indices: [..., k]) -> [..., k]`. Here and below, an index out of range means the last entry.
    Take,
    /// `(table: fixed [n, ...], index: []) -> [...]`.
    Gather,
    /// `(x: [k], w: fixed [n, k]) -> [n]`, or with one more leading axis on all three: a matrix for each head.
    Contract,
    /// `(x: [choices, k], w: stack [count, n, k], indices: [choices]) -> [choices, n]`: each by its chosen matrix.
    ContractChosen,
    /// `(indices: [choices])`: sorts all rows' choices into this many groups, stably.
    Sort(usize),
    /// `(x: [choices, ...], groups) -> [...]`: a row for each choice, in sorted order.
    Dispatch,
    /// `(x: [k], w: stack [count, n, k], groups) -> [n]`: each sorted row by its group's matrix.
    ContractGroups,
    /// `(x: [...], groups) -> [choices, ...]`: undoes [`Op::Dispatch`].
    Collect,
    /// `(x)`: of all tokens' rows, those in this space.
    Restrict(Space),
    /// `(long, short)`: all tokens' rows, from the [`Space::Long`] and [`Space::Short`] that divide them.
    Merge,
    /// `(cache, x: [groups, width]) -> cache`: the next version, with each row rounded and stored at its position.
    Write,
    /// Causal softmax attention: see [`Attend`].
    Attend(Attend),
}

/// `(queries: [heads, d], keys: cache, values: cache) -> [heads, value_width]`.
///
/// Each query sees its sequence's cached positions up to its own. Consecutive heads share a group of the caches. A key
/// is a whole cached row, and a value is the start of one.
///
/// With two more operands, `key_up: [heads, n, r]` and `value_up: [heads, value_width, r]`, the first `r` numbers of a
/// cached row are a latent. A head's key is then `key_up · latent` followed by the rest of the row, and its value is
/// `value_up · latent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attend {
    /// Multiplies each score.
    pub scale: Real,
    pub value_width: usize,
    pub split: Option<Split>,
}

/// Deals the positions out to `parts`, in turns of `span`, and attends to each part alone.
///
/// The result is `[groups · parts, heads / groups, value_width + 1]`: the mean of the values, then the logarithm of the
/// softmax denominator. A part with no position gives zeros and `f32::MIN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Split {
    pub parts: usize,
    pub span: usize,
}

/// An element-wise function. NaN goes through all but the comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Map {
    Neg,
    Abs,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    /// The nearest number of this real format, which is also how the result is stored. Accepts integers.
    Round(Format),
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    /// One where the first is at least the second, else zero.
    AtLeast,
    /// The second where the first is not zero, else the third.
    Where,
}

impl Map {
    pub fn arity(self) -> usize {
        match self {
            Self::Neg | Self::Abs | Self::Sqrt | Self::Round(_) => 1,
            Self::Exp | Self::Log | Self::Sin | Self::Cos | Self::Tanh => 1,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Max | Self::Min | Self::AtLeast => 2,
            Self::Where => 3,
        }
    }
}

/// How [`Op::Reduce`] combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

impl Reduction {
    /// The function that combines two numbers.
    pub fn map(self) -> Map {
        match self {
            Self::Sum => Map::Add,
            Self::Max => Map::Max,
            Self::Min => Map::Min,
        }
    }

    /// The result for no numbers.
    pub fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }
}

/// A way to index the same numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum View {
    /// The same row-major order, in this shape.
    Reshape(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
        len: usize,
    },
    /// Inserts an axis along which nothing changes.
    Broadcast {
        axis: usize,
        len: usize,
    },
    /// Swaps two axes.
    Transpose(usize, usize),
}

/// An f32 that is compared by its bits, so that operations can be hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}
