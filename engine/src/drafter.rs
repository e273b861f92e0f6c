//! The interface between the engine and a drafter, which is a network that guesses the next tokens of a reply.

use dsc_abi::MAX_GUESSES;
use dsc_runtime::{Result, Sampling, SequenceId, Session};

use crate::event::RequestId;

/// A network that guesses the next tokens of replies. Its methods are given the main model's session.
pub trait Drafter: Send {
    /// The most guesses that the drafter can make for a sequence now.
    fn most(&self, _session: &Session, _sequence: SequenceId) -> usize {
        MAX_GUESSES
    }

    /// How many tokens the drafter has to read before it can guess for a request with these `cache_keys`.
    fn backlog(&self, _request: RequestId, _cache_keys: &[u32]) -> usize {
        0
    }

    /// Fills the draft for each of `requests`, which has the same index in `drafts`. Guesses made before a failure
    /// still count.
    fn propose(&mut self, session: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()>;

    /// Prepares for a step in which the main model adds so many `rows` to a sequence. `tokens` are the request's prompt
    /// and reply.
    fn before_step(
        &mut self,
        _session: &mut Session,
        _sequence: SequenceId,
        _tokens: &[u32],
        _rows: usize,
    ) -> Result<()> {
        Ok(())
    }

    /// Completes the drafter's KV entries in a sequence's full pages, and says whether the prefix cache may have those
    /// pages yet. If the request `may_draft`, its next step can have guesses.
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

/// A request for one reply's guesses.
pub struct DraftRequest<'a> {
    /// The id of the request that the reply answers.
    pub id: RequestId,
    pub sequence: SequenceId,
    /// The prompt and the reply so far. The main model has read all but the last.
    pub tokens: &'a [u32],
    /// The keys by which a prefix cache knows `tokens`.
    pub cache_keys: &'a [u32],
    /// How many guesses are wanted, which is at least one.
    pub count: usize,
    /// The reply's sampling settings. A guess that is sampled with the same noise is accepted more often than the
    /// likeliest token.
    pub sampling: Sampling,
    /// Whether [`Draft::logits`] are wanted.
    pub keeps_logits: bool,
}

/// A drafter's guesses for one reply.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub guesses: Vec<u32>,
    /// The chance that each guess is accepted if all before it are. It is empty if the drafter cannot tell.
    pub confidences: Vec<f64>,
    /// The row of logits behind each guess, if those were asked for.
    pub logits: Vec<f32>,
}
