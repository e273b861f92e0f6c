//! Work stealing: deals out the work items of a call, so that each is run exactly once.
//!
//! A node gets the same fraction of the tiles of every block. Tiles are ranges of a matrix's rows, so a node reads the
//! same part of each matrix in every step, whichever experts are chosen, and that part can lie in its own memory.
//!
//! Each thread owns a contiguous share of its node's items and takes it in ascending order, so that weights stream from
//! memory. When that is gone it steals from the far end of others', which leaves their streams intact. An owner always
//! finishes its share, so a thief need not look everywhere: it has a short list of victims, the nearest first.
//!
//! A share's state is one word: the items claimed from its front in the low half, and those from its back in the high
//! half. A claim is one atomic addition, and gets as many of its items as earlier claims have left. There are two banks
//! of words. While a launch uses one, each thread clears its words in the other, so clearing needs no barrier of its
//! own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Padded;
use crate::topology::Placement;

const FRONT: u64 = 1;
const BACK: u64 = 1 << 32;

/// The fraction of a share's remaining items that a claim takes, as its divisor. An atomic operation waits for the
/// thread's stores, which stalls its stream of weights, so claims should be few. Shrinking ones still let the threads
/// finish together.
const CLAIM_DIVISOR: usize = 3;

/// The work items of a call, which are numbered block-major.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: usize,
    pub(crate) tiles: usize,
}

/// One thread's handle on the shares. All the claimants of a team must see the same launches, with a barrier between
/// any two.
pub(crate) struct Claimant {
    /// The state of every share, indexed by call within the launch, then bank, then owner.
    claims: Arc<[Padded<AtomicU64>]>,
    threads: usize,
    nodes: usize,
    own: Owner,
    victims: Vec<Owner>,
    bank: usize,
    /// The number of calls in the launch that uses `bank`.
    calls: usize,
}

/// A thread that has a share.
struct Owner {
    thread: usize,
    /// The threads of the owner's node.
    node: Range<usize>,
}

/// One thread's part of a call.
struct Share {
    /// The tiles of each block that the owner's node has.
    tiles: Range<usize>,
    /// The owner's range of the node's items, which are counted block-major too.
    items: Range<usize>,
}

/// Some of a node's items that a thread has taken from a share.
struct Claim {
    items: Range<usize>,
    /// How many items the share had left after this.
    left: usize,
}

impl Claimant {
    /// Makes a claimant for each thread, for launches of up to `max_calls`.
    pub(crate) fn team(placement: &Placement, max_calls: usize) -> impl Iterator<Item = Self> {
        let (threads, nodes) = (placement.threads(), placement.nodes.len());
        let claims: Arc<[_]> = (0..max_calls * 2 * threads).map(|_| Padded::default()).collect();
        let owner = |thread| {
            let mut nodes = placement.nodes.iter().map(|node| node.threads.clone());
            Owner { thread, node: nodes.find(|node| node.contains(&thread)).expect("each thread has a node") }
        };
        (0..threads).map(move |thread| Self {
            claims: Arc::clone(&claims),
            threads,
            nodes,
            own: owner(thread),
            victims: victims(placement, thread).into_iter().map(owner).collect(),
            bank: 0,
            calls: 0,
        })
    }

    pub(crate) fn begin_launch(&mut self, calls: usize) {
        for call in 0..self.calls {
            self.claims(call, &self.own).store(0, Ordering::Relaxed);
        }
        self.bank ^= 1;
        self.calls = calls;
    }

    /// Runs this thread's share of the launch's `call`, and then what it can steal. Others may still be running theirs.
    ///
    /// Only the first `threads` take part.
    pub(crate) fn work(&self, call: usize, grid: Grid, threads: usize, mut run: impl FnMut(usize)) {
        let threads = threads.min(self.threads);
        if self.own.thread >= threads {
            return;
        }
        let items = grid.blocks * grid.tiles;
        // Each thread overshoots a share at most once, and by less than the share has.
        assert!(items <= (u32::MAX / 4) as usize, "claims on {items} items would overflow");
        let (own, claims) = (self.share(&self.own, grid, threads), self.claims(call, &self.own));
        let mut left = own.items.len();
        while left > 0 {
            let claim = own.claim(claims, FRONT, left.div_ceil(CLAIM_DIVISOR));
            claim.items.for_each(|item| run(own.number(item, grid)));
            left = claim.left;
        }
        for victim in self.victims.iter().filter(|victim| victim.thread < threads) {
            let (share, claims) = (self.share(victim, grid, threads), self.claims(call, victim));
            // The last item of a share is left to its own node, which gets to it about as soon and reads it faster.
            let spared = usize::from(victim.node != self.own.node);
            // Reading first keeps idle threads from fighting over the line of a share that is used up.
            while let left = share.left(claims.load(Ordering::Relaxed))
                && left > spared
            {
                let claim = share.claim(claims, BACK, left.div_ceil(CLAIM_DIVISOR));
                claim.items.for_each(|item| run(share.number(item, grid)));
            }
        }
    }

    /// The share of `owner`, who is one of the first `threads`.
    fn share(&self, owner: &Owner, Grid { blocks, tiles }: Grid, threads: usize) -> Share {
        // With fewer tiles than nodes, as in a row kernel, the whole team divides the blocks instead.
        let node = if tiles < self.nodes { 0..threads } else { owner.node.start..owner.node.end.min(threads) };
        let first_tile = |thread: usize| (thread * tiles + threads / 2) / threads;
        let tiles = first_tile(node.start)..first_tile(node.end);
        let first_item = |thread: usize| ((thread - node.start) * blocks * tiles.len()).div_ceil(node.len());
        Share { items: first_item(owner.thread)..first_item(owner.thread + 1), tiles }
    }

    fn claims(&self, call: usize, owner: &Owner) -> &AtomicU64 {
        &self.claims[(call * 2 + self.bank) * self.threads + owner.thread].0
    }
}

impl Share {
    /// How many items these `claims` leave.
    fn left(&self, claims: u64) -> usize {
        self.items.len().saturating_sub((claims % BACK + claims / BACK) as usize)
    }

    /// Claims `count` items at one `end`, or as many as are left.
    fn claim(&self, claims: &AtomicU64, end: u64, count: usize) -> Claim {
        let before = claims.fetch_add(end * count as u64, Ordering::Relaxed);
        let (first, left) = (self.items.start + (before % BACK) as usize, self.left(before));
        let count = count.min(left);
        let first = if end == FRONT { first } else { first + left - count };
        Claim { items: first..first + count, left: left - count }
    }

    /// Converts the index of one of the node's items to its number in `grid`.
    fn number(&self, item: usize, grid: Grid) -> usize {
        item / self.tiles.len() * grid.tiles + self.tiles.start + item % self.tiles.len()
    }
}

/// The threads that `thief` steals from, in order: the rest of its cluster, and then its counterparts in other clusters
/// of its node and in other nodes.
fn victims(placement: &Placement, thief: usize) -> Vec<usize> {
    let nodes: Vec<_> = placement.nodes.iter().map(|node| node.threads.clone()).collect();
    let clusters = &placement.nodes[index_of(&nodes, thief)].clusters;
    let cluster = &clusters[index_of(clusters, thief)];
    let neighbours = (thief + 1..cluster.end).chain(cluster.start..thief);
    neighbours.chain(counterparts(clusters, thief)).chain(counterparts(&nodes, thief)).collect()
}

/// The threads that have the position of `thread` in the parts that come 1, 2, 4 and so on after its own, cyclically.
fn counterparts(parts: &[Range<usize>], thread: usize) -> impl Iterator<Item = usize> {
    let own = index_of(parts, thread);
    let distances = (0..).map(|power| 1 << power).take_while(|&distance| distance < parts.len());
    distances.map(move |distance| {
        let part = &parts[(own + distance) % parts.len()];
        part.start + (thread - parts[own].start) % part.len()
    })
}

fn index_of(parts: &[Range<usize>], thread: usize) -> usize {
    parts.partition_point(|part| part.end <= thread)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::threads::Team;
    use crate::topology::machines::Machine;

    /// The items that `thread` runs if no other thread takes part.
    fn alone(placement: &Placement, thread: usize, grid: Grid) -> Vec<usize> {
        let (mut claimant, mut order) = (Claimant::team(placement, 1).nth(thread).unwrap(), Vec::new());
        claimant.begin_launch(1);
        claimant.work(0, grid, usize::MAX, |item| order.push(item));
        order
    }

    #[test]
    fn a_thread_climbs_its_own_share_and_steals_from_the_far_ends() {
        assert_eq!(alone(&Placement::unpinned(3), 1, Grid { blocks: 3, tiles: 3 }), [3, 4, 5, 8, 7, 6, 2, 1, 0]);
    }

    #[test]
    fn a_thread_empties_its_node_first_and_leaves_another_node_the_last_item() {
        let placement = Machine::new(2, 2, 2, 1).placement(4);
        assert_eq!(alone(&placement, 2, Grid { blocks: 2, tiles: 6 }), [3, 4, 5, 11, 10, 9, 2, 1]);
        assert_eq!(alone(&placement, 2, Grid { blocks: 8, tiles: 1 }), [4, 5, 7, 6, 1]);
    }

    #[test]
    fn a_node_has_the_same_tiles_of_any_number_of_experts() {
        for claimant in Claimant::team(&Machine::epyc().placement(96), 1) {
            for blocks in [1, 6, 8, 37] {
                let grid = Grid { blocks, tiles: 128 };
                let share = claimant.share(&claimant.own, grid, 96);
                assert!(!share.items.is_empty());
                assert!(
                    share.items.clone().all(|item| share.number(item, grid) % 128 / 32 == claimant.own.thread / 24)
                );
            }
        }
    }

    #[test]
    fn a_thief_has_few_victims_and_every_thread_has_thieves() {
        let teams = [(Machine::xeon().placement(128), 11), (Machine::epyc().placement(96), 11)];
        for (placement, count) in teams.into_iter().chain([(Placement::unpinned(1024), 14)]) {
            let mut thieves = vec![0; placement.threads()];
            for thief in 0..placement.threads() {
                let victims = victims(&placement, thief);
                assert!(victims.len() == count && !victims.contains(&thief));
                victims.into_iter().for_each(|victim| thieves[victim] += 1);
            }
            assert!(thieves.iter().all(|&thieves| thieves == count));
        }
    }

    #[test]
    fn every_item_runs_exactly_once() {
        let (mut random, machine) = (ChaCha8Rng::seed_from_u64(1), Machine::new(3, 4, 2, 1));
        let by_node = [6, 7, 11].map(|threads| Placement { pins: vec![None; threads], ..machine.placement(threads) });
        for placement in (1..=5).map(Placement::unpinned).chain(by_node) {
            let mut call = || {
                let [blocks, tiles] =
                    [[0, 1, 2, 7, 30], [1, 2, 3, 7, 64]].map(|sizes| sizes[random.random_range(0..5)]);
                (Grid { blocks, tiles }, Vec::from_iter((0..blocks * tiles).map(|_| AtomicU64::new(0))))
            };
            let launches: Vec<Vec<_>> = (0..100).map(|launch| (0..launch * 3 % 5).map(|_| call()).collect()).collect();
            let claimants: Vec<_> = Claimant::team(&placement, 4).map(Mutex::new).collect();
            Team::new(&placement).unwrap().run(&|member| {
                let mut claimant = claimants[member.thread].lock().unwrap();
                for launch in &launches {
                    claimant.begin_launch(launch.len());
                    for (call, (grid, runs)) in launch.iter().enumerate() {
                        let threads = [usize::MAX, 1, 3, 5][call];
                        claimant.work(call, *grid, threads, |item| _ = runs[item].fetch_add(1, Ordering::Relaxed));
                    }
                    member.barrier();
                }
            });
            let mut runs = launches.iter().flatten().flat_map(|(_, runs)| runs);
            assert!(runs.all(|runs| runs.load(Ordering::Relaxed) == 1));
        }
    }
}
