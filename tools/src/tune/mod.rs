//! Finds faster forms of blocks and faster schedules of kernels, by timing them.
//!
//! Kernels are timed where they run: within whole steps of the model, so that they meet the caches as they will in use.
//! One *trial* gives every block, or every kernel, its next untried candidate, and races that build against the best so
//! far. Each call is timed alone, so each candidate wins or loses for itself. What a trial finds is stored at once.
//! Only whole steps can show whether launches should overlap, so that has a trial of its own.

mod candidates;
mod race;
mod rank;
mod row;
mod runner;
mod screen;
mod tuner;

use std::sync::Arc;
use std::time::Duration;

use dsc_driver::Workload;

pub(crate) use self::candidates::GPU_STAGE_BYTES;
pub use self::candidates::{Candidate, describe, neighbours};
use self::race::DECODE_STEPS;
pub(crate) use self::race::{Pairs, ROUNDS};
pub use self::rank::{Ranking, rank};
pub(crate) use self::screen::is_refusal;
pub use self::tuner::tune;
use crate::measure::Phase;

const USUAL_DEPTH: usize = 256;

/// What to tune, and for how long.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The time allowed. No trial starts that would overrun it, once the last comparison is counted in.
    pub budget: Duration,
    /// Limits tuning to the kernel of this name, and the blocks and steps that it is in.
    pub kernel: Option<String>,
    /// Cached tokens that each timed step starts from. By default a few hundred, if the context has room.
    pub depth: Option<usize>,
    /// The number of sequences that decode together.
    pub batch: usize,
}

/// How one candidate did.
#[derive(Clone, Debug)]
pub struct Entry {
    pub phase: Phase,
    /// The key of the candidate's step, block or kernel.
    pub key: Arc<str>,
    /// The name of that kernel or block.
    pub name: String,
    pub candidate: Candidate,
    /// The median time in a round of all calls of the block or kernel: with the choice in use, and with the candidate.
    /// NaN if the candidate is wrong or was dropped.
    pub seconds: [f64; 2],
    /// How far the candidate's times scatter, and its least time by the machine's limits, if it was timed.
    pub spread: Option<f64>,
    pub least_seconds: Option<f64>,
    pub verdict: Verdict,
}

/// What a trial has shown of a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The candidate is faster beyond the noise, and is kept.
    Faster,
    Slower,
    WithinNoise,
    /// The candidate, or another of its trial, differs from the interpreter.
    Wrong,
    /// The candidate spills registers, or does not fit a thread block.
    Dropped,
    /// The candidate compiles, and its seconds are the cost model's for one step.
    NotTimed,
}

/// What a sweep came to in one phase.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Gain {
    pub phase: Phase,
    pub untuned_tokens_per_s: f64,
    pub tuned_tokens_per_s: f64,
    /// The number of stored choices that the phase uses.
    pub choices: usize,
    /// Whether no candidate is left.
    pub is_complete: bool,
    /// Roughly the shortest budget in which a sweep gets to one trial.
    #[serde(skip)]
    pub least_budget: Duration,
}

impl Sweep {
    fn covers(&self, kernel: &str) -> bool {
        self.kernel.as_ref().is_none_or(|name| name == kernel)
    }

    /// The workload that a model's limits have to allow for this sweep.
    pub fn workload(&self) -> Workload {
        let tokens = self.depth.unwrap_or(0) + DECODE_STEPS;
        // A batch gets no more context than is asked for, and should have a whole prompt's.
        Workload::Fixed {
            sequences: self.batch,
            tokens: if self.batch > 1 { tokens + 4 * USUAL_DEPTH } else { tokens },
        }
    }
}
