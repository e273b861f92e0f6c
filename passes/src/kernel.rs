//! Fused kernels: a piece of tensor IR, with where each value is computed and how the work is cut up.

use std::num::NonZeroUsize;

use dsc_abi::Side;
use dsc_abi::executable::Blocks;
use dsc_ir::{Class, Function, Op, Rounding, Rows, Type, entity};
use serde::{Deserialize, Serialize};

use crate::Switches;

entity!(
    /// A fused kernel.
    KernelId,
    "k"
);

/// A fused kernel, which makes one pass over its rows.
///
/// A **row kernel** computes all its results one row at a time. A **tiled kernel** has one result, and at least one
/// hero: a matmul, an attention or a selection. Its work items are tiles of blocks of rows. What leads up to a hero is
/// its prologue, and what follows is its epilogue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    /// The name of the kernel in reports and in generated source. It is assigned once the kernel is in a plan.
    pub name: String,
    /// A name for what each parameter of the body holds, and then for each result.
    pub params: Vec<String>,
    /// The name of the kernel's block, after `host_` if a GPU leaves the kernel to its host.
    pub block: String,
    /// The kernel's tensor IR. Its parameters are read from memory and its results are written there. Its own name
    /// serves only the keys of tuning.
    pub body: Function,
    /// The place of each value of the body.
    pub places: Vec<Place>,
    pub rows: Rows,
    #[serde(with = "EveryField")]
    pub schedule: Schedule,
}

impl Kernel {
    /// Prefixes the block's name with `host_` if the kernel runs on a GPU's host, so that reports tell the two apart.
    pub(crate) fn on(self, side: Side) -> Self {
        if side == Side::Host { Self { block: format!("host_{}", self.block), ..self } } else { self }
    }

    /// Where the kernel's rows may be cut into blocks. The argument that holds groups is a parameter of the body.
    pub fn blocks(&self) -> Blocks {
        let mut demands = self.body.insts().filter_map(|(_, inst)| match inst.op {
            Op::Attend(_) => Some(Blocks::Sequences),
            Op::GroupedMatmul => {
                let sort = &self.body[inst.operands[2]];
                let Op::Param(argument, _) = sort.op else { unreachable!("a sort is a kernel of its own") };
                Some(Blocks::Groups { argument, count: sort.ty.shape[1] })
            }
            _ => None,
        });
        demands.next().unwrap_or(Blocks::Rows { fan_out: self.rows.fan_out() })
    }
}

/// The part of a value that is available at some point of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Place {
    /// The whole value is addressable in memory.
    Memory,
    /// One whole row at a time, in a row kernel.
    Row,
    /// One whole row at a time, in a tiled kernel.
    Whole,
    /// The current tile's part of this axis, before any hero.
    Operand(usize),
    /// The current tile's part of this axis, from the heroes on.
    Tile(usize),
}

impl Place {
    /// The axis along which only the tile's part is available, if any.
    pub fn axis(self) -> Option<usize> {
        match self {
            Self::Memory | Self::Row | Self::Whole => None,
            Self::Operand(axis) | Self::Tile(axis) => Some(axis),
        }
    }
}

/// How a kernel's work is cut up and shared out. It is what tuning sweeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Schedule {
    pub rows_per_block: usize,
    /// The number of equal units that every tiled axis is cut into. A unit is a head where the kernel works on heads,
    /// else a column.
    pub units: usize,
    /// The units in one tile. The last tile may have fewer.
    pub units_per_tile: usize,
    /// How many bytes ahead a matmul prefetches its weights.
    pub prefetch: usize,
    /// The most threads of a CPU that take part, if not all.
    pub threads: Option<NonZeroUsize>,
    /// The optimisations for GPUs that are turned off for this kernel.
    #[serde(default, skip_serializing_if = "Switches::is_empty")]
    pub without: Switches,
}

/// A [`Schedule`] as debug information stores it. That encoding has no field names, so it can leave no field out.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Schedule")]
struct EveryField {
    rows_per_block: usize,
    units: usize,
    units_per_tile: usize,
    prefetch: usize,
    threads: Option<NonZeroUsize>,
    without: Switches,
}

impl Schedule {
    /// The number of tiles, and so of work items, in one block of rows.
    pub fn tiles(self) -> usize {
        self.units.div_ceil(self.units_per_tile)
    }
}

/// The cost model's estimate of a kernel's work in its plan's typical step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// The bytes of weights that are read, counting each weight once.
    pub weight_bytes: f64,
    /// The multiply-adds with weights.
    pub multiply_adds: f64,
    /// The bytes of KV caches that are read, counting once each entry that a sequence's rows see.
    pub cache_bytes: f64,
    /// The multiply-adds with entries of KV caches.
    pub cache_multiply_adds: f64,
    /// The kernel's time if it had the device to itself and enough work items to fill it.
    pub seconds: f64,
    /// How long one work item takes.
    pub item_seconds: f64,
}

/// Whether `op` can be the hero of a tiled kernel.
pub fn is_hero(op: &Op) -> bool {
    match op {
        Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul => true,
        Op::Attend(_) | Op::AttendSets(_) | Op::Select(_) => true,
        Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_) => false,
        Op::Map(_) | Op::Quantize(_) | Op::Repeat(_) | Op::Reduce(..) | Op::View(_) | Op::Concat(_) => false,
        Op::TopK(_) | Op::Take | Op::Gather | Op::GatherRows | Op::Sort(_) | Op::Dispatch | Op::Collect => false,
        Op::Restrict(_) | Op::Merge | Op::Write | Op::Recall(_) | Op::Collective(_) => false,
    }
}

/// Whether the result of `op`, of the type `ty`, is so cheap that each user computes it and it gets no buffer.
pub(crate) fn is_free(op: &Op, ty: &Type) -> bool {
    match op {
        Op::Param(..) => false,
        Op::View(_) | Op::Token(_) | Op::Position(_) | Op::Quantize(Rounding::Int8) => true,
        _ => ty.class == Class::Fixed,
    }
}
