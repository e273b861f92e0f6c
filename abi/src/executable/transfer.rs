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

/// Data that moves between two launches. Each device and their host have an arena of their own, in which a buffer has
/// the same place. A CPU needs only collectives and loads.
///
/// An executable names a buffer by its offset in the arena, and a stack by its index. The compiler has names of its own
/// for both until it links.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer<Buffer = usize, Stack = usize> {
    /// Runs a collective among the ranks.
    Collective { collective: Collective, from: Filled<Buffer>, to: Buffer },
    /// Copies rows from a device to the host.
    Fetch { device: usize, rows: Filled<Buffer> },
    /// Copies rows from the host to a device.
    Send { device: usize, rows: Filled<Buffer> },
    /// Brings the chosen experts into the CPU's memory, from disk if they are not resident.
    Load(Routing<Buffer, Stack>),
    /// Divides the chosen experts between a device, which takes those in its cache, and the host. Each of the two gets
    /// a copy of the choices in the host's arena, with the id `absent` in place of those that the other takes.
    Divide {
        device: usize,
        routing: Routing<Buffer, Stack>,
        for_device: Buffer,
        for_host: Buffer,
        absent: usize,
        /// Whether an expert may change sides during a run: both give the same bits, or none were promised.
        may_move: bool,
    },
    /// Copies the chosen experts that a device's cache lacks into that cache, evicting the least used.
    Stream { device: usize, routing: Routing<Buffer, Stack> },
}

/// The experts that the router of one layer has chosen, and the stacks that hold their weights.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routing<Buffer = usize, Stack = usize> {
    /// The top-k ids, as i32 in the CPU's arena.
    pub choices: Filled<Buffer>,
    /// The stack of each projection. An expert's matrices are the entries at its id in all of them.
    pub stacks: Vec<Stack>,
}

impl<Buffer: Copy, Stack> Transfer<Buffer, Stack> {
    /// The buffers that the transfer reads or writes.
    pub fn buffers(&self) -> Vec<Buffer> {
        match *self {
            Self::Collective { from, to, .. } => vec![from.buffer, to],
            Self::Fetch { rows, .. } | Self::Send { rows, .. } => vec![rows.buffer],
            Self::Load(ref routing) | Self::Stream { ref routing, .. } => vec![routing.choices.buffer],
            Self::Divide { ref routing, for_device, for_host, .. } => {
                vec![routing.choices.buffer, for_device, for_host]
            }
        }
    }

    /// Renames the transfer's buffers by `buffer` and its stacks by `list`.
    pub fn renamed<B, S>(&self, buffer: impl Fn(Buffer) -> B, list: impl Fn(&[Stack]) -> Vec<S>) -> Transfer<B, S> {
        let filled =
            |rows: Filled<Buffer>| Filled { buffer: buffer(rows.buffer), dim: rows.dim, row_bytes: rows.row_bytes };
        let routed = |old: &Routing<Buffer, Stack>| Routing { choices: filled(old.choices), stacks: list(&old.stacks) };
        match *self {
            Self::Collective { collective, from, to } => {
                Transfer::Collective { collective, from: filled(from), to: buffer(to) }
            }
            Self::Fetch { device, rows } => Transfer::Fetch { device, rows: filled(rows) },
            Self::Send { device, rows } => Transfer::Send { device, rows: filled(rows) },
            Self::Load(ref routing) => Transfer::Load(routed(routing)),
            Self::Divide { device, ref routing, for_device, for_host, absent, may_move } => {
                let [for_device, for_host] = [for_device, for_host].map(&buffer);
                Transfer::Divide { device, routing: routed(routing), for_device, for_host, absent, may_move }
            }
            Self::Stream { device, ref routing } => Transfer::Stream { device, routing: routed(routing) },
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
    /// Cuts the plan's launches into as few segments as possible.
    pub fn segments(&self) -> Vec<GraphSegment> {
        let mut segments: Vec<GraphSegment> = Vec::new();
        for launch in 0..self.launches.len() {
            let own = self.segment_of(launch);
            match segments.last_mut() {
                Some(last) if last.transfers.is_empty() && self.side_of(launch - 1) == self.side_of(launch) => {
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

    /// The bytes that a rank sends for each token of its replica, if collectives use the ring algorithm and all
    /// replicas have equally many tokens.
    pub fn exchanged_bytes(&self, ParallelConfig { tp, dp, .. }: ParallelConfig) -> usize {
        let sent = |(_, transfer): &(usize, Transfer)| match *transfer {
            Transfer::Collective { collective: Collective::AllReduce, from, .. } => 2 * from.row_bytes * (tp - 1) / tp,
            Transfer::Collective { from, .. } => from.row_bytes * (dp - 1),
            _ => 0,
        };
        self.transfers.iter().map(sent).sum()
    }
}
