//! The attention of V4 and V4.1: one vector for each position is key and value to all heads, within a window, beside
//! entries that pool earlier positions.

use dsc_ir::{Format, Keep, Reduction, Scaled, Tensor};

use super::{Rotation, Scope, rms_norm, softmax};
use crate::config::SparseAttentionConfig;

/// One layer's attention.
pub(crate) struct WindowAttention<'a, 'b> {
    pub(crate) scope: &'a Scope<'a, 'b>,
    pub(crate) config: &'a SparseAttentionConfig,
    pub(crate) eps: f64,
    pub(crate) rotation: Rotation<'b>,
}

impl<'b> WindowAttention<'_, 'b> {
    /// `[heads, width]`, not yet rotated, by the projection `name` of the `latent` that `wq_a` gave.
    pub(crate) fn queries(&self, name: &str, latent: Tensor<'b>, [heads, width]: [usize; 2]) -> Tensor<'b> {
        let normed = rms_norm(&self.scope.at("q_norm"), latent, self.eps);
        self.scope.packed(name).linear(normed, heads * width).reshape(&[heads, width])
    }

    /// The indexer's rotated queries, and how much each counts.
    pub(crate) fn index_queries(&self, h: Tensor<'b>, latent: Tensor<'b>) -> [Tensor<'b>; 2] {
        let (heads, width) = (self.config.index_heads, self.config.index_dim);
        let weights =
            self.scope.at("indexer.weights_proj").precise().linear(h, heads) / ((heads * width) as f32).sqrt();
        [self.rotation.tail(self.queries("indexer.wq_b", latent, [heads, width])), weights]
    }

    /// The sublayer's output. `entries` is nothing, a cache, or a cache and a selection from it.
    pub(crate) fn attend(
        &self,
        h: Tensor<'b>,
        queries: Tensor<'b>,
        packed: Option<Scaled>,
        entries: &[Tensor<'b>],
    ) -> Tensor<'b> {
        let &SparseAttentionConfig { heads, head_dim, out_groups, out_rank, window, .. } = self.config;
        let Self { scope, rotation, .. } = *self;
        let row = rms_norm(&scope.at("kv_norm"), scope.packed("wkv").linear(h, head_dim), self.eps);
        let sink = scope.tensor_in(Format::F32, "attn_sink", &[heads]);
        let sets = [&[sink, scope.cached_as(Keep::Last(window), packed, rotation.tail(row))], entries].concat();
        let mixed = rotation.tail(queries).attend_sets(&sets, (head_dim as f64).powf(-0.5) as f32);

        // The rotated tails of the entries were part of the values.
        let groups = rotation.inverse().tail(mixed).reshape(&[out_groups, heads * head_dim / out_groups]);
        let down = scope.packed("wo_a").matrix([out_groups * out_rank, groups.width()]);
        let lowered = scope.input_for(down, groups).contract(down.reshape(&[out_groups, out_rank, groups.width()]));
        scope.packed("wo_b").linear(lowered.reshape(&[out_groups * out_rank]), h.width())
    }
}

/// `[positions, width]`: the vector `x` of each of the last `positions`, oldest first.
pub(crate) fn recent(x: Tensor<'_>, positions: usize) -> Tensor<'_> {
    x.block().cache_keeping(Keep::Last(positions), Format::F32, x.width()).write(x.broadcast(0, 1)).recall()
}

/// The mean of `values` over their first axis, under each channel's own softmax of `logits`.
pub(crate) fn pooled<'b>(values: Tensor<'b>, logits: Tensor<'b>) -> Tensor<'b> {
    (softmax(logits, 0) * values).reduce(Reduction::Sum, 0)
}
