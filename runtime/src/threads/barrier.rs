//! A combining-tree barrier. It sleeps only if threads outnumber cores, as waking a thread costs as much as a whole
//! decode kernel.
//!
//! A thread arrives at its cluster's counter, and the last to arrive at a counter goes on to its parent. So few threads
//! contend for any cache line, and only one from each node leaves that node. The last to arrive at the root opens a
//! gate for each cluster. A team of one cluster has one counter and one gate.

use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::Padded;
use super::wait::Waiter;
use crate::topology::Placement;

/// The most counters that have one parent.
const FAN_IN: usize = 8;

pub(super) struct Barrier {
    /// The cluster of each thread.
    clusters: Vec<usize>,
    /// The counter of each cluster, and then the inner ones.
    counters: Vec<Padded<Counter>>,
    /// The gate of each cluster, which counts how many times all threads have reached the barrier. A gate has its own
    /// cache line, so that waiters do not slow arrivals.
    gates: Vec<Padded<AtomicUsize>>,
    /// The number of sleeping threads. A thread counts itself here before it last reads its gate, and the last to
    /// arrive opens the gates before it reads this. So one of them sees the other.
    sleepers: AtomicUsize,
    asleep: Mutex<()>,
    opened: Condvar,
}

struct Counter {
    arrived: AtomicUsize,
    expected: usize,
    parent: Option<usize>,
}

impl Barrier {
    pub(super) fn new(placement: &Placement) -> Self {
        let all = || placement.nodes.iter().flat_map(|node| &node.clusters);
        let mut counters: Vec<_> = all().map(|cluster| Counter::of(cluster.len())).collect();
        let mut leaves = 0..counters.len();
        let of_nodes = placement.nodes.iter().map(|node| leaves.by_ref().take(node.clusters.len()).collect());
        let tops = of_nodes.map(|leaves| join(&mut counters, leaves)).collect();
        join(&mut counters, tops);
        Self {
            clusters: all().enumerate().flat_map(|(cluster, threads)| threads.clone().map(move |_| cluster)).collect(),
            counters,
            gates: all().map(|_| Padded::default()).collect(),
            sleepers: AtomicUsize::new(0),
            asleep: Mutex::new(()),
            opened: Condvar::new(),
        }
    }

    /// Returns when all threads have called it. Each then sees what every other wrote before its call.
    pub(super) fn wait(&self, thread: usize, waiter: Waiter) {
        let cluster = self.clusters[thread];
        let gate = &self.gates[cluster].0;
        let generation = gate.load(Ordering::Relaxed);
        let is_open = || gate.load(Ordering::SeqCst) != generation;
        let lock = || self.asleep.lock().expect("nothing panics under this lock");
        if self.arrive(cluster) {
            // The next barrier cannot complete without this thread, so it opens every gate before any opens again.
            self.gates.iter().for_each(|gate| gate.0.store(generation.wrapping_add(1), Ordering::Release));
            fence(Ordering::SeqCst);
            if self.sleepers.load(Ordering::SeqCst) > 0 {
                // A thread that holds the lock is between its last check and its sleep, and would miss the
                // notification.
                drop(lock());
                self.opened.notify_all();
            }
        } else if !waiter.stay_awake_until(is_open, Duration::MAX) {
            self.sleepers.fetch_add(1, Ordering::SeqCst);
            drop(self.opened.wait_while(lock(), |()| !is_open()));
            self.sleepers.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Counts an arrival from `cluster`, and returns whether it was the last of the team.
    fn arrive(&self, cluster: usize) -> bool {
        let mut next = Some(cluster);
        while let Some(counter) = next {
            let Counter { arrived, expected, parent } = &self.counters[counter].0;
            if arrived.fetch_add(1, Ordering::AcqRel) + 1 < *expected {
                return false;
            }
            arrived.store(0, Ordering::Relaxed);
            next = *parent;
        }
        true
    }
}

impl Counter {
    fn of(expected: usize) -> Padded<Self> {
        Padded(Self { arrived: AtomicUsize::new(0), expected, parent: None })
    }
}

/// Adds a tree above the counters of `level`, and returns its root.
fn join(counters: &mut Vec<Padded<Counter>>, mut level: Vec<usize>) -> usize {
    while level.len() > 1 {
        let add_parent = |children: &[usize]| {
            let parent = counters.len();
            counters.push(Counter::of(children.len()));
            children.iter().for_each(|&child| counters[child].0.parent = Some(parent));
            parent
        };
        level = level.chunks(FAN_IN).map(add_parent).collect();
    }
    level[0]
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;
    use crate::topology::machines::Machine;

    #[test]
    fn no_thread_leaves_before_all_arrive() {
        let small = (1..=5).map(Placement::unpinned).chain([Machine::new(2, 4, 2, 1).placement(7)]);
        let small = small.flat_map(|placement| [(placement.clone(), Waiter::Spins), (placement, Waiter::Sleeps)]);
        let large = [Machine::epyc().placement(128), Placement::unpinned(73)];
        for (placement, waiter) in small.chain(large.map(|placement| (placement, Waiter::Sleeps))) {
            let (threads, barrier, arrivals) = (placement.threads(), Barrier::new(&placement), AtomicUsize::new(0));
            let pass = |thread| {
                arrivals.fetch_add(1, Ordering::Relaxed);
                barrier.wait(thread, waiter);
                let seen = arrivals.load(Ordering::Relaxed);
                barrier.wait(thread, waiter);
                seen
            };
            std::thread::scope(|scope| {
                let start = |thread| scope.spawn(move || [thread; 50].map(pass));
                for handle in Vec::from_iter((0..threads).map(start)) {
                    assert_eq!(handle.join().unwrap(), std::array::from_fn(|round| (round + 1) * threads));
                }
            });
        }
    }

    #[test]
    fn the_tree_follows_clusters_and_nodes() {
        let path = |placement: Placement| {
            let Barrier { counters, .. } = Barrier::new(&placement);
            let upwards = successors(Some(&counters[0].0), |counter| Some(&counters[counter.parent?].0));
            Vec::from_iter(upwards.map(|counter| counter.expected))
        };
        assert_eq!(path(Placement::unpinned(2)), [2]);
        assert_eq!(path(Machine::xeon().placement(128)), [8, 8, 2]);
        assert_eq!(path(Machine::epyc().placement(96)), [8, 3, 4]);
        assert_eq!(path(Placement::unpinned(1024)), [8, 8, 8, 2]);
    }
}
