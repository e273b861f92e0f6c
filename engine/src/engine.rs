//! The step: propose tokens for each running request, compute them all at once, and commit those that stand.
//!
//! A request may bring guesses at its next tokens, and gets a sample after each. A guess stands if it is the sample
//! before it, so guesses never change a reply. The prefix cache sees nothing of a step until its commit has cut the
//! wrong ones off.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

use dsc_runtime::{MAX_GUESSES, Sample, Sampling, Session};

use crate::error::{Error, Result};
use crate::event::{Event, RequestId};
use crate::generation::Generation;
use crate::observe::{self, Observer};
use crate::scheduler::{Load, Scheduler, Turn};

/// Guesses at how replies go on.
pub trait Drafter: Send {
    /// Guesses at up to `most` of the tokens that follow `tokens`, which are a request's prompt and its reply so far.
    fn propose(&mut self, request: RequestId, tokens: &[u32], most: usize) -> Vec<u32>;
}

/// Runs many requests on one session.
pub struct Engine {
    scheduler: Scheduler,
    drafter: Option<Box<dyn Drafter>>,
    /// The events that have not been taken. No queue is empty.
    events: BTreeMap<RequestId, VecDeque<Result<Event>>>,
    /// The positions that each request had in the latest step.
    computed: Vec<Range<usize>>,
    steps: u64,
}

impl Engine {
    /// Takes over `session`, which must have no open sequence. There is a prefix cache if the session has
    /// [shared](dsc_runtime::Options::shared) pools.
    pub fn new(session: Session) -> Self {
        Self {
            scheduler: Scheduler::new(session),
            drafter: None,
            events: BTreeMap::new(),
            computed: Vec::new(),
            steps: 0,
        }
    }

    /// Has every step check the guesses of `drafter`, as far as the session's limits leave rows and outputs for them.
    pub fn set_drafter(&mut self, drafter: Box<dyn Drafter>) {
        self.drafter = Some(drafter);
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
        self.scheduler.load(self.steps)
    }

    /// The positions that the latest step computed for each of its requests, guesses included.
    pub fn last_step(&self) -> &[Range<usize>] {
        &self.computed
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
        self.scheduler.admit(|request, event| self.events.entry(request).or_default().push_back(event));
        let mut turns = self.scheduler.schedule();
        let rows = self.propose(&mut turns);
        self.computed.clear();
        if !turns.is_empty() {
            self.compute_and_commit(&turns, &rows, observer);
        }
        self.scheduler.retire();
    }

    /// Adds guesses to the turns of replies, and says how to sample each output row.
    fn propose(&mut self, turns: &mut Vec<Turn>) -> Vec<Sampling> {
        if let Some(drafter) = &mut self.drafter {
            let vocabulary = self.scheduler.session.executable().vocabulary;
            for nth in 0..turns.len() {
                let most = self.scheduler.room_for_guesses(turns, nth).min(MAX_GUESSES);
                let running = &self.scheduler.running[turns[nth].index];
                let guesses =
                    if most > 0 { drafter.propose(running.id, running.generation.tokens(), most) } else { Vec::new() };
                turns[nth].add_guesses(guesses.into_iter().take(most).take_while(|&id| (id as usize) < vocabulary));
            }
        }
        let mut rows = Vec::new();
        turns.retain(|turn| {
            let sampling = self.scheduler.running[turn.index].generation.sampling(turn.outputs, turn.guesses());
            sampling.map(|own| rows.extend(own)).map_err(|error| self.fail(turn, error)).is_ok()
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
        for (nth, sample) in samples.into_iter().enumerate() {
            let is_wrong = turn.guesses().get(nth).is_some_and(|&guess| guess != sample.token);
            if let Some(event) = running.generation.accept(sample)? {
                self.events.entry(running.id).or_default().push_back(Ok(event));
            }
            if is_wrong || running.generation.has_ended() {
                break;
            }
        }
        let kept = running.keep(session, computed.end);
        // A reply that is whole does not fail for want of a place in the prefix cache.
        if running.generation.has_ended() { Ok(()) } else { Ok(kept?) }
    }

    fn fail(&mut self, turn: &Turn, error: Error) {
        let running = &mut self.scheduler.running[turn.index];
        running.generation.end();
        self.events.entry(running.id).or_default().push_back(Err(error));
    }
}
