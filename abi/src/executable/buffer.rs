//! The buffer table: what each part of the arena holds, and when.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::{Format, TokenDim};

/// An index into the buffer table of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BufferId(pub usize);

/// A value that one kernel leaves in the arena for others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub contents: Contents,
    /// The buffer's range in the arena, which has room for the plan's largest step.
    pub bytes: Range<usize>,
    /// The launches during which the buffer is live, from the one that writes it to the last that reads it. A transfer
    /// counts as part of the launch before it.
    pub live: RangeInclusive<usize>,
}

/// What a buffer holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// A row of this shape for each token. With a `fan_out` above one, each token has a row for each of its experts,
    /// and the rows are sorted by expert.
    Rows { dim: TokenDim, fan_out: usize, format: Format, shape: Vec<usize> },
    /// The `top_k` expert ids of each token, sorted into `groups` groups. The buffer holds i32: the start of each group
    /// and the end of the last, and then the permutation interleaved with its inverse.
    Sort { dim: TokenDim, top_k: usize, groups: usize },
}

impl Contents {
    /// The size of the contents for `rows` rows, or for a sort, for `rows` tokens. The size saturates.
    pub fn bytes(&self, rows: usize) -> usize {
        match *self {
            Self::Rows { format, ref shape, .. } => {
                shape.iter().copied().chain([rows]).fold(format.bytes(), usize::saturating_mul)
            }
            Self::Sort { top_k, groups, .. } => {
                let permutations = rows.saturating_mul(top_k).saturating_mul(2);
                permutations.saturating_add(groups).saturating_add(1).saturating_mul(size_of::<i32>())
            }
        }
    }
}

impl Buffer {
    /// Decodes the buffer's first `rows` rows from `arena`, or gives `None` if the buffer holds a sort.
    pub fn read(&self, arena: &[u8], rows: usize) -> Option<Vec<f64>> {
        let Contents::Rows { format, .. } = self.contents else { return None };
        Some(format.decode(&arena[self.bytes.clone()][..self.contents.bytes(rows)]))
    }

    /// Whether both buffers are live during some launch.
    pub fn is_live_with(&self, other: &Self) -> bool {
        self.live.start() <= other.live.end() && other.live.start() <= self.live.end()
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}
