//! The building blocks of models, which any family can combine: norms, attention, experts and decoders. Each is written
//! as in its paper, from plain operations, so the compiler knows none of them.

mod clamped_moe;
mod decoder;
mod dspark;
mod experts;
pub(crate) mod gguf;
mod gqa;
mod handover;
mod hyper_connections;
mod mla;
mod router;
mod swiglu;
mod window;
mod window_config;

pub(crate) use clamped_moe::CLAMPED_MOE_KEYS;
pub(crate) use decoder::Decoder;
pub use decoder::Multipliers;
pub(crate) use dspark::DsparkStages;
pub use experts::DeepseekMoe;
pub(crate) use experts::{DEEPSEEK_MOE_KEYS, MOE_KEYS, routed_experts, unify_expert_count};
pub use gqa::Gqa;
pub(crate) use gqa::{GQA_KEYS, GqaDefaults};
pub(crate) use handover::{NEXT_STATE, STATE};
pub use hyper_connections::HyperConfig;
pub(crate) use hyper_connections::{HYPER_KEYS, PreSource, Streams, Sublayer};
pub(crate) use mla::MLA_KEYS;
pub use mla::{Indexer, Mla};
pub(crate) use router::Routing;
pub use router::{ExpertGroups, Router, Scoring};
pub use swiglu::Swiglu;
pub(crate) use window::{WindowAttention, pooled, recent};
pub use window_config::WindowConfig;
pub(crate) use window_config::{WINDOW_KEYS, ensure_few_ratios};

pub(crate) use crate::builder::Rotation;
pub use crate::builder::{Formats, Scope, Stored, StoredAs};

use std::f32::consts::FRAC_1_SQRT_2;

use dsc_ir::{Map, Reduction, Tensor};

use crate::Architecture;
use crate::tensors::Head;

/// The scopes of the embedding and of the output head, which are one scope if the two are tied.
fn embedding_and_head<'f, 'b>(scope: &Scope<'f, 'b>, model: &Architecture) -> [Scope<'f, 'b>; 2] {
    let (embedding, head) = (model.convention.embedding, model.convention.head);
    // Only small models tie the two, and those suffer most from quantising them.
    let tied = |name| [name; 2].map(|name| scope.at(name).precise());
    match (model.tied_head, model.layout.head) {
        (true, Head::AsConfigured) => tied(embedding),
        (true, Head::Alone) => tied(head),
        (true, Head::Distinct) | (false, _) => [scope.at(embedding), scope.at(head)],
    }
}

/// The embedding matrix, `[vocab, hidden]`.
fn embedding_table<'b>(scope: &Scope<'_, 'b>, model: &Architecture) -> Tensor<'b> {
    let [embedding, _] = embedding_and_head(scope, model);
    embedding.table([model.vocab, model.hidden])
}

/// Applies the output head to `h`.
fn project_to_logits<'b>(scope: &Scope<'_, 'b>, model: &Architecture, h: Tensor<'b>) -> Tensor<'b> {
    let [_, head] = embedding_and_head(scope, model);
    head.linear(h, model.vocab)
}

/// RMSNorm, `weight ⊙ x / sqrt(mean(x²) + eps)`, along the last axis and with the weight of `scope`.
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

/// LayerNorm of a vector: `weight ⊙ (x - mean(x)) / sqrt(var(x) + eps) + bias`.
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

/// `x · Φ(x)`, the erf form of GELU.
///
/// The tail of Φ is formula 7.1.26 of Abramowitz and Stegun's handbook, whose error is below an f32's rounding of 1.
pub(crate) fn gelu(x: Tensor<'_>) -> Tensor<'_> {
    const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (block, magnitude) = (x.block(), x.map(Map::Abs));
    let t = block.scalar(1.0) / (magnitude * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
    let polynomial = COEFFICIENTS[1..].iter().fold(t * COEFFICIENTS[0], |sum, &next| (sum + next) * t);
    x.zip(Map::Max, block.scalar(0.0)) - magnitude * polynomial * (x * x * -0.5).map(Map::Exp) * 0.5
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
