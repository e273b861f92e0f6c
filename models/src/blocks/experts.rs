//! Mixtures of experts: the routed experts of a layer, however they are stored, and DeepSeekMoE's shared ones.

use dsc_ir::{Reduction, Tensor};

use super::{Router, Routing, Scope, Swiglu};
use crate::keys::styles::{take, unite};
use crate::keys::{ConfigError, Map, Quantization};
use crate::tensors::StackedNames;

/// The keys of any mixture of experts. All but the first serve only training.
pub(crate) const MOE_KEYS: &str = "num_experts_per_tok output_router_logits router_aux_loss_coef router_jitter_noise";

/// The keys of [`DeepseekMoe`]. Those on the last line serve only training and drafting.
pub(crate) const DEEPSEEK_MOE_KEYS: &str = "
    n_routed_experts n_shared_experts moe_intermediate_size first_k_dense_replace moe_layer_freq mlp_bias
    scoring_func topk_method n_group topk_group norm_topk_prob routed_scaling_factor
    aux_loss_alpha seq_aux ep_size num_nextn_predict_layers";

/// The routed experts' output: `Σ weight · expert(x)` over those of `count` experts that `routing` chose.
///
/// The matrices are slices of the `stacked` tensors in `scope`. Without those, each has a tensor of its own under
/// `experts.N`, except in a GGUF file, which has one tensor for each projection.
pub(crate) fn routed_experts<'b>(
    scope: &Scope<'_, 'b>,
    x: Tensor<'b>,
    routing: Routing<'b>,
    (count, expert): (usize, Swiglu),
    stacked: Option<StackedNames>,
) -> Tensor<'b> {
    let ([gate, up, _], width, hidden) = (expert.names, expert.width, x.width());
    let weights = |name: &str, shape: [usize; 2]| match stacked {
        None if scope.gguf().is_some() => scope.at("experts").slices(name, [count, shape[0], shape[1]], 0..shape[0]),
        None => scope.encoded_as("experts", Quantization::experts).stack(count, name, shape),
        Some(names) if name == gate => scope.slices(names.gate_up, [count, 2 * width, hidden], 0..width),
        Some(names) if name == up => scope.slices(names.gate_up, [count, 2 * width, hidden], width..2 * width),
        Some(names) => scope.slices(names.down, [count, hidden, width], 0..hidden),
    };
    // Each projection gives [chosen, out].
    let y = expert.apply(x, |name, x, out| scope.chosen(x, weights(name, [out, x.width()]), routing.experts));
    (y * routing.weights.spread(hidden)).reduce(Reduction::Sum, 0)
}

/// DeepSeekMoE: routed experts, and shared ones that every token passes through.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekMoe {
    pub router: Router,
    /// One routed expert.
    pub expert: Swiglu,
    /// All the shared experts, as one wide SwiGLU.
    pub shared: Option<Swiglu>,
}

impl DeepseekMoe {
    /// Applies the layer to `h`. `is_stacked` says whether the checkpoint stacks the experts as transformers 5 does.
    pub(crate) fn apply<'b>(&self, scope: &Scope<'_, 'b>, h: Tensor<'b>, is_stacked: bool) -> Tensor<'b> {
        self.apply_routed(scope, h, self.router.route(&scope.at("gate"), h), is_stacked)
    }

    /// Like [`Self::apply`], for a layer that chooses its experts in a way of its own.
    pub(crate) fn apply_routed<'b>(
        &self,
        scope: &Scope<'_, 'b>,
        h: Tensor<'b>,
        routing: Routing<'b>,
        is_stacked: bool,
    ) -> Tensor<'b> {
        let stacked = is_stacked.then_some(StackedNames::TRANSFORMERS);
        let routed = routed_experts(scope, h, routing, (self.router.experts, self.expert), stacked);
        self.shared.map_or(routed, |shared| routed + shared.dense(&scope.at("shared_experts"), h, false))
    }
}

/// Rewrites transformers' other names for the number of routed experts as `n_routed_experts`.
pub(crate) fn unify_expert_count(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    for alias in ["num_experts", "num_local_experts"] {
        if let Some(count) = take(map, alias) {
            unite(map, "n_routed_experts", count, file)?;
        }
    }
    Ok(())
}
