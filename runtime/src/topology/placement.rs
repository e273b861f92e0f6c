//! Decides where the threads of a team run.
//!
//! A thread is pinned to all the CPUs of an L3 cache or of a node, never to one core, so the scheduler still balances
//! within those. A team spreads over caches and nodes in proportion to their cores, and pins to each no more than its
//! share, rounded down. Any number of teams therefore load a machine evenly, without knowing of each other.

use std::env;
use std::ops::Range;

use super::{Core, Mask, Node, Topology, by_node, cpus_of};

/// The most threads in a cluster.
const CLUSTER_THREADS: usize = 8;

/// The fewest threads for each node at which a team is pinned. A smaller team is left to the scheduler, as it would
/// gain no bandwidth by spreading.
const LEAST_THREADS_PER_NODE: usize = 2;

/// Where each thread of a team runs. Threads are numbered node by node, and within a node cluster by cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// The threads of each node. A team that is left to the scheduler has one entry.
    pub(crate) nodes: Vec<NodeThreads>,
    /// The pin of each thread, if it has one.
    pub(crate) pins: Vec<Option<Pin>>,
}

/// The threads of a team that run on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NodeThreads {
    /// The node that should hold what these threads read, if the machine has several.
    pub(crate) memory: Option<Node>,
    pub(crate) threads: Range<usize>,
    /// The node's threads divided into clusters, each of a few that share an L3 cache and so exchange cache lines
    /// cheaply.
    pub(crate) clusters: Vec<Range<usize>>,
}

/// The CPUs on which a thread should run, for as long as other programs leave room there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pin {
    pub(crate) cpus: Mask,
    /// The number of runnable threads on the machine above which the pin is lifted. A thread that shares a core with a
    /// busy SMT sibling never waits for a CPU, so nothing else would tell it that other cores are idle.
    pub(crate) max_runnable: Option<usize>,
}

/// A rank's index among the ranks that have the same CPUs, and the number of those ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sharing {
    pub(crate) index: usize,
    pub(crate) ranks: usize,
}

impl Sharing {
    pub(crate) const ALONE: Self = Self { index: 0, ranks: 1 };

    /// The cores that this rank spreads over, and how many ranks do so. Ranks get nodes of their own if those divide
    /// evenly, as ranks exchange far less than the threads of one do.
    fn cores(self, all: &[Core]) -> (&[Core], usize) {
        let nodes = by_node(all).count();
        let are_alike = by_node(all).all(|node| node.len() * nodes == all.len());
        if !are_alike || !(nodes.is_multiple_of(self.ranks) || self.ranks.is_multiple_of(nodes)) {
            return (all, self.ranks);
        }
        let parts = nodes.min(self.ranks);
        let (len, ranks) = (all.len() / parts, self.ranks / parts);
        (&all[self.index / ranks * len..][..len], ranks)
    }
}

impl Placement {
    /// Places a rank's `threads`, unless `DSC_UNPINNED` leaves them to the scheduler.
    pub(crate) fn choose(topology: &Topology, threads: usize, sharing: Sharing) -> Self {
        let is_off = env::var_os("DSC_UNPINNED").is_some_and(|value| !value.is_empty() && value != "0");
        if is_off { Self::unpinned(threads) } else { Self::new(topology, threads, sharing) }
    }

    pub(crate) fn unpinned(threads: usize) -> Self {
        let node = NodeThreads { memory: None, threads: 0..threads, clusters: clusters(0..threads).collect() };
        Self { nodes: vec![node], pins: vec![None; threads] }
    }

    pub(super) fn new(topology: &Topology, threads: usize, sharing: Sharing) -> Self {
        let (cores, ranks) = sharing.cores(&topology.cores);
        let all_threads = threads * sharing.ranks;
        // On a hybrid CPU the scheduler takes the fast cores first, and a pin would keep a second team off the rest.
        if topology.efficiency_cores() > 0
            || all_threads > topology.parallelism
            || threads < LEAST_THREADS_PER_NODE * by_node(cores).count()
        {
            return Self::unpinned(threads);
        }
        let leaves_cores_idle = threads * ranks < cores.len() && topology.cpus() > topology.cores();
        // The margin is for the system's own threads, and for a server's.
        let max_runnable = leaves_cores_idle.then_some(all_threads + all_threads / 8 + 2);
        let allowed = topology.mask();
        let pin = |cores| Some(Pin { cpus: cpus_of(cores), max_runnable }).filter(|pin| pin.cpus != allowed);
        let share = |part: &[Core]| threads * part.len() / cores.len();

        let (mut nodes, mut pins, mut cores_so_far) = (Vec::new(), Vec::new(), 0);
        for node in by_node(cores) {
            let caches = || node.chunk_by(|one, other| one.cache == other.cache);
            let mut node_pins = std::iter::repeat_n(pin(node), share(node) - caches().map(share).sum::<usize>());
            let (first, mut node_clusters) = (pins.len(), Vec::new());
            for cache in caches() {
                cores_so_far += cache.len();
                let end = (threads * cores_so_far).div_ceil(cores.len());
                node_clusters.extend(clusters(pins.len()..end));
                pins.extend(std::iter::repeat_n(pin(cache), share(cache)));
                pins.resize_with(end, || node_pins.next().flatten());
            }
            if pins.len() > first {
                nodes.push(NodeThreads { memory: node[0].node, threads: first..pins.len(), clusters: node_clusters });
            }
        }
        Self { nodes, pins }
    }

    pub(crate) fn threads(&self) -> usize {
        self.pins.len()
    }
}

/// Cuts `threads` into as few clusters as possible, of nearly equal size.
fn clusters(threads: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let count = threads.len().div_ceil(CLUSTER_THREADS);
    let start = move |cluster: usize| threads.start + cluster * threads.len() / count;
    (0..count).map(move |cluster| start(cluster)..start(cluster + 1))
}
