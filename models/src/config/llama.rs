//! The keys of `model_type` llama.

use super::keys::{FFN_WIDTH, Flag, HEAD_DIM, HEADS, Keys};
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
    /// Whether all four attention projections have a bias.
    pub attention_bias: bool,
    /// Whether all three feed-forward projections have a bias.
    pub mlp_bias: bool,
    /// Rotates whole heads, in half-split pairs.
    pub rope: Rope,
}

impl LlamaConfig {
    pub(super) fn read(keys: &mut Keys, hidden: usize, max_positions: usize) -> Result<Self, ConfigError> {
        let heads = keys.assume("num_attention_heads", HEADS, 32)?;
        let kv_heads = keys.assume("num_key_value_heads", HEADS, heads)?;
        let divisor = format!("a divisor of `num_attention_heads` ({heads})");
        keys.ensure(heads.is_multiple_of(kv_heads), "num_key_value_heads", divisor)?;

        let derivable = keys.peek("head_dim").is_some() || hidden.is_multiple_of(heads);
        let divisor = format!("a divisor of `hidden_size` ({hidden}) unless `head_dim` is set");
        keys.ensure(derivable, "num_attention_heads", divisor)?;
        let head_dim = keys.or("head_dim", HEAD_DIM, hidden / heads)?;
        let fits = head_dim.is_multiple_of(2) && HEAD_DIM.0.contains(&head_dim);
        keys.ensure(fits, "head_dim", format!("even and at most {}", HEAD_DIM.0.end()))?;

        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            ffn_width: keys.assume("intermediate_size", FFN_WIDTH, 11008)?,
            attention_bias: keys.or("attention_bias", Flag, false)?,
            mlp_bias: keys.or("mlp_bias", Flag, false)?,
            rope: RopeKeys::read(keys, head_dim, max_positions)?.for_dense(keys)?,
        })
    }
}
