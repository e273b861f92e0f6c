//! Mixtures of experts.

use dsc_ir::{Map, Reduction, Tensor};

use super::{Scope, Swiglu};
use crate::config::ExpertGroups;

/// The experts that a token goes to, and how much each counts. Both are `[chosen]`.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'b> {
    pub experts: Tensor<'b>,
    pub weights: Tensor<'b>,
}

/// `Σ weight · expert(x)` over the chosen ones among the `count` experts of `scope`.
pub fn routed_experts<'b>(
    scope: &Scope<'_, 'b>,
    x: Tensor<'b>,
    routing: Routing<'b>,
    count: usize,
    expert: Swiglu,
) -> Tensor<'b> {
    let project = |name: &str, x: Tensor<'b>, out| {
        let stack = scope.stack(count, name, [out, x.width()]);
        let x = scope.input_for(stack, x);
        let each = if x.last_axis() == 0 { x.broadcast(0, routing.experts.width()) } else { x };
        each.contract_chosen(stack, routing.experts) // [chosen, out]
    };
    let y = expert.apply(x, project);
    (y * routing.weights.spread(x.width())).reduce(Reduction::Sum, 0)
}

/// `keys`, with -∞ for the experts outside the groups that have the best members.
pub fn best_groups(keys: Tensor<'_>, groups: ExpertGroups) -> Tensor<'_> {
    let (block, members) = (keys.block(), keys.width() / groups.count);
    let grouped = keys.reshape(&[groups.count, members]);
    let scores = grouped.reduce(Reduction::Max, 1); // [groups]
    let least_kept = scores.take(scores.top_k(groups.kept)).reduce(Reduction::Min, 0);
    let kept = block.map(Map::AtLeast, &[scores, least_kept]);
    block.map(Map::Where, &[kept.spread(members), grouped, block.scalar(f32::NEG_INFINITY)]).reshape(&keys.shape())
}
