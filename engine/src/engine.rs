//! The step: propose tokens for each running request, compute them all at once, and commit those that stand.
//!
//! A request may bring guesses at its next tokens, and gets a sample after each. A guess stands if it is the sample
//! before it, so guesses never change a reply. The prefix cache sees nothing of a step until its commit has cut the
//! wrong ones off.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use dsc_runtime::{Sample, Sampling, Session};

use crate::draft::{Drafting, Guesser};
use crate::error::{Error, Result};
use crate::event::{Event, RequestId, Round};
use crate::generation::Generation;
use crate::observe::{self, Observer};
use crate::scheduler::{Load, Scheduler, Turn};

/// Runs many requests on one session.
pub struct Engine {
    scheduler: Scheduler,
    guesser: Guesser,
    /// The events that have not been taken. No queue is empty.
    events: BTreeMap<RequestId, VecDeque<Result<Event>>>,
    /// The positions that each request had in the latest step.
    computed: Vec<Range<usize>>,
    steps: u64,
    /// The guesses that have been verified, and those of them that stood.
    guesses: [u64; 2],
}

impl Engine {
    /// Takes over `session`, which must have no open sequence. There is a prefix cache if the session has
    /// [shared](dsc_runtime::Options::shared) pools.
    pub fn new(session: Session) -> Self {
        Self::with_drafting(session, Drafting::default())
    }

    /// Like [`Self::new`], but steps verify guesses, as far as the session's limits leave rows and outputs for them.
    pub fn with_drafting(session: Session, drafting: Drafting) -> Self {
        Self {
            scheduler: Scheduler::new(session),
            guesser: Guesser::new(drafting),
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

    /// Ends a request at once, frees its pages and forgets its events. It does nothing else to one that has ended.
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
        self.guesser.draft_time()
    }

    /// Takes the events of all requests, those of each in their order.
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

    /// Starts the requests that fit, and takes one step. An `observer` sees it if it is of an observed prompt.
    pub fn step(&mut self, observer: Option<&mut dyn Observer>) {
        let mut report = |request, event| self.events.entry(request).or_default().push_back(event);
        self.scheduler.admit(&mut report);
        self.scheduler.encode_images(report);
        let mut turns = self.scheduler.schedule();
        for (nth, error) in self.guesser.propose(&mut self.scheduler, &mut turns) {
            self.fail(&turns[nth], error);
        }
        let (start, scheduled, steps) = (Instant::now(), turns.len(), self.steps);
        let rows = self.prepare(&mut turns);
        self.computed.clear();
        if !turns.is_empty() {
            self.compute_and_commit(&turns, &rows, observer);
            let is_whole = self.computed.len() == scheduled && self.steps == steps + 1;
            self.guesser.learn(&self.scheduler, &turns, is_whole.then(|| start.elapsed()));
        }
        self.scheduler.retire();
    }

    /// Says how to sample each output row. Drops the turns that fail, and the guesses that a grammar rules out.
    fn prepare(&mut self, turns: &mut Vec<Turn>) -> Vec<Sampling> {
        let mut rows = Vec::new();
        turns.retain_mut(|turn| {
            let Scheduler { session, running, .. } = &mut self.scheduler;
            let running = &mut running[turn.index];
            if running.generation.has_ended() {
                return false;
            }
            let own = running.generation.sampling(turn.outputs, turn.guesses()).and_then(|own| {
                turn.drop_guesses(turn.outputs - own.len());
                if let Some(drafter) = self.guesser.drafter() {
                    drafter.before_step(session, running.sequence, running.generation.tokens(), turn.tokens.len())?;
                }
                Ok(own)
            });
            own.map(|own| rows.extend(own)).map_err(|error| self.fail(turn, error)).is_ok()
        });
        rows
    }

    fn compute_and_commit(&mut self, turns: &[Turn], mut rows: &[Sampling], observer: Option<&mut dyn Observer>) {
        self.steps += 1;
        let Scheduler { session, running, .. } = &mut self.scheduler;
        turns.iter().for_each(|turn| running[turn.index].hint_first_output(session));
        let segments: Vec<_> = turns.iter().map(|turn| turn.segment(running)).collect();
        let samples = match observer.filter(|_| running[turns[0].index].generation.is_observed()) {
            Some(observer) => observe::step(session, segments[0], rows, observer),
            None => session.step_sampling(&segments, rows).map(Some),
        };
        match (samples, turns) {
            (Ok(Some(samples)), _) => {
                let mut samples = samples.into_iter();
                for turn in turns {
                    let own = samples.by_ref().take(turn.outputs).collect();
                    self.commit(turn, own).unwrap_or_else(|error| self.fail(turn, error));
                }
            }
            (Ok(None), _) => running[turns[0].index].generation.end(),
            // A guess is not part of the reply, so it must not be what fails it.
            (Err(_), [turn]) if !turn.guesses().is_empty() => {
                self.compute_and_commit(&[turn.without_guesses()], &rows[..1], None)
            }
            (Err(error), [turn]) => self.fail(turn, error.into()),
            // A failed step changes nothing, so each request can try alone, and only those at fault fail again.
            (Err(_), _) => {
                for turn in turns.chunks(1) {
                    let own = rows.split_off(..turn[0].outputs).expect("each output has a row");
                    self.compute_and_commit(turn, own, None);
                }
            }
        }
    }

    /// Gives a request its `samples` up to the first that differs from its guess, and keeps what they confirm.
    fn commit(&mut self, turn: &Turn, samples: Vec<Sample>) -> Result<()> {
        let Scheduler { session, running, .. } = &mut self.scheduler;
        let running = &mut running[turn.index];
        let computed = running.length..running.length + turn.tokens.len();
        self.computed.push(computed.clone());
        let (masked_in, mut accepted, mut events) = (running.generation.grammar_stage(), 0, Vec::new());
        let mut outcome = Ok(());
        for sample in samples {
            let is_right = turn.guesses().get(accepted) == Some(&sample.token);
            accepted += usize::from(is_right);
            outcome = running.generation.accept(sample).map(|event| events.extend(event));
            // The masks of later rows are those of the stage that the reply was in.
            let can_go_on = turn.guesses().is_empty() || is_right && running.generation.grammar_stage() == masked_in;
            if !can_go_on || outcome.is_err() || running.generation.has_ended() {
                break;
            }
        }
        if let Some(Event::Updated(update)) = events.last_mut().filter(|_| turn.is_round && self.guesser.is_on()) {
            let (proposed, logits) = (turn.guesses().len(), turn.draft_logits.clone());
            update.round = Some(Round { position: computed.start - 1, proposed, accepted, logits });
            self.guesses = [self.guesses[0] + proposed as u64, self.guesses[1] + accepted as u64];
        }
        events.into_iter().for_each(|event| self.events.entry(running.id).or_default().push_back(Ok(event)));
        outcome?;
        let kept = running.keep(session, computed.end, self.guesser.drafter());
        // A reply that is whole does not fail for want of a place in the prefix cache.
        if running.generation.has_ended() { Ok(()) } else { Ok(kept?) }
    }

    fn fail(&mut self, turn: &Turn, error: Error) {
        let running = &mut self.scheduler.running[turn.index];
        running.generation.end();
        self.events.entry(running.id).or_default().push_back(Err(error));
    }
}
