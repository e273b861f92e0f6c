//! The parts that generations share, each in the form of its paper. The compiler knows none of them.

pub mod engram;
mod experts;
mod rope;
mod scope;
mod stored;
mod swiglu;
mod window;

pub(crate) use experts::{Routing, best_groups, biased_choice, clamped_mixture, routed_experts};
pub(crate) use rope::Rotation;
pub use scope::{Numerics, Scope};
pub use stored::{Found, Stored, original_name};
pub(crate) use swiglu::Swiglu;
pub(crate) use window::{WindowAttention, pooled, recent};

use dsc_ir::{Map, Reduction, Tensor};

/// The scope of an embedding or a head. Only small models tie the two, and those suffer most from rounding them.
pub(crate) fn embedding<'f, 'b>(scope: &Scope<'f, 'b>, name: &str, is_tied: bool) -> Scope<'f, 'b> {
    if is_tied { scope.at(name).precise() } else { scope.at(name) }
}

/// The head `name` applied to `h`. With weights of eight bits, rounding `h` would be a fifth of the model's whole
/// error.
pub(crate) fn project_to_logits<'b>(
    scope: &Scope<'_, 'b>,
    name: &str,
    is_tied: bool,
    h: Tensor<'b>,
    vocab: usize,
) -> Tensor<'b> {
    let head = embedding(scope, name, is_tied);
    if scope.is_q8() { head.linear_with_outliers(h, vocab) } else { head.linear(h, vocab) }
}

/// `weight ⊙ x / sqrt(mean(x²) + eps)` along the last axis, with the weight of `scope`.
pub fn rms_norm<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, eps: f64) -> Tensor<'b> {
    rms(x, eps) * scope.tensor("weight", &[x.width()])
}

/// `x / sqrt(mean(x²) + eps)` along the last axis.
pub(crate) fn rms(x: Tensor<'_>, eps: f64) -> Tensor<'_> {
    x * inverse_rms(x, eps).spread(x.width())
}

/// `1 / sqrt(mean(x²) + eps)` along the last axis.
pub(crate) fn inverse_rms(x: Tensor<'_>, eps: f64) -> Tensor<'_> {
    let root = (mean(x * x) + eps as f32).map(Map::Sqrt);
    x.block().scalar(1.0) / root
}

/// The mean along the last axis.
pub fn mean(x: Tensor<'_>) -> Tensor<'_> {
    x.reduce(Reduction::Sum, x.last_axis()) / x.width() as f32
}

/// `weight ⊙ (x - mean(x)) / sqrt(var(x) + eps) + bias`, for a vector.
pub(crate) fn layer_norm<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, eps: f64) -> Tensor<'b> {
    rms_norm(scope, x - mean(x), eps) + scope.tensor("bias", &[x.width()])
}

/// `e^x / Σ e^x` along `axis`.
pub(crate) fn softmax(x: Tensor<'_>, axis: usize) -> Tensor<'_> {
    let len = x.shape()[axis];
    let exponentials = (x - x.reduce(Reduction::Max, axis).broadcast(axis, len)).map(Map::Exp);
    exponentials / exponentials.reduce(Reduction::Sum, axis).broadcast(axis, len)
}

/// `x / (1 + e^-x)`.
pub fn silu(x: Tensor<'_>) -> Tensor<'_> {
    x / ((-x).map(Map::Exp) + 1.0)
}

/// `1 / (1 + e^-x)`.
pub(crate) fn sigmoid(x: Tensor<'_>) -> Tensor<'_> {
    x.block().scalar(1.0) / ((-x).map(Map::Exp) + 1.0)
}

/// `ln(1 + e^x)`, which neither overflows nor loses a small result.
pub(crate) fn softplus(x: Tensor<'_>) -> Tensor<'_> {
    let small = (-x.map(Map::Abs)).map(Map::Exp);
    let sum = small + 1.0;
    // `ln(sum) / (sum - 1)` changes slowly, so it hardly shows how the sum was rounded.
    let kept = sum - 1.0;
    let logarithm = x.block().map(Map::Where, &[kept, sum.map(Map::Log) / kept * small, small]);
    x.zip(Map::Max, x.block().scalar(0.0)) + logarithm
}
