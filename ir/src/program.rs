//! Programs: one step of a whole model, as calls to its kinds of block.

use crate::{Function, Real, Type, entity};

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
}

/// Something that outlives a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    pub ty: Type,
    pub source: Source,
}

/// Where a global's numbers come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The checkpoint's tensor of this name.
    Weight(String),
    /// The checkpoint's tensor for each matrix of a stack.
    Stack(Vec<String>),
    Constant(Vec<Real>),
    /// Earlier steps.
    Cache,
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
