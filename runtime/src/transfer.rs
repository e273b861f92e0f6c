//! What happens between launches: collectives, and copies between a GPU and its host.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::executable::{Layout, Plan, Space};

/// The rows that a buffer of the arena has in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filled {
    pub offset: usize,
    pub space: Space,
    pub row_bytes: usize,
}

/// A GPU's host has an arena of its own, in which each buffer has the same place. A CPU needs only the collectives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    /// `to` is where in the arena the result starts.
    Collective { exchange: Exchange, from: Filled, to: usize },
    /// From the device to the host.
    Fetch(Filled),
    /// From the host to the device.
    Send(Filled),
    /// The host is about to read the matrices of these stacks that the i32 of `choices` name.
    ReadAhead { choices: Filled, stacks: Vec<usize> },
    /// Copies these stacks to the device, over the last that were copied, if `space` has any rows.
    Stream { space: Space, stacks: Vec<usize> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exchange {
    /// The sum of f32 over the ranks of a group.
    Sum,
    /// The rows of each group in turn, from the rank that has the same place in it.
    Pool,
    /// The sum of pooled f32 over those ranks, of which each keeps its own group's rows.
    Return,
}

/// Consecutive launches that run in one place with nothing between them, and the transfers that follow.
#[derive(Clone)]
pub(crate) struct Stretch {
    pub(crate) launches: Range<usize>,
    pub(crate) transfers: Range<usize>,
}

impl Plan {
    pub(crate) fn stretches(&self) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> = Vec::new();
        for launch in 0..self.launches.len() {
            let own = self.stretch_of(launch);
            match stretches.last_mut() {
                Some(last) if last.transfers.is_empty() && self.is_on_host(launch - 1) == self.is_on_host(launch) => {
                    (last.launches.end, last.transfers) = (launch + 1, own.transfers);
                }
                _ => stretches.push(own),
            }
        }
        stretches
    }

    /// That of one launch alone.
    pub(crate) fn stretch_of(&self, launch: usize) -> Stretch {
        let before = |launch| self.transfers.partition_point(|&(after, _)| after < launch);
        Stretch { launches: launch..launch + 1, transfers: before(launch)..before(launch + 1) }
    }

    /// How many collectives a step has.
    pub fn collectives(&self) -> usize {
        self.transfers.iter().filter(|(_, transfer)| matches!(transfer, Transfer::Collective { .. })).count()
    }

    /// The bytes that a rank sends for each token of its group, if collectives go round a ring and every group has as
    /// many tokens.
    pub fn exchanged_bytes(&self, Layout { tp, dp, .. }: Layout) -> usize {
        let sent = |(_, transfer): &(usize, Transfer)| match *transfer {
            Transfer::Collective { exchange: Exchange::Sum, from, .. } => 2 * from.row_bytes * (tp - 1) / tp,
            Transfer::Collective { from, .. } => from.row_bytes * (dp - 1),
            _ => 0,
        };
        self.transfers.iter().map(sent).sum()
    }
}
