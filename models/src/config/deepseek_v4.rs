//! The keys of `model_type` deepseek_v4. An absent size or constant takes V4-Flash's value.

use serde_json::Value;

use super::keys::Keys;
use super::kinds::{LAYERS, List, SPAN};
use super::streams::UsualSizes;
use super::{ClampedMoeConfig, ConfigError, HyperConfig, Quantization, SparseAttentionConfig};

const USUAL: UsualSizes = UsualSizes { q_rank: 1024, index_heads: 64, experts: 256, expert_width: 2048 };

/// The one ratio whose groups overlap, and whose entries an indexer selects from.
const INDEXED_RATIO: usize = 4;

/// DeepSeek-V4.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV4Config {
    pub streams: HyperConfig,
    pub attention: SparseAttentionConfig,
    pub moe: ClampedMoeConfig,
    /// For each layer, if it attends to more than its window.
    pub compressors: Vec<Option<Compressor>>,
    /// In layers before this one, a table gives each token's experts.
    pub hash_layers: usize,
}

/// How a layer pools positions into entries.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Compressor {
    /// Positions for each entry.
    pub ratio: usize,
    /// If so, an entry also pools the group before its own, and a query sees a selection of entries instead of all.
    pub is_indexed: bool,
}

impl DeepseekV4Config {
    pub(super) fn read(
        keys: &mut Keys,
        hidden: usize,
        layers: usize,
        max_positions: usize,
        quantization: Option<Quantization>,
    ) -> Result<Self, ConfigError> {
        // These belong to V4.1, whose other maths this is not.
        ["kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"]
            .iter()
            .try_for_each(|key| keys.only(key, Value::Null))?;
        // Further ratios belong to draft layers.
        let mut ratios = keys.required("compress_ratios", List(SPAN.or_zero()))?;
        keys.ensure(
            ratios.len() >= layers,
            "compress_ratios",
            format!("a list with a ratio for each of {layers} layers"),
        )?;
        ratios.truncate(layers);
        keys.record("compress_ratios", ratios.clone());

        let moe = ClampedMoeConfig::read(keys, &USUAL)?;
        Quantization::ensure_experts_fit(quantization, keys, hidden, moe.width)?;
        let compressor = |ratio| (ratio > 0).then_some(Compressor { ratio, is_indexed: ratio == INDEXED_RATIO });
        Ok(Self {
            streams: HyperConfig::read(keys)?,
            attention: SparseAttentionConfig::read(keys, &USUAL, max_positions)?,
            moe,
            compressors: ratios.into_iter().map(compressor).collect(),
            hash_layers: keys.assume("num_hash_layers", LAYERS.or_zero(), 3)?,
        })
    }
}
