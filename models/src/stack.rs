//! The pre-norm residual stack: embed, add one sublayer after another, then normalise and project to logits.
//!
//! Each sublayer is one block, cut after its residual update. The sum then ends the kernel of the last projection, and
//! the norm opens the kernel of the next.

use dsc_ir::{Format, Map, Operand, Program, ProgramBuilder, Space, Tensor};

use crate::blocks::{Numerics, Rotation, Scope, rms_norm};
use crate::config::{Architecture, Rope, StoredType};

const EMBEDDING: &str = "model.embed_tokens";

/// A model that is built up to some layer.
pub(crate) struct Stack<'a> {
    architecture: &'a Architecture,
    numerics: Numerics,
    format_of: &'a dyn Fn(&str) -> Option<Format>,
    builder: ProgramBuilder,
}

/// The residual stream at some depth.
pub(crate) struct Stream(Operand);

/// A [`Rotation`] that is computed once and serves every layer.
#[derive(Clone, Copy)]
pub(crate) struct Angles([Operand; 2]);

impl<'a> Stack<'a> {
    pub(crate) fn new(
        architecture: &'a Architecture,
        numerics: Numerics,
        format_of: &'a dyn Fn(&str) -> Option<Format>,
    ) -> Self {
        Self { architecture, numerics, format_of, builder: ProgramBuilder::default() }
    }

    pub(crate) fn layers(&self) -> std::ops::Range<usize> {
        0..self.architecture.layers
    }

    pub(crate) fn embed(&mut self, rope: &Rope) -> (Stream, Angles) {
        let Architecture { vocab, hidden, .. } = *self.architecture;
        let [x, cos, sin] = self.call("embed", |scope| {
            let table = scope.at(EMBEDDING).tensor("weight", &[vocab, hidden]);
            let Rotation { cos, sin } = Rotation::new(scope.block(), rope);
            [table.gather(scope.block().tokens()).map(Map::Round(Format::F32)), cos, sin]
        });
        (Stream(x), Angles([cos, sin]))
    }

    /// `x + attention(norm(x))`.
    pub(crate) fn attention(
        &mut self,
        x: Stream,
        layer: usize,
        Angles(angles): Angles,
        attention: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>, Rotation<'b>) -> Tensor<'b>,
    ) -> Stream {
        self.sublayer(x, layer, "attention", "input_layernorm", |scope, h| {
            let [cos, sin] = angles.map(|operand| scope.block().import(operand));
            attention(&scope.at("self_attn"), h, Rotation { cos, sin })
        })
    }

    /// `x + feed_forward(norm(x))`, as a block called `name`.
    pub(crate) fn feed_forward(
        &mut self,
        x: Stream,
        layer: usize,
        name: &str,
        feed_forward: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Stream {
        self.sublayer(x, layer, name, "post_attention_layernorm", |scope, h| feed_forward(&scope.at("mlp"), h))
    }

    pub(crate) fn head(mut self, Stream(x): Stream) -> Program {
        let Architecture { vocab, norm_eps, tied_head, .. } = *self.architecture;
        let [logits] = self.call("head", |scope| {
            let h = rms_norm(&scope.at("model.norm"), scope.block().import(x).restrict(Space::Wanted), norm_eps);
            [scope.at(if tied_head { EMBEDDING } else { "lm_head" }).linear(h, vocab)]
        });
        self.builder.finish(logits)
    }

    fn sublayer(
        &mut self,
        Stream(x): Stream,
        layer: usize,
        name: &str,
        norm: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Stream {
        let eps = self.architecture.norm_eps;
        let [x] = self.call(name, |scope| {
            let (scope, x) = (scope.at(&format!("model.layers.{layer}")), scope.block().import(x));
            [x + body(&scope, rms_norm(&scope.at(norm), x, eps))]
        });
        Stream(x)
    }

    fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let configured = match self.architecture.stored {
            StoredType::Bf16 => Format::Bf16,
            StoredType::F16 => Format::F16,
            StoredType::F32 => Format::F32,
        };
        let format_of = |name: &str| (self.format_of)(name).unwrap_or(configured);
        let numerics = self.numerics;
        self.builder.call(name, |block| body(&Scope::new(block, numerics, &format_of)))
    }
}
