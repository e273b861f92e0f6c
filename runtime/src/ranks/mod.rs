//! Several ranks: threads with a GPU each, or processes that an MPI launcher has started.
//!
//! Rank 0 is the [`crate::Session`]. It keeps the ledgers of all groups, and sends the others an [`Order`] for each thing
//! that their devices are to do, so no two ranks can come to differ about a step. Tensors go through NCCL or MPI.

mod alarm;
mod collective;
mod follower;
mod link;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod peers;
mod world;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::alarm::Alarm;
use self::alarm::{GiveUp, after_rank_failure};
pub(crate) use self::collective::{Collective, Kind};
pub use self::follower::Member;
pub(crate) use self::link::Link;
pub(crate) use self::mpi::Communicators;
pub(crate) use self::peers::Peers;
pub use self::world::{Launch, World};
use crate::executable::{Layout, Limits};
use crate::footprint::Pools;
use crate::session::{Move, Step};

/// Where a rank is on its machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub(crate) local_rank: usize,
    pub(crate) local_ranks: usize,
}

impl Seat {
    pub(crate) const ALONE: Self = Self { local_rank: 0, local_ranks: 1 };
}

/// What a device needs to reach the others.
pub(crate) struct Connection<'a> {
    pub(crate) link: &'a Link,
    /// For GPUs: NCCL's id of each group, and then of each place in a group.
    pub(crate) ids: &'a [Vec<u8>],
}

/// What rank 0 tells another.
#[derive(Serialize, Deserialize)]
enum Order {
    /// It is answered with a [`Readiness`].
    Prepare {
        artifact: [u8; 32],
        weights: [u8; 32],
        limits: Limits,
        shared: Option<Pools>,
    },
    Connect {
        ids: Vec<Vec<u8>>,
    },
    WarmUp,
    /// `pages` are stretches of the group's page table, with their starts. The group's first rank answers with each
    /// row of its logits.
    Step {
        plan: usize,
        step: Step,
        pages: Vec<(usize, Vec<u32>)>,
    },
    Copy(Vec<Move>),
    Stop,
}

#[derive(Serialize, Deserialize)]
enum Readiness {
    Ready,
    OtherArtifact,
    OtherWeights,
    Failed(String),
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "--tp {} --dp {} --ep {}", self.tp, self.dp, self.ep)
    }
}

impl Layout {
    /// Every one that has so many ranks, those with the largest groups first.
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        let groups = (1..=ranks).filter(move |&dp| ranks.is_multiple_of(dp));
        let with_experts = move |dp| [ranks, 1].into_iter().take(ranks).map(move |ep| Self { tp: ranks / dp, dp, ep });
        groups.flat_map(with_experts)
    }
}

/// Advice for someone who has so many ranks.
pub(crate) fn layouts_for(ranks: usize) -> String {
    let shapes =
        Layout::all(ranks).filter(|layout| layout.ep == ranks).map(|it| format!("--tp {} --dp {}", it.tp, it.dp));
    let experts = if ranks > 1 { format!(", with --ep {ranks} or --ep 1") } else { " --ep 1".to_owned() };
    format!("these would work: {}{experts}", shapes.collect::<Vec<_>>().join(", or "))
}
