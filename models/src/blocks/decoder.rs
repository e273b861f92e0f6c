//! The pre-norm transformer decoder: embed, add one sublayer after another, then normalise and project to logits.
//!
//! Each sublayer is one block, cut after its residual update. The sum then ends the kernel of the last projection, and
//! the norm opens the kernel of the next. Tensors have the names that transformers gives them.

use dsc_ir::{Format, Map, Operand, Program, Tensor, TokenDim};

use super::{Rotation, Scope, embedding_table, project_to_logits, rms_norm};
use crate::builder::{Angles, ModelBuilder};
use crate::gguf::GgufLayout;
use crate::keys::Rope;

/// A pre-norm decoder under construction, to which sublayers are added one by one.
pub(crate) struct Decoder<'a> {
    pub(crate) builder: ModelBuilder<'a>,
    pub(crate) multipliers: Multipliers,
    angles: Angles,
    /// The residual stream so far.
    x: Operand,
}

/// Constant factors, as models that are trained with muP have them. A factor of 1 adds no operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    pub embedding: f64,
    /// The factor on each sublayer's output, before that is added to the residual stream.
    pub residual: f64,
    pub logits: f64,
}

impl Multipliers {
    pub(crate) const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0 };
}

impl<'a> Decoder<'a> {
    /// Starts the model with the tokens' embeddings, and RoPE's angles at their positions.
    pub(crate) fn embed(mut builder: ModelBuilder<'a>, rope: &Rope, multipliers: Multipliers) -> Self {
        let model = builder.architecture;
        let [x, cos, sin] = builder.call_giving("embed", ["embed", "cos", "sin"], |scope| {
            let table = embedding_table(scope, model);
            let Rotation { cos, sin } = match scope.gguf() {
                Some(GgufLayout { has_rope_factors: true, .. }) => {
                    Rotation::slowed(rope, scope.tensor_in(Format::F32, "rope_freqs.weight", &[rope.frequencies.len()]))
                }
                _ => Rotation::new(scope.block(), rope),
            };
            let x = table.gather(scope.block().tokens()).map(Map::Round(Format::F32));
            [scaled(x, multipliers.embedding), cos, sin]
        });
        Self { builder, multipliers, angles: Angles([cos, sin]), x }
    }

    /// Adds `x + attention(norm(x))`. `attention` is given the scope of the layer's `self_attn`.
    pub(crate) fn attention(
        &mut self,
        layer: usize,
        attention: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>, Rotation<'b>) -> Tensor<'b>,
    ) {
        let angles = self.angles;
        self.sublayer(layer, "attention", "input_layernorm", |scope, h| {
            attention(&scope.at("self_attn"), h, angles.import(scope))
        });
    }

    /// Ends the layer with `x + feed_forward(norm(x))`, as a block called `name`. The scope is that of the whole layer.
    pub(crate) fn feed_forward(
        &mut self,
        layer: usize,
        name: &str,
        feed_forward: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        self.sublayer(layer, name, "post_attention_layernorm", feed_forward);
        self.builder.end_layer(self.x);
    }

    /// Replaces the residual stream by what `body` makes of it, as a block called `name`.
    pub(crate) fn transform(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        self.x = self.tap(name, body);
    }

    /// Adds a block called `name` that reads the residual stream, and gives its result.
    pub(crate) fn tap(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Operand {
        self.builder.call(name, |scope| [body(scope, scope.block().import(self.x))])[0]
    }

    /// Applies the final norm, whose name is `norm`, and the output head.
    pub(crate) fn logits(&mut self, norm: &str) -> Operand {
        let (model, factor) = (self.builder.architecture, self.multipliers.logits);
        self.tap("head", |scope, x| {
            let h = rms_norm(&scope.at(norm), x.restrict(TokenDim::Outputs), model.norm_eps);
            scaled(project_to_logits(scope, model, h), factor)
        })
    }

    /// Ends the model with the final norm and the output head.
    pub(crate) fn head(mut self) -> Program {
        let logits = self.logits("model.norm");
        self.builder.finish(logits)
    }

    fn sublayer(
        &mut self,
        layer: usize,
        name: &str,
        norm: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        let eps = self.builder.architecture.norm_eps;
        [self.x] = self.builder.call(name, |scope| {
            let (scope, x) = (scope.at(&format!("model.layers.{layer}")), scope.block().import(self.x));
            [x + scaled(body(&scope, rms_norm(&scope.at(norm), x, eps)), self.multipliers.residual)]
        });
    }
}

fn scaled(x: Tensor<'_>, factor: f64) -> Tensor<'_> {
    if factor == 1.0 { x } else { x * factor as f32 }
}
