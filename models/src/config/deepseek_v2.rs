//! The keys of `model_type` deepseek_v2: latent attention and a mixture of experts.

use super::keys::{EXPERTS, FFN_WIDTH, Flag, HEAD_DIM, HEADS, HIDDEN, Keys, LAYERS, Real};
use super::rope::RopeKeys;
use super::{ConfigError, Rope};

/// DeepSeek-V2 and V2-Lite.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV2Config {
    pub mla: MlaConfig,
    /// The feed-forward width of layers that have no experts.
    pub dense_width: usize,
    pub moe: Option<MoeConfig>,
}

/// Multi-head latent attention.
#[derive(Clone, Debug, PartialEq)]
pub struct MlaConfig {
    pub heads: usize,
    /// The width of the queries' low-rank step, if they have one.
    pub q_rank: Option<usize>,
    /// The width of the cached latent.
    pub kv_rank: usize,
    /// The part of a query or key head that is not rotated.
    pub nope_dim: usize,
    /// The rotated part. Even.
    pub rope_dim: usize,
    pub v_dim: usize,
    /// Multiplies the scores. YaRN's correction is included.
    pub softmax_scale: f64,
    /// Rotates interleaved pairs.
    pub rope: Rope,
}

/// Routed experts, chosen by the softmax `s` of the router's output, and shared ones.
#[derive(Clone, Debug, PartialEq)]
pub struct MoeConfig {
    pub experts: usize,
    /// Experts per token.
    pub chosen: usize,
    /// The feed-forward width of one routed expert.
    pub width: usize,
    /// The width of the one block that holds all the shared experts.
    pub shared_width: Option<usize>,
    /// `None` when every expert is eligible.
    pub groups: Option<ExpertGroups>,
    /// Whether a chosen expert's weight is `s` over the chosen experts' sum. Otherwise it is `scale * s`.
    pub normalize: bool,
    /// 1 under `normalize`.
    pub scale: f64,
    /// Layers before this one are dense.
    pub first_layer: usize,
    /// So are layers whose number this does not divide.
    pub layer_period: usize,
}

/// Runs of consecutive experts, ranked by their best member. Only experts in the best runs are eligible.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ExpertGroups {
    /// Divides the number of experts.
    pub count: usize,
    /// Less than `count`, and enough to hold the chosen experts.
    pub kept: usize,
}

impl DeepseekV2Config {
    /// The experts of this layer, or `None` if it is dense.
    pub fn moe_at(&self, layer: usize) -> Option<&MoeConfig> {
        self.moe.as_ref().filter(|moe| layer >= moe.first_layer && layer.is_multiple_of(moe.layer_period))
    }

    pub(super) fn read(keys: &mut Keys, layers: usize, max_positions: usize) -> Result<Self, ConfigError> {
        keys.only("mlp_bias", false)?;
        Ok(Self {
            mla: MlaConfig::read(keys, max_positions)?,
            dense_width: keys.assume("intermediate_size", FFN_WIDTH, 11008)?,
            moe: MoeConfig::read(keys, layers)?,
        })
    }
}

impl MlaConfig {
    fn read(keys: &mut Keys, max_positions: usize) -> Result<Self, ConfigError> {
        keys.only("use_mla", true)?;
        keys.only("attention_bias", false)?;
        let nope_dim = keys.assume("qk_nope_head_dim", HEAD_DIM, 128)?;
        let rope_dim = keys.assume("qk_rope_head_dim", HEAD_DIM, 64)?;
        keys.ensure(rope_dim.is_multiple_of(2), "qk_rope_head_dim", "even")?;
        let (rope, score_gain) = RopeKeys::read(keys, rope_dim, max_positions)?.for_latent(keys)?;
        Ok(Self {
            heads: keys.assume("num_attention_heads", HEADS, 32)?,
            q_rank: keys.removable("q_lora_rank", HIDDEN, 1536)?,
            kv_rank: keys.assume("kv_lora_rank", HIDDEN, 512)?,
            nope_dim,
            rope_dim,
            v_dim: keys.assume("v_head_dim", HEAD_DIM, 128)?,
            softmax_scale: score_gain / ((nope_dim + rope_dim) as f64).sqrt(),
            rope,
        })
    }
}

impl MoeConfig {
    fn read(keys: &mut Keys, layers: usize) -> Result<Option<Self>, ConfigError> {
        let first_layer = keys.assume("first_k_dense_replace", LAYERS.or_zero(), 0)?;
        if first_layer >= layers {
            return Ok(None);
        }
        let stated_zero = keys.peek("n_routed_experts").is_some_and(|count| count.as_f64() == Some(0.0));
        keys.ensure(!stated_zero, "n_routed_experts", "at least 1, or null for a model with no experts")?;
        let Some(experts) = keys.removable("n_routed_experts", EXPERTS, 64)? else { return Ok(None) };
        keys.require_all(&["num_experts_per_tok", "moe_intermediate_size"])?;
        keys.only("scoring_func", "softmax")?;

        let chosen = keys.required("num_experts_per_tok", EXPERTS)?;
        keys.ensure(chosen <= experts, "num_experts_per_tok", format!("at most `n_routed_experts` ({experts})"))?;

        let width = keys.required("moe_intermediate_size", FFN_WIDTH)?;
        let shared_width = keys.removable("n_shared_experts", EXPERTS, 2)?.map(|count| count * width);
        let fits = shared_width.is_none_or(|width| FFN_WIDTH.0.contains(&width));
        keys.ensure(fits, "n_shared_experts", format!("at most {} at this width", FFN_WIDTH.0.end() / width))?;

        // DeepSeek's code either normalises or scales, and never normalises a single weight.
        let normalize = keys.assume("norm_topk_prob", Flag, false)? && chosen > 1;
        let scale = keys.assume("routed_scaling_factor", Real(1e-6..=1e6), 1.0)?;
        Ok(Some(Self {
            experts,
            chosen,
            width,
            shared_width,
            groups: ExpertGroups::read(keys, experts, chosen)?,
            normalize,
            scale: if normalize { 1.0 } else { scale },
            first_layer,
            layer_period: keys.or("moe_layer_freq", LAYERS, 1)?,
        }))
    }
}

impl ExpertGroups {
    fn read(keys: &mut Keys, experts: usize, chosen: usize) -> Result<Option<Self>, ConfigError> {
        keys.note_if_absent("topk_method");
        let methods = [("greedy", false), ("group_limited_greedy", true)];
        if !keys.choice("topk_method", &methods, Some("greedy"))? {
            return Ok(None);
        }
        keys.require_all(&["n_group", "topk_group"])?;
        let count = keys.required("n_group", EXPERTS)?;
        keys.ensure(experts.is_multiple_of(count), "n_group", format!("a divisor of `n_routed_experts` ({experts})"))?;
        let kept = keys.required("topk_group", EXPERTS)?;
        keys.ensure(kept <= count, "topk_group", format!("at most `n_group` ({count})"))?;
        let eligible = experts / count * kept;
        let expected = format!("at most {eligible}, the number of experts in `topk_group` groups");
        keys.ensure(chosen <= eligible, "num_experts_per_tok", expected)?;
        Ok((kept < count).then_some(Self { count, kept }))
    }
}
