//! The other ranks, as rank 0 sees them.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::follower::{self, Member};
use super::{Connection, Link, Order, Readiness, Seat, World};
use crate::cuda;
use crate::error::{Error, Result};
use crate::executable::{Code, Executable, Layout};
use crate::session::{Device, Ledger, Move, Options, Step};
use crate::weights::Weights;

/// Dropping them stops them.
pub(crate) struct Peers {
    link: Link,
    executable: Arc<Executable>,
    threads: Vec<JoinHandle<()>>,
    /// The ranks that have yet to say whether they are ready.
    unheard: Range<usize>,
    /// Those of the latest step that had any outside the first group.
    logits: Vec<f32>,
}

impl Peers {
    /// Has the others get ready, if the executable has any. Without a `world`, they are threads with a GPU each.
    pub(crate) fn greet(
        executable: &Arc<Executable>,
        weights: &Arc<Weights>,
        options: &Options,
        world: Option<&World>,
    ) -> Result<Option<Self>> {
        let layout = executable.layout;
        layout.ensure_ranks(world, matches!(executable.code, Code::Cuda(_)))?;
        let mut links = match world {
            Some(world) => world.claim(true).map(|()| vec![Link::in_world(world)])?,
            None if layout.ranks() == 1 => return Ok(None),
            None => Link::among_threads(layout.ranks()),
        };
        let spawn = |link: Link| {
            let (executable, weights) = (Arc::clone(executable), Arc::clone(weights));
            let member = Member { executable, weights, threads: options.threads, isa: options.isa };
            thread::Builder::new()
                .name(format!("dsc-rank-{}", link.rank))
                .spawn(move || follow_on_thread(&link, member))
        };
        let threads = links.drain(1..).map(spawn).collect::<Result<_, _>>();
        let threads = threads.map_err(|cause| Error::ThreadsRefused { threads: layout.ranks(), cause })?;
        let (link, executable) = (links.remove(0), Arc::clone(executable));
        let peers = Self { link, executable, threads, unheard: 1..layout.ranks(), logits: Vec::new() };
        let (artifact, weights) = (peers.executable.fingerprint(), weights.sample());
        peers.order(
            0..layout.dp,
            &Order::Prepare { artifact, weights, limits: options.limits, shared: options.shared },
        )?;
        Ok(Some(peers))
    }

    pub(crate) fn seat(&self) -> Seat {
        self.link.seat
    }

    /// Joins `device` with theirs, unless one of them could not start.
    pub(crate) fn connect(&mut self, device: &mut Device) -> Result<()> {
        for rank in self.unheard.by_ref() {
            match self.link.receive(rank)? {
                Readiness::Ready => {}
                Readiness::OtherArtifact => return Err(Error::OtherArtifact { rank }),
                Readiness::OtherWeights => return Err(Error::OtherWeights { rank }),
                Readiness::Failed(problem) => return Err(Error::RankFailed { rank, problem }),
            }
        }
        let layout = self.executable.layout;
        let ids = if let Code::Cuda(_) = self.executable.code { cuda::communicator_ids(layout)? } else { Vec::new() };
        self.order(0..layout.dp, &Order::Connect { ids: ids.clone() })?;
        device.connect(Connection { link: &self.link, ids: &ids }).map_err(|error| self.fail(error))
    }

    pub(crate) fn warm_up(&self) -> Result<()> {
        self.order(0..self.executable.layout.dp, &Order::WarmUp)
    }

    /// A group with no sequence in the step takes it too, as others need its experts.
    pub(crate) fn start_step(&self, plan: usize, step: &Step, ledgers: &[Ledger]) -> Result<()> {
        ledgers.iter().enumerate().try_for_each(|(group, ledger)| {
            let pages = ledger.unsent_pages().map(|entries| (entries.start, ledger.page_table()[entries].to_vec()));
            self.order(group..group + 1, &Order::Step { plan, step: step.clone(), pages: pages.collect() })
        })
    }

    pub(crate) fn copy(&self, group: usize, moves: &[Move]) -> Result<()> {
        self.order(group..group + 1, &Order::Copy(moves.to_vec()))
    }

    /// Puts the rows of all groups in [`Self::logits`], in the order of their segments.
    pub(crate) fn gather_logits(&mut self, step: &Step, own: &[f32]) -> Result<()> {
        let mut own = own.chunks(self.executable.vocabulary);
        self.logits.clear();
        for group in step.extents.iter().flat_map(|extent| std::iter::repeat_n(extent.group, extent.wanted)) {
            if group == 0 {
                self.logits.extend(own.next().unwrap_or_default());
            } else {
                let row =
                    self.link.receive_bytes(group * self.executable.layout.tp).map_err(|error| self.fail(error))?;
                self.logits.extend(row.as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)));
            }
        }
        Ok(())
    }

    pub(crate) fn logits(&self) -> &[f32] {
        &self.logits
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.link.alarm.check()
    }

    /// Gives up on all ranks, and returns the first cause.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.link.alarm.raise(0, &error)
    }

    fn order(&self, groups: Range<usize>, order: &Order) -> Result<()> {
        self.check()?;
        let tp = self.executable.layout.tp;
        let mut ranks = (groups.start * tp).max(1)..groups.end * tp;
        ranks.try_for_each(|rank| self.link.send(rank, order)).map_err(|error| self.fail(error))
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        for rank in self.unheard.clone() {
            let _ = self.link.receive::<Readiness>(rank);
        }
        // After a failure, threads end when they find their link closed, and processes when this one ends.
        if self.order(0..self.executable.layout.dp, &Order::Stop).is_ok() {
            self.threads.drain(..).for_each(|thread| _ = thread.join());
        }
    }
}

/// A failure, or even a panic, raises the alarm, which ends the others' waits.
fn follow_on_thread(link: &Link, member: Member) {
    let follow = std::panic::AssertUnwindSafe(|| follower::follow(link, || Ok(member)));
    if std::panic::catch_unwind(follow).is_err() {
        link.alarm.raise(link.rank, &Error::Inconsistent { problem: "a rank's thread panicked".to_owned() });
    }
}

impl Layout {
    /// Refuses a layout that has other ranks than `world`, or more than this machine has GPUs for.
    pub fn ensure_ranks(self, world: Option<&World>, is_for_gpus: bool) -> Result<()> {
        match world.map(World::ranks) {
            Some(found) if found != self.ranks() => Err(Error::WrongLayout { layout: self, what: "rank", found }),
            None if self.ranks() > 1 && !is_for_gpus => Err(Error::NotLaunched { layout: self }),
            None if self.ranks() > 1 => match cuda::device_count()? {
                found if found < self.ranks() => Err(Error::WrongLayout { layout: self, what: "GPU", found }),
                _ => cuda::ensure_nccl(self),
            },
            _ if is_for_gpus => {
                cuda::ensure_device_at(world.map_or(Seat::ALONE, World::seat)).and_then(|()| cuda::ensure_nccl(self))
            }
            _ => Ok(()),
        }
    }
}
