//! Multi-head latent attention (MLA), whose KV cache holds one low-rank latent and one rotated key for each position.
//!
//! With an indexer it is DeepSeek sparse attention (DSA), in which each query sees only the positions that it selects.

use dsc_ir::{Attend, Op, Retention, Select, Sets, Tensor, View};
use serde_json::Value;

use super::{Rotation, Scope, layer_norm, rms_norm};
use crate::keys::kinds::{HEAD_DIM, HEADS, HIDDEN, SPAN};
use crate::keys::rope::RopeKeys;
use crate::keys::{ConfigError, Keys, Rope};

/// The keys of MLA. Those on the last line follow from the others, so transformers writes them and they are not read.
pub(crate) const MLA_KEYS: &str = "
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim use_mla attention_bias
    index_n_heads index_head_dim index_topk indexer_rope_interleave
    num_key_value_heads head_dim qk_head_dim";

/// The epsilon of the norms inside attention, which do not follow `rms_norm_eps`.
const LATENT_EPS: f64 = 1e-6;

/// The sizes of an MLA layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Mla {
    pub heads: usize,
    /// The width of the queries' low-rank step, if they have one.
    pub q_rank: Option<usize>,
    /// The width of the cached latent.
    pub kv_rank: usize,
    /// The width of the part of a query or key head that RoPE leaves alone.
    pub nope_dim: usize,
    /// The width of the part that RoPE turns, which is even.
    pub rope_dim: usize,
    pub v_dim: usize,
    /// The factor on the attention scores, including YaRN's correction.
    pub softmax_scale: f64,
    /// The RoPE, which turns interleaved pairs.
    pub rope: Rope,
    /// The indexer of sparse attention, or `None` if a query sees every position. A layer with one also has a `q_rank`.
    pub indexer: Option<Indexer>,
}

/// A cheap scorer that selects the positions which attention sees.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Indexer {
    pub heads: usize,
    /// The width of an index head, which is at least the width that RoPE turns.
    pub head_dim: usize,
    /// The number of positions that a query attends to.
    pub selected: usize,
}

impl Mla {
    pub(crate) fn read(
        keys: &mut Keys,
        default_heads: usize,
        has_indexer: bool,
        max_positions: usize,
    ) -> Result<Self, ConfigError> {
        keys.only("use_mla", true)?;
        keys.only("attention_bias", false)?;
        let nope_dim = keys.assume("qk_nope_head_dim", HEAD_DIM, 128)?;
        let rope_dim = keys.assume("qk_rope_head_dim", HEAD_DIM, 64)?;
        keys.ensure(rope_dim.is_multiple_of(2), "qk_rope_head_dim", "even")?;
        let (rope, score_gain) = RopeKeys::read(keys, rope_dim, max_positions)?.for_mla(keys)?;
        let q_rank = keys.removable("q_lora_rank", HIDDEN, 1536)?;
        let indexer = if has_indexer {
            keys.ensure(q_rank.is_some(), "q_lora_rank", "set, as the indexer reads the queries' low-rank step")?;
            Some(Indexer::read(keys, rope_dim)?)
        } else {
            keys.only("index_topk", Value::Null)?;
            None
        };
        Ok(Self {
            heads: keys.assume("num_attention_heads", HEADS, default_heads)?,
            q_rank,
            kv_rank: keys.assume("kv_lora_rank", HIDDEN, 512)?,
            nope_dim,
            rope_dim,
            v_dim: keys.assume("v_head_dim", HEAD_DIM, 128)?,
            softmax_scale: score_gain / ((nope_dim + rope_dim) as f64).sqrt(),
            rope,
            indexer,
        })
    }

    /// Attends from the token `h` to the KV cache, which this also writes.
    ///
    /// Dense attention is written in the expanded form, from which the compiler derives the absorbed one. Sparse
    /// attention is written absorbed, as in its paper, since queries that select their own positions share no projected
    /// keys. Attention is also written absorbed if a GGUF file stores its weights for that form.
    pub(crate) fn apply<'b>(&self, scope: &Scope<'_, 'b>, h: Tensor<'b>, rotation: Rotation<'b>) -> Tensor<'b> {
        let &Self { heads, q_rank, kv_rank, nope_dim, rope_dim, v_dim, softmax_scale, .. } = self;
        let (query_dim, scale) = (nope_dim + rope_dim, softmax_scale as f32);

        let lowered = q_rank
            .map(|rank| rms_norm(&scope.at("q_a_layernorm"), scope.encoded("q_a_proj").linear(h, rank), LATENT_EPS));
        let q = match lowered {
            None => scope.encoded("q_proj").linear(h, heads * query_dim),
            Some(lowered) => scope.encoded("q_b_proj").linear(lowered, heads * query_dim),
        };
        let q = q.reshape(&[heads, query_dim]);
        let (plain, rotated) = (q.slice(1, 0..nope_dim), rotation.interleaved(q.slice(1, nope_dim..query_dim)));

        let a = scope.encoded("kv_a_proj_with_mqa").linear(h, kv_rank + rope_dim);
        let latent = rms_norm(&scope.at("kv_a_layernorm"), a.slice(0, 0..kv_rank), LATENT_EPS);
        let shared_key = rotation.interleaved(a.slice(0, kv_rank..kv_rank + rope_dim));
        let cache = scope.cached(latent.concat(0, shared_key).broadcast(0, 1)); // [1, kv_rank + rope_dim]

        let project = |mixed: Tensor<'b>| scope.encoded("o_proj").linear(mixed.reshape(&[heads * v_dim]), h.width());
        let select = |(indexer, lowered): (Indexer, _)| indexer.select(&scope.at("indexer"), h, lowered, rotation);
        let attend_to = |queries, selection| {
            scope.block().apply(Op::AttendSets(Sets::new(scale, kv_rank)), &[queries, cache, selection])
        };
        if scope.gguf().is_some_and(|layout| layout.splits_kv_b) {
            let queries = plain.matmul(scope.at("k_b_proj").matrices([heads, kv_rank, nope_dim])).concat(1, rotated);
            let mixed = match self.indexer.zip(lowered).map(select) {
                None => scope.block().apply(Op::Attend(Attend::new(scale, kv_rank)), &[queries, cache, cache]),
                Some(selection) => attend_to(queries, selection),
            };
            return project(mixed.matmul(scope.at("v_b_proj").matrices([heads, v_dim, kv_rank])));
        }

        let up = scope.encoded("kv_b_proj").matrix([heads * (nope_dim + v_dim), kv_rank]);
        let up = up.reshape(&[heads, nope_dim + v_dim, kv_rank]);
        let (key_up, value_up) = (up.slice(1, 0..nope_dim), up.slice(1, nope_dim..nope_dim + v_dim));

        project(match self.indexer.zip(lowered).map(select) {
            None => plain.concat(1, rotated).attend_projected(cache, key_up, value_up, scale),
            Some(selection) => {
                let queries = plain.in_f32().matmul(key_up.view(View::Transpose(1, 2))).concat(1, rotated);
                attend_to(queries, selection).in_f32().matmul(value_up)
            }
        })
    }
}

impl Indexer {
    fn read(keys: &mut Keys, rope_dim: usize) -> Result<Self, ConfigError> {
        keys.only("indexer_rope_interleave", false)?;
        let head_dim = keys.assume("index_head_dim", HEAD_DIM, 128)?;
        keys.ensure(head_dim >= rope_dim, "index_head_dim", format!("at least `qk_rope_head_dim` ({rope_dim})"))?;
        Ok(Self {
            heads: keys.assume("index_n_heads", HEADS, 64)?,
            head_dim,
            selected: keys.assume("index_topk", SPAN, 2048)?,
        })
    }

    /// The positions that attention may see. RoPE turns the start of each index head, in half-split pairs.
    fn select<'b>(
        self,
        scope: &Scope<'_, 'b>,
        h: Tensor<'b>,
        lowered: Tensor<'b>,
        rotation: Rotation<'b>,
    ) -> Tensor<'b> {
        let Self { heads, head_dim, selected } = self;
        let queries = scope.encoded("wq_b").linear(lowered, heads * head_dim).reshape(&[heads, head_dim]);
        let weights = scope.at("weights_proj").precise().linear(h, heads) / ((heads * head_dim) as f32).sqrt();
        let key = layer_norm(&scope.at("k_norm"), scope.encoded("wk").linear(h, head_dim), LATENT_EPS);
        let keys = scope.cached_as(Retention::ALL, None, rotation.head(key));
        let select = Select { k: selected, within: None, picks: None };
        scope.block().apply(Op::Select(select), &[rotation.head(queries), weights, keys])
    }
}
