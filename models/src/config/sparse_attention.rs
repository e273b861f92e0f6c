//! The sizes and rotations that all layers' attention shares, in DeepSeek-V4 and V4.1.

use super::keys::Keys;
use super::kinds::{HEAD_DIM, HEADS, HIDDEN, SPAN};
use super::streams::UsualSizes;
use super::{ConfigError, Rope, rope};

/// Attention over a window and over the compressed entries that an indexer selects.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseAttentionConfig {
    pub heads: usize,
    /// Even. The rotated part is included.
    pub head_dim: usize,
    /// The rotated tail of a head or of an index head. Even.
    pub rope_dim: usize,
    pub q_rank: usize,
    /// Divides `heads * head_dim`.
    pub out_groups: usize,
    /// The width to which each group is projected.
    pub out_rank: usize,
    /// Positions, the query's own included.
    pub window: usize,
    /// For layers with no compressed entries. Like `compressed_rope`, it has amplitude 1 and frequencies exact in f32.
    pub window_rope: Rope,
    /// For every other layer, its window included.
    pub compressed_rope: Rope,
    pub index_heads: usize,
    /// Even.
    pub index_dim: usize,
    /// Entries that a query attends to.
    pub selected: usize,
}

impl SparseAttentionConfig {
    pub(super) fn read(keys: &mut Keys, usual: &UsualSizes, max_positions: usize) -> Result<Self, ConfigError> {
        keys.only("num_key_value_heads", 1)?;
        keys.only("attention_bias", false)?;
        keys.only("use_sliding_window", true)?;

        let rope_dim = keys.assume("qk_rope_head_dim", HEAD_DIM, 64)?;
        keys.ensure(rope_dim.is_multiple_of(2), "qk_rope_head_dim", "even")?;
        let [window_rope, compressed_rope] = rope::window_and_compressed(keys, rope_dim, max_positions)?;

        let heads = keys.assume("num_attention_heads", HEADS, 64)?;
        let head_dim = cached_width(keys, "head_dim", 512, rope_dim)?;
        let out_groups = keys.assume("o_groups", HEADS, 8)?;
        let divisor = format!("a divisor of `num_attention_heads` times `head_dim` ({})", heads * head_dim);
        keys.ensure((heads * head_dim).is_multiple_of(out_groups), "o_groups", divisor)?;

        let selected = keys.assume("index_topk", SPAN, 512)?;
        Ok(Self {
            heads,
            head_dim,
            rope_dim,
            q_rank: keys.assume("q_lora_rank", HIDDEN, usual.q_rank)?,
            out_groups,
            out_rank: keys.assume("o_lora_rank", HIDDEN, 1024)?,
            window: keys.assume("sliding_window", SPAN, 128)?,
            window_rope,
            compressed_rope,
            index_heads: keys.assume("index_n_heads", HEADS, usual.index_heads)?,
            index_dim: cached_width(keys, "index_head_dim", 128, rope_dim)?,
            selected,
        })
    }
}

/// The width of a vector that is rotated and then cached.
fn cached_width(keys: &mut Keys, key: &str, default: usize, rope_dim: usize) -> Result<usize, ConfigError> {
    let width = keys.assume(key, HEAD_DIM, default)?;
    keys.ensure(width.is_multiple_of(2), key, "even, as the cache packs two values into a byte")?;
    keys.ensure(width >= rope_dim, key, format!("at least `qk_rope_head_dim` ({rope_dim})"))?;
    Ok(width)
}
