//! What happens between launches: collectives, and copies between a GPU and its host.

use dsc_ir::{Exchange, GlobalId, Space};

use crate::BufferId;

/// The rows that a buffer has in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filled {
    pub buffer: BufferId,
    pub space: Space,
    pub row_bytes: usize,
}

/// A host has an arena of its own, in which each buffer has the same place as on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transfer {
    Collective {
        exchange: Exchange,
        from: Filled,
        to: BufferId,
    },
    /// From the device to the host.
    Fetch(Filled),
    /// From the host to the device.
    Send(Filled),
    /// Tells the system which matrices of these stacks the host is about to read.
    ReadAhead {
        choices: Filled,
        stacks: Vec<GlobalId>,
    },
    /// Copies these stacks to the device, over the last that were copied, if `space` has any rows.
    Stream {
        space: Space,
        stacks: Vec<GlobalId>,
    },
}

impl Transfer {
    pub(crate) fn buffers(&self) -> Vec<BufferId> {
        match *self {
            Self::Collective { from, to, .. } => vec![from.buffer, to],
            Self::Fetch(rows) | Self::Send(rows) | Self::ReadAhead { choices: rows, .. } => vec![rows.buffer],
            Self::Stream { .. } => Vec::new(),
        }
    }
}
