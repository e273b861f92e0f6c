//! Sliding-window attention in which one vector for each position is both key and value to all heads. A layer may
//! also attend to compressed entries, each of which pools several earlier positions.

use dsc_ir::{BlockFloat, Format, Mask, Reduction, Retention, Tensor};

use super::{Rotation, Scope, WindowConfig, rms_norm, softmax};

/// One layer's attention.
pub(crate) struct WindowAttention<'a, 'b> {
    pub(crate) scope: &'a Scope<'a, 'b>,
    pub(crate) config: &'a WindowConfig,
    pub(crate) eps: f64,
    pub(crate) rotation: Rotation<'b>,
}

impl<'b> WindowAttention<'_, 'b> {
    /// Projects `latent`, the output of `wq_a`, by the matrix `name`. The result is `[heads, width]`, before RoPE.
    pub(crate) fn queries(&self, name: &str, latent: Tensor<'b>, [heads, width]: [usize; 2]) -> Tensor<'b> {
        let normed = rms_norm(&self.scope.at("q_norm"), latent, self.eps);
        self.scope.encoded(name).linear(normed, heads * width).reshape(&[heads, width])
    }

    /// The indexer's rotated queries, and the weight of each of its heads.
    pub(crate) fn index_queries(&self, h: Tensor<'b>, latent: Tensor<'b>) -> [Tensor<'b>; 2] {
        let (heads, width) = (self.config.index_heads, self.config.index_dim);
        let weights =
            self.scope.at("indexer.weights_proj").precise().linear(h, heads) / ((heads * width) as f32).sqrt();
        [self.rotation.tail(self.queries("indexer.wq_b", latent, [heads, width])), weights]
    }

    /// Attends to the sliding window and to `entries`, and returns the sublayer's output. `entries` is empty, a cache
    /// of compressed entries, or such a cache and a selection from it.
    pub(crate) fn attend(
        &self,
        h: Tensor<'b>,
        queries: Tensor<'b>,
        encoded: Option<BlockFloat>,
        entries: &[Tensor<'b>],
    ) -> Tensor<'b> {
        let write = |row| self.scope.cached_as(Retention::Last(self.config.window), encoded, row);
        self.attend_with(h, queries, write, entries, Mask::Causal)
    }

    /// Like [`Self::attend`], with any mask. `write` stores the token's row in a ring, and gives that ring.
    pub(crate) fn attend_with(
        &self,
        h: Tensor<'b>,
        queries: Tensor<'b>,
        write: impl FnOnce(Tensor<'b>) -> Tensor<'b>,
        entries: &[Tensor<'b>],
        mask: Mask,
    ) -> Tensor<'b> {
        let &WindowConfig { heads, head_dim, out_groups, out_rank, .. } = self.config;
        let Self { scope, rotation, .. } = *self;
        let row = self.unrotated_row(h);
        let sink = scope.tensor_in(Format::F32, "attn_sink", &[heads]);
        let sets = [&[sink, write(rotation.tail(row))], entries].concat();
        let mixed = rotation.tail(queries).attend_sets_under(mask, &sets, (head_dim as f64).powf(-0.5) as f32);

        // The keys are also the values, so the result carries their RoPE, which has to be undone.
        let groups = rotation.inverse().tail(mixed).reshape(&[out_groups, heads * head_dim / out_groups]);
        let down = scope.encoded("wo_a").matrix([out_groups * out_rank, groups.width()]);
        let lowered = groups.matmul(down.reshape(&[out_groups, out_rank, groups.width()]));
        scope.encoded("wo_b").linear(lowered.reshape(&[out_groups * out_rank]), h.width())
    }

    /// The key and value that `h` leaves in the window.
    pub(crate) fn row(&self, h: Tensor<'b>) -> Tensor<'b> {
        self.rotation.tail(self.unrotated_row(h))
    }

    fn unrotated_row(&self, h: Tensor<'b>) -> Tensor<'b> {
        rms_norm(&self.scope.at("kv_norm"), self.scope.encoded("wkv").linear(h, self.config.head_dim), self.eps)
    }
}

/// Caches `x`, and gives its value at each of the last `positions`, oldest first, as `[positions, width]`.
pub(crate) fn recent(x: Tensor<'_>, positions: usize) -> Tensor<'_> {
    x.block().cache_keeping(Retention::Last(positions), Format::F32, x.width()).write(x.broadcast(0, 1)).recall()
}

/// The mean of `values` over their first axis, under each channel's own softmax of `logits`.
pub(crate) fn pooled<'b>(values: Tensor<'b>, logits: Tensor<'b>) -> Tensor<'b> {
    (softmax(logits, 0) * values).reduce(Reduction::Sum, 0)
}
