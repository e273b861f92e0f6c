//! Programs that several ranks run together. All run the same calls, each on its own part of the globals.

use std::ops::Range;

use crate::Space;

/// The name of the supplied i32 that tells a rank its number.
pub const RANK: &str = "rank";

/// `dp` groups of `tp` consecutive ranks. A group has sequences of its own, and its ranks have the same rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tp: usize,
    pub dp: usize,
    /// One, or all ranks, if they share the matrices of stacks out.
    pub ep: usize,
}

impl Layout {
    pub const SINGLE: Self = Self { tp: 1, dp: 1, ep: 1 };

    pub fn ranks(self) -> usize {
        self.tp.saturating_mul(self.dp)
    }

    pub fn is_valid(self) -> bool {
        self.tp > 0 && self.dp > 0 && (self.ep == 1 || self.ep == self.ranks())
    }

    /// Which of `count` matrices `rank` holds. No rank has more than the first.
    pub fn share(self, rank: usize, count: usize) -> Range<usize> {
        (rank * count).div_ceil(self.ep)..((rank + 1) * count).div_ceil(self.ep)
    }
}

/// An operation that ranks carry out together, on one operand each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Exchange {
    /// The sum over the ranks of a group.
    Sum,
    /// The rows of each group in turn, from the rank that has the same place in it.
    Pool,
    /// Undoes [`Self::Pool`] for rows of this space, and sums over the same ranks.
    Return(Space),
}

/// The rows that each group brings to a [`Space::Pooled`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Own {
    Tokens,
    Wanted,
    Reach(usize),
}

impl From<Own> for Space {
    fn from(own: Own) -> Self {
        match own {
            Own::Tokens => Self::Tokens,
            Own::Wanted => Self::Wanted,
            Own::Reach(reach) => Self::Reach(reach),
        }
    }
}

impl Space {
    /// These rows of all groups, if they can be pooled.
    pub fn pooled(self) -> Option<Self> {
        Some(Self::Pooled(match self {
            Self::Tokens => Own::Tokens,
            Self::Wanted => Own::Wanted,
            Self::Reach(reach) => Own::Reach(reach),
            Self::Long(_) | Self::Short(_) | Self::Pooled(_) => return None,
        }))
    }

    /// One group's part of it.
    pub fn own(self) -> Self {
        if let Self::Pooled(own) = self { own.into() } else { self }
    }
}
