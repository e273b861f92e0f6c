//! Several ranks: threads with a GPU each, or processes that an MPI launcher has started.
//!
//! Rank 0 is the [`crate::Session`]. It keeps the KV cache managers of all groups, and sends the others an [`Order`]
//! for each thing that their devices are to do, so no two ranks can come to differ about a step. Tensors go
//! through NCCL or MPI.

mod alarm;
mod collective;
mod follower;
mod link;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod peers;
mod world;

use dsc_abi::{Limits, ParallelConfig, Pools};
use serde::{Deserialize, Serialize};

pub(crate) use self::alarm::Alarm;
use self::alarm::{GiveUp, after_rank_failure};
pub(crate) use self::collective::{CollectiveCall, Kind};
pub use self::follower::Member;
pub(crate) use self::link::Link;
pub(crate) use self::mpi::Communicators;
pub(crate) use self::peers::Peers;
pub use self::peers::ensure_ranks;
pub use self::world::{Launch, World};
use crate::session::{Move, Step};

/// A rank's index among the ranks on its machine, and the number of those ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalRank {
    pub(crate) local_rank: usize,
    pub(crate) local_ranks: usize,
}

impl LocalRank {
    pub(crate) const ALONE: Self = Self { local_rank: 0, local_ranks: 1 };
}

/// What a device needs to connect to the devices of the other ranks.
pub(crate) struct Connection<'a> {
    pub(crate) link: &'a Link,
    /// For GPUs, the NCCL ids of the communicators: one within each group, and then one across groups for each index
    /// within a group.
    pub(crate) ids: &'a [Vec<u8>],
}

/// A message from rank 0 to a follower.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Asks the follower to load its model. It answers with a [`Readiness`].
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
    /// Runs a step. `pages` holds the changed ranges of the group's page table, each with its start. The group's first
    /// rank answers with each row of its logits.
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

/// Help text that lists the layouts which suit this number of ranks.
pub(crate) fn layouts_for(ranks: usize) -> String {
    let shapes = ParallelConfig::all(ranks)
        .filter(|layout| layout.ep == ranks)
        .map(|it| format!("--tp {} --dp {}", it.tp, it.dp));
    let experts = if ranks > 1 { format!(", with --ep {ranks} or --ep 1") } else { " --ep 1".to_owned() };
    format!("these would work: {}{experts}", shapes.collect::<Vec<_>>().join(", or "))
}
