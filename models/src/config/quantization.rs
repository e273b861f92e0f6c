//! `quantization_config`: how a checkpoint packs its matrices.

/// FP8 matrices with a scale for each block.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Quantization {
    /// The rows and columns that share a scale. The columns are a multiple of 16.
    pub block: [usize; 2],
    pub scales: ScaleType,
    /// Whether routed experts are packed as FP4 instead. Their rows then have even lengths.
    pub fp4_experts: bool,
}

/// How the checkpoint stores a scale.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ScaleType {
    E8M0,
    F32,
}
