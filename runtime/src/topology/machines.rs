//! Made-up machines for tests, as the files that Linux would show for them.

use std::fmt::Display;
use std::fs;
use std::ops::Range;

use tempfile::TempDir;

use super::{Placement, Sharing, Topology, sysfs};

pub(crate) struct Machine {
    root: TempDir,
    /// The quota of the process's cgroup, in CPUs.
    quota: usize,
}

impl Machine {
    /// Two sockets of 32 cores with SMT.
    pub(crate) fn xeon() -> Self {
        Self::new(2, 32, 32, 2)
    }

    /// One socket with four nodes (NPS4), each of three L3 caches with 8 cores and SMT.
    pub(crate) fn epyc() -> Self {
        Self::new(4, 24, 8, 2)
    }

    /// A machine whose cores are all alike. CPUs are numbered as on servers: one of each core, and then the siblings.
    pub(crate) fn new(nodes: usize, node_cores: usize, cache_cores: usize, siblings: usize) -> Self {
        let (machine, cores) = (Self::without_files(usize::MAX), nodes * node_cores);
        let list = |part: Range<usize>| {
            let range = |sibling| format!("{}-{}", sibling * cores + part.start, sibling * cores + part.end - 1);
            Vec::from_iter((0..siblings).map(range)).join(",")
        };
        for cpu in 0..cores * siblings {
            let (core, cache) = (cpu % cores, cpu % cores / cache_cores * cache_cores);
            machine.cpu(cpu, "topology/thread_siblings_list", list(core..core + 1));
            machine.cpu(cpu, "cache/index0/level", 1).cpu(cpu, "cache/index1/level", 3);
            machine.cpu(cpu, "cache/index1/shared_cpu_list", list(cache..cache + cache_cores));
        }
        for node in 0..nodes {
            machine.node(&format!("node{node}/cpulist"), list(node * node_cores..(node + 1) * node_cores));
            machine.node(&format!("node{node}/meminfo"), format!("\nNode {node} MemTotal:    1048576 kB"));
        }
        let (all_nodes, all_cpus) = (format!("0-{}", nodes - 1), list(0..cores));
        machine.node("online", &all_nodes).node("has_memory", &all_nodes).allow(&all_cpus, &all_nodes);
        machine.write("sys/devices/system/cpu/online", all_cpus);
        machine
    }

    /// A desktop whose performance cores have SMT and come first.
    pub(super) fn hybrid(performance: usize, efficiency: usize) -> Self {
        let (first, last) = (2 * performance, 2 * performance + efficiency - 1);
        let machine = Self::new(1, last + 1, last + 1, 1);
        for cpu in 0..first {
            machine.cpu(cpu, "topology/thread_siblings_list", format!("{}-{}", cpu & !1, cpu | 1));
        }
        machine.write("sys/devices/cpu_atom/cpus", format!("{first}-{last}"));
        machine
    }

    pub(super) fn without_files(quota: usize) -> Self {
        Self { root: tempfile::tempdir().unwrap(), quota }
    }

    pub(super) fn with_quota(self, quota: usize) -> Self {
        Self { quota, ..self }
    }

    pub(super) fn allow(&self, cpus: &str, nodes: &str) -> &Self {
        self.write("proc/thread-self/status", format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{nodes}"))
    }

    pub(super) fn cpu(&self, cpu: usize, file: &str, text: impl Display) -> &Self {
        self.write(&format!("sys/devices/system/cpu/cpu{cpu}/{file}"), text)
    }

    pub(super) fn node(&self, file: &str, text: impl Display) -> &Self {
        self.write(&format!("sys/devices/system/node/{file}"), text)
    }

    pub(super) fn write(&self, file: &str, text: impl Display) -> &Self {
        let path = self.root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    pub(crate) fn topology(&self) -> Topology {
        sysfs::read(self.root.path(), None, self.quota)
    }

    pub(crate) fn placement(&self, threads: usize) -> Placement {
        Placement::new(&self.topology(), threads, Sharing::ALONE)
    }
}
