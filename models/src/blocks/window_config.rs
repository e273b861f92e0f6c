//! The keys of windowed attention with compressed entries.

use std::collections::BTreeSet;

use crate::keys::kinds::{HEAD_DIM, HEADS, HIDDEN, SPAN};
use crate::keys::{ConfigError, Keys, Rope, rope};

pub(crate) const WINDOW_KEYS: &str = "
    num_key_value_heads head_dim attention_bias qk_rope_head_dim q_lora_rank o_groups o_lora_rank
    compress_ratios compress_rope_theta index_n_heads index_head_dim index_topk";

/// The most compression ratios in a model. The compiler makes kernels for each, so more would keep it busy for minutes.
/// Releases have two.
const DISTINCT_RATIOS: usize = 8;

/// The sizes of attention over a sliding window and over the compressed entries that an indexer selects.
#[derive(Clone, Debug, PartialEq)]
pub struct WindowConfig {
    pub heads: usize,
    /// The width of a head, which is even and includes the part that RoPE turns.
    pub head_dim: usize,
    /// The number of values that RoPE turns at the end of a head or of an index head, which is even.
    pub rope_dim: usize,
    pub q_rank: usize,
    /// The number of groups of the output projection, which divides `heads * head_dim`.
    pub out_groups: usize,
    /// The width to which each group is projected.
    pub out_rank: usize,
    /// The number of positions in the window, including the query's own.
    pub window: usize,
    /// RoPE for layers with no compressed entries. Both rotations have amplitude 1 and frequencies exact in f32.
    pub window_rope: Rope,
    /// RoPE for the layers with compressed entries, which use it in their windows too.
    pub compressed_rope: Rope,
    pub index_heads: usize,
    /// The width of an index head, which is even.
    pub index_dim: usize,
    /// The number of entries that a query attends to.
    pub selected: usize,
}

impl WindowConfig {
    /// Reads the sizes. `q_rank` and `index_heads` are the defaults for absent keys.
    pub(crate) fn read(
        keys: &mut Keys,
        q_rank: usize,
        index_heads: usize,
        max_positions: usize,
    ) -> Result<Self, ConfigError> {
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
            q_rank: keys.assume("q_lora_rank", HIDDEN, q_rank)?,
            out_groups,
            out_rank: keys.assume("o_lora_rank", HIDDEN, 1024)?,
            window: keys.assume("sliding_window", SPAN, 128)?,
            window_rope,
            compressed_rope,
            index_heads: keys.assume("index_n_heads", HEADS, index_heads)?,
            index_dim: cached_width(keys, "index_head_dim", 128, rope_dim)?,
            selected,
        })
    }
}

/// Reads the width of a vector that is rotated and then cached.
fn cached_width(keys: &mut Keys, key: &str, default: usize, rope_dim: usize) -> Result<usize, ConfigError> {
    let width = keys.assume(key, HEAD_DIM, default)?;
    keys.ensure(width.is_multiple_of(2), key, "even, as the cache packs two values into a byte")?;
    keys.ensure(width >= rope_dim, key, format!("at least `qk_rope_head_dim` ({rope_dim})"))?;
    Ok(width)
}

/// Refuses `compress_ratios` if its `ratios` are too varied.
pub(crate) fn ensure_few_ratios(keys: &Keys, ratios: &[usize]) -> Result<(), ConfigError> {
    let distinct: BTreeSet<_> = ratios.iter().filter(|&&ratio| ratio > 0).collect();
    let expected = format!("a list of at most {DISTINCT_RATIOS} different ratios besides 0");
    keys.ensure(distinct.len() <= DISTINCT_RATIOS, "compress_ratios", expected)
}
