//! Llama, Qwen2 and Qwen3: grouped-query attention and a SwiGLU in every layer.

use dsc_ir::{Program, Tensor};

use crate::blocks::{Rotation, Scope, Swiglu, rms_norm};
use crate::config::LlamaConfig;
use crate::stack::Stack;

pub(crate) fn build(mut stack: Stack, config: &LlamaConfig) -> Program {
    let eps = stack.draft.architecture.norm_eps;
    let (mut x, angles) = stack.embed(&config.rope);
    for layer in stack.layers() {
        x = stack.attention(x, layer, angles, |scope, h, rotation| attention(scope, config, eps, h, rotation));
        x = stack
            .feed_forward(x, layer, "dense", |scope, h| Swiglu::new(config.ffn_width).dense(scope, h, config.mlp_bias));
    }
    stack.head(x)
}

fn attention<'b>(
    scope: &Scope<'_, 'b>,
    config: &LlamaConfig,
    eps: f64,
    h: Tensor<'b>,
    rotation: Rotation<'b>,
) -> Tensor<'b> {
    let &LlamaConfig { heads, kv_heads, head_dim, attention_bias, .. } = config;
    let project =
        |name: &str, heads| scope.packed(name).affine(h, heads * head_dim, attention_bias).reshape(&[heads, head_dim]);
    let rotate =
        |norm: &str, x| rotation.half_split(if config.head_norms { rms_norm(&scope.at(norm), x, eps) } else { x });

    let queries = rotate("q_norm", project("q_proj", heads));
    let keys = scope.cached(rotate("k_norm", project("k_proj", kv_heads)));
    let values = scope.cached(project("v_proj", kv_heads));
    let mixed = queries.attend(keys, values, (head_dim as f64).powf(-0.5) as f32); // [heads, head_dim]
    scope.packed("o_proj").affine(mixed.reshape(&[heads * head_dim]), h.width(), config.output_bias)
}
