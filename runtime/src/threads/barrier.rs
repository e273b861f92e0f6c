//! A barrier that sleeps only if threads outnumber cores, as waking a thread costs as much as a whole decode kernel.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::Padded;
use super::wait::Waiter;

pub(super) struct Barrier {
    threads: usize,
    arrived: Padded<AtomicUsize>,
    /// How many times all threads have reached the barrier. It has its own cache line, so that waiters do not slow
    /// arrivals.
    meetings: Padded<AtomicUsize>,
    /// The number of sleeping threads. A thread counts itself here before it last reads `meetings`, and the last to
    /// arrive raises `meetings` before it reads this. So one of them sees the other.
    sleepers: AtomicUsize,
    asleep: Mutex<()>,
    met: Condvar,
}

impl Barrier {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            threads,
            arrived: Padded::default(),
            meetings: Padded::default(),
            sleepers: AtomicUsize::new(0),
            asleep: Mutex::new(()),
            met: Condvar::new(),
        }
    }

    /// Returns when all threads have called it. Each then sees what every other wrote before.
    pub(super) fn wait(&self, waiter: Waiter) {
        let meetings = self.meetings.0.load(Ordering::Relaxed);
        let have_met = || self.meetings.0.load(Ordering::SeqCst) != meetings;
        let lock = || self.asleep.lock().expect("nothing panics under this lock");
        if self.arrived.0.fetch_add(1, Ordering::AcqRel) + 1 == self.threads {
            self.arrived.0.store(0, Ordering::Relaxed);
            self.meetings.0.store(meetings.wrapping_add(1), Ordering::SeqCst);
            if self.sleepers.load(Ordering::SeqCst) > 0 {
                // A thread that holds the lock is between its last check and its sleep, and would miss the
                // notification.
                drop(lock());
                self.met.notify_all();
            }
        } else if !waiter.stay_awake_until(have_met, Duration::MAX) {
            self.sleepers.fetch_add(1, Ordering::SeqCst);
            drop(self.met.wait_while(lock(), |()| !have_met()));
            self.sleepers.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_leaves_before_all_arrive() {
        for (threads, waiter) in (1..=5).flat_map(|threads| [(threads, Waiter::Spins), (threads, Waiter::Sleeps)]) {
            let (barrier, arrivals) = (Barrier::new(threads), AtomicUsize::new(0));
            let meet = |_| {
                arrivals.fetch_add(1, Ordering::Relaxed);
                barrier.wait(waiter);
                let seen = arrivals.load(Ordering::Relaxed);
                barrier.wait(waiter);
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
