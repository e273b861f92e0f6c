//! One request of an engine, as an iterator.

use dsc_engine::Engine;

use crate::observe::Feeder;
use crate::{Completion, Delta, Event, FinishReason, Message, RequestId, Result, Round};

/// A reply as it is written. Each item is the text that one more token has made final, which may be none.
/// That text has the markup of reasoning and tool calls in it, which [`Self::deltas`] and [`Self::message`] resolve.
///
/// The model runs only when an item is asked for that no step has made yet, so no step follows the last token. An
/// error ends the reply, and dropping it cancels the rest.
pub struct Reply<'a> {
    engine: &'a mut Engine,
    id: RequestId,
    completion: Completion,
    deltas: Vec<Delta>,
    rounds: Vec<Round>,
    /// The first update, from the step that ended the prompt. It waits here until the first item is asked for.
    first: Option<Event>,
    has_failed: bool,
}

impl<'a> Reply<'a> {
    /// Runs the model until it has read the prompt of a request.
    pub(crate) fn start(engine: &'a mut Engine, id: RequestId, mut feeder: Feeder<'_>) -> Result<Self> {
        let mut reply = Self {
            engine,
            id,
            completion: Completion::default(),
            deltas: Vec::new(),
            rounds: Vec::new(),
            first: None,
            has_failed: false,
        };
        while reply.first.is_none() {
            match reply.engine.take_event(id).transpose()? {
                None => reply.engine.step(Some(&mut feeder)),
                first @ Some(Event::Updated(_)) => reply.first = first,
                Some(event) => reply.completion.record(&event),
            }
            feeder.error.take().map_or(Ok(()), Err)?;
        }
        Ok(reply)
    }

    /// The tokens so far, without an end token that ended the reply.
    pub fn token_ids(&self) -> &[u32] {
        &self.completion.token_ids
    }

    /// The reasoning, content and tool calls so far.
    pub fn message(&self) -> &Message {
        &self.completion.message
    }

    /// What the latest item added to [`Self::message`].
    pub fn deltas(&self) -> &[Delta] {
        &self.deltas
    }

    /// The rounds of drafting so far, with the guesses that each verified and accepted. It is empty if drafting is off.
    pub fn rounds(&self) -> &[Round] {
        &self.rounds
    }

    /// Why the reply ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.completion.finish_reason
    }

    /// The seed that gives this reply again, unless it is greedy and needs none.
    pub fn seed(&self) -> Option<u64> {
        self.completion.seed
    }

    /// All that is known of the reply so far, log-probabilities included.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Generates the rest of the reply, and returns all of it.
    pub fn complete(mut self) -> Result<Completion> {
        self.try_for_each(|piece| piece.map(drop))?;
        Ok(std::mem::take(&mut self.completion))
    }

    fn advance(&mut self) -> Result<String> {
        loop {
            let Some(event) = self.first.take().map(Ok).or_else(|| self.engine.take_event(self.id)).transpose()? else {
                self.engine.step(None);
                continue;
            };
            self.completion.record(&event);
            if let Event::Updated(update) = event {
                self.deltas = update.deltas;
                self.rounds.extend(update.round);
                return Ok(update.text);
            }
        }
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let goes_on = !self.has_failed && self.finish_reason().is_none();
        goes_on.then(|| self.advance().inspect_err(|_| self.has_failed = true))
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        self.engine.cancel(self.id);
    }
}
