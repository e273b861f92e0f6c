//! Passes the failure of one rank on to the other ranks of its process, so that none waits for it for ever.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};

/// How long the ranks have to end by themselves after a failure.
const GRACE: Duration = Duration::from_secs(5);

/// A function that reports a failure and ends the process.
pub(crate) type GiveUp = fn(&dyn miette::Diagnostic) -> !;

static LAST_RESORT: OnceLock<GiveUp> = OnceLock::new();

/// Arranges for `give_up` to be called if the process outlives the failure of a rank by [`GRACE`], since a rank that is
/// blocked within NCCL or MPI cannot be interrupted. Only the first call has an effect.
pub(crate) fn after_rank_failure(give_up: GiveUp) {
    LAST_RESORT.get_or_init(|| give_up);
}

/// The first failure among the ranks of one process.
#[derive(Clone, Default)]
pub(crate) struct Alarm(Arc<OnceLock<(usize, String)>>);

impl Alarm {
    /// Records that `rank` has failed. Returns the failure that came first, as later ones follow from it.
    pub(crate) fn raise(&self, rank: usize, error: &Error) -> Error {
        let (rank, problem) = self.0.get_or_init(|| (rank, error.to_string())).clone();
        if let Some(&give_up) = LAST_RESORT.get() {
            let failure = Error::RankFailed { rank, problem: problem.clone() };
            // If this thread cannot start, the failure is still returned.
            let _ = thread::Builder::new().spawn(move || {
                thread::sleep(GRACE);
                give_up(&failure)
            });
        }
        Error::RankFailed { rank, problem }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), |(rank, problem)| Err(Error::RankFailed { rank, problem }))
    }
}
