//! Routers, which choose the experts for each token and say how much each counts.

use dsc_ir::{Format, Map, Reduction, Tensor};

use super::{Scope, sigmoid, softmax, softplus};
use crate::keys::kinds::EXPERTS;
use crate::keys::{ConfigError, Keys};

/// The most experts in a whole model. The compiler names each expert's tensors, so more would keep it busy for minutes.
/// Releases have under 24,000.
const EXPERTS_IN_ALL_LAYERS: usize = 1 << 16;

/// A top-k router. It scores each expert's affinity to the token, and weighs the chosen experts by that.
#[derive(Clone, Debug, PartialEq)]
pub struct Router {
    pub experts: usize,
    /// The number of experts for each token.
    pub chosen: usize,
    pub scoring: Scoring,
    /// The name of a tensor that is added to the affinities for choosing, but not for weighing.
    pub bias: Option<&'static str>,
    /// The groups of group-limited routing, or `None` if every expert is eligible.
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen experts' affinities are divided by their sum.
    pub normalize: bool,
    /// The factor on the experts' weights, whether they are normalised or not.
    pub scale: f64,
}

/// The function that turns a router's logits into affinities.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Group-limited routing: experts form groups of equal size, and only those in the best groups are eligible.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ExpertGroups {
    /// The number of groups, which divides the number of experts.
    pub count: usize,
    /// The number of eligible groups, which is less than `count` and enough to hold the chosen experts.
    pub kept: usize,
    /// The number of a group's best experts whose scores are summed to give the group's score.
    pub counted: usize,
}

/// The experts that a token goes to, and how much each counts. Both are `[chosen]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing<'b> {
    pub(crate) experts: Tensor<'b>,
    pub(crate) weights: Tensor<'b>,
}

impl Router {
    /// Reads `num_experts_per_tok`, and checks it and the number of `experts`, which came from `count_key`.
    pub(crate) fn read_chosen(
        keys: &mut Keys,
        (count_key, experts): (&str, usize),
        default: usize,
        layers: usize,
    ) -> Result<usize, ConfigError> {
        let most = EXPERTS_IN_ALL_LAYERS / layers;
        keys.ensure(experts <= most, count_key, format!("at most {most} in a model of {layers} layers"))?;
        let chosen = keys.assume("num_experts_per_tok", EXPERTS, default)?;
        keys.ensure(chosen <= experts, "num_experts_per_tok", format!("at most `{count_key}` ({experts})"))?;
        Ok(chosen)
    }

    /// Routes the token `h`, with the tensors of `scope`.
    pub(crate) fn route<'b>(&self, scope: &Scope<'_, 'b>, h: Tensor<'b>) -> Routing<'b> {
        let affinity = self.affinity(scope, h);
        let keys = self.bias.map_or(affinity, |bias| affinity + scope.tensor_in(Format::F32, bias, &[self.experts]));
        self.weigh(affinity, self.groups.map_or(keys, |groups| groups.mask(keys)).top_k(self.chosen))
    }

    /// Each expert's affinity to the token `h`.
    pub(crate) fn affinity<'b>(&self, scope: &Scope<'_, 'b>, h: Tensor<'b>) -> Tensor<'b> {
        // Unlike `linear`, this keeps the input in f32 whatever the numerics, because a rounding can change the choice.
        let logits = h.in_f32().matmul(scope.matrix([self.experts, h.width()]));
        match self.scoring {
            Scoring::Softmax => softmax(logits, 0),
            Scoring::Sigmoid => sigmoid(logits),
            Scoring::SqrtSoftplus => softplus(logits).map(Map::Sqrt),
        }
    }

    /// Weighs the chosen `experts` by their affinities.
    pub(crate) fn weigh<'b>(&self, affinity: Tensor<'b>, experts: Tensor<'b>) -> Routing<'b> {
        let chosen = affinity.take(experts);
        let shares = if self.normalize { chosen / (chosen.reduce(Reduction::Sum, 0) + 1e-20) } else { chosen };
        Routing { experts, weights: shares * self.scale as f32 }
    }
}

impl ExpertGroups {
    /// Sets the `keys` of the experts outside the best groups to -∞.
    fn mask(self, keys: Tensor<'_>) -> Tensor<'_> {
        let (block, members) = (keys.block(), keys.width() / self.count);
        let grouped = keys.reshape(&[self.count, members]);
        let scores = match self.counted {
            1 => grouped.reduce(Reduction::Max, 1),
            _ => grouped.take(grouped.top_k(self.counted)).reduce(Reduction::Sum, 1),
        };
        // Groups are kept by their indices, as a threshold on the score would keep all that tie.
        let best = scores.top_k(self.kept).map(Map::Round(Format::F32)).broadcast(0, self.count);
        let numbers = block.constant((0..self.count).map(|group| group as f32)).spread(self.kept);
        let is_dropped = (best - numbers).map(Map::Abs).reduce(Reduction::Min, 1);
        let masked = block.map(Map::Where, &[is_dropped.spread(members), block.scalar(f32::NEG_INFINITY), grouped]);
        masked.reshape(&keys.shape())
    }
}
