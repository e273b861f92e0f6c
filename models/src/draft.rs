//! A model that is being described, block by block.

use dsc_ir::{Format, Operand, Program, ProgramBuilder, Tensor};

use crate::blocks::{Found, Numerics, Rotation, Scope, Stored};
use crate::config::{Architecture, Family, Rope, StoredType};

/// A program's builder, with what every block needs to know of the model and its checkpoint.
pub(crate) struct Draft<'a> {
    pub(crate) architecture: &'a Architecture,
    numerics: Numerics,
    stored: Stored<'a>,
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
        found: &'a dyn Fn(&str) -> Option<Found>,
    ) -> Self {
        let plain = match architecture.stored {
            StoredType::Bf16 => Format::Bf16,
            StoredType::F16 => Format::F16,
            StoredType::F32 => Format::F32,
        };
        let scales = match architecture.family {
            Family::Llama(_) | Family::Latent(_) => "weight_scale_inv",
            Family::DeepseekV4(_) | Family::DeepseekV41(_) => "scale",
        };
        let stored = Stored { plain, quantization: architecture.quantization, scales, found };
        Self { architecture, numerics, stored, builder: ProgramBuilder::default() }
    }

    /// Adds a call of the block that `body` describes, given the whole checkpoint.
    pub(crate) fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        self.builder.call(name, |block| body(&Scope::new(block, self.numerics, self.stored)))
    }

    pub(crate) fn angles(&mut self, rope: &Rope) -> Angles {
        Angles(self.call("angles", |scope| {
            let Rotation { cos, sin } = Rotation::new(scope.block(), rope);
            [cos, sin]
        }))
    }

    pub(crate) fn end_layer(&mut self, state: Operand) {
        self.builder.end_layer(state);
    }

    pub(crate) fn finish(self, logits: Operand) -> Program {
        self.builder.finish(logits)
    }
}
