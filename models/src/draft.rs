//! A model that is being described, block by block.

use dsc_ir::{Format, Operand, Program, ProgramBuilder, Tensor};

use crate::blocks::{Numerics, Rotation, Scope};
use crate::config::{Architecture, StoredType};

pub(crate) struct Draft<'a> {
    pub(crate) architecture: &'a Architecture,
    numerics: Numerics,
    format_of: &'a dyn Fn(&str) -> Option<Format>,
    builder: ProgramBuilder,
}

/// A [`Rotation`] that is computed once and serves many layers.
#[derive(Clone, Copy)]
pub(crate) struct Angles(pub(crate) [Operand; 2]);

impl Angles {
    pub(crate) fn import<'b>(self, scope: &Scope<'_, 'b>) -> Rotation<'b> {
        let [cos, sin] = self.0.map(|operand| scope.block().import(operand));
        Rotation { cos, sin }
    }
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        architecture: &'a Architecture,
        numerics: Numerics,
        format_of: &'a dyn Fn(&str) -> Option<Format>,
    ) -> Self {
        Self { architecture, numerics, format_of, builder: ProgramBuilder::default() }
    }

    /// Adds a call of the block that `body` describes, given the whole checkpoint.
    pub(crate) fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let configured = match self.architecture.stored {
            StoredType::Bf16 => Format::Bf16,
            StoredType::F16 => Format::F16,
            StoredType::F32 => Format::F32,
        };
        self.builder.call(name, |block| body(&Scope::new(block, self.numerics, configured, self.format_of)))
    }

    pub(crate) fn end_layer(&mut self, state: Operand) {
        self.builder.end_layer(state);
    }

    pub(crate) fn finish(self, logits: Operand) -> Program {
        self.builder.finish(logits)
    }
}
