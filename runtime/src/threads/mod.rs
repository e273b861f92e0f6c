//! A team of persistent threads, with a barrier and work stealing that do not allocate.

mod affinity;
mod barrier;
mod shares;
mod team;
mod wait;

use std::sync::{Arc, Mutex};

pub(crate) use self::shares::{Claimant, Grid};
pub(crate) use self::team::Team;

/// A team that several sessions use, one at a time. Two teams would compete for the cores, as idle threads spin.
pub(crate) type SharedTeam = Arc<Mutex<Team>>;

/// The most threads in one team.
pub(crate) const MAX_THREADS: usize = 1024;

/// A value that has a pair of cache lines to itself, to prevent false sharing. CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);
