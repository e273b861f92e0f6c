//! The operations, with their operands and meaning. Shape rules are in `shape/`, exact definitions in `interp/`.
//!
//! Shapes below leave out the row axis. No operation mixes rows, except those that say so.

use std::sync::Arc;

use crate::{Cache, Class, Collective, Format, Function, Products, Rounding, Rows, TokenDim, Type};

/// An operation. Each gives one value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// The function's parameter with this index.
    Param(usize, Type),
    /// Each row's token id.
    Token(TokenDim),
    /// Each row's position in its sequence.
    Position(TokenDim),
    /// One number, as a scalar.
    Scalar(Real),
    /// An element-wise function of operands that have the same shape. Fixed operands serve every row.
    Map(Map),
    /// `(x)`: `x` rounded in blocks along its last axis.
    Quantize(Rounding),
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
    /// `(x: [..., n], indices: [..., k]) -> [..., k]`: picks elements along the last axis. Here and below, an index out
    /// of range means the last entry.
    Take,
    /// `(table: fixed [n, ...], indices: [i...]) -> [i..., ...]`: looks up entries of a table, such as embeddings.
    Gather,
    /// `(x: tokens [...], indices: [k]) -> [k, ...]`: other rows of `x`, counted from the first that the row's sequence
    /// brings to the step. Here an index out of range gives zeros.
    GatherRows,
    /// `(x: [k], w: fixed [n, k]) -> [n]`: a matmul with weights. With one more leading axis on all three, each head
    /// has a matrix of its own. If only `x` and the result have that axis, the vectors of `x` share the matrix.
    Matmul,
    /// `(x: [choices, k], w: stack [count, n, k], indices: [choices]) -> [choices, n]`: a matmul with the expert that
    /// each top-k id names.
    RoutedMatmul,
    /// `(indices: [choices])`: sorts all rows' top-k ids by expert, into this many groups, stably.
    Sort(usize),
    /// `(x: [choices, ...], groups) -> [...]`: a row for each top-k id, in sorted order.
    Dispatch,
    /// `(x: [k], w: stack [count, n, k], groups) -> [n]`: a grouped matmul, of each sorted row with its group's expert.
    GroupedMatmul,
    /// `(x: [...], groups) -> [choices, ...]`: undoes [`Op::Dispatch`].
    Collect,
    /// `(x)`: the rows of `x` that belong to this dimension, which must be a subset of the dimension of `x`.
    Restrict(TokenDim),
    /// `(long, short)`: the rows of all tokens, put together from the [`TokenDim::Long`] and [`TokenDim::Short`] that
    /// divide them.
    Merge,
    /// `(cache, x: [groups, width]) -> cache`: the KV cache's next version, with each row rounded and stored at its
    /// position.
    Write,
    /// `(ring: [1, width]) -> [window, width]`: the entries of a sliding-window cache that each row sees, oldest first.
    /// Zeros precede position 0.
    Recall(TokenDim),
    /// Softmax attention: see [`Attend`].
    Attend(Attend),
    /// Sparse attention, in which each row has its own sets of cache entries: see [`Sets`].
    AttendSets(Sets),
    /// The indexer of sparse attention, which picks the entries of a cache that score best: see [`Select`].
    Select(Select),
    /// `(x)`: a collective. See [`Collective`].
    Collective(Collective),
}

impl Op {
    /// A copy of the operation, with `change` applied to each token dimension that it names.
    pub fn with_dims(&self, mut change: impl FnMut(TokenDim) -> TokenDim) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Token(dim) | Self::Position(dim) | Self::Restrict(dim) | Self::Recall(dim) => {
                *dim = change(*dim);
            }
            Self::Collective(Collective::ReduceScatter(dim)) => *dim = change(*dim),
            Self::Param(_, ty) => match &mut ty.class {
                Class::Rows(Rows { dim, .. }) | Class::Groups(dim) | Class::Cache(Cache { written: dim, .. }) => {
                    *dim = change(*dim);
                }
                Class::Fixed | Class::Stack(_) => {}
            },
            Self::Scalar(_) | Self::Map(_) | Self::Quantize(_) | Self::Repeat(_) | Self::Reduce(..) => {}
            Self::View(_) | Self::Concat(_) | Self::TopK(_) | Self::Take | Self::Gather | Self::GatherRows => {}
            Self::Matmul | Self::RoutedMatmul | Self::GroupedMatmul => {}
            Self::Sort(_) | Self::Dispatch | Self::Collect | Self::Merge | Self::Write => {}
            Self::Attend(_) | Self::AttendSets(_) | Self::Select(_) => {}
            Self::Collective(Collective::AllReduce | Collective::AllGather) => {}
        }
        op
    }
}

/// A loop that fusion does not look into.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Repeat {
    pub times: usize,
    /// One iteration of the loop. It takes one fixed f32 tensor to another of the same shape, by maps, reductions and
    /// views.
    pub body: Arc<Function>,
}

/// Sparse attention: `(queries: [heads, d], sink: fixed [heads]?, set...) -> [heads, value_width]`.
///
/// One softmax covers all sets, and all heads share them. A key is a whole entry, and a value is the start of one. The
/// sink is one more score, unscaled, whose value is zero.
///
/// A set is a KV cache of `[1, d]`, and stands for the `n` entries that the row sees. If integers `[k]` follow it, it
/// stands for those that the first `min(k, n)` of them name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sets {
    /// The factor that multiplies each score.
    pub scale: Real,
    pub value_width: usize,
    pub products: Products,
    pub mask: Mask,
}

/// The attention mask, which says how much of a KV cache a row sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mask {
    /// A row sees the cache up to its own position.
    Causal,
    /// A row sees the cache up to its sequence's last token in the step, so all those tokens see the same entries.
    Block,
}

/// The operands of [`Op::AttendSets`] that make up one set, by their indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Set {
    pub cache: usize,
    pub selection: Option<usize>,
}

impl Sets {
    /// An attention whose products are in f32.
    pub fn new(scale: f32, value_width: usize) -> Self {
        Self { scale: Real::new(scale), value_width, products: Products::F32, mask: Mask::Causal }
    }

    /// The index of the sink among `operands`, if there is one.
    pub fn sink(operands: &[&Type]) -> Option<usize> {
        operands.get(1).is_some_and(|ty| ty.class == Class::Fixed).then_some(1)
    }

    /// Finds the sets among `operands`.
    pub fn among(operands: &[&Type]) -> Vec<Set> {
        let selection = |index: usize| operands.get(index).and_then(|ty| ty.rows()).map(|_| index);
        let caches = (0..operands.len()).filter(|&index| operands[index].keep().is_some());
        caches.map(|cache| Set { cache, selection: selection(cache + 1) }).collect()
    }
}

/// The indexer of sparse attention:
/// `(queries: [heads, d], weights: [heads], keys: cache [1, d], pool: [older]?) -> [k]`.
///
/// An entry scores `Σ weights[h] · max(0, queries[h] · key)`. Of the entries that a row sees, the result names the best
/// `k` in ascending order, and is filled up with zeros. Ties go to the lower index, and NaN counts as -∞.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Select {
    pub k: usize,
    /// The pool of candidates to which scoring is limited, if any. The ids of its older blocks are then the last
    /// operand, unless the pool has room for none.
    pub within: Option<Pool>,
    /// The pool of candidates that this selection picks for later ones, if any. The ids of its older blocks then follow
    /// the `k` entries, listed in the same way. A block scores as its best entry does.
    pub picks: Option<Pool>,
}

/// The candidates of a selection, as blocks of consecutive entries: the newest block that a row sees, and some of the
/// older ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pool {
    /// The most older blocks that the pool can list.
    pub older: usize,
    /// Entries in a block.
    pub size: usize,
}

/// Causal attention over a KV cache: `(queries: [heads, d], keys: cache, values: cache) -> [heads, value_width]`.
///
/// Each query sees its sequence's cached positions up to its own. Consecutive heads share a group of the caches (a KV
/// head). A key is a whole cached row, and a value is the start of one.
///
/// Keys and values may also be activations, `tokens [groups, width]`. Then there is no cache and no mask: each query
/// sees all the tokens that its sequence brings to the step.
///
/// Multi-head latent attention (MLA) has two more operands, `key_up: [heads, n, r]` and
/// `value_up: [heads, value_width, r]`. The first `r` numbers of a cached row are then a latent. A head's key is
/// `key_up · latent` followed by the rest of the row (its RoPE part), and its value is `value_up · latent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attend {
    /// The factor that multiplies each score.
    pub scale: Real,
    pub value_width: usize,
    pub products: Products,
    pub split: Option<KvSplit>,
    /// A split whose parts one work item computes in turn and then combines. It changes only the order of the sums, so
    /// that they match those of an attention with the same `split` followed by its combination.
    pub joined: Option<KvSplit>,
}

impl Attend {
    /// An attention in one piece, whose products are in f32.
    pub fn new(scale: f32, value_width: usize) -> Self {
        Self { scale: Real::new(scale), value_width, products: Products::F32, split: None, joined: None }
    }
}

/// Split-KV attention, which assigns runs of `span` positions to `parts` parts in rotation, and attends to each part
/// alone.
///
/// The result is `[groups · parts, heads / groups, value_width + 1]`: the mean of the values, then the logarithm of the
/// softmax denominator. A part with no position gives zeros and `f32::MIN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KvSplit {
    pub parts: usize,
    pub span: usize,
}

/// An element-wise function. All but the comparison propagate NaN.
///
/// On integers, `Add`, `Sub` and `Mul` give an i64 that wraps around.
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
    /// Rounds to the nearest number of this format, which is also how the result is stored. The operand may be an i32.
    /// Rounding an integer to i32 keeps its low 32 bits.
    Round(Format),
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    /// One where the first operand is at least the second, else zero.
    AtLeast,
    /// The second operand where the first is not zero, else the third.
    Where,
    /// The bitwise exclusive or of two integers.
    Xor,
    /// The remainder of two integers, whose 64 bits are read as unsigned. A divisor of zero gives zero.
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

/// The function with which [`Op::Reduce`] combines numbers.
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

    /// The result of reducing no numbers.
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
    /// Gives the numbers this shape, and keeps their row-major order.
    Reshape(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
        len: usize,
    },
    /// Inserts an axis of length `len`, along which the numbers repeat.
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
