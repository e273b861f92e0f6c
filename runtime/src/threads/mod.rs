//! Persistent threads, and how they meet and share work without allocating.

mod barrier;
mod shares;
mod team;
mod wait;

pub(crate) use self::shares::Claimant;
pub(crate) use self::team::Team;

/// The most threads in one team.
pub(crate) const MAX_THREADS: usize = 1024;

/// Gives a value a pair of cache lines to itself, against false sharing. CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);
