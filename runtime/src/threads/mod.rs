//! Persistent threads, and how they meet and share work without calling the system or the allocator.

mod barrier;
mod shares;
mod team;

pub(crate) use self::shares::Claimant;
pub(crate) use self::team::Team;

/// The most threads in one team.
pub(crate) const MAX_THREADS: usize = 1024;

/// Some tens of microseconds. Spinning for longer starves a thread that waits for the same core.
const SPINS: usize = 1024;

/// Keeps a value to itself in a pair of cache lines, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// Spins for a short while, and then calls `rest` between looks.
fn wait_until(is_ready: impl Fn() -> bool, mut rest: impl FnMut()) {
    for _ in 0..SPINS {
        if is_ready() {
            return;
        }
        std::hint::spin_loop();
    }
    while !is_ready() {
        rest();
    }
}
