//! Rank 0's side of running on several ranks: it starts the followers, sends them orders and gathers their results.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use dsc_abi::ParallelConfig;
use dsc_abi::executable::{Code, Executable};

use super::follower::{self, Lead, Member};
use super::{Link, Order, Readiness, World};
use crate::artifact::fingerprint;
use crate::backend::Backend;
use crate::comm::LocalRank;
use crate::cuda;
use crate::error::{Error, Result};
use crate::kv::{KvCacheManager, Move};
use crate::options::SessionOptions;
use crate::sampling::{Samples, Sampling};
use crate::tables::Step;
use crate::weights::Weights;

/// Rank 0's handle on the other ranks. Dropping it stops them.
pub(crate) struct Peers {
    link: Link,
    executable: Arc<Executable>,
    threads: Vec<JoinHandle<()>>,
    /// The ranks that have yet to say whether they are ready.
    unheard: Range<usize>,
    /// The logits of all groups, from the latest step that had outputs outside the first group.
    logits: Vec<f32>,
}

impl Peers {
    /// Tells the other ranks to get ready, if the executable has any. Without a `world`, they are threads with a GPU
    /// each.
    pub(crate) fn start(
        executable: &Arc<Executable>,
        weights: &Arc<Weights>,
        options: &SessionOptions,
        world: Option<&World>,
    ) -> Result<Option<Self>> {
        let layout = executable.layout;
        ensure_ranks(layout, world, matches!(executable.code, Code::Cuda(_)))?;
        let mut links = match world {
            Some(world) => world.claim(true).map(|()| vec![Link::in_world(world)])?,
            None if layout.ranks() == 1 => return Ok(None),
            None => Link::among_threads(layout.ranks()),
        };
        let spawn = |link: Link| {
            let (executable, weights) = (Arc::clone(executable), Arc::clone(weights));
            let member = Member {
                executable,
                weights,
                threads: options.threads,
                isa: options.isa,
                expert_cache: options.expert_cache,
            };
            thread::Builder::new()
                .name(format!("dsc-rank-{}", link.rank))
                .spawn(move || follow_on_thread(&link, member))
        };
        let threads = links.drain(1..).map(spawn).collect::<Result<_, _>>();
        let threads = threads.map_err(|cause| Error::ThreadsRefused { threads: layout.ranks(), cause })?;
        let (link, executable) = (links.remove(0), Arc::clone(executable));
        let peers = Self { link, executable, threads, unheard: 1..layout.ranks(), logits: Vec::new() };
        let (artifact, weights) = (fingerprint(&peers.executable), weights.identity());
        let Executable { drafter, limits, .. } = *peers.executable;
        let lead = Lead { has_drafter: drafter.is_some(), max_outputs: limits.max_outputs };
        peers.order(
            0..layout.dp,
            &Order::Prepare { artifact, lead, weights, limits: options.limits, shared: options.shared },
        )?;
        Ok(Some(peers))
    }

    pub(crate) fn local(&self) -> LocalRank {
        self.link.local
    }

    /// Waits for the other ranks to be ready, and connects `backend` to theirs. Fails if one of them could not start.
    pub(crate) fn connect(&mut self, backend: &mut dyn Backend) -> Result<()> {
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
        self.link.connect(backend, layout, &ids).map_err(|error| self.fail(error))
    }

    pub(crate) fn warm_up(&self) -> Result<()> {
        self.order(0..self.executable.layout.dp, &Order::WarmUp)
    }

    /// Sends a step to the other ranks. A group with no sequence in the step runs it too, as others need its experts.
    pub(crate) fn start_step(
        &self,
        plan: usize,
        step: &Step,
        kv_managers: &[KvCacheManager],
        sampling: Option<&[Sampling]>,
    ) -> Result<()> {
        for (group, kv_manager) in kv_managers.iter().enumerate() {
            let pages =
                kv_manager.unsent_pages().map(|entries| (entries.start, kv_manager.page_table()[entries].to_vec()));
            let order =
                Order::Step { plan, step: step.clone(), pages: pages.collect(), is_sampled: sampling.is_some() };
            self.order(group..group + 1, &order)?;
            let rows: Vec<&Sampling> = rows_of(group, step, sampling.unwrap_or_default()).collect();
            if group > 0 && !rows.is_empty() {
                self.link.send(group * self.executable.layout.tp, &rows).map_err(|error| self.fail(error))?;
            }
        }
        Ok(())
    }

    /// Merges rank 0's `own` samples with those of the other groups, in the order of their segments.
    pub(crate) fn gather_samples(&self, step: &Step, own: Samples) -> Result<Samples> {
        let mut groups = vec![own];
        for group in 1..self.executable.layout.dp {
            groups.push(match step.output_groups().any(|other| other == group) {
                true => self.link.receive(group * self.executable.layout.tp).map_err(|error| self.fail(error))?,
                false => Ok(Vec::new()),
            });
        }
        let groups: Result<Vec<_>, _> = groups.into_iter().map(|samples| samples.map(Vec::into_iter)).collect();
        Ok(groups.map(|mut groups| step.output_groups().filter_map(|group| groups[group].next()).collect()))
    }

    pub(crate) fn copy(&self, group: usize, moves: &[Move]) -> Result<()> {
        self.order(group..group + 1, &Order::Copy(moves.to_vec()))
    }

    /// Reads some bytes of a KV cache of `group`, which must not be rank 0's.
    pub(crate) fn read(&self, group: usize, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.check()?;
        let rank = group * self.executable.layout.tp;
        let asked = self.link.send(rank, &Order::Read { cache, bytes });
        asked.and_then(|()| self.link.receive_bytes(rank)).map_err(|error| self.fail(error))
    }

    /// Gathers the logits of all groups into [`Self::logits`], in the order of their segments.
    pub(crate) fn gather_logits(&mut self, step: &Step, own: &[f32]) -> Result<()> {
        let mut own = own.chunks(self.executable.vocabulary);
        self.logits.clear();
        for group in step.output_groups() {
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

    /// Raises the alarm for all ranks, and returns the failure that came first.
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

/// The sampling settings in `rows` that are for the output rows of `group`.
pub(crate) fn rows_of<'a>(group: usize, step: &Step, rows: &'a [Sampling]) -> impl Iterator<Item = &'a Sampling> {
    rows.iter().zip(step.output_groups()).filter(move |&(_, owner)| owner == group).map(|(row, _)| row)
}

/// Runs a follower on this thread. A failure, or even a panic, raises the alarm, which ends the other ranks' waits.
fn follow_on_thread(link: &Link, member: Member) {
    let follow = std::panic::AssertUnwindSafe(|| follower::follow_over(link, |_| Ok(member)));
    if std::panic::catch_unwind(follow).is_err() {
        link.alarm.raise(link.rank, &Error::Inconsistent { problem: "a rank's thread panicked".to_owned() });
    }
}

/// Refuses a layout whose number of ranks differs from that of `world`, or exceeds this machine's GPUs.
pub fn ensure_ranks(layout: ParallelConfig, world: Option<&World>, is_for_gpus: bool) -> Result<()> {
    match world.map(World::ranks) {
        Some(found) if found != layout.ranks() => Err(Error::WrongLayout { layout, what: "rank", found }),
        None if layout.ranks() > 1 && !is_for_gpus => Err(Error::NotLaunched { layout }),
        None if layout.ranks() > 1 => match cuda::device_count()? {
            found if found < layout.ranks() => Err(Error::WrongLayout { layout, what: "GPU", found }),
            _ => cuda::ensure_nccl(layout),
        },
        _ if is_for_gpus => cuda::ensure_device_at(world.map_or(LocalRank::ALONE, World::local))
            .and_then(|()| cuda::ensure_nccl(layout)),
        _ => Ok(()),
    }
}
