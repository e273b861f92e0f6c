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

use dsc_driver::tuning::{self, Results};
use dsc_driver::{Options, Workload};

pub(crate) use self::candidates::GPU_STAGE_BYTES;
pub use self::candidates::{Candidate, describe, neighbours};
use self::race::DECODE_STEPS;
pub(crate) use self::race::{Pairs, ROUNDS};
pub use self::rank::{Ranking, rank};
pub(crate) use self::screen::is_refusal;
pub use self::tuner::tune;
use crate::measure::Phase;
use crate::{Error, Result};

const USUAL_DEPTH: usize = 256;

/// The scope and the time budget of a tuning run.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The time allowed. No trial starts that would overrun it, once the last comparison is counted in.
    pub budget: Duration,
    /// Limits tuning to the kernel of this name, and the blocks and steps that it is in.
    pub kernel: Option<String>,
    /// The number of cached tokens that each timed step starts from. By default it is a few hundred, if the context has
    /// room.
    pub depth: Option<usize>,
    /// The number of sequences that decode together.
    pub batch: usize,
}

/// The result of one candidate in a trial.
#[derive(Clone, Debug)]
pub struct CandidateResult {
    pub phase: Phase,
    /// The key of the candidate's step, block or kernel.
    pub key: Arc<str>,
    /// The name of that kernel or block.
    pub name: String,
    pub candidate: Candidate,
    /// The median time in a round of all calls of the block or kernel: with the choice in use, and with the candidate.
    /// NaN if the candidate is wrong or was dropped.
    pub seconds: [f64; 2],
    /// The scatter of the candidate's times, if it was timed. `least_seconds` is its least time by the machine's
    /// limits.
    pub spread: Option<f64>,
    pub least_seconds: Option<f64>,
    pub verdict: Verdict,
}

/// The outcome of a trial for one candidate.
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

/// The speeds of one phase before and after a sweep.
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
        // A fixed workload of several sequences gets no more context than is asked for, so room for a whole prompt is
        // added.
        Workload::Fixed {
            sequences: self.batch,
            tokens: if self.batch > 1 { tokens + 4 * USUAL_DEPTH } else { tokens },
        }
    }
}

/// Applies `change` to the results for `device` in the store that `options` name, and refuses a file that is no store.
pub(crate) fn update_store(options: &Options, device: &str, change: impl FnOnce(&mut Results)) -> Result<()> {
    match tuning::update(&options.tuning, device, &options.notify, change)? {
        true => Ok(()),
        false => Err(Error::NotATuningStore { path: options.tuning.path().expect("only a file can be refused") }),
    }
}
