//! The arguments of a collective, on which all ranks must agree, and the result that it computes.

use std::fmt;

use super::{NcclStatus, Result};

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub kind: Kind,
    pub count: usize,
    pub ty: Type,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    AllReduce,
    Reduce { root: usize },
    Broadcast { root: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Type {
    Uint8,
    Float32,
}

impl Type {
    /// The type that has this `ncclDataType_t`.
    pub(crate) fn from_code(code: u32) -> Result<Self> {
        match code {
            1 => Ok(Self::Uint8),
            7 => Ok(Self::Float32),
            _ => Err(NcclStatus::InvalidArgument.because(format!("the simulator does not take data type {code}"))),
        }
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Uint8 => 1,
            Self::Float32 => 4,
        }
    }
}

impl Call {
    pub(super) fn bytes(self) -> usize {
        self.count.saturating_mul(self.ty.bytes())
    }

    pub(super) fn root(self) -> Option<usize> {
        match self.kind {
            Kind::AllReduce => None,
            Kind::Reduce { root } | Kind::Broadcast { root } => Some(root),
        }
    }

    pub(super) fn sends(self, rank: usize) -> bool {
        !matches!(self.kind, Kind::Broadcast { root } if root != rank)
    }

    pub(super) fn receives(self, rank: usize) -> bool {
        !matches!(self.kind, Kind::Reduce { root } if root != rank)
    }

    /// Computes the result from the `parts` that the ranks sent.
    pub(super) fn result(self, parts: &[Vec<u8>]) -> Vec<u8> {
        if let Kind::Broadcast { root } = self.kind {
            return parts[root].clone();
        }
        let sum = |index| parts.iter().map(|part| f32::from_le_bytes(part.as_chunks().0[index])).sum::<f32>();
        (0..self.count).flat_map(|index: usize| sum(index).to_le_bytes()).collect()
    }
}

/// The text has all that ranks must agree on, so they compare it to find a mismatch.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { count, ty, .. } = self;
        match self.kind {
            Kind::AllReduce => write!(f, "ncclAllReduce of {count} nccl{ty:?}"),
            Kind::Reduce { root } => write!(f, "ncclReduce of {count} nccl{ty:?} to root {root}"),
            Kind::Broadcast { root } => write!(f, "ncclBroadcast of {count} nccl{ty:?} from root {root}"),
        }
    }
}
