//! Llama, Qwen2 and Qwen3: GQA and a dense SwiGLU in every layer.

mod gguf;

use std::sync::Arc;

use dsc_ir::Program;
use serde_json::Value;

use crate::architecture::{Network, refuse_sliding_window};
use crate::blocks::{Decoder, GQA_KEYS, Gqa, GqaDefaults, Multipliers, Swiglu};
use crate::builder::ModelBuilder;
use crate::family::{Defaults, Dimensions, Family, ModelType, ReadResult, builtin};
use crate::keys::kinds::{FFN_WIDTH, Flag};
use crate::keys::{Keys, per_layer};
use crate::tensors::Convention;

pub(super) const FAMILY: Family = Family {
    model_types: &[
        LLAMA,
        ModelType { names: &["qwen2"], read: |keys, model| read_qwen(keys, model, Qwen::Two), ..QWEN },
        ModelType { names: &["qwen3"], read: |keys, model| read_qwen(keys, model, Qwen::Three), ..QWEN },
    ],
    keys: &[
        GQA_KEYS,
        "intermediate_size mlp_bias max_window_layers use_mrope dual_chunk_attention_config",
        "is_llama_config max_sequence_length",
    ],
    width_key: "intermediate_size",
    convention: Convention::TRANSFORMERS,
    gguf: &gguf::DIALECT,
    builtins: &[
        builtin!("deepseek-r1-distill-llama-8b", "A Llama trained on R1's reasoning: 8.0B weights, 16 GB"),
        builtin!("deepseek-r1-distill-qwen-1.5b", "A Qwen2 trained on R1's reasoning: 1.8B weights, 3.6 GB"),
        builtin!("qwen3-8b", "Qwen3-8B, the base of a later R1 distill: 8.2B weights, 16 GB"),
        builtin!("smollm2-135m", "SmolLM2, a small Llama tuned for chat: 135M weights, 269 MB"),
    ],
};

const LLAMA: ModelType = ModelType {
    names: &["llama"],
    defaults: Defaults { vocab: 32000, hidden: 4096, layers: 32, max_positions: 2048, norm_eps: 1e-6 },
    chat_format: None,
    translate: per_layer::full_attention,
    read: read_llama,
};

const QWEN: ModelType =
    ModelType { defaults: Defaults { vocab: 151936, max_positions: 32768, ..LLAMA.defaults }, ..LLAMA };

#[derive(Clone, Copy)]
enum Qwen {
    Two,
    Three,
}

/// The layers of a Llama or a Qwen.
#[derive(Clone, Debug, PartialEq)]
pub struct Llama {
    pub attention: Gqa,
    pub ffn: Swiglu,
    /// Whether all three feed-forward projections have a bias.
    pub mlp_bias: bool,
}

fn read_llama(keys: &mut Keys, model: Dimensions) -> ReadResult {
    refuse_sliding_window(keys, model.max_positions)?;
    let plain = Gqa::read(keys, model, GqaDefaults::default())?;
    let bias = keys.or("attention_bias", Flag, false)?;
    with_ffn(keys, Gqa { qkv_bias: bias, output_bias: bias, ..plain }, 11008)
}

fn read_qwen(keys: &mut Keys, model: Dimensions, version: Qwen) -> ReadResult {
    // Qwen's window is off unless it is switched on, and even then it applies only from `max_window_layers` on.
    if !keys.is_at_least("sliding_window", model.max_positions) && !keys.is_at_least("max_window_layers", model.layers)
    {
        keys.only("use_sliding_window", false)?;
    }
    keys.only("mlp_bias", false)?;
    keys.only("use_mrope", false)?;
    keys.only("dual_chunk_attention_config", Value::Null)?;
    let defaults = GqaDefaults { kv_heads: Some(32), head_dim: None };
    let attention = match version {
        // Qwen2 always has these biases, whatever `attention_bias` says.
        Qwen::Two => Gqa { qkv_bias: true, ..Gqa::read(keys, model, defaults)? },
        Qwen::Three => {
            let plain = Gqa::read(keys, model, GqaDefaults { head_dim: Some(128), ..defaults })?;
            let bias = keys.or("attention_bias", Flag, false)?;
            Gqa { qkv_bias: bias, output_bias: bias, qk_norm: true, ..plain }
        }
    };
    with_ffn(keys, Gqa { is_interleaved_in_gguf: false, ..attention }, 22016)
}

fn with_ffn(keys: &mut Keys, attention: Gqa, default_width: usize) -> ReadResult {
    let ffn = Swiglu::new(keys.assume("intermediate_size", FFN_WIDTH, default_width)?);
    Ok(Arc::new(Llama { attention, ffn, mlp_bias: keys.or("mlp_bias", Flag, false)? }))
}

impl Network for Llama {
    fn build(&self, builder: ModelBuilder) -> Program {
        let model = builder.architecture;
        let mut decoder = Decoder::embed(builder, &self.attention.rope, Multipliers::NONE);
        for layer in 0..model.layers {
            decoder.attention(layer, |scope, h, rotation| self.attention.apply(scope, h, rotation, model.norm_eps));
            decoder.feed_forward(layer, "dense", |scope, h| self.ffn.dense(&scope.at("mlp"), h, self.mlp_bias));
        }
        decoder.head()
    }
}
