//! Llama: grouped-query attention and a SwiGLU in every layer.

use dsc_ir::{Program, Tensor};

use crate::blocks::{Rotation, Scope, Swiglu};
use crate::config::LlamaConfig;
use crate::stack::Stack;

pub(crate) fn build(mut stack: Stack, config: &LlamaConfig) -> Program {
    let (mut x, angles) = stack.embed(&config.rope);
    for layer in stack.layers() {
        x = stack.attention(x, layer, angles, |scope, h, rotation| attention(scope, config, h, rotation));
        x = stack
            .feed_forward(x, layer, "dense", |scope, h| Swiglu::new(config.ffn_width).dense(scope, h, config.mlp_bias));
    }
    stack.head(x)
}

fn attention<'b>(scope: &Scope<'_, 'b>, config: &LlamaConfig, h: Tensor<'b>, rotation: Rotation<'b>) -> Tensor<'b> {
    let &LlamaConfig { heads, kv_heads, head_dim, attention_bias, .. } = config;
    let project =
        |name: &str, heads| scope.at(name).affine(h, heads * head_dim, attention_bias).reshape(&[heads, head_dim]);

    let queries = rotation.half_split(project("q_proj", heads));
    let keys = scope.cached(rotation.half_split(project("k_proj", kv_heads)));
    let values = scope.cached(project("v_proj", kv_heads));
    let mixed = queries.attend(keys, values, (head_dim as f64).powf(-0.5) as f32); // [heads, head_dim]
    scope.at("o_proj").affine(mixed.reshape(&[heads * head_dim]), h.width(), attention_bias)
}
