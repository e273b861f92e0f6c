//! Mixtures of experts.

use dsc_ir::{Format, Map, Reduction, Tensor};

use super::{Scope, Swiglu, softplus};
use crate::config::{ClampedMoeConfig, ExpertGroups, Quantization};

/// The experts that a token goes to, and how much each counts. Both are `[chosen]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing<'b> {
    pub(crate) experts: Tensor<'b>,
    pub(crate) weights: Tensor<'b>,
}

impl<'b> Routing<'b> {
    /// The `experts` count as their affinities do, perhaps as shares of their sum, times `scale`.
    pub(crate) fn weighed(affinity: Tensor<'b>, experts: Tensor<'b>, normalize: bool, scale: f64) -> Self {
        let chosen = affinity.take(experts);
        let shares = if normalize { chosen / (chosen.reduce(Reduction::Sum, 0) + 1e-20) } else { chosen };
        Self { experts, weights: shares * scale as f32 }
    }
}

/// `Σ weight · expert(x)` over the chosen ones among the `count` that are under `experts` in `scope`.
pub(crate) fn routed_experts<'b>(
    scope: &Scope<'_, 'b>,
    x: Tensor<'b>,
    routing: Routing<'b>,
    count: usize,
    expert: Swiglu,
) -> Tensor<'b> {
    let scope = scope.packed_as("experts", Quantization::experts);
    let project = |name: &str, x: Tensor<'b>, out| {
        scope.chosen(x, scope.stack(count, name, [out, x.width()]), routing.experts) // [chosen, out]
    };
    let y = expert.apply(x, project);
    (y * routing.weights.spread(x.width())).reduce(Reduction::Sum, 0)
}

/// `keys`, with -∞ for the experts outside the groups whose `counted` best members have the largest sums.
pub(crate) fn best_groups(keys: Tensor<'_>, groups: ExpertGroups, counted: usize) -> Tensor<'_> {
    let (block, members) = (keys.block(), keys.width() / groups.count);
    let grouped = keys.reshape(&[groups.count, members]);
    let scores = match counted {
        1 => grouped.reduce(Reduction::Max, 1),
        _ => grouped.take(grouped.top_k(counted)).reduce(Reduction::Sum, 1),
    };
    // By their numbers, as a threshold would keep all that tie.
    let best = scores.top_k(groups.kept).map(Map::Round(Format::F32)).broadcast(0, groups.count);
    let numbers = block.constant((0..groups.count).map(|group| group as f32)).spread(groups.kept);
    let is_dropped = (best - numbers).map(Map::Abs).reduce(Reduction::Min, 1);
    let masked = block.map(Map::Where, &[is_dropped.spread(members), block.scalar(f32::NEG_INFINITY), grouped]);
    masked.reshape(&keys.shape())
}

/// The experts of V4 and V4.1. `choose` is given the router's tensors and each expert's affinity.
pub(crate) fn clamped_mixture<'b>(
    scope: &Scope<'_, 'b>,
    config: &ClampedMoeConfig,
    h: Tensor<'b>,
    choose: impl FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
) -> Tensor<'b> {
    let (gate, limit) = (scope.at("gate"), config.limit.map(|limit| limit as f32));
    // Not `linear`: the router's input stays in f32 whatever the numerics, because a rounding can change the choice.
    let affinity = softplus(h.contract(gate.matrix([config.experts, h.width()]))).map(Map::Sqrt);
    let routing = Routing::weighed(affinity, choose(&gate, affinity), config.normalize, config.scale);
    let expert = Swiglu { names: ["w1", "w3", "w2"], width: config.width, limit };
    routed_experts(scope, h, routing, config.experts, expert) + expert.dense(&scope.at("shared_experts"), h, false)
}

/// The experts with the largest affinity plus bias.
pub(crate) fn biased_choice<'b>(gate: &Scope<'_, 'b>, affinity: Tensor<'b>, chosen: usize) -> Tensor<'b> {
    (affinity + gate.tensor_in(Format::F32, "bias", &[affinity.width()])).top_k(chosen)
}
