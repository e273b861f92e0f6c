//! Programs: one step of a whole model, as calls to its kinds of block.

use std::collections::BTreeMap;

use crate::{Function, Input, NativeDrafter, ParallelConfig, Real, Type, VisionTower, WeightRef, entity};

/// The name of the supplied i32 that tells a rank its number.
pub const RANK: &str = "rank";

entity!(
    /// A kind of block.
    BlockId,
    "@"
);
entity!(
    /// A weight, a constant or a cache.
    GlobalId,
    "$"
);

/// One step of a model, and of its drafter and its vision tower if it has those.
///
/// A program with no `output` is a bare **block**: its inputs are tensors, and it gives no logits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    pub globals: Vec<Global>,
    /// The function for each kind of block. No two are equal, so more layers add calls and no blocks.
    pub blocks: Vec<Function>,
    /// The calls of all [entry points](Self::entries), one entry point after another.
    pub calls: Vec<Call>,
    /// The main model's logits.
    pub output: Option<Operand>,
    /// The residual stream after each layer, for the tools that look into a step.
    pub layers: Vec<Operand>,
    pub layout: ParallelConfig,
    pub drafter: Option<Drafter>,
    pub vision: Option<Vision>,
    /// Names for the results of some blocks, keyed by a block's name and its number of results. Only the names in
    /// generated code depend on them.
    pub result_names: BTreeMap<(String, usize), Vec<String>>,
}

/// The part of a program that drafts tokens for speculative decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drafter {
    /// How the entry points are to be run.
    pub kind: NativeDrafter,
    /// The drafter's [entry points](NativeDrafter::entries), which follow the main one.
    pub entries: Vec<EntryPoint>,
}

/// The part of a program that turns images into embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vision {
    pub tower: VisionTower,
    pub entry: EntryPoint,
}

/// An entry point after the main one. Its calls run from `first_call` to the first call of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub first_call: usize,
    /// The logits, or a vision tower's embeddings.
    pub output: Operand,
}

/// A tensor that no call computes: a weight, a constant, a KV cache or an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    /// The type of the part that one rank holds.
    pub ty: Type,
    pub source: Source,
    /// The axis of `ty` along which tensor parallelism cuts the global, if any. The ranks of a replica hold equal,
    /// consecutive parts.
    pub cut: Option<usize>,
}

/// Where a global's numbers come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Weight(WeightRef),
    /// A weight of which a step reads a few scattered rows, and which may be larger than any device's memory.
    SparseTable(WeightRef),
    /// A weight for each matrix of a stack.
    Stack(Vec<WeightRef>),
    /// A tensor of this name that no checkpoint holds, so whoever loads the model has to compute it.
    Supplied(String),
    Constant(Vec<Real>),
    Integers(Vec<i64>),
    /// A KV cache, which earlier steps have written. One that several entry points use has a name.
    Cache(Option<String>),
    /// An activation that each step is given.
    Input(Input),
    /// An input of a bare block. Whoever loads the block supplies its rows for the longest step, under this name.
    Activation(String),
}

impl Global {
    /// The weights that the global reads from a checkpoint, and the shape of a rank's part of each.
    pub fn weights(&self) -> (&[WeightRef], &[usize]) {
        match &self.source {
            Source::Weight(named) | Source::SparseTable(named) => (std::slice::from_ref(named), &self.ty.shape),
            Source::Stack(named) => (named, &self.ty.shape[1..]),
            Source::Supplied(_) | Source::Constant(_) | Source::Integers(_) | Source::Cache(_) => (&[], &[]),
            Source::Input(_) | Source::Activation(_) => (&[], &[]),
        }
    }

    /// The axis of each of its weights along which ranks cut it. A stack's leading axis, which counts its matrices, is
    /// left out.
    pub fn weight_cut(&self) -> Option<usize> {
        let rank = self.weights().1.len();
        self.cut.filter(|_| rank > 0).map(|axis| axis + rank - self.ty.shape.len())
    }

    /// The shape that each of its weights has before it is cut among the ranks of a replica.
    pub fn uncut_shape(&self, layout: ParallelConfig) -> Vec<usize> {
        let mut shape = self.weights().1.to_vec();
        if let Some(axis) = self.weight_cut() {
            shape[axis] = shape[axis].saturating_mul(layout.tp);
        }
        shape
    }
}

/// A use of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub block: BlockId,
    pub operands: Vec<Operand>,
}

/// An argument of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operand {
    Global(GlobalId),
    /// A result of an earlier call.
    Result {
        call: usize,
        index: usize,
    },
}

impl Program {
    /// Whether the program is a bare block rather than a model.
    pub fn is_block(&self) -> bool {
        self.output.is_none()
    }

    /// Names the results of every block that is called `block` and has as many results as there are `names`.
    pub fn name_results(&mut self, block: &str, names: &[&str]) {
        self.result_names.insert((block.to_owned(), names.len()), names.iter().map(ToString::to_string).collect());
    }

    /// The names of the results of `block`, if they have any.
    pub fn names_of_results(&self, block: &Function) -> Option<&[String]> {
        self.result_names.get(&(block.name.clone(), block.results.len())).map(Vec::as_slice)
    }

    /// The type of `operand`, or `None` if the program has no such operand.
    pub fn type_of(&self, operand: Operand) -> Option<&Type> {
        match operand {
            Operand::Global(id) => self.globals.get(id.0).map(|global| &global.ty),
            Operand::Result { call, index } => {
                let block = self.blocks.get(self.calls.get(call)?.block.0)?;
                block.results.get(index).map(|&value| &block[value].ty)
            }
        }
    }
}
