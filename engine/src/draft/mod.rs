//! Drafting: guesses at the next tokens of a reply, which one step of the model then verifies together.
//!
//! A [`Guesser`] decides in each round which replies get guesses, how many, and from where: from a [`lookup`] in their
//! own tokens, or from a [`Drafter`]. Nothing here can change a reply, so it may depend on the clock.

mod acceptance;
mod chooser;
mod costs;
mod dspark;
mod guesser;
mod lookup;
mod model;
mod mtp;
mod steps;

use dsc_abi::{MAX_GUESSES, NativeDrafter};
use dsc_runtime::{Result, Sampling, SequenceId, Session};

pub(crate) use self::guesser::Guesser;
pub use self::model::DraftModel;
use crate::event::RequestId;

/// Where an engine gets its guesses from. The default makes none.
#[derive(Default)]
pub struct Drafting {
    /// Whether guesses are looked up in the prompt and the reply so far.
    pub lookup: bool,
    pub drafter: Option<Box<dyn Drafter>>,
    /// The number of guesses to verify in each round, which come from `drafter` if there is one. By default, the number
    /// and the source are chosen anew in each round.
    pub tokens: Option<usize>,
}

/// A network that guesses how replies go on. The session that its methods are given is the main model's.
pub trait Drafter: Send {
    /// The most guesses that it can make for a sequence now.
    fn most(&self, _session: &Session, _sequence: SequenceId) -> usize {
        MAX_GUESSES
    }

    /// How many tokens it has to read before it can guess for a request with these `cache_keys`.
    fn backlog(&self, _request: RequestId, _cache_keys: &[u32]) -> usize {
        0
    }

    /// Adds guesses to the one of `drafts` in the place of each of `asks`. Those that it has made count even if it fails.
    fn propose(&mut self, session: &mut Session, asks: &[Ask<'_>], drafts: &mut [Draft]) -> Result<()>;

    /// Is called before the main model adds so many `rows` to a sequence. `tokens` are all that its request has.
    fn before_step(
        &mut self,
        _session: &mut Session,
        _sequence: SequenceId,
        _tokens: &[u32],
        _rows: usize,
    ) -> Result<()> {
        Ok(())
    }

    /// Completes the drafter's part of a sequence's full pages, and says whether those may be published yet. If the
    /// request `may_draft`, its next step can have guesses.
    fn before_publishing(
        &mut self,
        _session: &mut Session,
        _sequence: SequenceId,
        _tokens: &[u32],
        _may_draft: bool,
    ) -> Result<bool> {
        Ok(true)
    }

    /// Forgets the requests that no longer run.
    fn retain(&mut self, _is_running: &dyn Fn(RequestId) -> bool) {}
}

/// What a drafter is asked for one reply.
pub struct Ask<'a> {
    pub request: RequestId,
    pub sequence: SequenceId,
    /// The prompt and the reply so far. The main model has read all but the last.
    pub tokens: &'a [u32],
    /// What a prefix cache knows `tokens` by.
    pub cache_keys: &'a [u32],
    /// How many guesses are wanted, which is at least one.
    pub count: usize,
    /// How the reply is drawn. A guess that is drawn with the same noise is likelier to stand than the likeliest token.
    pub sampling: Sampling,
    /// Whether [`Draft::logits`] are wanted.
    pub keeps_logits: bool,
}

/// A drafter's guesses for one reply.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub guesses: Vec<u32>,
    /// For each guess, the chance that it stands if all before it do. It is empty if the drafter cannot tell.
    pub confidences: Vec<f64>,
    /// The row of logits behind each guess, if those were asked for.
    pub logits: Vec<f32>,
}

/// The drafter that is compiled into the model of `session`, if there is one.
pub fn native_drafter(session: &Session) -> Option<Box<dyn Drafter>> {
    Some(match session.executable().drafter? {
        NativeDrafter::Mtp => Box::new(mtp::Mtp),
        NativeDrafter::Dspark { block, noise } => Box::new(dspark::Dspark { block, noise }),
    })
}
