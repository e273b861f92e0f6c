//! Builds a model's program, block by block, and gives each block the checkpoint's weights by name.

mod rope;
mod scope;
mod stored;

use dsc_ir::{Format, NativeDrafter, Operand, Program, ProgramBuilder, Tensor, VisionTower};

use crate::architecture::{Architecture, StoredType};
use crate::keys::Rope;
pub(crate) use rope::Rotation;
pub use scope::{Formats, Scope};
pub use stored::{Stored, StoredAs};

/// A program builder that also holds what every block needs to know of the model and its checkpoint.
pub(crate) struct ModelBuilder<'a> {
    pub(crate) architecture: &'a Architecture,
    formats: Formats,
    stored: Stored<'a>,
    program: ProgramBuilder,
}

/// RoPE's cosines and sines, which are computed once and serve many layers.
#[derive(Clone, Copy)]
pub(crate) struct Angles(pub(crate) [Operand; 2]);

impl Angles {
    pub(crate) fn import<'b>(self, scope: &Scope<'_, 'b>) -> Rotation<'b> {
        let [cos, sin] = self.0.map(|operand| scope.block().import(operand));
        Rotation { cos, sin }
    }
}

impl<'a> ModelBuilder<'a> {
    pub(crate) fn new(
        architecture: &'a Architecture,
        formats: Formats,
        found: &'a dyn Fn(&str) -> Option<StoredAs>,
    ) -> Self {
        let plain = match architecture.stored {
            StoredType::Bf16 => Format::Bf16,
            StoredType::F16 => Format::F16,
            StoredType::F32 => Format::F32,
        };
        let scales = architecture.convention.scales;
        let gguf = architecture.layout.gguf.map(|layout| (layout, architecture.dialect));
        let stored = Stored { plain, quantization: architecture.quantization, scales, gguf, found };
        Self { architecture, formats, stored, program: ProgramBuilder::default() }
    }

    /// Gives a function that resumes a finished program with a new builder for the same model.
    pub(crate) fn successor(&self) -> impl FnOnce(Program) -> Self + use<'a> {
        let &Self { architecture, formats, stored, .. } = self;
        move |program| Self { architecture, formats, stored, program: ProgramBuilder::after(program) }
    }

    /// Adds a call of the block that `body` describes. The scope that it is given covers the whole checkpoint.
    pub(crate) fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        self.program.call(name, |block| body(&Scope::new(block, self.formats, self.stored)))
    }

    /// Adds a call whose several results have these `names`.
    pub(crate) fn call_giving<const N: usize>(
        &mut self,
        name: &str,
        names: [&str; N],
        body: impl for<'b> FnOnce(&Scope<'_, 'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        self.program.name_results(name, &names);
        self.call(name, body)
    }

    pub(crate) fn angles(&mut self, rope: &Rope) -> Angles {
        Angles(self.call_giving("angles", ["cos", "sin"], |scope| {
            let Rotation { cos, sin } = Rotation::new(scope.block(), rope);
            [cos, sin]
        }))
    }

    /// Marks `state` as the residual stream after the next layer.
    pub(crate) fn end_layer(&mut self, state: Operand) {
        self.program.end_layer(state);
    }

    /// The residual stream after each layer so far.
    pub(crate) fn layers(&self) -> &[Operand] {
        self.program.layers()
    }

    /// Ends an entry point with its `logits`. Further calls belong to the next.
    pub(crate) fn end_entry(&mut self, logits: Operand) {
        self.program.end_entry(logits);
    }

    pub(crate) fn finish_drafter(self, kind: NativeDrafter, logits: Operand) -> Program {
        self.program.finish_drafter(kind, logits)
    }

    pub(crate) fn finish_vision(self, tower: VisionTower, embeddings: Operand) -> Program {
        self.program.finish_vision(tower, embeddings)
    }

    pub(crate) fn finish(self, logits: Operand) -> Program {
        self.program.finish(logits)
    }
}
