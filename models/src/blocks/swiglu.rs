//! The gated feed-forward network of dense layers and of experts.

use dsc_ir::{Map, Tensor};

use super::{Scope, silu};

/// A SwiGLU feed-forward network: `down(silu(gate x) ⊙ up x)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Swiglu {
    /// The names of the gate, up and down projections.
    pub(crate) names: [&'static str; 3],
    pub width: usize,
    /// The limit that clamps the gate from above, and the up projection from both sides.
    pub limit: Option<f32>,
}

impl Swiglu {
    /// A SwiGLU with the names that transformers uses, and no clamp.
    pub(crate) fn new(width: usize) -> Self {
        Self { names: ["gate_proj", "up_proj", "down_proj"], width, limit: None }
    }

    /// Applies the network to `x`, with the weights of `scope`.
    pub(crate) fn dense<'b>(self, scope: &Scope<'_, 'b>, x: Tensor<'b>, bias: bool) -> Tensor<'b> {
        self.apply(x, |name, x, out| scope.encoded(name).affine(x, out, bias))
    }

    /// Applies the network to `x`. `project` does each matmul, given the projection's name, its input and its output
    /// width.
    pub(super) fn apply<'b>(
        self,
        x: Tensor<'b>,
        project: impl Fn(&str, Tensor<'b>, usize) -> Tensor<'b>,
    ) -> Tensor<'b> {
        let bounded = |y: Tensor<'b>, side: Map, sign: f32| match self.limit {
            Some(limit) => y.zip(side, y.block().scalar(sign * limit)),
            None => y,
        };
        let [gate, up, down] = self.names;
        let gate = silu(bounded(project(gate, x, self.width), Map::Min, 1.0));
        let up = bounded(bounded(project(up, x, self.width), Map::Min, 1.0), Map::Max, -1.0);
        project(down, gate * up, x.width())
    }
}
