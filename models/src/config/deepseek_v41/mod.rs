//! The keys of `model_type` deepseek_v41: several residual streams, sparse attention, experts and Engram.
//!
//! An absent size or constant takes the released model's value. Lists may go on past the last layer, for draft layers
//! or because `num_hidden_layers` was lowered; what lies there is dropped, from the canonical form too.

mod engram;
mod multipliers;
mod schedule;

pub use engram::{EngramConfig, EngramTable};
pub use schedule::{Candidates, LayerMode};

use super::keys::Keys;
use super::kinds::{LAYERS, Size};
use super::quantization::ensure_whole_groups;
use super::streams::UsualSizes;
use super::{ClampedMoeConfig, ConfigError, HyperConfig, Quantization, SparseAttentionConfig};
use schedule::Schedule;

const USUAL: UsualSizes = UsualSizes { q_rank: 1280, index_heads: 32, experts: 384, expert_width: 2304 };

/// Layers are numbered from 0.
const LAYER_ID: Size = LAYERS.or_zero();

/// The text model of DeepSeek-V4.1.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV41Config {
    pub streams: HyperConfig,
    pub attention: SparseAttentionConfig,
    pub moe: ClampedMoeConfig,
    /// One for each layer.
    pub layers: Vec<LayerMode>,
    /// `None` if no layer has a table.
    pub engram: Option<EngramConfig>,
    /// Present if, and only if, a layer picks them.
    pub candidates: Option<Candidates>,
}

impl DeepseekV41Config {
    pub(super) fn read(
        keys: &mut Keys,
        vocab: usize,
        hidden: usize,
        layers: usize,
        max_positions: usize,
        quantization: Option<Quantization>,
    ) -> Result<Self, ConfigError> {
        let schedule = Schedule::read(keys, layers)?;
        let attention = SparseAttentionConfig::read(keys, &USUAL, max_positions)?;
        let candidates =
            schedule.candidate_source().map(|layer| Candidates::read(keys, layer, attention.selected)).transpose()?;
        let mut moe = ClampedMoeConfig::read(keys, &USUAL)?;
        // Unlike V4, it leaves a single expert's score as it is.
        moe.normalize &= moe.chosen > 1;
        let engram = EngramConfig::read(keys, vocab, layers)?;
        Quantization::ensure_experts_fit(quantization, keys, hidden, moe.width)?;
        if let (Some(_), Some(engram)) = (quantization, &engram) {
            ensure_whole_groups(keys, "engram_head_dim", engram.head_dim, "FP8 tables")?;
        }
        Ok(Self {
            streams: HyperConfig::read(keys)?,
            attention,
            moe,
            layers: schedule.modes(keys)?,
            engram,
            candidates,
        })
    }
}
