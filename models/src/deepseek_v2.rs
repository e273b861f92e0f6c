//! DeepSeek-V2 and V2-Lite: multi-head latent attention, and a mixture of experts after the first dense layers.

use dsc_ir::{Program, Reduction, Tensor};

use crate::blocks::{Rotation, Routing, Scope, Swiglu, best_groups, rms_norm, routed_experts, softmax};
use crate::config::{DeepseekV2Config, MlaConfig, MoeConfig};
use crate::stack::Stack;

/// The norms inside attention do not follow `rms_norm_eps`.
const LATENT_EPS: f64 = 1e-6;

pub(crate) fn build(mut stack: Stack, config: &DeepseekV2Config) -> Program {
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

/// Written in the expanded form. The compiler derives the absorbed one.
fn latent_attention<'b>(
    scope: &Scope<'_, 'b>,
    config: &MlaConfig,
    h: Tensor<'b>,
    rotation: Rotation<'b>,
) -> Tensor<'b> {
    let &MlaConfig { heads, q_rank, kv_rank, nope_dim, rope_dim, v_dim, softmax_scale, .. } = config;
    let query_dim = nope_dim + rope_dim;

    let q = match q_rank {
        None => scope.at("q_proj").linear(h, heads * query_dim),
        Some(rank) => {
            let latent = rms_norm(&scope.at("q_a_layernorm"), scope.at("q_a_proj").linear(h, rank), LATENT_EPS);
            scope.at("q_b_proj").linear(latent, heads * query_dim)
        }
    };
    let q = q.reshape(&[heads, query_dim]);
    let queries = q.slice(1, 0..nope_dim).concat(1, rotation.interleaved(q.slice(1, nope_dim..query_dim)));

    let a = scope.at("kv_a_proj_with_mqa").linear(h, kv_rank + rope_dim);
    let latent = rms_norm(&scope.at("kv_a_layernorm"), a.slice(0, 0..kv_rank), LATENT_EPS);
    let shared_key = rotation.interleaved(a.slice(0, kv_rank..kv_rank + rope_dim));
    let cache = scope.cached(latent.concat(0, shared_key).broadcast(0, 1)); // [1, kv_rank + rope_dim]

    let up = scope.at("kv_b_proj").tensor("weight", &[heads * (nope_dim + v_dim), kv_rank]);
    let up = up.reshape(&[heads, nope_dim + v_dim, kv_rank]);
    let (key_up, value_up) = (up.slice(1, 0..nope_dim), up.slice(1, nope_dim..nope_dim + v_dim));

    let mixed = queries.attend_projected(cache, key_up, value_up, softmax_scale as f32); // [heads, v_dim]
    scope.at("o_proj").linear(mixed.reshape(&[heads * v_dim]), h.width())
}

fn mixture<'b>(scope: &Scope<'_, 'b>, config: &MoeConfig, h: Tensor<'b>) -> Tensor<'b> {
    let routing = route(&scope.at("gate"), config, h);
    let routed = routed_experts(&scope.at("experts"), h, routing, config.experts, Swiglu::new(config.width));
    match config.shared_width {
        Some(width) => routed + Swiglu::new(width).dense(&scope.at("shared_experts"), h, false),
        None => routed,
    }
}

fn route<'b>(scope: &Scope<'_, 'b>, config: &MoeConfig, h: Tensor<'b>) -> Routing<'b> {
    // Not `linear`: the router's input stays in f32 whatever the numerics, because a rounding can change the choice.
    let affinity = softmax(h.contract(scope.tensor("weight", &[config.experts, h.width()])));
    let experts = config.groups.map_or(affinity, |groups| best_groups(affinity, groups)).top_k(config.chosen);
    let chosen = affinity.take(experts);
    let weights = if config.normalize {
        chosen / (chosen.reduce(Reduction::Sum, 0) + 1e-20)
    } else {
        chosen * config.scale as f32
    };
    Routing { experts, weights }
}
