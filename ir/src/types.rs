//! The types of values: a format, a constant shape, and what the leading axis ranges over.

use std::iter::StepBy;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Format, Input, TokenDim, VisionTower};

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
    /// A tensor that is the same in every step: a weight, a constant, or something computed from those.
    Fixed,
    /// An activation, which has one tensor for each row of a step.
    Rows(Rows),
    /// Expert weights, `[count, out, in]`: matrices that lie apart in memory, reached through a table of addresses.
    ///
    /// `Some(n)` marks one rank's share of `n` experts. An index past the share then chooses a matrix of zeros, and a
    /// sort has one more group for such indices.
    Stack(Option<usize>),
    /// One version of a KV cache, whose entries are `[groups, width]`.
    Cache(Cache),
    /// The result of a sort, `[choices, groups]`: the top-k ids of all rows, sorted by expert into groups.
    Groups(TokenDim),
}

/// The type of one version of a KV cache: the positions that it keeps, and the rows that were last written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cache {
    pub keep: Retention,
    /// The rows that were written to give this version.
    pub written: TokenDim,
}

/// The entries of a cache that a row can see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Retention {
    /// One entry for each run of this many positions. The run's last row writes it, and is the first to see it.
    Every(usize),
    /// A sliding window, kept in a ring: the entries of this many positions, up to the row's own.
    Last(usize),
    /// Only the row's own entry, through which one entry point passes a tensor to another. With `None`, the ring has
    /// room for every row of a step. With `Some(n)` it has `n` positions, and at most `n` rows of a sequence may write
    /// in one step.
    Handover(Option<usize>),
}

impl Retention {
    /// An entry for each position.
    pub const ALL: Self = Self::Every(1);

    /// The positions whose entries a row at `position` sees, oldest first.
    pub fn seen_from(self, position: usize) -> StepBy<RangeInclusive<usize>> {
        match self {
            Self::Every(run) => (run - 1..=position).step_by(run),
            Self::Last(window) => (position.saturating_sub(window - 1)..=position).step_by(1),
            Self::Handover(_) => (position..=position).step_by(1),
        }
    }

    /// How many entries a row sees at most, if the cache is a ring.
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Every(_) => None,
            Self::Last(window) => Some(window),
            Self::Handover(_) => Some(1),
        }
    }

    /// Whether a row at `position` writes an entry.
    pub fn stores(self, position: usize) -> bool {
        !matches!(self, Self::Every(run) if !(position + 1).is_multiple_of(run))
    }
}

impl From<Retention> for Class {
    fn from(keep: Retention) -> Self {
        Self::Cache(Cache { keep, written: TokenDim::Tokens })
    }
}

/// The leading axis of an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rows {
    pub dim: TokenDim,
    /// The number of top-k ids of each token, if the rows are sorted by expert. There is then a row for each id.
    pub choices: Option<usize>,
}

impl Rows {
    /// How many of these rows each row of the dimension gives.
    pub fn fan_out(self) -> usize {
        self.choices.unwrap_or(1)
    }
}

impl From<TokenDim> for Rows {
    fn from(dim: TokenDim) -> Self {
        Self { dim, choices: None }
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

    /// The type of an `input` of a program with this `tower`.
    pub(crate) fn of_input(tower: VisionTower, input: Input) -> Self {
        let (dim, format, len) = tower.layout(input);
        Self::over(dim, format, &[len])
    }

    /// The type's leading axis, if it is an activation.
    pub fn rows(&self) -> Option<Rows> {
        match self.class {
            Class::Rows(rows) => Some(rows),
            _ => None,
        }
    }

    /// The positions that the type holds, if it is a KV cache.
    pub fn keep(&self) -> Option<Retention> {
        match self.class {
            Class::Cache(cache) => Some(cache.keep),
            _ => None,
        }
    }

    /// The number of groups that tokens are sorted into for this stack. A rank's share has an extra one for absent
    /// experts.
    pub fn groups(&self) -> usize {
        self.shape[0] + usize::from(matches!(self.class, Class::Stack(Some(_))))
    }

    /// The number of elements in the constant axes.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the constant axes in bytes: one row, one entry of a cache, or a whole weight with its scales.
    pub fn bytes(&self) -> usize {
        let (Format::Encoded(encoding), &[.., rows, len]) = (self.format, &self.shape[..]) else {
            return self.elements() * self.format.bytes();
        };
        match (self.class, self.format.block_float()) {
            (Class::Cache(_), Some(format)) => rows * format.row_bytes(len),
            _ => self.elements() / (rows * len) * encoding.geometry().matrix_bytes(rows, len),
        }
    }

    /// Whether it is a weight whose matrices can be multiplied with [`crate::Rounding::Int8`] inputs in integers.
    pub fn takes_int8(&self) -> bool {
        self.format.encoding().zip(self.shape.last()).is_some_and(|(encoding, &len)| encoding.takes_int8(len))
    }
}
