//! V4's layers as tensor IR.

use dsc_ir::{Format, Map, Op, Program, Retention, Select, Tensor};

use super::{Compressor, DeepseekV4, EXPERT_TABLE, drafters};
use crate::blocks::{PreSource, Rotation, Scope, Streams, Sublayer, WindowAttention, pooled, recent, rms, rms_norm};
use crate::builder::{Angles, ModelBuilder};
use crate::drafter::Drafter;

/// The options in which one layer differs from another.
pub(super) struct LayerKind {
    pub(super) compressor: Option<Compressor>,
    /// Whether a table gives each token's experts.
    pub(super) is_hashed: bool,
    pub(super) angles: Angles,
}

pub(super) fn build<'a>(builder: ModelBuilder<'a>, config: &'a DeepseekV4) -> Program {
    let (model, sizes) = (builder.architecture, &config.attention);
    let mut streams = Streams::embed(builder, &config.streams, PreSource::Own);
    let angles = [&sizes.window_rope, &sizes.compressed_rope].map(|rope| streams.builder.angles(rope));
    for (number, &compressor) in config.compressors.iter().enumerate() {
        let (is_hashed, angles) = (number < config.hash_layers, angles[usize::from(compressor.is_some())]);
        layer(&mut streams, config, &format!("layers.{number}"), LayerKind { compressor, is_hashed, angles });
    }
    let logits = streams.logits("");
    match &model.drafter {
        None => streams.builder.finish(logits),
        Some(Drafter::Mtp) => drafters::mtp(streams, logits, config),
        Some(Drafter::Dspark(sizes)) => drafters::dspark(streams, logits, config, sizes, angles[0]),
    }
}

/// Adds the layer whose tensors are under `name`.
pub(super) fn layer(streams: &mut Streams, config: &DeepseekV4, name: &str, kind: LayerKind) {
    let model = streams.builder.architecture;
    streams.sublayer(name, Sublayer::Attention, |builder, h| {
        let [y] = builder.call("attention", |scope| {
            let scope = &scope.at(name).at("attn");
            let rotation = kind.angles.import(scope);
            let window = WindowAttention { scope, config: &config.attention, eps: model.norm_eps, rotation };
            [attention(&window, kind.compressor, scope.block().import(h))]
        });
        y
    });
    streams.sublayer(name, Sublayer::FeedForward, |builder, h| {
        let [y] = builder.call("moe", |scope| {
            let (scope, h) = (scope.at(name).at("ffn"), scope.block().import(h));
            let (router, gate) = (&config.moe.router, scope.at("gate"));
            let routing = match kind.is_hashed {
                true => router.weigh(router.affinity(&gate, h), hashed_choice(&gate, model.vocab, router.chosen)),
                false => router.route(&gate, h),
            };
            [config.moe.apply_routed(&scope, h, routing, model.layout.stacked_experts)]
        });
        y
    });
}

/// Hash routing: a table in the checkpoint lists the experts for each token id.
fn hashed_choice<'b>(gate: &Scope<'_, 'b>, vocab: usize, chosen: usize) -> Tensor<'b> {
    let table = gate.tensor_in(Format::I64, EXPERT_TABLE, &[vocab, chosen]);
    table.gather(gate.block().tokens()).map(Map::Round(Format::I32))
}

fn attention<'b>(layer: &WindowAttention<'_, 'b>, compressor: Option<Compressor>, h: Tensor<'b>) -> Tensor<'b> {
    let WindowAttention { scope, config, eps, .. } = *layer;
    let latent = scope.encoded("wq_a").linear(h, config.q_rank);
    let mut entries = Vec::new();
    if let Some(compressor) = compressor {
        let rotation = Rotation::of_group(scope.block(), &config.compressed_rope, compressor.ratio);
        let compress = |name, width| {
            let entry = rms_norm(&scope.at(name).at("norm"), pool(&scope.at(name), compressor, h, width), eps);
            scope.cached_as(Retention::Every(compressor.ratio), None, rotation.tail(entry))
        };
        entries.push(compress("compressor", config.head_dim));
        if compressor.is_indexed {
            let [queries, weights] = layer.index_queries(h, latent);
            let keys = compress("indexer.compressor", config.index_dim);
            let select = Select { k: config.selected, within: None, picks: None };
            entries.push(scope.block().apply(Op::Select(select), &[queries, weights, keys]));
        }
    }
    layer.attend(h, rms(layer.queries("wq_b", latent, [config.heads, config.head_dim]), eps), None, &entries)
}

/// Pools the group of positions that ends with each token. The cache keeps the result only where a group does end.
fn pool<'b>(
    scope: &Scope<'_, 'b>,
    Compressor { ratio, is_indexed }: Compressor,
    h: Tensor<'b>,
    width: usize,
) -> Tensor<'b> {
    let (block, groups) = (scope.block(), 1 + usize::from(is_indexed));
    // This does not use `linear`, because pooling is in f32 whatever the numerics.
    let project = |name| h.in_f32().matmul(scope.at(name).matrix([groups * width, h.width()]));
    let place = block.positions().zip(Map::Rem, block.integers(&[ratio as i64]).reshape(&[]));
    let logits = project("wgate") + scope.tensor_in(Format::F32, "ape", &[ratio, groups * width]).gather(place);
    let [values, logits] = [project("wkv"), logits].map(|x| recent(x, groups * ratio));
    if !is_indexed {
        return pooled(values, logits);
    }

    // The first half of a position's projection goes into the next group's entry, and the second into its own group's.
    let earlier = |x: Tensor<'b>| x.slice(0, 0..ratio).slice(1, 0..width);
    let own = |x: Tensor<'b>| x.slice(0, ratio..2 * ratio).slice(1, width..2 * width);
    let has_earlier = block.positions().map(Map::Round(Format::F32)).zip(Map::AtLeast, block.scalar(ratio as f32));
    let masked = block.map(Map::Where, &[has_earlier, earlier(logits), block.scalar(f32::NEG_INFINITY)]);
    pooled(earlier(values).concat(0, own(values)), masked.concat(0, own(logits)))
}
