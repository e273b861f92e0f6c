//! The keys of `model_type` deepseek_v41: several residual streams, sparse attention, experts and Engram.
//!
//! An absent size or constant takes the released model's value. Lists may go on past the last layer, for draft layers
//! or because `num_hidden_layers` was lowered; what lies there is dropped, from the canonical form too.

mod attention;
mod engram;
mod multipliers;
mod schedule;

pub use attention::SparseAttentionConfig;
pub use engram::{EngramConfig, EngramTable};
pub use schedule::{Candidates, LayerMode};

use super::keys::{EXPERTS, FFN_WIDTH, Flag, Keys, LAYERS, Real, Size};
use super::quantization::ensure_whole_groups;
use super::{ConfigError, Quantization};
use schedule::Schedule;

const STREAMS: Size = Size(1..=16);
const SINKHORN_ITERATIONS: Size = Size(1..=256);
/// A run of positions, of entries or of blocks.
const SPAN: Size = Size(1..=1 << 20);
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
    /// `None` if all weights are plain.
    pub quantization: Option<Quantization>,
}

/// Hyper-connections: residual streams that each sublayer mixes.
#[derive(Clone, Debug, PartialEq)]
pub struct HyperConfig {
    pub streams: usize,
    /// At least 1.
    pub sinkhorn_iterations: usize,
    pub eps: f64,
}

/// Routed experts and one shared expert, all of one width, with a clamped SwiGLU.
#[derive(Clone, Debug, PartialEq)]
pub struct ClampedMoeConfig {
    pub experts: usize,
    /// Experts per token.
    pub chosen: usize,
    pub width: usize,
    /// Whether the chosen experts' scores are divided by their sum. False if only one is chosen.
    pub normalize: bool,
    /// Multiplies the scores, normalised or not.
    pub scale: f64,
    /// `None` for no clamp.
    pub limit: Option<f64>,
}

impl DeepseekV41Config {
    pub(super) fn read(
        keys: &mut Keys,
        vocab: usize,
        hidden: usize,
        layers: usize,
        max_positions: usize,
    ) -> Result<Self, ConfigError> {
        let quantization = Quantization::read(keys)?;
        let schedule = Schedule::read(keys, layers)?;
        let attention = SparseAttentionConfig::read(keys, schedule.candidate_source(), max_positions)?;
        let moe = ClampedMoeConfig::read(keys)?;
        let engram = EngramConfig::read(keys, vocab, layers)?;
        if quantization.is_some_and(|quantization| quantization.fp4_experts) {
            ensure_whole_groups(keys, "hidden_size", hidden, "FP4 experts")?;
            ensure_whole_groups(keys, "moe_intermediate_size", moe.width, "FP4 experts")?;
        }
        if let (Some(_), Some(engram)) = (quantization, &engram) {
            ensure_whole_groups(keys, "engram_head_dim", engram.head_dim, "FP8 tables")?;
        }
        Ok(Self {
            streams: HyperConfig::read(keys)?,
            attention,
            moe,
            layers: schedule.modes(keys)?,
            engram,
            quantization,
        })
    }
}

impl HyperConfig {
    fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        Ok(Self {
            streams: keys.assume("hc_mult", STREAMS, 4)?,
            sinkhorn_iterations: keys.assume("hc_sinkhorn_iters", SINKHORN_ITERATIONS, 20)?,
            eps: keys.assume("hc_eps", Real(0.0..=1.0), 1e-6)?,
        })
    }
}

impl ClampedMoeConfig {
    fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        keys.only("scoring_func", "sqrtsoftplus")?;
        keys.only("topk_method", "noaux_tc")?;
        keys.only("n_group", 1)?;
        keys.only("topk_group", 1)?;
        keys.only("first_k_dense_replace", 0)?;
        keys.only("moe_layer_freq", 1)?;
        keys.only("mlp_bias", false)?;
        if keys.removable("n_shared_experts", EXPERTS, 1)? != Some(1) {
            return Err(
                keys.unsupported("n_shared_experts", "this architecture only with one shared expert".to_owned())
            );
        }

        let experts = keys.assume("n_routed_experts", EXPERTS, 384)?;
        let chosen = keys.assume("num_experts_per_tok", EXPERTS, 6)?;
        keys.ensure(chosen <= experts, "num_experts_per_tok", format!("at most `n_routed_experts` ({experts})"))?;
        let limit = keys.nullable("swiglu_limit", Real(0.0..=1e6), 0.0, 10.0)?;
        Ok(Self {
            experts,
            chosen,
            width: keys.assume("moe_intermediate_size", FFN_WIDTH, 2304)?,
            normalize: keys.assume("norm_topk_prob", Flag, true)? && chosen > 1,
            scale: keys.assume("routed_scaling_factor", Real(1e-6..=1e6), 1.5)?,
            limit: (limit > 0.0).then_some(limit),
        })
    }
}
