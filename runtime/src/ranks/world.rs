//! The processes that a launcher has started together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, thread};

use super::{Order, Readiness, encode};
use crate::comm::{Alarm, Launch, LocalRank, Mpi, after_rank_failure};
use crate::error::{Error, Result};
use crate::topology::Topology;

/// A handle on the MPI processes that together run one model. When rank 0 drops its last handle, the others end too.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    mpi: Mpi,
    alarm: Alarm,
    is_claimed: AtomicBool,
}

impl World {
    /// Starts MPI, if a launcher has started this process as one of several. A process can do so once.
    ///
    /// A rank that waits within MPI cannot be interrupted. So if another falls silent for 20 seconds, or if the process
    /// outlives a rank's failure by five, `on_loss` is called on a thread of its own, and has to end the process. The
    /// five-second limit holds with no launcher too, for the GPUs of one process.
    pub fn join(on_loss: fn(&dyn miette::Diagnostic) -> !) -> Result<Option<Self>> {
        after_rank_failure(on_loss);
        let Some(launch) = Launch::detect() else { return Ok(None) };
        let alarm = Alarm::default();
        let mpi = Mpi::start(launch, alarm.clone(), on_loss)?;
        Ok(Some(Self(Arc::new(Shared { mpi, alarm, is_claimed: AtomicBool::new(false) }))))
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.mpi().launch().rank
    }

    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.mpi().launch().ranks
    }

    /// How many of the processes are on this machine.
    pub fn local_ranks(&self) -> usize {
        self.local().local_ranks
    }

    /// This rank's share of the machine's cores, or of those that its launcher has bound it to if that is less.
    pub fn cores(&self) -> usize {
        let of_machine = Topology::of(self.mpi().local_cpus()).default_threads() / self.local_ranks();
        of_machine.min(Topology::detect().default_threads() / self.local().sharing.ranks).max(1)
    }

    /// Claims the ranks for one session, as leader or follower. The leader then has to stop the others, and a follower
    /// has to answer rank 0.
    pub(super) fn claim(&self, to_lead: bool) -> Result<()> {
        if to_lead != (self.rank() == 0) {
            return Err(Error::WrongRole { rank: self.rank() });
        }
        if self.0.is_claimed.swap(true, Ordering::Relaxed) { Err(Error::RanksUsed) } else { Ok(()) }
    }

    pub(super) fn local(&self) -> LocalRank {
        self.mpi().local()
    }

    pub(super) fn alarm(&self) -> &Alarm {
        &self.0.alarm
    }

    pub(super) fn mpi(&self) -> &Mpi {
        &self.0.mpi
    }
}

impl Drop for Shared {
    /// Tells the other ranks to stop if this one never ran a session, so that they do not wait for it.
    fn drop(&mut self) {
        let Launch { rank, ranks } = self.mpi.launch();
        if *self.is_claimed.get_mut() || thread::panicking() {
            return;
        }
        if rank == 0 {
            (1..ranks).for_each(|other| self.mpi.send(other, &encode(&Order::Stop)));
        } else if let Ok(Order::Prepare { .. }) = postcard::from_bytes(&self.mpi.receive(0)) {
            self.mpi.send(0, &encode(&Readiness::Failed("it ended without following rank 0".to_owned())));
            // Rank 0 answers with the order to stop.
            self.mpi.receive(0);
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} of {}", self.rank(), self.ranks())
    }
}
