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
pub(crate) use window::{Address, Axis, Memory, Window, merged_axes};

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
    /// What each of the routine's parameters holds.
    pub params: Vec<Label>,
    pub routine: Routine,
}

/// What a parameter of a kernel holds.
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
    /// How many [`Var`]s it names.
    pub(crate) vars: usize,
    /// Fills the stages that are the same for all tiles of a block. A worker that stays in one block runs it once.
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

    /// How many entries are kept by the search whose `state` this is.
    pub(crate) fn kept_entries(&self, state: StageId) -> usize {
        let Stage::Best { k } = self.stages[state.0] else { unreachable!("not a search") };
        k
    }
}

/// What a parameter points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Param {
    /// This parameter of the fused kernel.
    Input(usize),
    /// The scales of this parameter of the fused kernel, which is an encoded weight.
    Scales(usize),
    /// This result of the fused kernel.
    Output(usize),
    /// The page numbers of all sequences.
    Pages,
    /// An integer for each row of a dimension.
    Table(TokenDim, Field),
}

/// What a stage holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Numbers {
        format: Format,
        count: usize,
    },
    /// The state of an online softmax, laid out as the back end likes.
    Softmax {
        queries: usize,
        key_width: usize,
        value_width: usize,
        products: Products,
        /// One more than the times that [`Statement::AttendNextPart`] may be used on it.
        parts: usize,
    },
    /// The best `k` entries so far, laid out as the back end likes.
    Best {
        k: usize,
    },
}

/// The type of a [`Tile`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TileType {
    pub(crate) shape: Vec<usize>,
    /// F32, or an integer format.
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
    /// `for var in 0..count`, whose turns may run at once. Each turn needs its own copy of the `private` stages.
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
    /// has. The back end lays them out as it likes, in [`dsc_abi::cpu::int8_block_bytes`] for each block.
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
    /// Adds `count` consecutive positions, at most a page.
    AttendTile {
        state: StageId,
        keys: Strided,
        values: Strided,
        count: Index,
        position: Index,
    },
    /// Sets the sums so far aside and starts others, to be joined with them at the end.
    AttendNextPart {
        state: StageId,
    },
    /// Writes `[heads, value_width]` for each row. A window that is one wider gets the logarithm of the denominator
    /// too.
    AttendEnd {
        state: StageId,
        output: Strided,
    },
    /// Starts a search for the best entries.
    BestBegin {
        state: StageId,
    },
    /// Offers the `count` entries from `first` on, which may be none, with their adjacent scores. Entries come in
    /// ascending order. Ties go to the earlier one, and NaN counts as -∞.
    BestOffer {
        state: StageId,
        scores: Address,
        count: Index,
        first: Index,
    },
    /// Writes the best entries in ascending order, and then zeros.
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

/// `output[row, c] = Σ input[row, d] · weights[c, d]`. One axis of the weights has adjacent numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Dot {
    /// Each row's `[depth]` adjacent numbers: in f32, or in bf16 if the weights are too and are adjacent along the
    /// reduction dimension.
    pub(crate) input: Strided,
    /// The weights, as `[columns, depth]`.
    pub(crate) weights: Window,
    /// Each row's `[columns]` adjacent results, in f32.
    pub(crate) output: Strided,
    pub(crate) rows: Index,
}

/// A window for each of a run-time number of rows.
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
