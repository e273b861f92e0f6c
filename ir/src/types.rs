//! What a value is: its format, its constant shape, and what its leading axis ranges over.

use std::iter::StepBy;
use std::ops::RangeInclusive;

use crate::{Format, Own};

/// The type of a value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Type {
    pub class: Class,
    pub format: Format,
    /// The constant axes. For a value with rows, this is the shape of one row.
    pub shape: Vec<usize>,
}

/// How a value is laid out, and so which operations accept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    /// The same in every step: a weight, a constant, or something computed from those.
    Fixed,
    /// One tensor for each row of a step.
    Rows(Rows),
    /// `[count, out, in]`: matrices that lie apart in memory, reached through a table of addresses.
    ///
    /// With a number, they are one rank's share of so many. An index past them then chooses a matrix of zeros, and a
    /// sort has one more group for those.
    Stack(Option<usize>),
    /// One version of a cache, whose entries are `[groups, width]`.
    Cache(Cache),
    /// `[choices, groups]`: each row's choices of a group, sorted by group.
    Groups(Space),
}

/// Which of a sequence's positions a cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cache {
    pub keep: Keep,
    /// The rows that were written to give this version.
    pub written: Space,
}

/// The entries of a cache that a row can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Keep {
    /// One for each run of this many positions, which the run's last row writes and is the first to see.
    Every(usize),
    /// A ring: those of this many positions, up to the row's own.
    Last(usize),
}

impl Keep {
    /// An entry for each position.
    pub const ALL: Self = Self::Every(1);

    /// The positions whose entries a row at `position` sees, oldest first.
    pub fn seen_from(self, position: usize) -> StepBy<RangeInclusive<usize>> {
        match self {
            Self::Every(run) => (run - 1..=position).step_by(run),
            Self::Last(window) => (position.saturating_sub(window - 1)..=position).step_by(1),
        }
    }

    /// Whether a row at `position` writes an entry.
    pub fn stores(self, position: usize) -> bool {
        !matches!(self, Self::Every(run) if !(position + 1).is_multiple_of(run))
    }
}

impl From<Keep> for Class {
    fn from(keep: Keep) -> Self {
        Self::Cache(Cache { keep, written: Space::Tokens })
    }
}

/// A row space: a run-time count, with a sequence and a position for each row. Any may be empty.
///
/// The rows of one sequence are adjacent, and at consecutive positions that end with the sequence's newest token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    /// Every token of the step.
    Tokens,
    /// The tokens whose logits are asked for.
    Wanted,
    /// The tokens of sequences that bring at least this many to the step.
    Long(usize),
    /// The tokens of sequences that bring fewer than this many.
    Short(usize),
    /// The tokens that lie at most this far before one whose logits are wanted, or may be in a later step.
    Reach(usize),
    /// These rows of every group of ranks, one group after another.
    Pooled(Own),
}

impl Space {
    /// Whether every token of `other` is one of this space, in any step.
    pub fn contains(self, other: Self) -> bool {
        match (self, other) {
            (Self::Tokens, _) | (Self::Reach(_), Self::Wanted) => true,
            (Self::Reach(far), Self::Reach(near)) => near <= far,
            _ => self == other,
        }
    }
}

/// The leading axis of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rows {
    pub space: Space,
    /// If set, there is a row for each of this many choices of each row of `space`, in the order of a sort.
    pub choices: Option<usize>,
}

impl Rows {
    /// How many of these rows each row of the space gives.
    pub fn fan_out(self) -> usize {
        self.choices.unwrap_or(1)
    }
}

impl From<Space> for Rows {
    fn from(space: Space) -> Self {
        Self { space, choices: None }
    }
}

impl Type {
    pub fn new(class: Class, format: Format, shape: &[usize]) -> Self {
        Self { class, format, shape: shape.to_vec() }
    }

    /// An activation over `rows`.
    pub fn over(rows: impl Into<Rows>, format: Format, shape: &[usize]) -> Self {
        Self::new(Class::Rows(rows.into()), format, shape)
    }

    /// Its leading axis, if it is an activation.
    pub fn rows(&self) -> Option<Rows> {
        match self.class {
            Class::Rows(rows) => Some(rows),
            _ => None,
        }
    }

    /// The positions that it holds, if it is a cache.
    pub fn keep(&self) -> Option<Keep> {
        match self.class {
            Class::Cache(cache) => Some(cache.keep),
            _ => None,
        }
    }

    /// For a stack: how many groups a sort for it has.
    pub fn groups(&self) -> usize {
        self.shape[0] + usize::from(matches!(self.class, Class::Stack(Some(_))))
    }

    /// Numbers in the constant axes.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Bytes in the constant axes: one row, one entry of a cache, or a whole weight with its scales.
    pub fn bytes(&self) -> usize {
        let (Format::Scaled(scaled), &[.., rows, len]) = (self.format, &self.shape[..]) else {
            return self.elements() * self.format.bytes();
        };
        match self.class {
            Class::Cache(_) => rows * scaled.row_bytes(len),
            _ => self.elements() / (rows * len) * (rows * scaled.code_bytes(len) + scaled.scale_bytes(rows, len)),
        }
    }
}
