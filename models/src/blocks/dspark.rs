//! DSpark: a few stages that draft a whole block of tokens in one pass, and a Markov head that ties each guess to the
//! one before it.
//!
//! A stage is a layer with hyper-connections whose attention has only a sliding window. The main model fills that
//! window with its *context*, a projection of some of its layers' streams. A drafted block's own rows follow in the
//! same ring, where the main model later overwrites them. So every slot of the block sees the `window + block`
//! positions that end with the block's last slot.

use dsc_ir::{BlockFloat, Format, Map, Mask, NativeDrafter, Operand, Program, Reduction, Retention, Tensor, TokenDim};

use super::handover::Handover;
use super::{DeepseekMoe, HyperConfig, PreSource, Router, Scope, Streams, Sublayer, WindowAttention, WindowConfig};
use super::{project_to_logits, rms, rms_norm};
use crate::builder::{Angles, ModelBuilder};
use crate::drafter::{Drafter, Dspark};

/// The options with which a family builds DSpark.
pub(crate) struct DsparkStages<'c> {
    pub(crate) sizes: &'c Dspark,
    pub(crate) streams: &'c HyperConfig,
    pub(crate) pre_source: PreSource,
    pub(crate) attention: &'c WindowConfig,
    /// The encoding of the window's rows, unless the numerics ask for f32.
    pub(crate) window_rows: Option<BlockFloat>,
    /// Whether each head's query is normed.
    pub(crate) norms_queries: bool,
    /// The experts of a stage.
    pub(crate) moe: DeepseekMoe,
    /// The names of the Markov head's embedding and of its projection.
    pub(crate) markov: [&'static str; 2],
}

impl Dspark {
    /// The MoE of a stage: that of the `main` model, with the drafter's own counts of experts.
    pub(crate) fn moe(&self, main: &DeepseekMoe) -> DeepseekMoe {
        let [experts, chosen] = self.experts;
        DeepseekMoe { router: Router { experts, chosen, ..main.router.clone() }, ..main.clone() }
    }
}

impl<'c> DsparkStages<'c> {
    /// Ends a model with these `logits`, and adds the drafter. `targets` are the streams that make the context, and
    /// `angles` are those of the main model's windows.
    pub(crate) fn build(
        &self,
        mut builder: ModelBuilder<'c>,
        logits: Operand,
        targets: &[Operand],
        angles: Angles,
    ) -> Program {
        self.write_context(&mut builder, targets, angles);
        builder.end_entry(logits);

        let (model, last) = (builder.architecture, format!("mtp.{}.", self.sizes.stages - 1));
        let mut streams = Streams::embed(builder, self.streams, self.pre_source);
        let angles = streams.builder.angles(&self.attention.window_rope);
        (0..self.sizes.stages).for_each(|stage| self.stage(&mut streams, stage, angles));
        let y = streams.collapsed(&last);
        let mut builder = streams.builder;
        let [logits] = builder.call("head", |scope| {
            let y = scope.block().import(y).restrict(TokenDim::Outputs);
            [project_to_logits(scope, model, rms_norm(&scope.at(&format!("{last}norm")), y, model.norm_eps))]
        });
        // The head is the largest matrix, so it is read once for the whole block.
        let of_block = |name| Handover { name, positions: Some(self.sizes.block) };
        let [slots, slot_logits, confidence] = ["slots", "slot_logits", NativeDrafter::CONFIDENCE].map(of_block);
        builder.call("slots", |scope| [slots.write(scope.block().import(y))]);
        builder.call("slots", |scope| [slot_logits.write(scope.block().import(logits))]);
        builder.end_entry(logits);

        let [embedding, projection] = self.markov.map(|name| format!("{last}markov_head.{name}"));
        let [e] = builder.call("markov_embed", |scope| {
            let table = scope.at(&embedding).precise().table([model.vocab, self.sizes.markov_rank]);
            [table.gather(scope.block().tokens()).map(Map::Round(Format::F32))]
        });
        builder.call("confidence", |scope| {
            let both = slots.read(scope.block(), &[model.hidden]).concat(0, scope.block().import(e));
            let weights = scope.at(&format!("{last}confidence_head.proj")).matrix([1, both.width()]);
            [confidence.write((both * weights.reshape(&[both.width()])).reduce(Reduction::Sum, 0))]
        });
        let [logits] = builder.call("markov", |scope| {
            let bias = scope.at(&projection).precise().linear(scope.block().import(e), model.vocab);
            [(slot_logits.read(scope.block(), &[model.vocab]) + bias).restrict(TokenDim::Outputs)]
        });
        builder.finish_drafter(Drafter::Dspark(self.sizes.clone()).kind(), logits)
    }

    fn write_context(&self, builder: &mut ModelBuilder, targets: &[Operand], angles: Angles) {
        let model = builder.architecture;
        // Each mean is a block of its own, so that a layer's streams need not be kept until the last layer.
        let mean = |&x: &Operand| {
            builder.call("stream_mean", |scope| {
                [scope.block().import(x).reduce(Reduction::Sum, 0) / self.streams.streams as f32]
            })[0]
        };
        let means: Vec<Operand> = targets.iter().map(mean).collect();
        let [projected] = builder.call("context", |scope| {
            let all = means.iter().map(|&mean| scope.block().import(mean)).reduce(|all, mean| all.concat(0, mean));
            [scope.encoded("mtp.0.main_proj").linear(all.expect("there is a target layer"), model.hidden)]
        });
        for stage in 0..self.sizes.stages {
            builder.call("context_row", |scope| {
                let context = rms_norm(&scope.at("mtp.0.main_norm"), scope.block().import(projected), model.norm_eps);
                let (rotation, scope) = (angles.import(scope), &scope.at(&format!("mtp.{stage}.attn")));
                let attention = WindowAttention { scope, config: self.attention, eps: model.norm_eps, rotation };
                [self.window(scope, stage, attention.row(context))]
            });
        }
    }

    fn stage(&self, streams: &mut Streams, stage: usize, angles: Angles) {
        let (model, name, config) = (streams.builder.architecture, format!("mtp.{stage}"), self.attention);
        streams.sublayer(&name, Sublayer::Attention, |builder, h| {
            let [y] = builder.call("block_attention", |scope| {
                let (h, rotation, scope) = (scope.block().import(h), angles.import(scope), &scope.at(&name).at("attn"));
                let attention = WindowAttention { scope, config, eps: model.norm_eps, rotation };
                let latent = scope.encoded("wq_a").linear(h, config.q_rank);
                let queries = attention.queries("wq_b", latent, [config.heads, config.head_dim]);
                let queries = if self.norms_queries { rms(queries, model.norm_eps) } else { queries };
                [attention.attend_with(h, queries, |row| self.window(scope, stage, row), &[], Mask::Block)]
            });
            y
        });
        streams.sublayer(&name, Sublayer::FeedForward, |builder, h| {
            let [y] = builder.call("moe", |scope| {
                [self.moe.apply(&scope.at(&name).at("ffn"), scope.block().import(h), model.layout.stacked_experts)]
            });
            y
        });
    }

    /// Writes this step's `rows` to the sliding-window cache of a stage, and returns the cache.
    fn window<'b>(&self, scope: &Scope<'_, 'b>, stage: usize, rows: Tensor<'b>) -> Tensor<'b> {
        let keep = Retention::Last(self.attention.window + self.sizes.block);
        let format = scope.cache_format(self.window_rows);
        scope.block().named_cache(&format!("window.{stage}"), keep, format, rows.width()).write(rows.broadcast(0, 1))
    }
}
