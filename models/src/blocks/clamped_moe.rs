//! The keys of DeepSeekMoE as DeepSeek has built it since V4: one shared expert, and a clamp in every SwiGLU.

use super::{DeepseekMoe, Router, Scoring, Swiglu};
use crate::family::Dimensions;
use crate::keys::kinds::{EXPERTS, FFN_WIDTH, Flag, Real};
use crate::keys::{ConfigError, Keys, Quantization};

/// The keys that this form adds to those of [`DeepseekMoe`].
pub(crate) const CLAMPED_MOE_KEYS: &str = "swiglu_limit";

impl DeepseekMoe {
    /// Reads the clamped form. `experts` and `width` are the defaults for absent keys.
    pub(crate) fn read_clamped(
        keys: &mut Keys,
        model: Dimensions,
        experts: usize,
        width: usize,
    ) -> Result<Self, ConfigError> {
        keys.only("scoring_func", "sqrtsoftplus")?;
        keys.only("topk_method", "noaux_tc")?;
        keys.only("n_group", 1)?;
        keys.only("topk_group", 1)?;
        keys.only("first_k_dense_replace", 0)?;
        keys.only("moe_layer_freq", 1)?;
        keys.only("mlp_bias", false)?;
        if keys.removable("n_shared_experts", EXPERTS, 1)? != Some(1) {
            let supported = "this architecture only with one shared expert".to_owned();
            return Err(keys.unsupported("n_shared_experts", supported));
        }

        let experts = keys.assume("n_routed_experts", EXPERTS, experts)?;
        let chosen = Router::read_chosen(keys, ("n_routed_experts", experts), 6, model.layers)?;
        let limit = keys.nullable("swiglu_limit", Real(0.0..=1e6), 0.0, 10.0)?;
        let width = keys.assume("moe_intermediate_size", FFN_WIDTH, width)?;
        Quantization::ensure_experts_fit(model.quantization, keys, model.hidden, width)?;
        let expert = Swiglu { names: ["w1", "w3", "w2"], width, limit: (limit > 0.0).then_some(limit as f32) };
        let router = Router {
            experts,
            chosen,
            scoring: Scoring::SqrtSoftplus,
            bias: Some("bias"),
            groups: None,
            normalize: keys.assume("norm_topk_prob", Flag, true)?,
            scale: keys.assume("routed_scaling_factor", Real(1e-6..=1e6), 1.5)?,
        };
        Ok(Self { router, expert, shared: Some(expert) })
    }
}
