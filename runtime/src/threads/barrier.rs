//! A barrier that spins and then yields. One that sleeps costs as much as a whole decode kernel.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Padded, wait_until};

pub(super) struct Barrier {
    threads: usize,
    arrived: Padded<AtomicUsize>,
    /// How many times all have met. It lies apart from `arrived`, so that waiters do not slow arrivals.
    meetings: Padded<AtomicUsize>,
}

impl Barrier {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, arrived: Padded::default(), meetings: Padded::default() }
    }

    /// Returns when all threads have called it. Each then sees what every other wrote before.
    pub(super) fn wait(&self) {
        let meetings = self.meetings.0.load(Ordering::Relaxed);
        if self.arrived.0.fetch_add(1, Ordering::AcqRel) + 1 == self.threads {
            self.arrived.0.store(0, Ordering::Relaxed);
            self.meetings.0.store(meetings.wrapping_add(1), Ordering::Release);
        } else {
            wait_until(|| self.meetings.0.load(Ordering::Acquire) != meetings, std::thread::yield_now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_leaves_before_all_arrive() {
        for threads in 1..=5 {
            let (barrier, arrivals) = (Barrier::new(threads), AtomicUsize::new(0));
            let meet = |_| {
                arrivals.fetch_add(1, Ordering::Relaxed);
                barrier.wait();
                let seen = arrivals.load(Ordering::Relaxed);
                barrier.wait();
                seen
            };
            std::thread::scope(|scope| {
                let handles: Vec<_> = (0..threads).map(|_| scope.spawn(|| Vec::from_iter((0..50).map(meet)))).collect();
                for handle in handles {
                    assert_eq!(handle.join().unwrap(), Vec::from_iter((1..=50).map(|round| round * threads)));
                }
            });
        }
    }
}
