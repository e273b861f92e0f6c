//! The parts that generations share, each in the form of its paper. The compiler knows none of them.

mod experts;
mod rope;
mod scope;

pub use experts::{Routing, best_groups, routed_experts};
pub use rope::Rotation;
pub use scope::{Numerics, Scope};

use dsc_ir::{Map, Reduction, Tensor};

/// `weight ⊙ x / sqrt(mean(x²) + eps)` along the last axis, with the weight of `scope`.
pub fn rms_norm<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, eps: f64) -> Tensor<'b> {
    let root = (mean(x * x) + eps as f32).map(Map::Sqrt);
    let inverse = scope.block().scalar(1.0) / root;
    x * inverse.spread(x.width()) * scope.tensor("weight", &[x.width()])
}

/// The mean along the last axis.
pub fn mean(x: Tensor<'_>) -> Tensor<'_> {
    x.reduce(Reduction::Sum, x.last_axis()) / x.width() as f32
}

/// The softmax along the last axis.
pub fn softmax(x: Tensor<'_>) -> Tensor<'_> {
    let exponentials = (x - x.reduce(Reduction::Max, x.last_axis()).spread(x.width())).map(Map::Exp);
    exponentials / exponentials.reduce(Reduction::Sum, x.last_axis()).spread(x.width())
}

/// `x / (1 + e^-x)`.
pub fn silu(x: Tensor<'_>) -> Tensor<'_> {
    x / ((-x).map(Map::Exp) + 1.0)
}

/// `down(silu(gate x) ⊙ up x)`.
pub fn swiglu<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, width: usize, bias: bool) -> Tensor<'b> {
    let project = |name: &str, x, out| scope.at(name).affine(x, out, bias);
    project("down_proj", silu(project("gate_proj", x, width)) * project("up_proj", x, width), x.width())
}
