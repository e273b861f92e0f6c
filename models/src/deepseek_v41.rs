//! DeepSeek-V4.1: hyper-connections around sparse attention and a mixture of experts, with Engram before some layers.
//!
//! Every layer attends to a window of its own. Most also attend to a selection of compressed entries, which few layers
//! write and few select from.

use dsc_ir::{Code, Keep, Op, Operand, Pool, Program, Scale, Scaled, Select, Tensor};

use crate::blocks::{
    Rotation, Scope, WindowAttention, biased_choice, clamped_mixture, engram, pooled, recent, rms_norm,
};
use crate::config::{DeepseekV41Config, LayerMode, Quantization};
use crate::draft::{Angles, Draft};
use crate::streams::{Reading, Streams, Sublayer};

const WINDOW_ROWS: Scaled = Scaled::by_row(Code::E4M3, Scale::E8M0, 32);
const ENTRIES: Scaled = Scaled::by_row(Code::E2M1, Scale::E4M3, 16);
/// For the indexer's keys and queries alike.
const INDEX_ROWS: Scaled = Scaled::by_row(Code::E2M1, Scale::E8M0, 32);

pub(crate) fn build(draft: Draft, config: &DeepseekV41Config) -> Program {
    let (vocab, eps) = (draft.architecture.vocab, draft.architecture.norm_eps);
    let mut streams = Streams::embed(draft, &config.streams, Reading::Lagged(None));
    let engram = config.engram.as_ref().map(|engram| {
        let [history] = streams.draft.call("history", |scope| [engram::history(scope.block(), engram, vocab)]);
        (engram, history)
    });
    let angles =
        [&config.attention.window_rope, &config.attention.compressed_rope].map(|rope| streams.draft.angles(rope));
    let mut attention = Attention { config, eps, angles, compressed: None, candidates: None, selection: None };

    for (layer, &mode) in config.layers.iter().enumerate() {
        if let Some((engram, history)) = engram
            && let Some(table) = engram.tables.iter().find(|table| table.layer == layer)
        {
            let name = format!("layers.{layer}.engram");
            let width = (config.streams.streams + 1) * streams.draft.architecture.hidden;
            let [found] = streams.draft.call("lookup", |scope| {
                let scope = scope.at(&name);
                let rows = engram::rows(scope.block().import(history), engram, table);
                let embed = scope.packed_as("embed", |_| Quantization::TABLE);
                let found = embed.matrix([table.rows, engram.head_dim]).gather(rows);
                [scope.packed("wkv").linear(found.reshape(&[found.ty().elements()]), width)]
            });
            streams
                .transform("engram", |scope, x| engram::gated(&scope.at(&name), x, scope.block().import(found), eps));
        }
        streams.sublayer(layer, Sublayer::Attention, |draft, h| attention.layer(draft, layer, mode, h));
        streams.sublayer(layer, Sublayer::FeedForward, |draft, h| {
            let [y] = draft.call("moe", |scope| {
                let (scope, h) = (scope.at(&format!("layers.{layer}.ffn")), scope.block().import(h));
                [clamped_mixture(&scope, &config.moe, h, |gate, affinity| {
                    biased_choice(gate, affinity, config.moe.chosen)
                })]
            });
            y
        });
    }
    streams.head()
}

/// Attention, with what its layers hand on to later ones.
struct Attention<'c> {
    config: &'c DeepseekV41Config,
    eps: f64,
    /// For layers with a window only, and for the others.
    angles: [Angles; 2],
    /// The caches of entries and of their index keys.
    compressed: Option<[Operand; 2]>,
    /// The older blocks of the pool, if it has room for any.
    candidates: Option<(Pool, Option<Operand>)>,
    selection: Option<Operand>,
}

impl Attention<'_> {
    fn layer(&mut self, draft: &mut Draft, layer: usize, mode: LayerMode, h: Operand) -> Operand {
        let name = format!("layers.{layer}.attn");
        // It is normed by each of its users, which can then do so on the way into a projection.
        let [latent] = draft.call("latent", |scope| {
            [scope.at(&name).packed("wq_a").linear(scope.block().import(h), self.config.attention.q_rank)]
        });
        if let LayerMode::Full { ratio, .. } = mode {
            self.compressed = Some(draft.call("compress", |scope| self.compress(&scope.at(&name), ratio, h)));
        }
        if let LayerMode::Full { picks_candidates, .. } | LayerMode::Reindex { picks_candidates } = mode {
            let candidates = self.config.candidates.filter(|_| picks_candidates);
            let pool = candidates.map(|candidates| Pool { older: candidates.blocks - 1, size: candidates.block_size });
            self.index(draft, &name, [h, latent], pool);
        }
        draft.call("attention", |scope| [self.attend(&scope.at(&name), mode, [h, latent])])[0]
    }

    fn attend<'b>(&self, scope: &Scope<'_, 'b>, mode: LayerMode, inputs: [Operand; 2]) -> Tensor<'b> {
        let (block, is_compressed) = (scope.block(), mode != LayerMode::Window);
        let (attention, [h, latent]) = (self.within(scope, is_compressed), inputs.map(|input| block.import(input)));
        let queries = attention.queries("wq_b", latent, [attention.config.heads, attention.config.head_dim]);
        let entries = match (self.compressed, self.selection) {
            (Some([entries, _]), Some(selection)) if is_compressed => {
                vec![block.import(entries), block.import(selection)]
            }
            _ => Vec::new(),
        };
        attention.attend(h, queries, Some(WINDOW_ROWS), &entries)
    }

    /// The caches of entries and of index keys. Every row pools the last `ratio`, and those that end a group are kept.
    fn compress<'b>(&self, scope: &Scope<'_, 'b>, ratio: usize, h: Operand) -> [Tensor<'b>; 2] {
        let (config, compressor, h) = (&self.config.attention, scope.at("compressor"), scope.block().import(h));
        // Not `linear`: pooling is in f32 whatever the numerics.
        let group = |name| recent(h.contract(compressor.at(name).matrix([config.head_dim, h.width()])), ratio);
        let entry = match ratio {
            1 => compressor.at("wkv").linear(h, config.head_dim),
            _ => pooled(group("wkv"), group("wgate")),
        };
        let entry = rms_norm(&compressor.at("norm"), entry, self.eps);
        let key =
            rms_norm(&scope.at("indexer.k_norm"), scope.at("indexer.wk").linear(entry, config.index_dim), self.eps);
        let rotation = Rotation::of_group(scope.block(), &config.compressed_rope, ratio);
        [(ENTRIES, entry), (INDEX_ROWS, key)]
            .map(|(format, x)| scope.cached_as(Keep::Every(ratio), Some(format), rotation.tail(x)))
    }

    /// Makes a new selection, and picks the candidates for later ones if given their `pool`.
    fn index(&mut self, draft: &mut Draft, name: &str, inputs: [Operand; 2], pool: Option<Pool>) {
        let k = self.config.attention.selected;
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
        let (block, [_, keys]) = (scope.block(), self.compressed.expect("the schedule has a source for each indexer"));
        let [queries, weights] = self.within(scope, true).index_queries(block.import(h), block.import(latent));
        let mut operands = vec![scope.as_if_cached(INDEX_ROWS, queries), weights, block.import(keys)];
        operands.extend(self.candidates.and_then(|(_, older)| older).map(|older| block.import(older)));
        let (k, within) = (self.config.attention.selected, self.candidates.map(|(pool, _)| pool));
        block.apply(Op::Select(Select { k, within, picks }), &operands)
    }

    fn within<'a, 'b>(&'a self, scope: &'a Scope<'a, 'b>, is_compressed: bool) -> WindowAttention<'a, 'b> {
        let rotation = self.angles[usize::from(is_compressed)].import(scope);
        WindowAttention { scope, config: &self.config.attention, eps: self.eps, rotation }
    }
}
