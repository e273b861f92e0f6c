//! The ragged token dimensions that activations range over.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A ragged dimension: some of a step's tokens, whose number is known only at run time and may be zero.
///
/// A tensor has a row for each of them, in the order of the step. The rows of one sequence are adjacent, and at
/// consecutive positions that end with the sequence's newest token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TokenDim {
    /// Every token of the step.
    Tokens,
    /// The tokens whose logits are asked for.
    Outputs,
    /// The tokens of the sequences that bring at least this many tokens to the step.
    Long(usize),
    /// The tokens of the sequences that bring fewer than this many tokens to the step.
    Short(usize),
    /// The receptive field of the outputs: the tokens from this many positions before their sequence's first output
    /// position on. If the step asks for no logits of a sequence, that position is the one after its last token, or the
    /// end of its prompt if that is known and later.
    Reach(usize),
    /// The given tokens of all data-parallel replicas, one replica after another, as an all-gather leaves them.
    Pooled(LocalDim),
}

/// The tokens that each replica brings to a [`TokenDim::Pooled`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LocalDim {
    Tokens,
    Outputs,
    Reach(usize),
}

impl From<LocalDim> for TokenDim {
    fn from(local: LocalDim) -> Self {
        match local {
            LocalDim::Tokens => Self::Tokens,
            LocalDim::Outputs => Self::Outputs,
            LocalDim::Reach(reach) => Self::Reach(reach),
        }
    }
}

impl TokenDim {
    /// Whether this dimension includes every token of `other`, in any step.
    pub fn contains(self, other: Self) -> bool {
        match (self, other) {
            (Self::Tokens, _) | (Self::Reach(_), Self::Outputs) => true,
            (Self::Reach(far), Self::Reach(near)) => near <= far,
            _ => self == other,
        }
    }

    /// The dimension that an all-gather of this one gives, if it can be gathered.
    pub fn pooled(self) -> Option<Self> {
        Some(Self::Pooled(match self {
            Self::Tokens => LocalDim::Tokens,
            Self::Outputs => LocalDim::Outputs,
            Self::Reach(reach) => LocalDim::Reach(reach),
            Self::Long(_) | Self::Short(_) | Self::Pooled(_) => return None,
        }))
    }

    /// The part of this dimension that belongs to one replica. A dimension that is not pooled is all its own.
    pub fn own(self) -> Self {
        if let Self::Pooled(local) = self { local.into() } else { self }
    }
}

impl fmt::Display for TokenDim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => f.write_str("tokens"),
            Self::Outputs => f.write_str("outputs"),
            Self::Long(count) => write!(f, "long({count})"),
            Self::Short(count) => write!(f, "short({count})"),
            Self::Reach(count) => write!(f, "reach({count})"),
            Self::Pooled(_) => write!(f, "pooled {}", self.own()),
        }
    }
}
