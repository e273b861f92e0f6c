//! The engine's step: propose tokens for each running request, compute them all at once, and commit the accepted ones.
//!
//! A request may bring guesses at its next tokens, and gets a sample after each. A guess is accepted if it equals the
//! sample before it, so guesses never change a reply. The prefix cache sees nothing of a step until its commit has cut
//! the wrong ones off.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use dsc_runtime::{Sample, Sampling, Session};

use crate::draft::{Drafting, Speculator};
use crate::error::{Error, Result};
use crate::event::{Event, RequestId, Round};
use crate::generation::Generation;
use crate::observe::{self, Observer};
use crate::scheduler::{BatchItem, Load, Scheduler};

/// A continuous-batching engine, which runs many requests on one session.
pub struct Engine {
    scheduler: Scheduler,
    speculator: Speculator,
    /// The events that have not been taken. No queue is empty.
    events: BTreeMap<RequestId, VecDeque<Result<Event>>>,
    /// The positions that each request had in the latest step.
    computed: Vec<Range<usize>>,
    steps: u64,
    /// The number of guesses that have been verified, and the number that were accepted.
    guesses: [u64; 2],
}

impl Engine {
    /// Takes over `session`, which must have no open sequence. There is a prefix cache if the session has
    /// [shared](dsc_runtime::SessionOptions::shared) pools.
    pub fn new(session: Session) -> Self {
        Self::with_drafting(session, Drafting::default())
    }

    /// Like [`Self::new`], but steps verify guesses, as far as the session's limits leave rows and outputs for them.
    pub fn with_drafting(session: Session, drafting: Drafting) -> Self {
        Self {
            scheduler: Scheduler::new(session),
            speculator: Speculator::new(drafting),
            events: BTreeMap::new(),
            computed: Vec::new(),
            steps: 0,
            guesses: [0; 2],
        }
    }

    pub fn session(&self) -> &Session {
        &self.scheduler.session
    }

    /// The session, to warm it up or to time it. The sequences of running requests must be left alone.
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.scheduler.session
    }

    /// Queues a request. Its last event is an update with a finish reason, or an error.
    pub fn submit(&mut self, generation: Generation) -> RequestId {
        self.scheduler.submit(generation)
    }

    /// Ends a request at once, frees its pages and drops its events. For a request that has ended, it only drops the
    /// events.
    pub fn cancel(&mut self, request: RequestId) {
        self.scheduler.remove(request);
        self.events.remove(&request);
    }

    /// Whether no request is waiting or running.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn load(&self) -> Load {
        let [proposed_guesses, accepted_guesses] = self.guesses;
        Load { steps: self.steps, proposed_guesses, accepted_guesses, ..self.scheduler.load() }
    }

    /// The positions that the latest step computed for each of its requests, guesses included.
    pub fn last_step(&self) -> &[Range<usize>] {
        &self.computed
    }

    /// The part of the latest step's time that went to a drafter's guesses.
    pub fn last_draft_time(&self) -> Duration {
        self.speculator.draft_time()
    }

    /// Takes the events of all requests. Each request's events are in order.
    pub fn take_events(&mut self) -> impl Iterator<Item = (RequestId, Result<Event>)> + use<> {
        mem::take(&mut self.events)
            .into_iter()
            .flat_map(|(id, events)| events.into_iter().map(move |event| (id, event)))
    }

    /// Takes the oldest event of one request.
    pub fn take_event(&mut self, request: RequestId) -> Option<Result<Event>> {
        let mut events = self.events.remove(&request)?;
        let oldest = events.pop_front();
        self.events.extend((!events.is_empty()).then_some((request, events)));
        oldest
    }

    /// Whether there are events to take.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Starts the requests that fit, and takes one step. An `observer` sees the steps of
    /// [observed](Generation::observed) prompts.
    pub fn step(&mut self, observer: Option<&mut dyn Observer>) {
        let mut report = |request, event| self.events.entry(request).or_default().push_back(event);
        self.scheduler.admit(&mut report);
        self.scheduler.encode_images(report);
        let mut batch = self.scheduler.schedule();
        for (nth, error) in self.speculator.propose(&mut self.scheduler, &mut batch) {
            self.fail(&batch[nth], error);
        }
        let (start, scheduled, steps) = (Instant::now(), batch.len(), self.steps);
        let rows = self.prepare(&mut batch);
        self.computed.clear();
        if !batch.is_empty() {
            self.compute_and_commit(&batch, &rows, observer);
            let is_whole = self.computed.len() == scheduled && self.steps == steps + 1;
            self.speculator.learn(&self.scheduler, &batch, is_whole.then(|| start.elapsed()));
        }
        self.scheduler.retire();
    }

    /// Returns the sampling settings of each output row. It drops the items that fail, and the guesses that a grammar
    /// rules out.
    fn prepare(&mut self, batch: &mut Vec<BatchItem>) -> Vec<Sampling> {
        let mut rows = Vec::new();
        batch.retain_mut(|item| {
            let Scheduler { session, running, .. } = &mut self.scheduler;
            let running = &mut running[item.index];
            if running.generation.has_ended() {
                return false;
            }
            let own = running.generation.sampling(item.outputs, item.guesses()).and_then(|own| {
                item.drop_guesses(item.outputs - own.len());
                if let Some(drafter) = self.speculator.drafter() {
                    drafter.before_step(session, running.sequence, running.generation.tokens(), item.tokens.len())?;
                }
                Ok(own)
            });
            own.map(|own| rows.extend(own)).map_err(|error| self.fail(item, error)).is_ok()
        });
        rows
    }

    /// Runs one step of the model on `batch`, and commits each item's samples.
    fn compute_and_commit(&mut self, batch: &[BatchItem], mut rows: &[Sampling], observer: Option<&mut dyn Observer>) {
        self.steps += 1;
        let Scheduler { session, running, .. } = &mut self.scheduler;
        batch.iter().for_each(|item| running[item.index].hint_first_output(session));
        let segments: Vec<_> = batch.iter().map(|item| item.segment(running)).collect();
        let samples = match observer.filter(|_| running[batch[0].index].generation.is_observed()) {
            Some(observer) => observe::step(session, segments[0], rows, observer),
            None => session.step_sampling(&segments, rows).map(Some),
        };
        match (samples, batch) {
            (Ok(Some(samples)), _) => {
                let mut samples = samples.into_iter();
                for item in batch {
                    let own = samples.by_ref().take(item.outputs).collect();
                    self.commit(item, own).unwrap_or_else(|error| self.fail(item, error));
                }
            }
            (Ok(None), _) => running[batch[0].index].generation.end(),
            // A guess must not make a reply fail, so the request tries again without any.
            (Err(_), [item]) if !item.guesses().is_empty() => {
                self.compute_and_commit(&[item.without_guesses()], &rows[..1], None)
            }
            (Err(error), [item]) => self.fail(item, error.into()),
            // A failed step changes nothing, so each request can try alone, and only those at fault fail again.
            (Err(_), _) => {
                for item in batch.chunks(1) {
                    let own = rows.split_off(..item[0].outputs).expect("each output has a row");
                    self.compute_and_commit(item, own, None);
                }
            }
        }
    }

    /// Gives a request its `samples` up to the first that differs from its guess, and drops the KV entries of the
    /// rejected guesses.
    fn commit(&mut self, item: &BatchItem, samples: Vec<Sample>) -> Result<()> {
        let Scheduler { session, running, .. } = &mut self.scheduler;
        let running = &mut running[item.index];
        let computed = running.length..running.length + item.tokens.len();
        self.computed.push(computed.clone());
        let (masked_in, mut accepted, mut events) = (running.generation.grammar_phase(), 0, Vec::new());
        let mut outcome = Ok(());
        for sample in samples {
            let is_right = item.guesses().get(accepted) == Some(&sample.token);
            accepted += usize::from(is_right);
            outcome = running.generation.accept(sample).map(|event| events.extend(event));
            // The grammar's masks for later rows hold only in the phase that the reply was in before the step.
            let can_go_on = item.guesses().is_empty() || is_right && running.generation.grammar_phase() == masked_in;
            if !can_go_on || outcome.is_err() || running.generation.has_ended() {
                break;
            }
        }
        if let Some(Event::Updated(update)) = events.last_mut().filter(|_| item.is_round && self.speculator.is_on()) {
            let (proposed, logits) = (item.guesses().len(), item.draft_logits.clone());
            update.round = Some(Round { position: computed.start - 1, proposed, accepted, logits });
            self.guesses = [self.guesses[0] + proposed as u64, self.guesses[1] + accepted as u64];
        }
        events.into_iter().for_each(|event| self.events.entry(running.id).or_default().push_back(Ok(event)));
        outcome?;
        let kept = running.keep(session, computed.end, self.speculator.drafter());
        // A reply that is whole does not fail for want of a place in the prefix cache.
        if running.generation.has_ended() { Ok(()) } else { Ok(kept?) }
    }

    fn fail(&mut self, item: &BatchItem, error: Error) {
        let running = &mut self.scheduler.running[item.index];
        running.generation.end();
        self.events.entry(running.id).or_default().push_back(Err(error));
    }
}
