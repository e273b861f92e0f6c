//! What every family of models shares: a stack of layers between an embedding and a head.

use serde_json::Value;

use super::keys::Keys;
use super::kinds::{Flag, HIDDEN, LAYERS, POSITIONS, Real, VOCAB};
use super::latent::Generation;
use super::llama::Dense;
use super::{ConfigError, DeepseekV4Config, DeepseekV41Config, LatentConfig, LlamaConfig, Quantization};

/// A model's sizes and constants: positive, within limits and consistent with each other.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    pub layers: usize,
    pub norm_eps: f64,
    /// Whether the embedding matrix also serves as the head.
    pub tied_head: bool,
    pub max_positions: usize,
    pub stored: StoredType,
    /// `None` if all weights are plain.
    pub quantization: Option<Quantization>,
    pub family: Family,
}

/// The element type that the configuration claims. It is a guess for when there are no weights to look at.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum StoredType {
    Bf16,
    F16,
    F32,
}

/// The kind of layer, by `model_type`.
#[derive(Clone, Debug, PartialEq)]
pub enum Family {
    /// Llama, Qwen2 and Qwen3.
    Llama(LlamaConfig),
    /// DeepSeek-V2, V3 and V3.2.
    Latent(LatentConfig),
    DeepseekV4(DeepseekV4Config),
    DeepseekV41(DeepseekV41Config),
}

#[derive(Clone, Copy, PartialEq)]
enum ModelType {
    Dense(Dense),
    Latent(Generation),
    DeepseekV4,
    DeepseekV41,
}

const MODEL_TYPES: [(&str, ModelType); 8] = [
    ("deepseek_v2", ModelType::Latent(Generation::V2)),
    ("deepseek_v3", ModelType::Latent(Generation::V3)),
    ("deepseek_v32", ModelType::Latent(Generation::V32)),
    ("deepseek_v4", ModelType::DeepseekV4),
    ("deepseek_v41", ModelType::DeepseekV41),
    ("llama", ModelType::Dense(Dense::Llama)),
    ("qwen2", ModelType::Dense(Dense::Qwen2)),
    ("qwen3", ModelType::Dense(Dense::Qwen3)),
];
/// The last two say nothing of the tensors that are not packed, and headers have the last word in any case.
const STORED_TYPES: [(&str, StoredType); 5] = [
    ("bfloat16", StoredType::Bf16),
    ("float16", StoredType::F16),
    ("float32", StoredType::F32),
    ("auto", StoredType::Bf16),
    ("float8_e4m3fn", StoredType::Bf16),
];

impl Architecture {
    /// A family's default sizes describe one large model. A `config.json` may lean on them, since transformers
    /// can leave them out when it saves; a definition written by hand may not.
    pub(super) fn require_sizes(keys: &mut Keys) -> Result<(), ConfigError> {
        let width = match keys.choice("model_type", &MODEL_TYPES, None)? {
            ModelType::Dense(_) | ModelType::Latent(_) => "intermediate_size",
            ModelType::DeepseekV4 | ModelType::DeepseekV41 => "moe_intermediate_size",
        };
        keys.require_all(&["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", width])
    }

    pub(super) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        let model_type = keys.choice("model_type", &MODEL_TYPES, None)?;
        let (vocab, hidden, layers, max_positions, norm_eps) = match model_type {
            ModelType::Dense(Dense::Llama) => (32000, 4096, 32, 2048, 1e-6),
            ModelType::Dense(Dense::Qwen2 | Dense::Qwen3) => (151936, 4096, 32, 32768, 1e-6),
            ModelType::Latent(Generation::V2) => (102400, 4096, 32, 2048, 1e-6),
            ModelType::Latent(Generation::V3) => (129280, 7168, 61, 4096, 1e-6),
            ModelType::Latent(Generation::V32) => (129280, 7168, 61, 163840, 1e-6),
            ModelType::DeepseekV4 => (129280, 4096, 43, 1 << 20, 1e-6),
            ModelType::DeepseekV41 => (129280, 5120, 40, 1 << 20, 1e-20),
        };
        let hidden = keys.assume("hidden_size", HIDDEN, hidden)?;
        let layers = keys.assume("num_hidden_layers", LAYERS, layers)?;
        let max_positions = keys.assume("max_position_embeddings", POSITIONS, max_positions)?;
        let has_streams = matches!(model_type, ModelType::DeepseekV4 | ModelType::DeepseekV41);
        let quantization = Quantization::read(keys, has_streams)?;
        if !has_streams {
            refuse_window(keys, model_type, layers, max_positions)?;
        }
        refuse_other_maths(keys)?;
        let vocab = keys.assume("vocab_size", VOCAB, vocab)?;
        Ok(Self {
            vocab,
            hidden,
            layers,
            norm_eps: keys.assume("rms_norm_eps", Real(1e-30..=1.0), norm_eps)?,
            tied_head: keys.assume("tie_word_embeddings", Flag, false)?,
            max_positions,
            stored: keys.choice("dtype", &STORED_TYPES, Some("bfloat16"))?,
            quantization,
            family: match model_type {
                ModelType::Dense(kind) => Family::Llama(LlamaConfig::read(keys, kind, hidden, max_positions)?),
                ModelType::Latent(generation) => {
                    Family::Latent(LatentConfig::read(keys, generation, layers, max_positions)?)
                }
                ModelType::DeepseekV4 => {
                    Family::DeepseekV4(DeepseekV4Config::read(keys, hidden, layers, max_positions, quantization)?)
                }
                ModelType::DeepseekV41 => Family::DeepseekV41(DeepseekV41Config::read(
                    keys,
                    vocab,
                    hidden,
                    layers,
                    max_positions,
                    quantization,
                )?),
            },
        })
    }
}

/// Keys that would change the result of any family if they were ignored.
fn refuse_other_maths(keys: &Keys) -> Result<(), ConfigError> {
    if keys.peek("hidden_act").is_none_or(|name| name != "swish") {
        keys.only("hidden_act", "silu")?;
    }
    keys.only("is_causal", true)?;
    keys.only("attn_logit_softcapping", Value::Null)?;
    keys.only("final_logit_softcapping", Value::Null)
}

/// For the families in which every layer sees the whole context.
fn refuse_window(keys: &Keys, model_type: ModelType, layers: usize, max_positions: usize) -> Result<(), ConfigError> {
    let is_qwen = matches!(model_type, ModelType::Dense(Dense::Qwen2 | Dense::Qwen3));
    let at_least =
        |key, least: usize| keys.peek(key).and_then(Value::as_f64).is_some_and(|number| number >= least as f64);
    // Qwen's window is off unless it is switched on, and even then only in layers from `max_window_layers` on.
    let is_on = keys.peek("use_sliding_window").map_or(!is_qwen, |used| used != false);
    if !is_on || at_least("sliding_window", max_positions) || (is_qwen && at_least("max_window_layers", layers)) {
        return Ok(());
    }
    if is_qwen { keys.only("use_sliding_window", false) } else { keys.only("sliding_window", Value::Null) }
}
