//! V4.1's layers as tensor IR.

use dsc_ir::{BlockFloat, Code, Op, Operand, Pool, Program, Retention, Scale, Select, Tensor};

use super::spans::Spans;
use super::{DeepseekV41, LayerMode, engram};
use crate::blocks::{
    DsparkStages, PreSource, Rotation, Scope, Streams, Sublayer, WindowAttention, pooled, recent, rms_norm,
};
use crate::builder::{Angles, ModelBuilder};
use crate::drafter::Drafter;

// These are the encodings of the three kinds of KV cache, unless the numerics ask for f32.
const WINDOW_ROWS: BlockFloat = BlockFloat::by_row(Code::E4M3, Scale::E8M0, 32);
const ENTRIES: BlockFloat = BlockFloat::by_row(Code::E2M1, Scale::E4M3, 16);
/// The encoding of the indexer's keys. Its queries are rounded in the same way.
const INDEX_ROWS: BlockFloat = BlockFloat::by_row(Code::E2M1, Scale::E8M0, 32);

pub(super) fn build<'a>(builder: ModelBuilder<'a>, config: &'a DeepseekV41) -> Program {
    let model = builder.architecture;
    let (vocab, eps, is_stacked) = (model.vocab, model.norm_eps, model.layout.stacked_experts);
    let spans = model.tower.map(|sizes| Spans { tower: sizes.protocol(model.hidden), vocab });
    let mut streams = Streams::embed_with(builder, &config.streams, PreSource::Lagged(None), |scope, text| {
        spans.map_or(text, |spans| spans.merge(scope, text))
    });
    let engram = config.engram.as_ref().map(|engram| {
        let [history] = streams.builder.call("history", |scope| [engram::history(scope.block(), engram, vocab, spans)]);
        (engram, history)
    });
    let angles =
        [&config.attention.window_rope, &config.attention.compressed_rope].map(|rope| streams.builder.angles(rope));
    let mut attention = Attention { config, eps, angles, compressed: None, candidates: None, selection: None };

    let mut inputs = Vec::new();
    for (layer, &mode) in config.layers.iter().enumerate() {
        if let Some((engram, history)) = engram
            && let Some(table) = engram.tables.iter().find(|table| table.layer == layer)
        {
            let name = format!("layers.{layer}.engram");
            let width = (config.streams.streams + 1) * streams.builder.architecture.hidden;
            let [found] = streams.builder.call("lookup", |scope| {
                let rows = engram::rows(scope.block().import(history), engram, table);
                let found = engram::embedding(scope, &name, engram, table).gather(rows);
                [scope.at(&name).encoded("wkv").linear(found.reshape(&[found.ty().elements()]), width)]
            });
            streams.transform("engram", |scope, x| {
                let gated = engram::gated(&scope.at(&name), x, scope.block().import(found), eps);
                spans.map_or(gated, |spans| spans.choose(x, gated))
            });
        }
        let name = format!("layers.{layer}");
        streams.sublayer(&name, Sublayer::Attention, |builder, h| attention.layer(builder, layer, mode, h));
        inputs.push(streams.settled());
        streams.sublayer(&name, Sublayer::FeedForward, |builder, h| {
            let [y] = builder.call("moe", |scope| {
                let (scope, h) = (scope.at(&name).at("ffn"), scope.block().import(h));
                let (router, gate) = (&config.moe.router, &scope.at("gate"));
                let routing = spans.map_or_else(|| router.route(gate, h), |spans| spans.route(router, gate, h));
                [config.moe.apply_routed(&scope, h, routing, is_stacked)]
            });
            y
        });
    }
    let logits = streams.logits("");
    let Some(Drafter::Dspark(sizes)) = &model.drafter else { return streams.builder.finish(logits) };

    let mut moe = sizes.moe(&config.moe);
    moe.router.normalize &= moe.router.chosen > 1;
    let stages = DsparkStages {
        sizes,
        streams: &config.streams,
        pre_source: PreSource::Lagged(None),
        attention: &config.attention,
        window_rows: Some(WINDOW_ROWS),
        norms_queries: false,
        moe,
        markov: ["embed", "head"],
    };
    // The context is read from the inputs of the target layers, after any Engram.
    let targets: Vec<Operand> = sizes.targets.iter().map(|&layer| inputs[layer]).collect();
    stages.build(streams.builder, logits, &targets, angles[0])
}

/// Builds each layer's attention, and keeps the caches and selections that later layers reuse.
struct Attention<'c> {
    config: &'c DeepseekV41,
    eps: f64,
    /// RoPE's angles for layers with only a window, and for the others.
    angles: [Angles; 2],
    /// The caches of entries and of their index keys.
    compressed: Option<[Operand; 2]>,
    /// The pool of candidate blocks that a layer has picked, with its older blocks if it holds more than the newest.
    candidates: Option<(Pool, Option<Operand>)>,
    selection: Option<Operand>,
}

impl Attention<'_> {
    fn layer(&mut self, builder: &mut ModelBuilder, layer: usize, mode: LayerMode, h: Operand) -> Operand {
        let name = format!("layers.{layer}.attn");
        // Each block that reads the latent applies its norm, so that the norm fuses into that block's projection.
        let [latent] = builder.call("latent", |scope| {
            [scope.at(&name).encoded("wq_a").linear(scope.block().import(h), self.config.attention.q_rank)]
        });
        if let LayerMode::Full { ratio, .. } = mode {
            self.compressed = Some(builder.call("compress", |scope| self.compress(&scope.at(&name), ratio, h)));
        }
        if let LayerMode::Full { picks_candidates, .. } | LayerMode::Reindex { picks_candidates } = mode {
            let candidates = self.config.candidates.filter(|_| picks_candidates);
            let pool = candidates.map(|candidates| Pool { older: candidates.blocks - 1, size: candidates.block_size });
            self.index(builder, &name, [h, latent], pool);
        }
        builder.call("attention", |scope| [self.attend(&scope.at(&name), mode, [h, latent])])[0]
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

    /// Writes the caches of entries and of index keys. Every token pools the last `ratio` positions, and the caches
    /// keep the results of the tokens that end a group.
    fn compress<'b>(&self, scope: &Scope<'_, 'b>, ratio: usize, h: Operand) -> [Tensor<'b>; 2] {
        let (config, compressor, h) = (&self.config.attention, scope.at("compressor"), scope.block().import(h));
        // This does not use `linear`, because pooling is in f32 whatever the numerics.
        let group = |name| recent(h.in_f32().matmul(compressor.at(name).matrix([config.head_dim, h.width()])), ratio);
        let entry = match ratio {
            1 => compressor.at("wkv").linear(h, config.head_dim),
            _ => pooled(group("wkv"), group("wgate")),
        };
        let entry = rms_norm(&compressor.at("norm"), entry, self.eps);
        let key =
            rms_norm(&scope.at("indexer.k_norm"), scope.at("indexer.wk").linear(entry, config.index_dim), self.eps);
        let rotation = Rotation::of_group(scope.block(), &config.compressed_rope, ratio);
        [(ENTRIES, entry), (INDEX_ROWS, key)]
            .map(|(format, x)| scope.cached_as(Retention::Every(ratio), Some(format), rotation.tail(x)))
    }

    /// Makes a new selection of entries. Given a `pool`, it also picks the candidates for later selections.
    fn index(&mut self, builder: &mut ModelBuilder, name: &str, inputs: [Operand; 2], pool: Option<Pool>) {
        let k = self.config.attention.selected;
        let (selection, older) = match pool.filter(|pool| pool.older > 0) {
            None => (builder.call("index", |scope| [self.select(&scope.at(name), inputs, None)])[0], None),
            picks => {
                let [selection, older] = builder.call_giving("index", ["index", "candidates"], |scope| {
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
