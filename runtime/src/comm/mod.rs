//! Communication between ranks: collectives, MPI, and the alarm that a failed rank raises.
//!
//! A *group* is a data-parallel replica: the tensor-parallel ranks that work on the same sequences.

mod alarm;
mod collective;
mod launch;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;

pub(crate) use self::alarm::{Alarm, GiveUp, after_rank_failure};
pub(crate) use self::collective::{CollectiveCall, Kind};
pub use self::launch::Launch;
pub(crate) use self::mpi::{Communicators, Mpi};
use crate::error::Result;
use crate::topology::Sharing;

/// A rank's index among the ranks on its machine, and the number of those ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalRank {
    pub(crate) local_rank: usize,
    pub(crate) local_ranks: usize,
    /// The rank's place among the ranks that may use the same CPUs. Those are all of the machine's ranks, unless a
    /// launcher has bound them.
    pub(crate) sharing: Sharing,
}

impl LocalRank {
    pub(crate) const ALONE: Self = Self { local_rank: 0, local_ranks: 1, sharing: Sharing::ALONE };
}

/// The means by which a back end connects to the back ends of the other ranks.
pub(crate) struct Connection<'a> {
    pub(crate) alarm: &'a Alarm,
    /// A function that makes the MPI communicators, which CPUs use.
    pub(crate) communicators: &'a dyn Fn() -> Result<Communicators>,
    /// The NCCL ids of the communicators, which GPUs use: one within each group, and then one across groups for each
    /// index within a group.
    pub(crate) ids: &'a [Vec<u8>],
}
