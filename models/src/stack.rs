//! The pre-norm residual stack: embed, add one sublayer after another, then normalise and project to logits.
//!
//! Each sublayer is one block, cut after its residual update. The sum then ends the kernel of the last projection, and
//! the norm opens the kernel of the next.

use dsc_ir::{Format, Map, Operand, Program, Space, Tensor};

use crate::blocks::{Rotation, Scope, embedding, project_to_logits, rms_norm};
use crate::config::{Architecture, Rope};
use crate::draft::{Angles, Draft};

const EMBEDDING: &str = "model.embed_tokens";

/// A model that is built up to some layer.
pub(crate) struct Stack<'a> {
    pub(crate) draft: Draft<'a>,
}

/// The residual stream at some depth.
pub(crate) struct Stream(Operand);

impl Stack<'_> {
    pub(crate) fn layers(&self) -> std::ops::Range<usize> {
        0..self.draft.architecture.layers
    }

    pub(crate) fn embed(&mut self, rope: &Rope) -> (Stream, Angles) {
        let Architecture { vocab, hidden, tied_head, .. } = *self.draft.architecture;
        let [x, cos, sin] = self.draft.call("embed", |scope| {
            let table = embedding(scope, EMBEDDING, tied_head).table([vocab, hidden]);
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
        angles: Angles,
        attention: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>, Rotation<'b>) -> Tensor<'b>,
    ) -> Stream {
        self.sublayer(x, layer, "attention", "input_layernorm", |scope, h| {
            attention(&scope.at("self_attn"), h, angles.import(scope))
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
        let x = self.sublayer(x, layer, name, "post_attention_layernorm", |scope, h| feed_forward(&scope.at("mlp"), h));
        self.draft.end_layer(x.0);
        x
    }

    pub(crate) fn head(mut self, Stream(x): Stream) -> Program {
        let Architecture { vocab, norm_eps, tied_head, .. } = *self.draft.architecture;
        let [logits] = self.draft.call("head", |scope| {
            let h = rms_norm(&scope.at("model.norm"), scope.block().import(x).restrict(Space::Wanted), norm_eps);
            [project_to_logits(scope, if tied_head { EMBEDDING } else { "lm_head" }, tied_head, h, vocab)]
        });
        self.draft.finish(logits)
    }

    fn sublayer(
        &mut self,
        Stream(x): Stream,
        layer: usize,
        name: &str,
        norm: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Stream {
        let eps = self.draft.architecture.norm_eps;
        let [x] = self.draft.call(name, |scope| {
            let (scope, x) = (scope.at(&format!("model.layers.{layer}")), scope.block().import(x));
            [x + body(&scope, rms_norm(&scope.at(norm), x, eps))]
        });
        Stream(x)
    }
}
