//! The sizes and rotations that all layers' attention shares.

use super::Candidates;
use crate::config::Rope;

/// Attention over a window and over the compressed entries that an indexer selects.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseAttentionConfig {
    pub heads: usize,
    /// Even. The rotated part is included.
    pub head_dim: usize,
    /// The rotated tail of a head or of an index head. Even.
    pub rope_dim: usize,
    pub q_rank: usize,
    /// Divides `heads * head_dim`.
    pub out_groups: usize,
    /// The width to which each group is projected.
    pub out_rank: usize,
    /// Positions, the query's own included.
    pub window: usize,
    /// For [`super::LayerMode::Window`]. Like `compressed_rope`, it has amplitude 1 and frequencies exact in f32.
    pub window_rope: Rope,
    /// For every other layer, its window included.
    pub compressed_rope: Rope,
    pub index_heads: usize,
    /// Even.
    pub index_dim: usize,
    /// Entries that a query attends to.
    pub selected: usize,
    /// Present if, and only if, a layer picks them.
    pub candidates: Option<Candidates>,
}
