//! The tensors that a model's entry points hand to each other.

use dsc_ir::{Block, Format, NativeDrafter, Retention, Tensor};

/// A named cache in which one entry point leaves a tensor for each position, and another finds it.
#[derive(Clone, Copy)]
pub(crate) struct Handover {
    pub(crate) name: &'static str,
    /// See [`Retention::Handover`].
    pub(crate) positions: Option<usize>,
}

/// The main model's state at every position, for MTP.
pub(crate) const STATE: Handover = Handover { name: NativeDrafter::STATE, positions: None };
/// MTP's own state at its one output.
pub(crate) const NEXT_STATE: Handover = Handover { name: NativeDrafter::NEXT_STATE, positions: Some(1) };

impl Handover {
    /// Writes each row of `x` at its position, and returns the cache.
    pub(crate) fn write(self, x: Tensor<'_>) -> Tensor<'_> {
        let len = x.ty().elements();
        self.cache(x.block(), len).write(x.reshape(&[1, len]))
    }

    /// The tensor of this `shape` that was left at each token's position.
    pub(crate) fn read<'b>(self, block: &'b Block<'b>, shape: &[usize]) -> Tensor<'b> {
        self.cache(block, shape.iter().product()).recall().reshape(shape)
    }

    fn cache<'b>(self, block: &'b Block<'b>, len: usize) -> Tensor<'b> {
        block.named_cache(self.name, Retention::Handover(self.positions), Format::F32, len)
    }
}
