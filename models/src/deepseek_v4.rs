//! DeepSeek-V4: hyper-connections around windowed attention and a mixture of experts.
//!
//! Most layers also attend to entries that they pool themselves: to all of the coarse ones, or to a selection of the
//! fine ones.

use dsc_ir::{Format, Keep, Map, Op, Program, Select, Tensor};

use crate::blocks::{Rotation, Scope, WindowAttention, biased_choice, clamped_mixture, pooled, recent, rms, rms_norm};
use crate::config::{Compressor, DeepseekV4Config};
use crate::draft::Draft;
use crate::streams::{Reading, Streams, Sublayer};

pub(crate) fn build(draft: Draft, config: &DeepseekV4Config) -> Program {
    let (vocab, eps, sizes) = (draft.architecture.vocab, draft.architecture.norm_eps, &config.attention);
    let mut streams = Streams::embed(draft, &config.streams, Reading::Own);
    let angles = [&sizes.window_rope, &sizes.compressed_rope].map(|rope| streams.draft.angles(rope));

    for (layer, &compressor) in config.compressors.iter().enumerate() {
        streams.sublayer(layer, Sublayer::Attention, |draft, h| {
            let [y] = draft.call("attention", |scope| {
                let scope = &scope.at(&format!("layers.{layer}.attn"));
                let rotation = angles[usize::from(compressor.is_some())].import(scope);
                let window = WindowAttention { scope, config: sizes, eps, rotation };
                [attention(&window, compressor, scope.block().import(h))]
            });
            y
        });
        streams.sublayer(layer, Sublayer::FeedForward, |draft, h| {
            let [y] = draft.call("moe", |scope| {
                let scope = scope.at(&format!("layers.{layer}.ffn"));
                [clamped_mixture(&scope, &config.moe, scope.block().import(h), |gate, affinity| {
                    if layer < config.hash_layers {
                        hashed_choice(gate, vocab, config.moe.chosen)
                    } else {
                        biased_choice(gate, affinity, config.moe.chosen)
                    }
                })]
            });
            y
        });
    }
    streams.head()
}

/// The experts that a table gives each token.
fn hashed_choice<'b>(gate: &Scope<'_, 'b>, vocab: usize, chosen: usize) -> Tensor<'b> {
    let table = gate.tensor_in(Format::I64, "tid2eid", &[vocab, chosen]);
    table.gather(gate.block().tokens()).map(Map::Round(Format::I32))
}

fn attention<'b>(layer: &WindowAttention<'_, 'b>, compressor: Option<Compressor>, h: Tensor<'b>) -> Tensor<'b> {
    let WindowAttention { scope, config, eps, .. } = *layer;
    let latent = scope.packed("wq_a").linear(h, config.q_rank);
    let mut entries = Vec::new();
    if let Some(compressor) = compressor {
        let rotation = Rotation::of_group(scope.block(), &config.compressed_rope, compressor.ratio);
        let compress = |name, width| {
            let entry = rms_norm(&scope.at(name).at("norm"), pool(&scope.at(name), compressor, h, width), eps);
            scope.cached_as(Keep::Every(compressor.ratio), None, rotation.tail(entry))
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

/// The entry of the group that each row would end.
fn pool<'b>(
    scope: &Scope<'_, 'b>,
    Compressor { ratio, is_indexed }: Compressor,
    h: Tensor<'b>,
    width: usize,
) -> Tensor<'b> {
    let (block, groups) = (scope.block(), 1 + usize::from(is_indexed));
    // Not `linear`: pooling is in f32 whatever the numerics.
    let project = |name| h.contract(scope.at(name).matrix([groups * width, h.width()]));
    let place = block.positions().zip(Map::Rem, block.integers(&[ratio as i64]).reshape(&[]));
    let logits = project("wgate") + scope.tensor_in(Format::F32, "ape", &[ratio, groups * width]).gather(place);
    let [values, logits] = [project("wkv"), logits].map(|x| recent(x, groups * ratio));
    if !is_indexed {
        return pooled(values, logits);
    }

    // A position's first half is for the next group's entry, and its second for that of its own.
    let earlier = |x: Tensor<'b>| x.slice(0, 0..ratio).slice(1, 0..width);
    let own = |x: Tensor<'b>| x.slice(0, ratio..2 * ratio).slice(1, width..2 * width);
    let has_earlier = block.positions().map(Map::Round(Format::F32)).zip(Map::AtLeast, block.scalar(ratio as f32));
    let masked = block.map(Map::Where, &[has_earlier, earlier(logits), block.scalar(f32::NEG_INFINITY)]);
    pooled(earlier(values).concat(0, own(values)), masked.concat(0, own(logits)))
}
