//! Reads a topology from Linux's `/sys` and `/proc`.
//!
//! Containers and virtual machines hide files or make them up, so a file that is missing or odd is no error. What it
//! would have told is taken to be uniform.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use super::{Core, Mask, Node, Topology};

const CPUS: &str = "sys/devices/system/cpu";
const NODES: &str = "sys/devices/system/node";
const HUGE_PAGES: &str = "sys/kernel/mm/transparent_hugepage";

/// The topology of `cpus`, or else of the calling thread's affinity mask, from the files under `root`.
pub(super) fn read(root: &Path, cpus: Option<Mask>, parallelism: usize) -> Topology {
    let (files, parallelism) = (Files { root }, parallelism.clamp(1, Mask::CAPACITY));
    // The affinity mask may list CPUs that are offline, or that could be plugged in.
    let online = files.list(&format!("{CPUS}/online"));
    let cpus = cpus.or_else(|| files.allowed("Cpus_allowed_list:")).map(|cpus| cpus & online.unwrap_or(cpus));
    let cpus = cpus.filter(|cpus| !cpus.is_empty()).unwrap_or_else(|| (0..parallelism).collect());
    let mut cores = files.cores(cpus);
    cores.sort_by_key(|core| (core.node, core.cache));
    Topology { cores, parallelism: parallelism.min(cpus.len()), huge_page_bytes: files.huge_page_bytes() }
}

struct Files<'a> {
    root: &'a Path,
}

impl Files<'_> {
    fn cores(&self, allowed: Mask) -> Vec<Core> {
        let (homes, efficiency) = (self.homes(allowed).unwrap_or_default(), self.efficiency_cpus(allowed));
        let (mut cores, mut caches, mut seen) = (Vec::new(), Vec::<Mask>::new(), Mask::EMPTY);
        for cpu in allowed.iter() {
            if seen.contains(cpu) {
                continue;
            }
            let siblings = self.list(&format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list"));
            let siblings = siblings.filter(|siblings| siblings.contains(cpu) && (*siblings & seen).is_empty());
            let siblings = siblings.unwrap_or_else(|| Mask::from_iter([cpu]));
            seen = seen | siblings;
            if !caches.iter().any(|cache| cache.contains(cpu)) {
                // Some hypervisors give each core an L3 cache of its own, which says nothing about the real one.
                caches.extend(self.l3_cache(cpu).filter(|cache| cache.len() > siblings.len()));
            }
            cores.push(Core {
                cpus: siblings & allowed,
                node: homes.iter().find(|(cpus, _)| cpus.contains(cpu)).map(|&(_, node)| node),
                cache: caches.iter().find(|cache| cache.contains(cpu)).and_then(|cache| cache.iter().next()),
                is_efficiency: efficiency.contains(cpu),
            });
        }
        cores
    }

    /// The CPUs that share an L3 cache with `cpu`.
    fn l3_cache(&self, cpu: usize) -> Option<Mask> {
        let folder = |index| format!("{CPUS}/cpu{cpu}/cache/index{index}");
        let mut levels = (0..).map_while(|index| self.number::<u32>(&format!("{}/level", folder(index))));
        self.list(&format!("{}/shared_cpu_list", folder(levels.position(|level| level == 3)?)))
    }

    /// The efficiency cores among the `allowed` CPUs. Intel's are listed as a performance monitor of their own. Arm's
    /// cores state a capacity, and count if that is less than half of the best core's.
    fn efficiency_cpus(&self, allowed: Mask) -> Mask {
        self.list("sys/devices/cpu_atom/cpus").unwrap_or_else(|| {
            let capacity = |cpu| Some((cpu, self.number::<u32>(&format!("{CPUS}/cpu{cpu}/cpu_capacity"))?));
            let capacities: Vec<_> = allowed.iter().map_while(capacity).collect();
            let best = capacities.iter().map(|&(_, capacity)| capacity).max().unwrap_or(0);
            capacities.iter().filter(|&&(_, capacity)| capacity < best / 2).map(|&(cpu, _)| cpu).collect()
        })
    }

    /// The CPUs of each node, with the nearest node whose memory may be used. Returns `None` if the machine's memory is
    /// all in one node, or if one of the `allowed` CPUs is not accounted for.
    fn homes(&self, allowed: Mask) -> Option<Vec<(Mask, Node)>> {
        let online = self.list(&format!("{NODES}/online"))?;
        let with_memory = self.list(&format!("{NODES}/has_memory")).filter(|nodes| nodes.len() > 1)?;
        let usable = with_memory & self.allowed("Mems_allowed_list:").unwrap_or(with_memory);
        let nearest = |id: usize| {
            // The file has a distance for each node that is online, in order.
            let text = self.text(&format!("{NODES}/node{id}/distance"))?;
            let distances = text.split_whitespace().map_while(|distance| distance.parse::<u32>().ok());
            distances.zip(online.iter()).filter(|&(_, other)| usable.contains(other)).min().map(|(_, other)| other)
        };
        let home = |id: usize| {
            let cpus = self.list(&format!("{NODES}/node{id}/cpulist"))?;
            Some((cpus, self.node(if usable.contains(id) { id } else { nearest(id)? })))
        };
        let homes: Vec<_> = online.iter().filter_map(home).collect();
        allowed.iter().all(|cpu| homes.iter().any(|(cpus, _)| cpus.contains(cpu))).then_some(homes)
    }

    fn node(&self, id: usize) -> Node {
        let info = self.text(&format!("{NODES}/node{id}/meminfo")).unwrap_or_default();
        let kibibytes = info.split_whitespace().skip_while(|&word| word != "MemTotal:").nth(1);
        Node { id, bytes: kibibytes.and_then(|number| number.parse::<u64>().ok()?.checked_mul(1 << 10)) }
    }

    fn huge_page_bytes(&self) -> Option<usize> {
        self.text(&format!("{HUGE_PAGES}/enabled")).filter(|modes| !modes.contains("[never]"))?;
        self.number(&format!("{HUGE_PAGES}/hpage_pmd_size")).filter(|bytes: &usize| bytes.is_power_of_two())
    }

    /// One of the lists in the calling thread's status.
    fn allowed(&self, key: &str) -> Option<Mask> {
        let status = self.text("proc/thread-self/status").or_else(|| self.text("proc/self/status"))?;
        Mask::parse(status.lines().find_map(|line| line.strip_prefix(key))?)
    }

    fn list(&self, file: &str) -> Option<Mask> {
        Mask::parse(&self.text(file)?)
    }

    fn number<T: FromStr>(&self, file: &str) -> Option<T> {
        self.text(file)?.trim().parse().ok()
    }

    fn text(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.root.join(file)).ok()
    }
}
