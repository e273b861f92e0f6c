//! What every family of models shares: a stack of layers between an embedding and a head.

use serde_json::Value;

use super::keys::{Flag, HIDDEN, Keys, LAYERS, POSITIONS, Real, VOCAB};
use super::{ConfigError, DeepseekV2Config, DeepseekV41Config, LlamaConfig};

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
    Llama(LlamaConfig),
    DeepseekV2(DeepseekV2Config),
    DeepseekV41(DeepseekV41Config),
}

#[derive(Clone, Copy, PartialEq)]
enum ModelType {
    Llama,
    DeepseekV2,
    DeepseekV41,
}

const MODEL_TYPES: [(&str, ModelType); 3] =
    [("deepseek_v2", ModelType::DeepseekV2), ("deepseek_v41", ModelType::DeepseekV41), ("llama", ModelType::Llama)];
const STORED_TYPES: [(&str, StoredType); 3] =
    [("bfloat16", StoredType::Bf16), ("float16", StoredType::F16), ("float32", StoredType::F32)];

impl Architecture {
    /// A family's default sizes describe one large model. A `config.json` may lean on them, since transformers
    /// can leave them out when it saves; a definition written by hand may not.
    pub(super) fn require_sizes(keys: &mut Keys) -> Result<(), ConfigError> {
        let width = match keys.choice("model_type", &MODEL_TYPES, None)? {
            ModelType::Llama | ModelType::DeepseekV2 => "intermediate_size",
            ModelType::DeepseekV41 => "moe_intermediate_size",
        };
        keys.require_all(&["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", width])
    }

    pub(super) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        let model_type = keys.choice("model_type", &MODEL_TYPES, None)?;
        let (vocab, hidden, layers, max_positions, norm_eps) = match model_type {
            ModelType::Llama => (32000, 4096, 32, 2048, 1e-6),
            ModelType::DeepseekV2 => (102400, 4096, 32, 2048, 1e-6),
            ModelType::DeepseekV41 => (129280, 5120, 40, 1 << 20, 1e-20),
        };
        let hidden = keys.assume("hidden_size", HIDDEN, hidden)?;
        let layers = keys.assume("num_hidden_layers", LAYERS, layers)?;
        let max_positions = keys.assume("max_position_embeddings", POSITIONS, max_positions)?;
        if model_type != ModelType::DeepseekV41 {
            refuse_quantization(keys)?;
            refuse_window(keys, max_positions)?;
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
            family: match model_type {
                ModelType::Llama => Family::Llama(LlamaConfig::read(keys, hidden, max_positions)?),
                ModelType::DeepseekV2 => Family::DeepseekV2(DeepseekV2Config::read(keys, layers, max_positions)?),
                ModelType::DeepseekV41 => {
                    Family::DeepseekV41(DeepseekV41Config::read(keys, vocab, hidden, layers, max_positions)?)
                }
            },
        })
    }
}

fn refuse_quantization(keys: &Keys) -> Result<(), ConfigError> {
    // The method comes first, so that the message names it.
    let markers = ["quantization_config.quant_method", "quantization_config", "compression_config", "quantization"];
    match markers.into_iter().find(|key| keys.peek(key).is_some()) {
        Some(key) => {
            Err(keys.unsupported(key, "BF16, F16 and F32 checkpoints; use the model's unquantised release".to_owned()))
        }
        None => Ok(()),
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

fn refuse_window(keys: &Keys, max_positions: usize) -> Result<(), ConfigError> {
    let window_is_off = keys.peek("use_sliding_window").is_some_and(|used| used == false);
    let window_holds_all =
        keys.peek("sliding_window").and_then(Value::as_f64).is_some_and(|window| window >= max_positions as f64);
    if window_is_off || window_holds_all { Ok(()) } else { keys.only("sliding_window", Value::Null) }
}
