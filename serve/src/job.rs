//! One reply that a client waits for, as the thread that runs the model sees it.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use dsc_engine::Event;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::Result;
use crate::metrics::{Metrics, Outcome};
use crate::queue::Share;
use crate::scores::PromptScores;

/// An event of the choice with this index.
pub(crate) type Report = (usize, Result<Event>);

/// The way back to whoever waits for a reply. No method blocks, however slowly the client reads.
pub(crate) struct Job {
    pub(crate) choice: usize,
    pub(crate) prompt_tokens: usize,
    /// It holds at most one event for each token, so the context bounds it.
    pub(crate) events: UnboundedSender<Report>,
    /// The job's place in the queue, until it ends.
    pub(crate) place: Option<Share>,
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
        // The engine's scores go on from those that were known, which therefore follow its first event.
        for page in self.scores.iter_mut().flat_map(PromptScores::take_recalled) {
            page.iter().for_each(|logprobs| _ = self.events.send((self.choice, Ok(Event::Scored(logprobs.clone())))));
        }
    }

    /// Whether the reply has ended, or its client has gone away.
    pub(crate) fn is_over(&self) -> bool {
        self.place.is_none() || self.events.is_closed()
    }

    /// This comes before the last event, so that a client's next request finds the place free.
    fn end(&mut self, outcome: Outcome) {
        if self.place.take().is_some() {
            self.metrics.count_reply(outcome, self.arrival.elapsed());
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end(Outcome::Abandoned);
    }
}
