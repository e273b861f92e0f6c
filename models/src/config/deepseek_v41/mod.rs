//! The keys of `model_type` deepseek_v41: several residual streams, sparse attention, experts and Engram.

mod attention;
mod engram;
mod schedule;

pub use attention::SparseAttentionConfig;
pub use engram::{EngramConfig, EngramTable};
pub use schedule::{Candidates, LayerMode};

use super::Quantization;

/// The text model of DeepSeek-V4.1.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV41Config {
    pub streams: HyperConfig,
    pub attention: SparseAttentionConfig,
    pub moe: ClampedMoeConfig,
    /// One for each layer.
    pub layers: Vec<LayerMode>,
    /// `None` if no layer has a table.
    pub engram: Option<EngramConfig>,
    /// `None` if all weights are plain.
    pub quantization: Option<Quantization>,
}

/// Hyper-connections: residual streams that each sublayer mixes.
#[derive(Clone, Debug, PartialEq)]
pub struct HyperConfig {
    pub streams: usize,
    /// At least 1.
    pub sinkhorn_iterations: usize,
    pub eps: f64,
}

/// Routed experts and one shared expert, all of one width, with a clamped SwiGLU.
#[derive(Clone, Debug, PartialEq)]
pub struct ClampedMoeConfig {
    pub experts: usize,
    /// Experts per token.
    pub chosen: usize,
    pub width: usize,
    /// Whether the chosen experts' scores are divided by their sum. False if only one is chosen.
    pub normalize: bool,
    /// Multiplies the scores, normalised or not.
    pub scale: f64,
    /// `None` for no clamp.
    pub limit: Option<f64>,
}
