//! One reply that is to be written, as the thread that runs the model sees it.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Instant;

use dsc_text::{OutputProcessor, Progress};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::ApiError;
use crate::metrics::{Metrics, Outcome};
use crate::prepare::Work;

/// What a job tells the request that it belongs to.
pub(crate) enum Event {
    Started { cached_tokens: usize },
    Progress { progress: Progress, tokens: usize, reasoning_tokens: usize },
    Failed(ApiError),
}

/// A prompt, and whoever waits for its reply. No method blocks, however slowly the client reads.
pub struct Job {
    prompt: Vec<u32>,
    writer: OutputProcessor<'static>,
    choice: usize,
    /// It holds at most one event for each token, so the context bounds it.
    events: UnboundedSender<(usize, Event)>,
    /// Its place in the queue, until it ends.
    place: Option<OwnedSemaphorePermit>,
    metrics: Arc<Metrics>,
    arrival: Instant,
    has_chosen: bool,
}

impl Job {
    pub(crate) fn new(
        Work { prompt, writer }: Work,
        choice: usize,
        events: UnboundedSender<(usize, Event)>,
        place: OwnedSemaphorePermit,
        metrics: Arc<Metrics>,
        arrival: Instant,
    ) -> Self {
        Self { prompt, writer, choice, events, place: Some(place), metrics, arrival, has_chosen: false }
    }

    /// It is not empty, has only ids of the vocabulary, and leaves room in the context for the whole reply.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// Work has begun, and this many of the prompt's tokens need not be computed.
    pub fn start(&mut self, cached_tokens: usize) {
        self.metrics.count_prompt(self.prompt.len(), cached_tokens);
        self.send(Event::Started { cached_tokens });
    }

    /// Takes the logits of the next token, and gives that token unless the reply has ended.
    pub fn choose(&mut self, logits: &[f32]) -> Option<u32> {
        let before = self.writer.tokens();
        // A writer that has panicked is not used again, and shares nothing that it changes.
        let advanced = match panic::catch_unwind(AssertUnwindSafe(|| self.writer.advance(logits))) {
            Ok(advanced) => advanced.map_err(ApiError::from),
            Err(_) => Err(ApiError::internal("reading the reply failed; this is a bug in dsc")),
        };
        let (token, progress) = advanced.map_err(|refusal| self.refuse(refusal)).ok()?;
        let (tokens, reasoning_tokens) = (self.writer.tokens(), self.writer.reasoning_tokens());
        let wait = (!std::mem::replace(&mut self.has_chosen, true)).then(|| self.arrival.elapsed());
        self.metrics.count_tokens(tokens - before, wait);
        let goes_on = progress.ending.is_none();
        if !goes_on {
            self.end(Outcome::Finished);
        }
        self.send(Event::Progress { progress, tokens, reasoning_tokens });
        goes_on.then_some(token)
    }

    /// Ends the reply because the model could not be run.
    pub fn fail(&mut self, cause: impl Display) {
        self.refuse(ApiError::internal(cause.to_string()));
    }

    /// Whether the client has gone away.
    pub fn is_gone(&self) -> bool {
        self.events.is_closed()
    }

    fn refuse(&mut self, refusal: ApiError) {
        self.end(Outcome::Failed);
        self.send(Event::Failed(refusal));
    }

    /// This comes before the last event, so that a client's next request finds the place free.
    fn end(&mut self, outcome: Outcome) {
        if self.place.take().is_some() {
            self.metrics.count_reply(outcome, self.arrival.elapsed());
        }
    }

    fn send(&self, event: Event) {
        // It fails if the client has gone, which is noticed before the next step.
        let _ = self.events.send((self.choice, event));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end(Outcome::Abandoned);
    }
}
