//! The ways in which a thread waits for another: spinning, yielding and sleeping.

use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

/// How many times to spin before yielding, which takes some tens of microseconds. Spinning for longer starves a thread
/// that waits for the same core.
const SPINS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Waiter {
    /// Each thread has a core, so the wait is short.
    Spins,
    /// There are more threads than cores, so the one that is waited for may well need this core.
    Sleeps,
}

impl Waiter {
    pub(super) fn among(threads: usize) -> Self {
        if threads > thread::available_parallelism().map_or(1, NonZero::get) { Self::Sleeps } else { Self::Spins }
    }

    /// Spins, and then yields for at most `patience`. Returns false if the caller should sleep instead.
    pub(super) fn stay_awake_until(self, is_ready: impl Fn() -> bool, patience: Duration) -> bool {
        if let Self::Sleeps = self {
            return is_ready();
        }
        for _ in 0..SPINS {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while !is_ready() {
            if start.elapsed() >= patience {
                return false;
            }
            thread::yield_now();
        }
        true
    }
}
