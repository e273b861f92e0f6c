//! Fused kernels: a piece of tensor IR, with where each value is computed and how the work is cut up.

use std::num::NonZeroUsize;

use dsc_ir::{Function, Op, Rows, Value, entity};
use serde::{Deserialize, Serialize};

entity!(
    /// A fused kernel.
    KernelId,
    "k"
);

/// What one pass over the rows computes.
///
/// A **row kernel** computes all its results one row at a time. A **tiled kernel** has one result, and at least one
/// anchor: a contraction, an attention or a selection. Its work items are tiles of blocks of rows. What leads up to an
/// anchor is its prologue, and what follows is its epilogue.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// Its parameters are read from memory and its results are written there.
    pub body: Function,
    /// For each value of the body.
    pub places: Vec<Place>,
    pub rows: Rows,
    pub blocks: Blocks,
    pub schedule: Schedule,
}

/// Where in a kernel a value is at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// All of it is addressable.
    Memory,
    /// One whole row at a time, in a row kernel.
    Row,
    /// One whole row at a time, in a tiled kernel.
    Whole,
    /// The current tile's part of this axis, before any anchor.
    Operand(usize),
    /// The current tile's part of this axis, from the anchors on.
    Tile(usize),
}

impl Place {
    /// The axis along which only a part is at hand.
    pub fn axis(self) -> Option<usize> {
        match self {
            Self::Memory | Self::Row | Self::Whole => None,
            Self::Operand(axis) | Self::Tile(axis) => Some(axis),
        }
    }
}

/// Where the rows may be cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks {
    Anywhere,
    /// No block holds rows of two sequences.
    Sequences,
    /// No block holds rows of two groups of this sort.
    Groups(Value),
}

/// How a kernel's work is cut up and shared out. It is what tuning sweeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Schedule {
    pub rows_per_block: usize,
    /// Every tiled axis is cut into this many equal units: a head where the kernel works on heads, else a column.
    pub units: usize,
    /// The last tile may have fewer.
    pub units_per_tile: usize,
    /// How many bytes ahead a product asks for its weights.
    pub prefetch: usize,
    /// The most threads of a CPU that take part, if not all.
    pub threads: Option<NonZeroUsize>,
}

impl Schedule {
    /// The work items of one block of rows.
    pub fn tiles(self) -> usize {
        self.units.div_ceil(self.units_per_tile)
    }
}

/// What the cost model expects of a kernel in its plan's typical step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Each weight that is read counts once.
    pub weight_bytes: f64,
    /// With weights.
    pub multiply_adds: f64,
    /// Each entry that a sequence's rows see counts once.
    pub cache_bytes: f64,
    /// With entries of caches.
    pub cache_multiply_adds: f64,
    /// If it had the device to itself and enough work items to fill it.
    pub seconds: f64,
    /// How long one work item takes.
    pub item_seconds: f64,
}

/// Whether `op` can be the anchor of a tiled kernel.
pub fn is_anchor(op: &Op) -> bool {
    match op {
        Op::Contract | Op::ContractChosen | Op::ContractGroups => true,
        Op::Attend(_) | Op::AttendSets(_) | Op::Select(_) => true,
        Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_) => false,
        Op::Map(_) | Op::Quantize(_) | Op::Repeat(_) | Op::Reduce(..) | Op::View(_) | Op::Concat(_) => false,
        Op::TopK(_) | Op::Take | Op::Gather | Op::Sort(_) | Op::Dispatch | Op::Collect => false,
        Op::Restrict(_) | Op::Merge | Op::Write | Op::Recall(_) | Op::Exchange(_) => false,
    }
}
