//! The keys of `model_type` llama, qwen2 and qwen3.

use serde_json::Value;

use super::keys::Keys;
use super::kinds::{FFN_WIDTH, Flag, HEAD_DIM, HEADS};
use super::rope::RopeKeys;
use super::{ConfigError, Rope};

/// Dense layers with grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub struct LlamaConfig {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// Even. `heads * head_dim` need not be the hidden width.
    pub head_dim: usize,
    pub ffn_width: usize,
    /// Whether the projections to queries, keys and values have a bias.
    pub attention_bias: bool,
    pub output_bias: bool,
    /// Whether each head's query and key are normed before they are rotated.
    pub head_norms: bool,
    /// Whether all three feed-forward projections have a bias.
    pub mlp_bias: bool,
    /// Rotates whole heads, in half-split pairs.
    pub rope: Rope,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dense {
    Llama,
    Qwen2,
    Qwen3,
}

impl LlamaConfig {
    pub(super) fn read(keys: &mut Keys, kind: Dense, hidden: usize, max_positions: usize) -> Result<Self, ConfigError> {
        let heads = keys.assume("num_attention_heads", HEADS, 32)?;
        // Qwen's default is a constant, which transformers cannot use unless it divides the heads.
        let usual = if kind != Dense::Llama && heads.is_multiple_of(32) { 32 } else { heads };
        let kv_heads = keys.nullable("num_key_value_heads", HEADS, heads, usual)?;
        let divisor = format!("a divisor of `num_attention_heads` ({heads})");
        keys.ensure(heads.is_multiple_of(kv_heads), "num_key_value_heads", divisor)?;

        let derivable = keys.peek("head_dim").is_some() || kind == Dense::Qwen3 || hidden.is_multiple_of(heads);
        let divisor = format!("a divisor of `hidden_size` ({hidden}) unless `head_dim` is set");
        keys.ensure(derivable, "num_attention_heads", divisor)?;
        let head_dim = keys.or("head_dim", HEAD_DIM, if kind == Dense::Qwen3 { 128 } else { hidden / heads })?;
        let fits = head_dim.is_multiple_of(2) && HEAD_DIM.0.contains(&head_dim);
        keys.ensure(fits, "head_dim", format!("even and at most {}", HEAD_DIM.0.end()))?;

        let (attention_bias, output_bias) = match kind {
            // No key says so, and none changes it.
            Dense::Qwen2 => (true, false),
            Dense::Llama | Dense::Qwen3 => keys.or("attention_bias", Flag, false).map(|bias| (bias, bias))?,
        };
        if kind != Dense::Llama {
            keys.only("mlp_bias", false)?;
            keys.only("use_mrope", false)?;
            keys.only("dual_chunk_attention_config", Value::Null)?;
        }
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            ffn_width: keys.assume("intermediate_size", FFN_WIDTH, if kind == Dense::Llama { 11008 } else { 22016 })?,
            attention_bias,
            output_bias,
            head_norms: kind == Dense::Qwen3,
            mlp_bias: keys.or("mlp_bias", Flag, false)?,
            rope: RopeKeys::read(keys, head_dim, max_positions)?.for_dense(keys)?,
        })
    }
}
