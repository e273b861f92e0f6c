//! What happens between launches: collectives, and copies between a GPU and its host.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Plan;
use crate::{Collective, ParallelConfig, TokenDim};

/// The part of a buffer that a step fills: `row_bytes` for each token of `dim`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filled<Buffer = usize> {
    pub buffer: Buffer,
    pub dim: TokenDim,
    pub row_bytes: usize,
}

/// Data that moves between two launches. A GPU's host has an arena of its own, in which each buffer has the same
/// place. A CPU needs only the collectives.
///
/// An executable names a buffer by its offset in the arena, and a stack by its index. The compiler has names of its own
/// for both until it links.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer<Buffer = usize, Stack = usize> {
    Collective {
        collective: Collective,
        from: Filled<Buffer>,
        to: Buffer,
    },
    /// Copies rows from the device to the host.
    Fetch(Filled<Buffer>),
    /// Copies rows from the host to the device.
    Send(Filled<Buffer>),
    /// Announces that the host is about to read some experts of these stacks. `choices` holds their top-k ids, as i32.
    ReadAhead {
        choices: Filled<Buffer>,
        stacks: Vec<Stack>,
    },
    /// Copies these stacks to the device, over the last that were copied, if `dim` has any rows.
    Stream {
        dim: TokenDim,
        stacks: Vec<Stack>,
    },
}

impl<Buffer: Copy, Stack> Transfer<Buffer, Stack> {
    /// The buffers that it reads or writes.
    pub fn buffers(&self) -> Vec<Buffer> {
        match *self {
            Self::Collective { from, to, .. } => vec![from.buffer, to],
            Self::Fetch(rows) | Self::Send(rows) | Self::ReadAhead { choices: rows, .. } => vec![rows.buffer],
            Self::Stream { .. } => Vec::new(),
        }
    }

    /// The same transfer, with other names for its buffers and its stacks.
    pub fn renamed<B, S>(&self, buffer: impl Fn(Buffer) -> B, list: impl Fn(&[Stack]) -> Vec<S>) -> Transfer<B, S> {
        let filled =
            |rows: Filled<Buffer>| Filled { buffer: buffer(rows.buffer), dim: rows.dim, row_bytes: rows.row_bytes };
        match *self {
            Self::Collective { collective, from, to } => {
                Transfer::Collective { collective, from: filled(from), to: buffer(to) }
            }
            Self::Fetch(rows) => Transfer::Fetch(filled(rows)),
            Self::Send(rows) => Transfer::Send(filled(rows)),
            Self::ReadAhead { choices, ref stacks } => {
                Transfer::ReadAhead { choices: filled(choices), stacks: list(stacks) }
            }
            Self::Stream { dim, ref stacks } => Transfer::Stream { dim, stacks: list(stacks) },
        }
    }
}

/// Consecutive launches that run in one place with nothing between them, and the transfers that follow.
#[derive(Clone, Debug)]
pub struct GraphSegment {
    pub launches: Range<usize>,
    pub transfers: Range<usize>,
}

impl Plan {
    /// The plan's launches, in as few segments as can be.
    pub fn segments(&self) -> Vec<GraphSegment> {
        let mut segments: Vec<GraphSegment> = Vec::new();
        for launch in 0..self.launches.len() {
            let own = self.segment_of(launch);
            match segments.last_mut() {
                Some(last) if last.transfers.is_empty() && self.is_on_host(launch - 1) == self.is_on_host(launch) => {
                    (last.launches.end, last.transfers) = (launch + 1, own.transfers);
                }
                _ => segments.push(own),
            }
        }
        segments
    }

    /// The segment of one launch alone.
    pub fn segment_of(&self, launch: usize) -> GraphSegment {
        let before = |launch| self.transfers.partition_point(|&(after, _)| after < launch);
        GraphSegment { launches: launch..launch + 1, transfers: before(launch)..before(launch + 1) }
    }

    /// How many collectives a step has.
    pub fn collectives(&self) -> usize {
        self.transfers.iter().filter(|(_, transfer)| matches!(transfer, Transfer::Collective { .. })).count()
    }

    /// The bytes that a rank sends for each token of its replica, if collectives use the ring algorithm and every
    /// replica has as many tokens.
    pub fn exchanged_bytes(&self, ParallelConfig { tp, dp, .. }: ParallelConfig) -> usize {
        let sent = |(_, transfer): &(usize, Transfer)| match *transfer {
            Transfer::Collective { collective: Collective::AllReduce, from, .. } => 2 * from.row_bytes * (tp - 1) / tp,
            Transfer::Collective { from, .. } => from.row_bytes * (dp - 1),
            _ => 0,
        };
        self.transfers.iter().map(sent).sum()
    }
}
