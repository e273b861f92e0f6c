//! The cores, caches and NUMA nodes that this process may use, and where a team's threads go among them.
//!
//! As in the kernel, a CPU is a hardware thread, and the CPUs of one core are SMT siblings.

#[cfg(test)]
pub(crate) mod machines;
mod mask;
mod placement;
mod sysfs;
#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::path::Path;
use std::thread;

pub(crate) use self::mask::Mask;
pub(crate) use self::placement::{NodeThreads, Pin, Placement, Sharing};

/// The number of cores up to which SMT siblings get threads too. So few cores cannot saturate memory, and a second
/// thread keeps more loads in flight. With more, siblings only share their core's arithmetic and caches, and lengthen
/// barriers.
const FEW_CORES: usize = 4;

/// The number of efficiency cores for each performance core above which they get threads. Every launch waits for its
/// slowest work item, so they pay only where they are most of the machine.
const EFFICIENCY_CORES_THAT_PAY: usize = 2;

/// The part of this machine that the calling thread may use. Where the system does not tell, each CPU counts as a core
/// of one node.
#[derive(Clone, Debug)]
pub struct Topology {
    /// The cores, in order of node and then of cache. There is at least one.
    cores: Vec<Core>,
    /// How many threads can run at once, which a cgroup's quota may make fewer than the CPUs.
    parallelism: usize,
    huge_page_bytes: Option<usize>,
}

#[derive(Clone, Debug)]
struct Core {
    /// The core's CPUs that the process may use.
    cpus: Mask,
    /// The nearest node whose memory may be used. On a machine with one node it is `None` for every core.
    node: Option<Node>,
    /// The lowest CPU that shares the core's L3 cache, if it shares one.
    cache: Option<usize>,
    is_efficiency: bool,
}

/// A NUMA node that has memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Node {
    /// The kernel's number for the node.
    pub(crate) id: usize,
    /// The size of the node's memory, if the system tells.
    pub(crate) bytes: Option<u64>,
}

impl Topology {
    /// Reads the kernel's files, within the calling thread's affinity mask and its cgroup's quota.
    pub fn detect() -> Self {
        // The standard library takes the quota from either version of cgroups.
        sysfs::read(Path::new("/"), None, thread::available_parallelism().map_or(1, NonZero::get))
    }

    /// The part of this machine that has these `cpus`, whatever the calling thread may use.
    pub(crate) fn of(cpus: Mask) -> Self {
        sysfs::read(Path::new("/"), Some(cpus), cpus.len())
    }

    /// How many threads run a model best: one for each core, with SMT siblings and efficiency cores only where they
    /// should help.
    pub fn default_threads(&self) -> usize {
        let efficiency = self.efficiency_cores();
        let needs_all = efficiency > EFFICIENCY_CORES_THAT_PAY * (self.cores() - efficiency);
        let used = || self.cores.iter().filter(|core| needs_all || !core.is_efficiency);
        let threads = match used().count() {
            ..=FEW_CORES => used().map(|core| core.cpus.len()).sum(),
            cores => cores,
        };
        threads.min(self.parallelism)
    }

    /// How many of a lone process's `threads` would be pinned.
    pub fn pinned_threads(&self, threads: usize) -> usize {
        Placement::choose(self, threads, Sharing::ALONE).pins.iter().flatten().count()
    }

    /// The number of NUMA nodes whose memory is the nearest for some core.
    pub fn nodes(&self) -> usize {
        by_node(&self.cores).count()
    }

    /// The number of physical cores, of either kind.
    pub fn cores(&self) -> usize {
        self.cores.len()
    }

    /// The number of cores that are of a hybrid CPU's slower kind.
    pub fn efficiency_cores(&self) -> usize {
        self.cores.iter().filter(|core| core.is_efficiency).count()
    }

    /// The number of hardware threads.
    pub fn cpus(&self) -> usize {
        self.mask().len()
    }

    /// The size of a transparent huge page, unless the system has none or has turned them off.
    pub fn huge_page_bytes(&self) -> Option<usize> {
        self.huge_page_bytes
    }

    pub(crate) fn mask(&self) -> Mask {
        cpus_of(&self.cores)
    }
}

fn cpus_of(cores: &[Core]) -> Mask {
    cores.iter().fold(Mask::EMPTY, |cpus, core| cpus | core.cpus)
}

fn by_node(cores: &[Core]) -> impl Iterator<Item = &[Core]> {
    cores.chunk_by(|one, other| one.node == other.node)
}
