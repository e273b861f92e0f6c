//! Persistent threads, and how they meet and share work without allocating.

mod affinity;
mod barrier;
mod shares;
mod team;
mod wait;

use std::sync::{Arc, Mutex};

pub(crate) use self::shares::{Claimant, Grid};
pub(crate) use self::team::Team;

/// A team on which several sessions can take turns. Two teams would compete for the cores, as idle threads spin.
pub(crate) type SharedTeam = Arc<Mutex<Team>>;

/// The most threads in one team.
pub(crate) const MAX_THREADS: usize = 1024;

/// Gives a value a pair of cache lines to itself, against false sharing. CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);
