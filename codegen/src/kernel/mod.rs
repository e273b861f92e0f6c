//! The kernel IR: SSA over tiles, inside counted loops.
//!
//! A kernel describes one work item: a tile of a block of rows. It reads and writes **windows** of memory, which are
//! its parameters and its **stages**: memory that is private to the work item (a thread's scratch on a CPU, shared
//! memory on a GPU). A **tile** is a small tensor of constant shape. Whether it lives in registers or in memory, and
//! which lanes or threads hold it, is for the back end to say.
//!
//! Nothing is stored to a window between the load of a tile from it and that tile's last use, so a back end may delay
//! loads.

mod composite;
mod encoded;
mod index;
mod print;
mod window;

pub(crate) use composite::{Attention, Composite, Entries, EntrySet, Search, Whole};
pub(crate) use dsc_abi::executable::Field;
pub(crate) use encoded::{DotEncoded, Encoded};
pub(crate) use index::{Index, Item, Operator, Var};
pub(crate) use window::{Address, Axis, Memory, Window, dense_strides, merged_axes};

use dsc_ir::{Format, Map, Products, Real, Reduction, TokenDim, entity};
use dsc_passes::Switches;

entity!(
    /// A tensor of constant shape, defined once.
    Tile,
    "t"
);
entity!(
    /// Memory that is private to a work item.
    StageId,
    "stage"
);

/// A lowered kernel. It displays as the kernel IR's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub name: String,
    /// The name and the description of each of the routine's parameters.
    pub params: Vec<Label>,
    pub routine: Routine,
}

/// The name and the description of a kernel's parameter, which make generated code readable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// An identifier that no other parameter of the kernel has, and no variable of generated code.
    pub name: String,
    /// The comment beside the parameter in generated code: an IR type, or a phrase such as "the page table".
    pub holds: String,
}

/// The code of a work item. Only this crate's back ends look into it, so the kernel IR is free to change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routine {
    pub(crate) params: Vec<Param>,
    pub(crate) stages: Vec<Stage>,
    pub(crate) tiles: Vec<TileType>,
    /// The number of [`Var`]s that the statements use.
    pub(crate) vars: usize,
    /// The statements that fill the stages which all tiles of a block of rows share. A worker that takes several tiles
    /// of one block runs them once.
    pub(crate) prologue: Vec<Statement>,
    pub(crate) body: Vec<Statement>,
    /// How many bytes ahead the dots prefetch their weights.
    pub(crate) prefetch: usize,
    /// The optimisations for GPUs that tuning has turned off here.
    pub(crate) without: Switches,
}

impl Routine {
    /// The width of the values of the softmax whose state is in the stage `state`.
    pub(crate) fn value_width(&self, state: StageId) -> usize {
        let Stage::Softmax { value_width, .. } = self.stages[state.0] else { unreachable!("not a softmax") };
        value_width
    }

    /// The precision of the products of the softmax whose state is in the stage `state`.
    pub(crate) fn products(&self, state: StageId) -> Products {
        let Stage::Softmax { products, .. } = self.stages[state.0] else { unreachable!("not a softmax") };
        products
    }

    /// The number of entries that the search in the stage `state` keeps.
    pub(crate) fn kept_entries(&self, state: StageId) -> usize {
        let Stage::Best { k } = self.stages[state.0] else { unreachable!("not a search") };
        k
    }
}

/// What a parameter points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Param {
    /// The fused kernel's input with this index.
    Input(usize),
    /// The scales of the fused kernel's input with this index, which is an encoded weight.
    Scales(usize),
    /// The fused kernel's result with this index.
    Output(usize),
    /// The page table, which has the KV-cache pages of all sequences.
    Pages,
    /// A table of the step's metadata, with an integer for each row of a token dimension.
    Table(TokenDim, Field),
}

/// What a stage holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Numbers {
        format: Format,
        count: usize,
    },
    /// The state of an online softmax, in a layout that the back end chooses.
    Softmax {
        queries: usize,
        key_width: usize,
        value_width: usize,
        products: Products,
        /// The most parts that the softmax is summed in. [`Statement::AttendNextPart`] starts each but the first.
        parts: usize,
    },
    /// The best `k` entries of a search so far, in a layout that the back end chooses.
    Best {
        k: usize,
    },
}

/// The type of a [`Tile`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TileType {
    pub(crate) shape: Vec<usize>,
    /// The format of the elements, which is f32 or an integer format.
    pub(crate) format: Format,
}

/// A step of a work item. The variants from `Dot` on are primitives, which each back end has written by hand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    Let(Var, Index),
    /// `for var in (start..end).step_by(step)`.
    Loop {
        var: Var,
        start: Index,
        end: Index,
        step: usize,
        body: Vec<Statement>,
    },
    /// `for var in 0..count`, whose iterations may run at once. Each needs its own copy of the `private` stages.
    Parallel {
        var: Var,
        count: Index,
        private: Vec<StageId>,
        body: Vec<Statement>,
    },
    /// `if left < right`.
    IfLess {
        left: Index,
        right: Index,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    Composite(Composite),
    Define(Tile, TileOp),
    /// Stores a tile, rounded to the window's format.
    Store(Window, Tile),
    Dot(Dot),
    DotEncoded(DotEncoded),
    /// Rounds adjacent f32 to codes and scales, as [`dsc_ir::BlockFloat::round`] does.
    Pack {
        numbers: Address,
        to: Encoded,
    },
    /// Rounds `len` adjacent f32 as [`dsc_ir::Rounding::Int8`] does, for a matmul with weights of the format that `to`
    /// has. The back end chooses their layout within [`dsc_abi::cpu::int8_block_bytes`] for each block.
    RoundToInt8 {
        numbers: Address,
        len: usize,
        to: Address,
    },
    /// Writes one row of a weight as adjacent f32.
    DecodeRow {
        matrix: Encoded,
        row: Index,
        numbers: Address,
    },
    /// Decodes a row of block floats to adjacent f32.
    Unpack {
        from: Encoded,
        numbers: Address,
    },
    /// Writes the indices of the `k` largest of `len` adjacent numbers.
    TopK {
        values: Address,
        len: usize,
        k: usize,
        output: Address,
    },
    /// Sorts `slots` adjacent top-k ids by expert. Writes `groups + 1` starts, then the permutation interleaved with
    /// its inverse.
    Sort {
        choices: Address,
        slots: Index,
        groups: usize,
        output: Address,
    },
    /// Starts a causal softmax for `rows` consecutive positions, each with `[heads, key_width]` queries.
    AttendBegin {
        state: StageId,
        queries: Strided,
        rows: Index,
        position: Index,
        scale: Real,
    },
    /// Adds the keys and values of `count` consecutive positions to a softmax. They are at most a page.
    AttendTile {
        state: StageId,
        keys: Strided,
        values: Strided,
        count: Index,
        position: Index,
    },
    /// Sets the softmax's sums so far aside and starts new ones. All parts are joined at the end.
    AttendNextPart {
        state: StageId,
    },
    /// Ends a softmax, and writes `[heads, value_width]` for each row. A window that is one wider also gets the
    /// logarithm of the denominator.
    AttendEnd {
        state: StageId,
        output: Strided,
    },
    /// Starts a search for the best entries.
    BestBegin {
        state: StageId,
    },
    /// Offers a search the `count` entries from `first` on, which may be none, with their adjacent scores. Entries come
    /// in ascending order. Ties go to the earlier one, and NaN counts as -∞.
    BestOffer {
        state: StageId,
        scores: Address,
        count: Index,
        first: Index,
    },
    /// Ends a search, and writes the indices of the best entries in ascending order, padded with zeros.
    BestEnd {
        state: StageId,
        output: Address,
    },
}

/// How a [`Tile`] is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TileOp {
    /// Loads a window. Real numbers are widened to f32.
    Load(Window),
    /// One number in every element. If the tile is stored as integers, it is a whole number.
    Splat(Real),
    Map(Map, Vec<Tile>),
    Reduce(Reduction, usize, Tile),
}

/// A dot with plain weights: `output[row, c] = Σ input[row, d] · weights[c, d]`. The weights are adjacent in memory
/// along one of their axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Dot {
    /// The `[depth]` adjacent inputs of each row. They are f32, or may be bf16 if the weights are too.
    pub(crate) input: Strided,
    /// The weights, as `[columns, depth]`.
    pub(crate) weights: Window,
    /// The `[columns]` adjacent results of each row, in f32.
    pub(crate) output: Strided,
    pub(crate) rows: Index,
}

/// Evenly spaced windows, one for each row. The number of rows is known only at run time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Strided {
    pub(crate) first: Window,
    /// The distance between the windows of consecutive rows, in numbers.
    pub(crate) row_stride: usize,
}

impl Strided {
    pub(crate) fn row(&self, row: Index) -> Window {
        self.first.shifted(row * self.row_stride)
    }

    pub(crate) fn map(&self, change: impl FnOnce(&Window) -> Window) -> Self {
        Self { first: change(&self.first), row_stride: self.row_stride }
    }
}
