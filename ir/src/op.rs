//! The operations, with their operands and meaning. Shape rules are in `shape/`, exact definitions in `interp/`.
//!
//! Shapes below leave out the row axis. No operation mixes rows, except those that say so.

use std::sync::Arc;

use crate::{Cache, Class, Exchange, Format, Function, Rows, Scaled, Space, Type};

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
    /// `(x)`: the numbers that `x` reads as once it is packed along its last axis. [`Scaled::BYTES`] is for the input
    /// of a product with weights that [take it](Scaled::takes_bytes).
    Quantize(Scaled),
    /// `(x)`: applies a function again and again. See [`Repeat`].
    Repeat(Repeat),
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
    /// `(table: fixed [n, ...], indices: [i...]) -> [i..., ...]`.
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
    /// `(x)`: those of its rows that are in this space, which the space of `x` contains.
    Restrict(Space),
    /// `(long, short)`: all tokens' rows, from the [`Space::Long`] and [`Space::Short`] that divide them.
    Merge,
    /// `(cache, x: [groups, width]) -> cache`: the next version, with each row rounded and stored at its position.
    Write,
    /// `(ring: [1, width]) -> [window, width]`: the entries that each row sees, oldest first. Zeros precede position 0.
    Recall(Space),
    /// Causal softmax attention: see [`Attend`].
    Attend(Attend),
    /// Softmax attention to entries that each row has to itself: see [`Sets`].
    AttendSets(Sets),
    /// Picks the entries of a cache that score best: see [`Select`].
    Select(Select),
    /// `(x)`: a collective. See [`Exchange`].
    Exchange(Exchange),
}

impl Op {
    /// The same operation, with each row space that it names changed.
    pub fn with_spaces(&self, mut change: impl FnMut(Space) -> Space) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Token(space) | Self::Position(space) | Self::Restrict(space) | Self::Recall(space) => {
                *space = change(*space);
            }
            Self::Exchange(Exchange::Return(space)) => *space = change(*space),
            Self::Param(_, ty) => match &mut ty.class {
                Class::Rows(Rows { space, .. }) | Class::Groups(space) | Class::Cache(Cache { written: space, .. }) => {
                    *space = change(*space);
                }
                Class::Fixed | Class::Stack(_) => {}
            },
            Self::Scalar(_) | Self::Map(_) | Self::Quantize(_) | Self::Repeat(_) | Self::Reduce(..) => {}
            Self::View(_) | Self::Concat(_) | Self::TopK(_) | Self::Take | Self::Gather => {}
            Self::Contract | Self::ContractChosen | Self::ContractGroups => {}
            Self::Sort(_) | Self::Dispatch | Self::Collect | Self::Merge | Self::Write => {}
            Self::Attend(_) | Self::AttendSets(_) | Self::Select(_) => {}
            Self::Exchange(Exchange::Sum | Exchange::Pool) => {}
        }
        op
    }
}

/// A loop that fusion does not look into.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Repeat {
    pub times: usize,
    /// From one fixed f32 tensor to another of the same shape, by maps, reductions and views.
    pub body: Arc<Function>,
}

/// `(queries: [heads, d], sink: fixed [heads]?, set...) -> [heads, value_width]`.
///
/// One softmax covers all sets, and all heads share them. A key is a whole entry, and a value is the start of one. The
/// sink is one more score, unscaled, whose value is zero.
///
/// A set is a cache of `[1, d]`, and stands for the `n` entries that the row sees. If integers `[k]` follow it, it
/// stands for those that the first `min(k, n)` of them name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sets {
    /// Multiplies each score.
    pub scale: Real,
    pub value_width: usize,
}

/// Where one set is among the operands of [`Op::AttendSets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Set {
    pub cache: usize,
    pub selection: Option<usize>,
}

impl Sets {
    /// Where the sink is among `operands`.
    pub fn sink(operands: &[&Type]) -> Option<usize> {
        operands.get(1).is_some_and(|ty| ty.class == Class::Fixed).then_some(1)
    }

    /// Where the sets are among `operands`.
    pub fn among(operands: &[&Type]) -> Vec<Set> {
        let selection = |index: usize| operands.get(index).and_then(|ty| ty.rows()).map(|_| index);
        let caches = (0..operands.len()).filter(|&index| operands[index].keep().is_some());
        caches.map(|cache| Set { cache, selection: selection(cache + 1) }).collect()
    }
}

/// `(queries: [heads, d], weights: [heads], keys: cache [1, d], pool: [older]?) -> [k]`.
///
/// An entry scores `Σ weights[h] · max(0, queries[h] · key)`. Of those that a row sees, the result names the best `k`
/// in ascending order, and is filled up with zeros. Ties go to the lower index, and NaN counts as -∞.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Select {
    pub k: usize,
    /// If set, only a pool's entries are scored. Its older blocks are the last operand, unless it has room for none.
    pub within: Option<Pool>,
    /// If set, the older blocks of a pool follow the `k` entries, listed in the same way. A block scores as its best
    /// entry does.
    pub picks: Option<Pool>,
}

/// Blocks of consecutive entries: the newest that a row sees, and some of the older ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pool {
    /// The most older blocks.
    pub older: usize,
    /// Entries in a block.
    pub size: usize,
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
///
/// Of integers, `Add`, `Sub` and `Mul` give an i64 that wraps around.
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
    /// The nearest number of this format, which is also how the result is stored. Accepts i32.
    /// To i32, it keeps the low half of an integer.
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
    /// Of integers.
    Xor,
    /// Of an integer that is not negative and one that is positive.
    Rem,
}

impl Map {
    pub(crate) fn arity(self) -> usize {
        match self {
            Self::Neg | Self::Abs | Self::Sqrt | Self::Round(_) => 1,
            Self::Exp | Self::Log | Self::Sin | Self::Cos | Self::Tanh => 1,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Max | Self::Min | Self::AtLeast => 2,
            Self::Xor | Self::Rem => 2,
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
