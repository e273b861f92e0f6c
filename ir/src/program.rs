//! Programs: one step of a whole model, as calls to its kinds of block.

use crate::{Function, Layout, Real, Type, entity};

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

/// One step of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub globals: Vec<Global>,
    /// No two are equal, so depth adds calls and no blocks.
    pub blocks: Vec<Function>,
    pub calls: Vec<Call>,
    /// The logits.
    pub output: Operand,
    /// The residual state after each layer, for those who look into a step.
    pub layers: Vec<Operand>,
    pub layout: Layout,
}

/// Something that outlives a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    /// As one rank holds it.
    pub ty: Type,
    pub source: Source,
    /// The axis of its type along which the ranks of a group have equal, consecutive parts of the source.
    pub cut: Option<usize>,
}

/// Where a global's numbers come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Weight(Named),
    /// A weight for each matrix of a stack.
    Stack(Vec<Named>),
    /// The tensor of this name, which whoever loads the model works out, as no checkpoint holds it.
    Supplied(String),
    Constant(Vec<Real>),
    Integers(Vec<i64>),
    /// Earlier steps.
    Cache,
}

/// The tensors of a checkpoint that hold one weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Named {
    pub name: String,
    /// For a packed weight.
    pub scales: Option<String>,
}

impl<T: Into<String>> From<T> for Named {
    fn from(name: T) -> Self {
        Self { name: name.into(), scales: None }
    }
}

impl Global {
    /// The weights that it reads from a checkpoint, and the shape of a rank's part of each.
    pub fn weights(&self) -> (&[Named], &[usize]) {
        match &self.source {
            Source::Weight(named) => (std::slice::from_ref(named), &self.ty.shape),
            Source::Stack(named) => (named, &self.ty.shape[1..]),
            Source::Supplied(_) | Source::Constant(_) | Source::Integers(_) | Source::Cache => (&[], &[]),
        }
    }
}

/// A use of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub block: BlockId,
    pub operands: Vec<Operand>,
}

/// What a call can be given.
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
    /// The type of `operand`, if there is such a thing.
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
