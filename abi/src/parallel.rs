//! Tensor, data and expert parallelism. All ranks run the same code, each on its own part of the weights.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::TokenDim;

/// The most ranks of one model. Each costs rank 0 a message in every step.
pub const MAX_RANKS: usize = 1024;

/// The layout of a model over ranks: `dp` data-parallel replicas of `tp` consecutive ranks each. A replica has
/// sequences of its own, and all its ranks work on the same tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParallelConfig {
    /// The tensor-parallel ranks of each replica.
    pub tp: usize,
    /// The number of data-parallel replicas.
    pub dp: usize,
    /// How many ranks the experts are shared out among: one, or all of them.
    pub ep: usize,
}

impl Default for ParallelConfig {
    fn default() -> Self {
        Self::SINGLE
    }
}

impl ParallelConfig {
    pub const SINGLE: Self = Self { tp: 1, dp: 1, ep: 1 };

    /// Every valid configuration of `ranks` ranks, those with the largest replicas first.
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        let replica_counts = (1..=ranks).filter(move |&dp| ranks.is_multiple_of(dp));
        let with_experts = move |dp| [ranks, 1].into_iter().take(ranks).map(move |ep| Self { tp: ranks / dp, dp, ep });
        replica_counts.flat_map(with_experts)
    }

    pub fn ranks(self) -> usize {
        self.tp.saturating_mul(self.dp)
    }

    pub fn is_valid(self) -> bool {
        self.tp > 0 && self.dp > 0 && (self.ep == 1 || self.ep == self.ranks())
    }

    /// The range of experts, out of `count`, that `rank` holds. No rank has more than rank 0.
    pub fn share(self, rank: usize, count: usize) -> Range<usize> {
        (rank * count).div_ceil(self.ep)..((rank + 1) * count).div_ceil(self.ep)
    }
}

/// An operation that ranks carry out together, on one operand each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Collective {
    /// Sums f32 rows over the ranks of a replica.
    AllReduce,
    /// Concatenates the rows of all replicas, among the ranks that have the same place in their replicas.
    AllGather,
    /// Sums gathered rows over the ranks of an all-gather, and leaves each rank its own replica's rows, which range
    /// over this dimension.
    ReduceScatter(TokenDim),
}

impl fmt::Display for ParallelConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "--tp {} --dp {} --ep {}", self.tp, self.dp, self.ep)
    }
}
