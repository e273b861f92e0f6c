//! The sizes that memory is planned for.

use serde::{Deserialize, Serialize};

/// Positions in one page of a KV cache.
pub const PAGE_POSITIONS: usize = 64;

/// The most work that one data-parallel replica takes on. Each limit is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The most positions in one sequence.
    pub max_context: usize,
    /// The most sequences in flight.
    pub max_batch: usize,
    /// The most tokens in one step, over all its sequences.
    pub max_rows: usize,
    /// The most tokens of one step whose logits are asked for.
    pub max_outputs: usize,
}

/// The capacity of a session's KV caches, beyond the slot that each sequence has in each sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pools {
    /// Pages of [`PAGE_POSITIONS`] positions, enough for at least one whole context.
    pub pages: usize,
    /// How many snapshots of the sliding windows the prefix cache can keep.
    pub snapshots: usize,
}

impl Limits {
    /// Each limit under the name that users know it by.
    pub fn by_name(self) -> [(&'static str, usize); 4] {
        [
            ("--max-context", self.max_context),
            ("--max-batch", self.max_batch),
            ("--prefill-chunk", self.max_rows),
            ("the limit on rows of logits", self.max_outputs),
        ]
    }

    /// The number of KV-cache pages that one full context takes.
    pub fn pages_per_sequence(self) -> usize {
        self.max_context.div_ceil(PAGE_POSITIONS)
    }

    /// The number of KV-cache pages that are needed if every sequence fills its context.
    pub fn pages(self) -> usize {
        self.pages_per_sequence().saturating_mul(self.max_batch)
    }

    /// Pools in which every sequence can fill its context, with no snapshots.
    pub fn pools(self) -> Pools {
        Pools { pages: self.pages(), snapshots: 0 }
    }
}
