//! Work stealing: deals out the work items of a call, so that each is run exactly once.
//!
//! Each thread owns a contiguous share and takes it in ascending order, so that weights stream from memory. When that
//! is gone it steals from the far end of the others', which leaves their streams intact.
//!
//! A share's state is one word: the claims on its front in the low half, and those on its back in the high half. A
//! claim is one atomic addition, and succeeds if the claims before it had not used the share up. There are two banks of
//! words. While a launch uses one, each thread clears its words in the other, so clearing needs no barrier of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Padded;

const FRONT: u64 = 1;
const BACK: u64 = 1 << 32;

/// One thread's handle on the shares. All the claimants of a team must see the same launches, with a barrier between
/// any two.
pub(crate) struct Claimant {
    /// The state of every share, indexed by call within the launch, then bank, then owner.
    claims: Arc<[Padded<AtomicU64>]>,
    threads: usize,
    thread: usize,
    bank: usize,
    /// The number of calls in the launch that uses `bank`.
    calls: usize,
}

impl Claimant {
    /// A claimant for each of `threads`, for launches of up to `max_calls`.
    pub(crate) fn team(threads: usize, max_calls: usize) -> impl Iterator<Item = Self> {
        let claims: Arc<[_]> = (0..max_calls * 2 * threads).map(|_| Padded::default()).collect();
        (0..threads).map(move |thread| Self { claims: Arc::clone(&claims), threads, thread, bank: 0, calls: 0 })
    }

    pub(crate) fn begin_launch(&mut self, calls: usize) {
        for call in 0..self.calls {
            self.claims(call, self.thread).store(0, Ordering::Relaxed);
        }
        self.bank ^= 1;
        self.calls = calls;
    }

    /// Runs items of the launch's `call` until none of `0..items` is left to claim. Others may still be running theirs.
    ///
    /// Only the first `threads` take part.
    pub(crate) fn work(&self, call: usize, items: usize, threads: usize, mut run: impl FnMut(usize)) {
        let threads = threads.min(self.threads);
        if self.thread >= threads {
            return;
        }
        let share = |owner: usize| (owner * items).div_ceil(threads)..((owner + 1) * items).div_ceil(threads);
        assert!(items <= i32::MAX as usize, "claims on {items} items would overflow");
        let (own, claims) = (share(self.thread), self.claims(call, self.thread));
        while let Some((before, _)) = successful(claims.fetch_add(FRONT, Ordering::Relaxed), &own) {
            run(own.start + before);
        }
        for victim in (self.thread + 1..threads).chain(0..self.thread) {
            let (share, claims) = (share(victim), self.claims(call, victim));
            // Reading first keeps idle threads from fighting over the line of a share that is used up.
            if share.is_empty() || successful(claims.load(Ordering::Relaxed), &share).is_none() {
                continue;
            }
            while let Some((_, after)) = successful(claims.fetch_add(BACK, Ordering::Relaxed), &share) {
                run(share.end - 1 - after);
            }
        }
    }

    fn claims(&self, call: usize, owner: usize) -> &AtomicU64 {
        &self.claims[(call * 2 + self.bank) * self.threads + owner].0
    }
}

/// How many items are gone from the front and from the back of `share`, or `None` if the `earlier` claims have used it
/// up.
fn successful(earlier: u64, share: &Range<usize>) -> Option<(usize, usize)> {
    let (front, back) = ((earlier % BACK) as usize, (earlier / BACK) as usize);
    (front + back < share.len()).then_some((front, back))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::threads::Team;

    #[test]
    fn a_thread_climbs_its_own_share_and_steals_from_the_far_ends() {
        let mut claimant = Claimant::team(3, 1).nth(1).unwrap();
        let mut order = Vec::new();
        claimant.begin_launch(1);
        claimant.work(0, 9, 3, |item| order.push(item));
        assert_eq!(order, [3, 4, 5, 8, 7, 6, 2, 1, 0]);
    }

    #[test]
    fn every_item_runs_exactly_once() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for threads in 1..=5 {
            let mut call = || {
                let items = [0, 1, 2, 3, 7, 64, 1000][random.random_range(0..7)];
                Vec::from_iter((0..items).map(|_| AtomicU64::new(0)))
            };
            let launches: Vec<Vec<_>> = (0..100).map(|launch| (0..launch * 3 % 5).map(|_| call()).collect()).collect();
            let claimants: Vec<_> = Claimant::team(threads, 4).map(Mutex::new).collect();
            Team::new(threads).unwrap().run(&|member| {
                let mut claimant = claimants[member.thread].lock().unwrap();
                for launch in &launches {
                    claimant.begin_launch(launch.len());
                    for (call, runs) in launch.iter().enumerate() {
                        claimant.work(call, runs.len(), 1 + 2 * call, |item| {
                            _ = runs[item].fetch_add(1, Ordering::Relaxed)
                        });
                    }
                    member.meet();
                }
            });
            assert!(launches.iter().flatten().flatten().all(|runs| runs.load(Ordering::Relaxed) == 1));
        }
    }
}
