//! DeepSeek-V4.1: hyper-connections around sparse attention and a mixture of experts, with Engram before some layers.
//!
//! Every layer attends to a window of its own. Most also attend to a selection of compressed entries, which few layers
//! write and few select from.

use dsc_ir::{Code, Format, Keep, Map, Op, Operand, Pool, Program, Reduction, Scale, Scaled, Select, Tensor, View};

use crate::blocks::{Rotation, Routing, Scope, Swiglu, engram, rms_norm, routed_experts, softmax, softplus};
use crate::config::{ClampedMoeConfig, DeepseekV41Config, LayerMode, Rope, ScaleType, SparseAttentionConfig};
use crate::draft::{Angles, Draft};
use crate::streams::{Streams, Sublayer};

const WINDOW_ROWS: Scaled = Scaled::by_row(Code::E4M3, Scale::E8M0, 32);
const ENTRIES: Scaled = Scaled::by_row(Code::E2M1, Scale::E4M3, 16);
/// For the indexer's keys and queries alike.
const INDEX_ROWS: Scaled = Scaled::by_row(Code::E2M1, Scale::E8M0, 32);

pub(crate) fn build(draft: Draft, config: &DeepseekV41Config) -> Program {
    let (vocab, eps, packing) = (draft.architecture.vocab, draft.architecture.norm_eps, Packing::of(config));
    let mut streams = Streams::embed(draft, &config.streams);
    let engram = config.engram.as_ref().map(|engram| {
        let [history] = streams.draft.call("history", |scope| [engram::history(scope.block(), engram, vocab)]);
        (engram, history)
    });
    let mut attention = Attention::new(&mut streams.draft, &config.attention, packing.dense);

    for (layer, &mode) in config.layers.iter().enumerate() {
        if let Some((engram, history)) = engram
            && let Some(table) = engram.tables.iter().find(|table| table.layer == layer)
        {
            let name = format!("layers.{layer}.engram");
            let width = (config.streams.streams + 1) * streams.draft.architecture.hidden;
            let [found] = streams.draft.call("lookup", |scope| {
                let (scope, rows) = (scope.at(&name), engram::rows(scope.block().import(history), engram, table));
                let found =
                    scope.expecting(packing.tables).tensor("embed.weight", &[table.rows, engram.head_dim]).gather(rows);
                [scope.expecting(packing.dense).at("wkv").linear(found.reshape(&[found.ty().elements()]), width)]
            });
            streams
                .transform("engram", |scope, x| engram::gated(&scope.at(&name), x, scope.block().import(found), eps));
        }
        streams.sublayer(layer, Sublayer::Attention, |draft, h| attention.layer(draft, layer, mode, h));
        streams.sublayer(layer, Sublayer::FeedForward, |draft, h| {
            let name = format!("layers.{layer}.ffn");
            draft.call("moe", |scope| [mixture(&scope.at(&name), &config.moe, packing, scope.block().import(h))])[0]
        });
    }
    streams.head()
}

/// The formats of the matrices that a quantised checkpoint packs.
#[derive(Clone, Copy, Default)]
struct Packing {
    dense: Option<Format>,
    experts: Option<Format>,
    tables: Option<Format>,
}

impl Packing {
    fn of(config: &DeepseekV41Config) -> Self {
        let Some(quantization) = config.quantization else { return Self::default() };
        let scale = if quantization.scales == ScaleType::E8M0 { Scale::E8M0 } else { Scale::F32 };
        let [rows, columns] = quantization.block;
        let dense = Some(Format::Scaled(Scaled { code: Code::E4M3, scale, rows, columns }));
        let by_row = |code| Some(Format::Scaled(Scaled::by_row(code, Scale::E8M0, 32)));
        Self {
            dense,
            experts: if quantization.fp4_experts { by_row(Code::E2M1) } else { dense },
            tables: by_row(Code::E4M3),
        }
    }
}

/// Attention, with what its layers hand on to later ones.
struct Attention<'c> {
    config: &'c SparseAttentionConfig,
    eps: f64,
    packed: Option<Format>,
    window_angles: Angles,
    compressed_angles: Angles,
    /// The caches of entries and of their index keys.
    compressed: Option<[Operand; 2]>,
    /// The older blocks of the pool, if it has room for any.
    candidates: Option<(Pool, Option<Operand>)>,
    selection: Option<Operand>,
}

impl<'c> Attention<'c> {
    fn new(draft: &mut Draft, config: &'c SparseAttentionConfig, packed: Option<Format>) -> Self {
        let [window_angles, compressed_angles] = [&config.window_rope, &config.compressed_rope].map(|rope: &Rope| {
            Angles(draft.call("angles", |scope| {
                let Rotation { cos, sin } = Rotation::new(scope.block(), rope);
                [cos, sin]
            }))
        });
        let (eps, compressed, candidates, selection) = (draft.architecture.norm_eps, None, None, None);
        Self { config, eps, packed, window_angles, compressed_angles, compressed, candidates, selection }
    }

    fn layer(&mut self, draft: &mut Draft, layer: usize, mode: LayerMode, h: Operand) -> Operand {
        let name = format!("layers.{layer}.attn");
        // It is normed by each of its users, which can then do so on the way into a projection.
        let [latent] = draft.call("latent", |scope| {
            [self.projection(&scope.at(&name), "wq_a").linear(scope.block().import(h), self.config.q_rank)]
        });
        if let LayerMode::Full { ratio, .. } = mode {
            self.compressed = Some(draft.call("compress", |scope| self.compress(&scope.at(&name), ratio, h)));
        }
        if let LayerMode::Full { picks_candidates, .. } | LayerMode::Reindex { picks_candidates } = mode {
            let pool = self.config.candidates.filter(|_| picks_candidates);
            self.index(
                draft,
                &name,
                [h, latent],
                pool.map(|pool| Pool { older: pool.blocks - 1, size: pool.block_size }),
            );
        }
        draft.call("attention", |scope| [self.attend(&scope.at(&name), mode, [h, latent])])[0]
    }

    fn attend<'b>(&self, scope: &Scope<'_, 'b>, mode: LayerMode, [h, latent]: [Operand; 2]) -> Tensor<'b> {
        let &SparseAttentionConfig { heads, head_dim, out_groups, out_rank, window, .. } = self.config;
        let (block, is_compressed) = (scope.block(), mode != LayerMode::Window);
        let rotation = if is_compressed { self.compressed_angles } else { self.window_angles }.import(scope);
        let h = block.import(h);

        let queries = self.projection(scope, "wq_b").linear(self.normed(scope, latent), heads * head_dim);
        let row = rms_norm(&scope.at("kv_norm"), self.projection(scope, "wkv").linear(h, head_dim), self.eps);
        let mut sets = vec![
            scope.expecting(Format::F32).tensor("attn_sink", &[heads]),
            scope.cached_as(Keep::Last(window), WINDOW_ROWS, rotation.tail(row)),
        ];
        if let (true, Some([entries, _]), Some(selection)) = (is_compressed, self.compressed, self.selection) {
            sets.extend([block.import(entries), block.import(selection)]);
        }
        let mixed =
            rotation.tail(queries.reshape(&[heads, head_dim])).attend_sets(&sets, (head_dim as f64).powf(-0.5) as f32);

        // The rotated tails of the entries were part of the values.
        let groups = rotation.inverse().tail(mixed).reshape(&[out_groups, heads * head_dim / out_groups]);
        let down = self.projection(scope, "wo_a").tensor("weight", &[out_groups * out_rank, groups.width()]);
        let lowered = scope.input_for(down, groups).contract(down.reshape(&[out_groups, out_rank, groups.width()]));
        self.projection(scope, "wo_b").linear(lowered.reshape(&[out_groups * out_rank]), h.width())
    }

    /// The caches of entries and of index keys. Every row pools the last `ratio`, and those that end a group are kept.
    fn compress<'b>(&self, scope: &Scope<'_, 'b>, ratio: usize, h: Operand) -> [Tensor<'b>; 2] {
        let (block, compressor, width) = (scope.block(), scope.at("compressor"), self.config.head_dim);
        let h = block.import(h);
        // Not `linear`: pooling is in f32 whatever the numerics.
        let group = |name: &str| {
            let projected = h.contract(compressor.at(name).tensor("weight", &[width, h.width()]));
            let ring = block.cache_keeping(Keep::Last(ratio), Format::F32, width).write(projected.broadcast(0, 1));
            ring.recall().view(View::Transpose(0, 1)) // [width, ratio]
        };
        let pooled = match ratio {
            1 => compressor.at("wkv").linear(h, width),
            _ => (softmax(group("wgate")) * group("wkv")).reduce(Reduction::Sum, 1),
        };
        let entry = rms_norm(&compressor.at("norm"), pooled, self.eps);
        let key = scope.at("indexer.wk").linear(entry, self.config.index_dim);
        let key = rms_norm(&scope.at("indexer.k_norm"), key, self.eps);

        let first = block.positions().map(Map::Round(Format::F32)) - (ratio - 1) as f32;
        let rotation = Rotation::at(first, &self.config.compressed_rope);
        [(ENTRIES, entry), (INDEX_ROWS, key)]
            .map(|(format, x)| scope.cached_as(Keep::Every(ratio), format, rotation.tail(x)))
    }

    /// Makes a new selection, and picks the candidates for later ones if given their `pool`.
    fn index(&mut self, draft: &mut Draft, name: &str, inputs: [Operand; 2], pool: Option<Pool>) {
        let k = self.config.selected;
        let (selection, older) = match pool.filter(|pool| pool.older > 0) {
            None => (draft.call("index", |scope| [self.select(&scope.at(name), inputs, None)])[0], None),
            picks => {
                let [selection, older] = draft.call("index", |scope| {
                    let both = self.select(&scope.at(name), inputs, picks);
                    [both.slice(0, 0..k), both.slice(0, k..both.width())]
                });
                (selection, Some(older))
            }
        };
        self.selection = Some(selection);
        self.candidates = pool.map(|pool| (pool, older)).or(self.candidates);
    }

    fn select<'b>(&self, scope: &Scope<'_, 'b>, [h, latent]: [Operand; 2], picks: Option<Pool>) -> Tensor<'b> {
        let &SparseAttentionConfig { index_heads: heads, index_dim: width, selected: k, .. } = self.config;
        let (block, [_, keys]) = (scope.block(), self.compressed.expect("the schedule has a source for each indexer"));
        let queries = self.projection(scope, "indexer.wq_b").linear(self.normed(scope, latent), heads * width);
        let queries = self.compressed_angles.import(scope).tail(queries.reshape(&[heads, width]));
        let weights = scope.at("indexer.weights_proj").linear(block.import(h), heads) / ((heads * width) as f32).sqrt();

        let mut operands = vec![scope.as_if_cached(INDEX_ROWS, queries), weights, block.import(keys)];
        operands.extend(self.candidates.and_then(|(_, older)| older).map(|older| block.import(older)));
        block.apply(Op::Select(Select { k, within: self.candidates.map(|(pool, _)| pool), picks }), &operands)
    }

    fn normed<'b>(&self, scope: &Scope<'_, 'b>, latent: Operand) -> Tensor<'b> {
        rms_norm(&scope.at("q_norm"), scope.block().import(latent), self.eps)
    }

    fn projection<'f, 'b>(&self, scope: &Scope<'f, 'b>, name: &str) -> Scope<'f, 'b> {
        scope.at(name).expecting(self.packed)
    }
}

fn mixture<'b>(scope: &Scope<'_, 'b>, config: &ClampedMoeConfig, packing: Packing, h: Tensor<'b>) -> Tensor<'b> {
    let expert =
        Swiglu { names: ["w1", "w3", "w2"], width: config.width, limit: config.limit.map(|limit| limit as f32) };
    let routing = route(&scope.at("gate"), config, h);
    let routed = routed_experts(&scope.at("experts").expecting(packing.experts), h, routing, config.experts, expert);
    routed + expert.dense(&scope.at("shared_experts").expecting(packing.dense), h, false)
}

fn route<'b>(scope: &Scope<'_, 'b>, config: &ClampedMoeConfig, h: Tensor<'b>) -> Routing<'b> {
    // Not `linear`: the router's input stays in f32 whatever the numerics, because a rounding can change the choice.
    let affinity = softplus(h.contract(scope.tensor("weight", &[config.experts, h.width()]))).map(Map::Sqrt);
    let experts = (affinity + scope.expecting(Format::F32).tensor("bias", &[config.experts])).top_k(config.chosen);
    let chosen = affinity.take(experts);
    let shares = if config.normalize { chosen / (chosen.reduce(Reduction::Sum, 0) + 1e-20) } else { chosen };
    Routing { experts, weights: shares * config.scale as f32 }
}
