//! DeepSeek-V2, V3 and V3.2: multi-head latent attention, and a mixture of experts after the first dense layers.
//!
//! V3 changed the router, and V3.2 added an indexer.

use dsc_ir::{Format, Keep, Op, Program, Real, Select, Sets, Tensor, View};

use crate::blocks::{
    Rotation, Routing, Scope, Swiglu, best_groups, layer_norm, rms_norm, routed_experts, sigmoid, softmax,
};
use crate::config::{IndexerConfig, LatentConfig, MlaConfig, MoeConfig, Scoring};
use crate::stack::Stack;

/// The norms inside attention do not follow `rms_norm_eps`.
const LATENT_EPS: f64 = 1e-6;

pub(crate) fn build(mut stack: Stack, config: &LatentConfig) -> Program {
    let (mut x, angles) = stack.embed(&config.mla.rope);
    for layer in stack.layers() {
        x = stack.attention(x, layer, angles, |scope, h, rotation| latent_attention(scope, &config.mla, h, rotation));
        x = match config.moe_at(layer) {
            Some(moe) => stack.feed_forward(x, layer, "moe", |scope, h| mixture(scope, moe, h)),
            None => {
                stack.feed_forward(x, layer, "dense", |scope, h| Swiglu::new(config.dense_width).dense(scope, h, false))
            }
        };
    }
    stack.head(x)
}

/// Dense attention is written in the expanded form, from which the compiler derives the absorbed one. Sparse attention
/// is absorbed in its paper already, as queries that select their own positions have no projected keys to share.
fn latent_attention<'b>(
    scope: &Scope<'_, 'b>,
    config: &MlaConfig,
    h: Tensor<'b>,
    rotation: Rotation<'b>,
) -> Tensor<'b> {
    let &MlaConfig { heads, q_rank, kv_rank, nope_dim, rope_dim, v_dim, softmax_scale, .. } = config;
    let (query_dim, scale) = (nope_dim + rope_dim, softmax_scale as f32);

    let lowered =
        q_rank.map(|rank| rms_norm(&scope.at("q_a_layernorm"), scope.packed("q_a_proj").linear(h, rank), LATENT_EPS));
    let q = match lowered {
        None => scope.packed("q_proj").linear(h, heads * query_dim),
        Some(lowered) => scope.packed("q_b_proj").linear(lowered, heads * query_dim),
    };
    let q = q.reshape(&[heads, query_dim]);
    let (plain, rotated) = (q.slice(1, 0..nope_dim), rotation.interleaved(q.slice(1, nope_dim..query_dim)));

    let a = scope.packed("kv_a_proj_with_mqa").linear(h, kv_rank + rope_dim);
    let latent = rms_norm(&scope.at("kv_a_layernorm"), a.slice(0, 0..kv_rank), LATENT_EPS);
    let shared_key = rotation.interleaved(a.slice(0, kv_rank..kv_rank + rope_dim));
    let cache = scope.cached(latent.concat(0, shared_key).broadcast(0, 1)); // [1, kv_rank + rope_dim]

    let up = scope.packed("kv_b_proj").matrix([heads * (nope_dim + v_dim), kv_rank]);
    let up = up.reshape(&[heads, nope_dim + v_dim, kv_rank]);
    let (key_up, value_up) = (up.slice(1, 0..nope_dim), up.slice(1, nope_dim..nope_dim + v_dim));

    let mixed = match config.indexer.zip(lowered) {
        None => plain.concat(1, rotated).attend_projected(cache, key_up, value_up, scale),
        Some((indexer, lowered)) => {
            let selection = select(&scope.at("indexer"), indexer, h, lowered, rotation);
            let queries = plain.contract(key_up.view(View::Transpose(1, 2))).concat(1, rotated);
            let sets = Sets { scale: Real::new(scale), value_width: kv_rank };
            scope.block().apply(Op::AttendSets(sets), &[queries, cache, selection]).contract(value_up)
        }
    };
    scope.packed("o_proj").linear(mixed.reshape(&[heads * v_dim]), h.width())
}

/// The positions that attention may see. The indexer rotates the start of a head, in half-split pairs.
fn select<'b>(
    scope: &Scope<'_, 'b>,
    config: IndexerConfig,
    h: Tensor<'b>,
    lowered: Tensor<'b>,
    rotation: Rotation<'b>,
) -> Tensor<'b> {
    let IndexerConfig { heads, head_dim, selected } = config;
    let queries = scope.packed("wq_b").linear(lowered, heads * head_dim).reshape(&[heads, head_dim]);
    let weights = scope.at("weights_proj").precise().linear(h, heads) / ((heads * head_dim) as f32).sqrt();
    let key = layer_norm(&scope.at("k_norm"), scope.packed("wk").linear(h, head_dim), LATENT_EPS);
    let keys = scope.cached_as(Keep::ALL, None, rotation.head(key));
    let select = Select { k: selected, within: None, picks: None };
    scope.block().apply(Op::Select(select), &[rotation.head(queries), weights, keys])
}

fn mixture<'b>(scope: &Scope<'_, 'b>, config: &MoeConfig, h: Tensor<'b>) -> Tensor<'b> {
    let routing = route(&scope.at("gate"), config, h);
    let routed = routed_experts(scope, h, routing, config.experts, Swiglu::new(config.width));
    match config.shared_width {
        Some(width) => routed + Swiglu::new(width).dense(&scope.at("shared_experts"), h, false),
        None => routed,
    }
}

fn route<'b>(scope: &Scope<'_, 'b>, config: &MoeConfig, h: Tensor<'b>) -> Routing<'b> {
    // Not `linear`: the router's input stays in f32 whatever the numerics, because a rounding can change the choice.
    let logits = h.contract(scope.matrix([config.experts, h.width()]));
    let (affinity, keys, counted) = match config.scoring {
        Scoring::Softmax => {
            let affinity = softmax(logits, 0);
            (affinity, affinity, 1)
        }
        Scoring::BiasedSigmoid => {
            let affinity = sigmoid(logits);
            (affinity, affinity + scope.tensor_in(Format::F32, "e_score_correction_bias", &[config.experts]), 2)
        }
    };
    let experts = config.groups.map_or(keys, |groups| best_groups(keys, groups, counted)).top_k(config.chosen);
    Routing::weighed(affinity, experts, config.normalize, config.scale)
}
