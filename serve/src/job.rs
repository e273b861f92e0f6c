//! One reply that a client waits for, as the thread that runs the model sees it.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use dsc_engine::Event;
use tokio::sync::mpsc::UnboundedSender;

use crate::capacity::Reservation;
use crate::error::Result;
use crate::metrics::{Metrics, Outcome};
use crate::scores::PromptScores;

/// An event, with the index of the choice that it belongs to.
pub(crate) type Report = (usize, Result<Event>);

/// A reply's channel to its client, with what is counted about it. No method blocks, however slowly the client reads.
pub(crate) struct Job {
    pub(crate) choice: usize,
    pub(crate) prompt_tokens: usize,
    /// The channel to the client. It is unbounded, but gets at most one event for each token of the context.
    pub(crate) events: UnboundedSender<Report>,
    /// The job's share of the server's capacity, until it ends.
    pub(crate) reservation: Option<Reservation>,
    /// How far the prompt has been scored, if that was asked for.
    pub(crate) scores: Option<PromptScores>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) arrival: Instant,
    pub(crate) has_updated: bool,
}

impl Job {
    /// Counts an event, and passes it on.
    pub(crate) fn report(&mut self, event: Result<Event>) {
        match &event {
            Ok(Event::Started { cached_tokens, .. }) => self.metrics.count_prompt(self.prompt_tokens, *cached_tokens),
            Ok(Event::Updated(update)) => {
                let wait = (!mem::replace(&mut self.has_updated, true)).then(|| self.arrival.elapsed());
                self.metrics.count_tokens(usize::from(update.token.is_some()), wait);
                if update.finish_reason.is_some() {
                    self.end(Outcome::Finished);
                }
            }
            Ok(_) => {}
            Err(_) => self.end(Outcome::Failed),
        }
        // This fails if the client has gone, which is noticed before the next step.
        let _ = self.events.send((self.choice, event));
        // The engine computes only the scores after the cached ones, so those go out right after its first event.
        for page in self.scores.iter_mut().flat_map(PromptScores::take_recalled) {
            page.iter().for_each(|logprobs| _ = self.events.send((self.choice, Ok(Event::Scored(logprobs.clone())))));
        }
    }

    /// Whether the reply has ended, or its client has gone away.
    pub(crate) fn is_over(&self) -> bool {
        self.reservation.is_none() || self.events.is_closed()
    }

    /// Frees the job's reservation. This happens before the last event is sent, so that the client's next request finds
    /// it free.
    fn end(&mut self, outcome: Outcome) {
        if self.reservation.take().is_some() {
            self.metrics.count_reply(outcome, self.arrival.elapsed());
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end(Outcome::Abandoned);
    }
}
