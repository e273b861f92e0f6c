//! The use of MPI: for messages between processes, for a CPU's collectives, and for heartbeats that show when a rank is
//! lost. An error within MPI ends all ranks.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dsc_abi::ParallelConfig;
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

use super::{Alarm, CollectiveCall, GiveUp, Kind, Launch, LocalRank};
use crate::error::{Error, Result};
use crate::topology::{Mask, Sharing, Topology};

const MESSAGE: i32 = 0;
/// The tag of a heartbeat message, whose one byte says whether it is its sender's last.
const HEARTBEAT: i32 = 1;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
/// How long a rank looks for a message without sleeping: enough for rank 0 to sample a token and come back.
const PATIENCE: Duration = Duration::from_millis(5);
/// How long a rank sleeps between looks for a message. A blocking receive would keep a core busy while a server has
/// nothing to do.
const NAP: Duration = Duration::from_millis(1);

/// This process's MPI environment, with the thread that exchanges heartbeats.
pub(crate) struct Mpi {
    launch: Launch,
    local: LocalRank,
    local_cpus: Mask,
    alarm: Alarm,
    is_ending: Arc<AtomicBool>,
    watch: Option<JoinHandle<()>>,
    universe: ManuallyDrop<Universe>,
}

impl Mpi {
    pub(crate) fn start(launch: Launch, alarm: Alarm, on_loss: GiveUp) -> Result<Self> {
        let unusable = |problem: &str| Error::Mpi { problem: problem.to_owned() };
        let started = mpi::initialize_with_threading(Threading::Multiple);
        let (universe, threading) = started.ok_or_else(|| unusable("this process has started it already"))?;
        let world = universe.world();
        if (world.rank() as usize, world.size() as usize) != (launch.rank, launch.ranks) {
            return Err(unusable("it does not see the ranks that the launcher started"));
        }
        if threading != Threading::Multiple {
            return Err(unusable("it allows only one thread"));
        }
        let (local, own) = (world.split_shared(world.rank()), Topology::detect().mask());
        let (local_rank, local_ranks) = (local.rank() as usize, local.size() as usize);
        let mut masks = vec![own.0; local_ranks];
        local.all_gather_into(&own.0[..], masks.as_flattened_mut());
        let alike = |masks: &[_]| masks.iter().filter(|&&mask| Mask(mask) == own).count();
        let sharing = Sharing { index: alike(&masks[..local_rank]), ranks: alike(&masks) };

        let is_ending = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_ending);
        let watch = thread::Builder::new().name("dsc-watch".into()).spawn(move || watch(launch, &flag, on_loss));
        Ok(Self {
            launch,
            local: LocalRank { local_rank, local_ranks, sharing },
            local_cpus: masks.into_iter().fold(own, |cpus, mask| cpus | Mask(mask)),
            alarm,
            is_ending,
            watch: Some(watch.map_err(|cause| Error::ThreadsRefused { threads: 1, cause })?),
            universe: ManuallyDrop::new(universe),
        })
    }

    pub(crate) fn launch(&self) -> Launch {
        self.launch
    }

    pub(crate) fn local(&self) -> LocalRank {
        self.local
    }

    /// The CPUs that at least one rank of this machine may use.
    pub(crate) fn local_cpus(&self) -> Mask {
        self.local_cpus
    }

    pub(crate) fn send(&self, to: usize, bytes: &[u8]) {
        SimpleCommunicator::world().process_at_rank(to as i32).send_with_tag(bytes, MESSAGE);
    }

    pub(crate) fn receive(&self, from: usize) -> Vec<u8> {
        let (world, start) = (SimpleCommunicator::world(), Instant::now());
        let sender = world.process_at_rank(from as i32);
        while sender.immediate_probe_with_tag(MESSAGE).is_none() {
            if start.elapsed() < PATIENCE { thread::yield_now() } else { thread::sleep(NAP) }
        }
        sender.receive_vec_with_tag(MESSAGE).0
    }

    /// Creates this rank's communicators. All ranks have to call it.
    pub(crate) fn communicators(&self, ParallelConfig { tp, .. }: ParallelConfig) -> Result<Communicators> {
        let split = |color: usize| {
            let part = SimpleCommunicator::world().split_by_color(Color::with_value(color as i32));
            ManuallyDrop::new(part.expect("every rank has a colour"))
        };
        Ok(Communicators { group: split(self.launch.rank / tp), across: split(self.launch.rank % tp) })
    }
}

impl Drop for Mpi {
    /// Finalises MPI, unless a rank has failed. Other ranks may then be within a collective, and exiting without
    /// finalising makes the launcher stop them.
    fn drop(&mut self) {
        if self.alarm.check().is_err() || thread::panicking() {
            return;
        }
        self.is_ending.store(true, Ordering::Relaxed);
        if let Some(watch) = self.watch.take() {
            watch.thread().unpark();
            let _ = watch.join();
        }
        // SAFETY: the field is not used again, as its owner is being dropped.
        unsafe { ManuallyDrop::drop(&mut self.universe) };
    }
}

/// Sends heartbeats to all other ranks until `is_ending` is set, and returns when they all have ended too. Calls
/// `on_loss` if one falls silent.
fn watch(Launch { rank, ranks }: Launch, is_ending: &AtomicBool, on_loss: GiveUp) {
    let (world, others) = (SimpleCommunicator::world(), (0..ranks).filter(|&other| other != rank));
    // This holds how long each rank that has not ended has been silent. Time for which this process was itself stopped,
    // as by Ctrl-Z, does not count.
    let mut silences: Vec<Option<Duration>> =
        (0..ranks).map(|other| (other != rank).then_some(Duration::ZERO)).collect();
    let mut has_ended = false;
    while !has_ended || silences.iter().any(Option::is_some) {
        if !has_ended {
            has_ended = is_ending.load(Ordering::Relaxed);
            let beat = u8::from(has_ended);
            others.clone().for_each(|other| world.process_at_rank(other as i32).send_with_tag(&beat, HEARTBEAT));
        }
        let (interval, start) = (if has_ended { 10 * NAP } else { HEARTBEAT_INTERVAL }, Instant::now());
        thread::park_timeout(interval);
        silences.iter_mut().flatten().for_each(|silence| *silence += start.elapsed().min(2 * interval));
        while let Some(status) = world.any_process().immediate_probe_with_tag(HEARTBEAT) {
            let (is_last, _) = world.process_at_rank(status.source_rank()).receive_with_tag::<u8>(HEARTBEAT);
            silences[status.source_rank() as usize] = (is_last == 0).then_some(Duration::ZERO);
        }
        if let Some(rank) = silences.iter().position(|&silence| silence > Some(LONGEST_SILENCE)) {
            on_loss(&Error::RankFailed {
                rank,
                problem: format!("it has been silent for {} s", LONGEST_SILENCE.as_secs()),
            });
        }
    }
}

/// One rank's MPI communicators. They last as long as MPI does, as freeing one needs all its ranks to take part.
pub(crate) struct Communicators {
    group: ManuallyDrop<SimpleCommunicator>,
    /// The communicator of the ranks that have the same index within their groups as this one.
    across: ManuallyDrop<SimpleCommunicator>,
}

// SAFETY: MPI was initialised with `MPI_THREAD_MULTIPLE`, so any thread may use a communicator.
unsafe impl Send for Communicators {}

impl Communicators {
    pub(crate) fn run(&self, CollectiveCall { kind, from, to, bytes }: CollectiveCall, arena: &mut [u8]) {
        let (own, process) = (self.across.rank() as usize, |root: usize| self.across.process_at_rank(root as i32));
        match kind {
            Kind::AllReduce => {
                let [from, to] = disjoint(arena, [from, to], bytes);
                self.group.all_reduce_into(from, to, SystemOperation::sum());
            }
            Kind::Broadcast { root } => {
                if root == own {
                    arena.copy_within(from..from + bytes, to);
                }
                process(root).broadcast_into(&mut arena[to..][..bytes]);
            }
            Kind::Reduce { root } if root == own => {
                let [from, to] = disjoint(arena, [from, to], bytes);
                process(root).reduce_into_root(from, to, SystemOperation::sum());
            }
            Kind::Reduce { root } => {
                process(root).reduce_into(disjoint(arena, [from], bytes)[0], SystemOperation::sum())
            }
        }
    }
}

/// Views `bytes` of the arena as f32 from each of the aligned `starts`. The ranges must not overlap.
fn disjoint<const N: usize>(arena: &mut [u8], starts: [usize; N], bytes: usize) -> [&mut [f32]; N] {
    let parts = arena.get_disjoint_mut(starts.map(|start| start..start + bytes)).expect("live buffers lie apart");
    // SAFETY: every pattern of bits is a valid f32.
    parts.map(|part| unsafe { part.align_to_mut::<f32>().1 })
}
