//! The residual streams and the experts that DeepSeek-V4 and V4.1 have in common.

use super::ConfigError;
use super::keys::Keys;
use super::kinds::{EXPERTS, FFN_WIDTH, Flag, Real, Size};

const STREAMS: Size = Size(1..=16);
const SINKHORN_ITERATIONS: Size = Size(1..=256);

/// The sizes in which the released models differ, for keys that are absent.
pub(super) struct UsualSizes {
    pub(super) q_rank: usize,
    pub(super) index_heads: usize,
    pub(super) experts: usize,
    pub(super) expert_width: usize,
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
    /// Whether the chosen experts' scores are divided by their sum.
    pub normalize: bool,
    /// Multiplies the scores, normalised or not.
    pub scale: f64,
    /// `None` for no clamp.
    pub limit: Option<f64>,
}

impl HyperConfig {
    pub(super) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        Ok(Self {
            streams: keys.assume("hc_mult", STREAMS, 4)?,
            sinkhorn_iterations: keys.assume("hc_sinkhorn_iters", SINKHORN_ITERATIONS, 20)?,
            eps: keys.assume("hc_eps", Real(0.0..=1.0), 1e-6)?,
        })
    }
}

impl ClampedMoeConfig {
    pub(super) fn read(keys: &mut Keys, usual: &UsualSizes) -> Result<Self, ConfigError> {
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

        let experts = keys.assume("n_routed_experts", EXPERTS, usual.experts)?;
        let chosen = keys.assume("num_experts_per_tok", EXPERTS, 6)?;
        keys.ensure(chosen <= experts, "num_experts_per_tok", format!("at most `n_routed_experts` ({experts})"))?;
        let limit = keys.nullable("swiglu_limit", Real(0.0..=1e6), 0.0, 10.0)?;
        Ok(Self {
            experts,
            chosen,
            width: keys.assume("moe_intermediate_size", FFN_WIDTH, usual.expert_width)?,
            normalize: keys.assume("norm_topk_prob", Flag, true)?,
            scale: keys.assume("routed_scaling_factor", Real(1e-6..=1e6), 1.5)?,
            limit: (limit > 0.0).then_some(limit),
        })
    }
}
