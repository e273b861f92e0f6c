//! The keys of the V2 and V3 generations.

use std::sync::Arc;

use super::DeepseekV3;
use crate::architecture::refuse_sliding_window;
use crate::blocks::{DeepseekMoe, ExpertGroups, Mla, Router, Scoring, Swiglu, unify_expert_count};
use crate::family::{Dimensions, ReadResult};
use crate::keys::kinds::{EXPERTS, FFN_WIDTH, Flag, LAYERS, Real};
use crate::keys::per_layer::{leading_layers, uniform_layers};
use crate::keys::{ConfigError, Keys, Map};

/// The generation of a model, which decides its defaults, its router and whether it has an indexer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    V2,
    V3,
    V32,
}

impl Generation {
    /// Picks the value for V2, or that for the later generations.
    fn usual<T>(self, v2: T, later: T) -> T {
        if self == Self::V2 { v2 } else { later }
    }

    pub(super) fn translate(self, map: &mut Map, file: &str) -> Result<(), ConfigError> {
        let attention: &[&str] = match self {
            Self::V2 | Self::V3 => &["full_attention"],
            Self::V32 => &["indexed_attention", "deepseek_sparse_attention", "full_attention"],
        };
        unify_expert_count(map, file)?;
        uniform_layers(map, attention, file)?;
        leading_layers(map, ["dense", "sparse"], "first_k_dense_replace", file)
    }

    pub(super) fn read(self, keys: &mut Keys, model: Dimensions) -> ReadResult {
        refuse_sliding_window(keys, model.max_positions)?;
        keys.only("mlp_bias", false)?;
        let attention = Mla::read(keys, self.usual(32, 128), self == Self::V32, model.max_positions)?;
        let dense = Swiglu::new(keys.assume("intermediate_size", FFN_WIDTH, self.usual(11008, 18432))?);
        let first_moe_layer = keys.assume("first_k_dense_replace", LAYERS.or_zero(), self.usual(0, 3))?;
        let moe = if first_moe_layer < model.layers { self.read_moe(keys, model.layers)? } else { None };
        let moe_period = if moe.is_some() { keys.or("moe_layer_freq", LAYERS, 1)? } else { 1 };
        Ok(Arc::new(DeepseekV3 { attention, dense, moe, first_moe_layer, moe_period }))
    }

    fn read_moe(self, keys: &mut Keys, layers: usize) -> Result<Option<DeepseekMoe>, ConfigError> {
        let stated_zero = keys.peek("n_routed_experts").is_some_and(|count| count.as_f64() == Some(0.0));
        keys.ensure(!stated_zero, "n_routed_experts", "at least 1, or null for a model with no experts")?;
        let Some(experts) = keys.removable("n_routed_experts", EXPERTS, self.usual(64, 256))? else {
            return Ok(None);
        };
        if self == Self::V2 {
            keys.require_all(&["num_experts_per_tok", "moe_intermediate_size"])?;
        }
        keys.only("scoring_func", self.usual("softmax", "sigmoid"))?;

        let chosen = Router::read_chosen(keys, ("n_routed_experts", experts), 8, layers)?;

        let width = keys.assume("moe_intermediate_size", FFN_WIDTH, 2048)?;
        let shared_width = keys.removable("n_shared_experts", EXPERTS, self.usual(2, 1))?.map(|count| count * width);
        let fits = shared_width.is_none_or(|width| FFN_WIDTH.0.contains(&width));
        keys.ensure(fits, "n_shared_experts", format!("at most {} at this width", FFN_WIDTH.0.end() / width))?;

        // DeepSeek's code never normalises a single weight. V2's code either normalises or scales, and never both.
        let normalize = keys.assume("norm_topk_prob", Flag, self.usual(false, true))? && chosen > 1;
        let scale = keys.assume("routed_scaling_factor", Real(1e-6..=1e6), self.usual(1.0, 2.5))?;
        let router = Router {
            experts,
            chosen,
            scoring: self.usual(Scoring::Softmax, Scoring::Sigmoid),
            bias: self.usual(None, Some("e_score_correction_bias")),
            groups: self.read_groups(keys, experts, chosen)?,
            normalize,
            scale: if normalize && self == Self::V2 { 1.0 } else { scale },
        };
        Ok(Some(DeepseekMoe { router, expert: Swiglu::new(width), shared: shared_width.map(Swiglu::new) }))
    }

    fn read_groups(self, keys: &mut Keys, experts: usize, chosen: usize) -> Result<Option<ExpertGroups>, ConfigError> {
        if self == Self::V2 {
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
        let has_pairs = self == Self::V2 || kept == count || experts / count > 1;
        keys.ensure(has_pairs, "n_group", "at most half of `n_routed_experts`, as a group counts as its best two")?;
        Ok((kept < count).then_some(ExpertGroups { count, kept, counted: self.usual(1, 2) }))
    }
}
