//! The keys of `model_type` deepseek_v2, deepseek_v3 and deepseek_v32: latent attention and a mixture of experts.

use serde_json::Value;

use super::keys::Keys;
use super::kinds::{EXPERTS, FFN_WIDTH, Flag, HEAD_DIM, HEADS, HIDDEN, LAYERS, Real, SPAN};
use super::rope::RopeKeys;
use super::{ConfigError, Rope};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    V2,
    V3,
    V32,
}

impl Generation {
    /// The default that transformers has for this generation.
    fn usual<T>(self, v2: T, later: T) -> T {
        if self == Self::V2 { v2 } else { later }
    }
}

/// DeepSeek-V2, V3 and V3.2.
#[derive(Clone, Debug, PartialEq)]
pub struct LatentConfig {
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
    /// `None` if a query sees every position. Otherwise there is a `q_rank`.
    pub indexer: Option<IndexerConfig>,
}

/// A cheap scorer that selects the positions which attention sees.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct IndexerConfig {
    pub heads: usize,
    /// At least the rotated width.
    pub head_dim: usize,
    pub selected: usize,
}

/// How a router turns its output into the affinities `s`, and chooses by them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Scoring {
    /// Experts are chosen by `s`, and a group counts as its best one.
    Softmax,
    /// Experts are chosen by `s` plus a bias, and a group counts as the sum of its best two.
    BiasedSigmoid,
}

/// Routed experts, chosen by their affinities `s`, and shared ones.
#[derive(Clone, Debug, PartialEq)]
pub struct MoeConfig {
    pub scoring: Scoring,
    pub experts: usize,
    /// Experts per token.
    pub chosen: usize,
    /// The feed-forward width of one routed expert.
    pub width: usize,
    /// The width of the one block that holds all the shared experts.
    pub shared_width: Option<usize>,
    /// `None` when every expert is eligible.
    pub groups: Option<ExpertGroups>,
    /// Whether a chosen expert's weight is `scale * s` over the chosen experts' sum of `s`, or just `scale * s`.
    pub normalize: bool,
    pub scale: f64,
    /// Layers before this one are dense.
    pub first_layer: usize,
    /// So are layers whose number this does not divide.
    pub layer_period: usize,
}

/// Runs of consecutive experts. Only experts in the best runs are eligible.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ExpertGroups {
    /// Divides the number of experts.
    pub count: usize,
    /// Less than `count`, and enough to hold the chosen experts.
    pub kept: usize,
}

impl LatentConfig {
    /// The experts of this layer, or `None` if it is dense.
    pub fn moe_at(&self, layer: usize) -> Option<&MoeConfig> {
        self.moe.as_ref().filter(|moe| layer >= moe.first_layer && layer.is_multiple_of(moe.layer_period))
    }

    pub(super) fn read(
        keys: &mut Keys,
        generation: Generation,
        layers: usize,
        max_positions: usize,
    ) -> Result<Self, ConfigError> {
        keys.only("mlp_bias", false)?;
        Ok(Self {
            mla: MlaConfig::read(keys, generation, max_positions)?,
            dense_width: keys.assume("intermediate_size", FFN_WIDTH, generation.usual(11008, 18432))?,
            moe: MoeConfig::read(keys, generation, layers)?,
        })
    }
}

impl MlaConfig {
    fn read(keys: &mut Keys, generation: Generation, max_positions: usize) -> Result<Self, ConfigError> {
        keys.only("use_mla", true)?;
        keys.only("attention_bias", false)?;
        let nope_dim = keys.assume("qk_nope_head_dim", HEAD_DIM, 128)?;
        let rope_dim = keys.assume("qk_rope_head_dim", HEAD_DIM, 64)?;
        keys.ensure(rope_dim.is_multiple_of(2), "qk_rope_head_dim", "even")?;
        let (rope, score_gain) = RopeKeys::read(keys, rope_dim, max_positions)?.for_latent(keys)?;
        let q_rank = keys.removable("q_lora_rank", HIDDEN, 1536)?;
        let indexer = if generation == Generation::V32 {
            keys.ensure(q_rank.is_some(), "q_lora_rank", "set, as the indexer reads the queries' low-rank step")?;
            Some(IndexerConfig::read(keys, rope_dim)?)
        } else {
            keys.only("index_topk", Value::Null)?;
            None
        };
        Ok(Self {
            heads: keys.assume("num_attention_heads", HEADS, generation.usual(32, 128))?,
            q_rank,
            kv_rank: keys.assume("kv_lora_rank", HIDDEN, 512)?,
            nope_dim,
            rope_dim,
            v_dim: keys.assume("v_head_dim", HEAD_DIM, 128)?,
            softmax_scale: score_gain / ((nope_dim + rope_dim) as f64).sqrt(),
            rope,
            indexer,
        })
    }
}

impl IndexerConfig {
    fn read(keys: &mut Keys, rope_dim: usize) -> Result<Self, ConfigError> {
        keys.only("indexer_rope_interleave", false)?;
        let head_dim = keys.assume("index_head_dim", HEAD_DIM, 128)?;
        keys.ensure(head_dim >= rope_dim, "index_head_dim", format!("at least `qk_rope_head_dim` ({rope_dim})"))?;
        Ok(Self {
            heads: keys.assume("index_n_heads", HEADS, 64)?,
            head_dim,
            selected: keys.assume("index_topk", SPAN, 2048)?,
        })
    }
}

impl MoeConfig {
    fn read(keys: &mut Keys, generation: Generation, layers: usize) -> Result<Option<Self>, ConfigError> {
        let first_layer = keys.assume("first_k_dense_replace", LAYERS.or_zero(), generation.usual(0, 3))?;
        if first_layer >= layers {
            return Ok(None);
        }
        let stated_zero = keys.peek("n_routed_experts").is_some_and(|count| count.as_f64() == Some(0.0));
        keys.ensure(!stated_zero, "n_routed_experts", "at least 1, or null for a model with no experts")?;
        let Some(experts) = keys.removable("n_routed_experts", EXPERTS, generation.usual(64, 256))? else {
            return Ok(None);
        };
        if generation == Generation::V2 {
            keys.require_all(&["num_experts_per_tok", "moe_intermediate_size"])?;
        }
        keys.only("scoring_func", generation.usual("softmax", "sigmoid"))?;

        let chosen = keys.assume("num_experts_per_tok", EXPERTS, 8)?;
        keys.ensure(chosen <= experts, "num_experts_per_tok", format!("at most `n_routed_experts` ({experts})"))?;

        let width = keys.assume("moe_intermediate_size", FFN_WIDTH, 2048)?;
        let shared_width =
            keys.removable("n_shared_experts", EXPERTS, generation.usual(2, 1))?.map(|count| count * width);
        let fits = shared_width.is_none_or(|width| FFN_WIDTH.0.contains(&width));
        keys.ensure(fits, "n_shared_experts", format!("at most {} at this width", FFN_WIDTH.0.end() / width))?;

        // DeepSeek's code never normalises a single weight. That of V2 either normalises or scales.
        let normalize = keys.assume("norm_topk_prob", Flag, generation.usual(false, true))? && chosen > 1;
        let scale = keys.assume("routed_scaling_factor", Real(1e-6..=1e6), generation.usual(1.0, 2.5))?;
        Ok(Some(Self {
            scoring: generation.usual(Scoring::Softmax, Scoring::BiasedSigmoid),
            experts,
            chosen,
            width,
            shared_width,
            groups: ExpertGroups::read(keys, generation, experts, chosen)?,
            normalize,
            scale: if normalize && generation == Generation::V2 { 1.0 } else { scale },
            first_layer,
            layer_period: keys.or("moe_layer_freq", LAYERS, 1)?,
        }))
    }
}

impl ExpertGroups {
    fn read(
        keys: &mut Keys,
        generation: Generation,
        experts: usize,
        chosen: usize,
    ) -> Result<Option<Self>, ConfigError> {
        if generation == Generation::V2 {
            keys.note_if_absent("topk_method");
            if !keys.choice("topk_method", &[("greedy", false), ("group_limited_greedy", true)], Some("greedy"))? {
                return Ok(None);
            }
            keys.require_all(&["n_group", "topk_group"])?;
        } else {
            keys.only("topk_method", "noaux_tc")?;
        }
        let count = keys.assume("n_group", EXPERTS, 8)?;
        keys.ensure(experts.is_multiple_of(count), "n_group", format!("a divisor of `n_routed_experts` ({experts})"))?;
        let kept = keys.assume("topk_group", EXPERTS, 4)?;
        keys.ensure(kept <= count, "topk_group", format!("at most `n_group` ({count})"))?;
        let eligible = experts / count * kept;
        let expected = format!("at most {eligible}, the number of experts in `topk_group` groups");
        keys.ensure(chosen <= eligible, "num_experts_per_tok", expected)?;
        let has_pairs = generation == Generation::V2 || kept == count || experts / count > 1;
        keys.ensure(has_pairs, "n_group", "at most half of `n_routed_experts`, as a group counts as its best two")?;
        Ok((kept < count).then_some(Self { count, kept }))
    }
}
