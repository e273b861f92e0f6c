//! The replies that the server has taken on: how many there may be, and how they reach the engine.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use dsc_engine::{Engine, Event, Generation, Load, RequestId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::scores::ScoreCache;

/// The scheduler looks through all that wait before each step, so it is given only this many beyond those that can run.
const LOOKAHEAD: usize = 64;

/// Bounds the replies that are being prepared, are waiting or are running, by their number and by their memory.
pub(crate) struct Room {
    places: Arc<Semaphore>,
    /// There is a permit for each KiB.
    memory: Arc<Semaphore>,
    most_replies: usize,
    most_kib: usize,
}

/// A share of the [`Room`], which is given back when this is dropped.
pub(crate) struct Share {
    places: OwnedSemaphorePermit,
    memory: Option<Arc<OwnedSemaphorePermit>>,
}

impl Room {
    pub(crate) fn new(most_replies: usize, most_bytes: usize) -> Self {
        let most_kib = most_bytes.div_ceil(1024).min(u32::MAX as usize);
        let [places, memory] = [most_replies, most_kib].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { places, memory, most_replies, most_kib }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.available_permits() == self.most_replies
    }

    /// Takes the place that any request needs.
    pub(crate) fn enter(&self) -> Result<Share> {
        Ok(Share { places: take(&self.places, 1)?, memory: None })
    }

    /// Makes a request's `share` that of this many `replies`.
    pub(crate) fn take_places(&self, share: &mut Share, replies: usize) -> Result<()> {
        let most = self.most_replies;
        if replies > most {
            let message = format!("n and prompt ask for {replies} replies; this server takes {most} at a time");
            return Err(ApiError::invalid(message).about("n"));
        }
        take(&self.places, replies - 1).map(|more| share.places.merge(more))
    }

    /// Adds this many `bytes` to a request's `share`, until the last of its replies has ended. The request must also fit
    /// with the `writing_bytes` of its response, which are needed too briefly to keep others out.
    pub(crate) fn take_memory(&self, share: &mut Share, bytes: usize, writing_bytes: usize) -> Result<()> {
        let (kib, most) = (bytes.saturating_add(writing_bytes).div_ceil(1024), self.most_kib);
        if kib > most {
            let message = format!("the request needs {kib} KiB in the queue, and --queue-memory allows {most} KiB");
            return Err(ApiError::invalid(message));
        }
        take(&self.memory, bytes.div_ceil(1024)).map(|memory| share.memory = Some(Arc::new(memory)))
    }
}

impl Share {
    /// Splits off the share of one reply.
    pub(crate) fn split(&mut self) -> Self {
        Self { places: self.places.split(1).expect("each reply has a place"), memory: self.memory.clone() }
    }
}

fn take(permits: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit> {
    let taken = u32::try_from(count).ok().and_then(|count| Arc::clone(permits).try_acquire_many_owned(count).ok());
    taken.ok_or_else(|| ApiError::busy("the queue is full"))
}

/// The jobs of the thread that runs the model.
#[derive(Default)]
pub(crate) struct Queue {
    /// The jobs that the engine has not been given yet, in order of arrival.
    pub(crate) backlog: VecDeque<(Generation, Job)>,
    submitted: HashMap<RequestId, Job>,
    scores: ScoreCache,
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.submitted.is_empty()
    }

    /// Gives the engine the oldest jobs, until it has enough to choose from for its `slots`. A prompt waits for scores that
    /// another is about to compute.
    pub(crate) fn submit(&mut self, engine: &mut Engine, slots: usize) {
        let mut passed = 0;
        while passed < LOOKAHEAD
            && self.submitted.len() < slots + LOOKAHEAD
            && let Some((_, job)) = self.backlog.get_mut(passed)
        {
            let known = job.scores.as_mut().map_or(0, |scores| scores.recall(&self.scores));
            let others = || self.submitted.values().filter_map(|other| other.scores.as_ref());
            if job.scores.as_ref().is_some_and(|own| others().any(|other| other.leads(own))) {
                passed += 1;
                continue;
            }
            let (generation, job) = self.backlog.remove(passed).expect("it was just looked at");
            self.submitted.insert(engine.submit(generation.with_known_scores(known)), job);
        }
    }

    /// Passes on the events of the engine's latest step.
    pub(crate) fn report(&mut self, engine: &mut Engine) {
        for (id, event) in engine.take_events() {
            let job = self.submitted.get_mut(&id).expect("a job lasts as long as its request");
            if let (Ok(Event::Scored(logprobs)), Some(scores)) = (&event, &mut job.scores) {
                scores.push(logprobs, &mut self.scores);
            }
            job.report(event.map_err(|error| ApiError::internal(error.to_string())));
        }
    }

    /// Takes out the jobs that have ended or whose clients have left. Dropping them gives their places to others.
    pub(crate) fn take_ended(&mut self, engine: &mut Engine) -> Vec<Job> {
        self.backlog.retain(|(_, job)| !job.is_over());
        let ended = self.submitted.extract_if(|_, job| job.is_over());
        ended.inspect(|&(id, _)| engine.cancel(id)).map(|(_, job)| job).collect()
    }

    /// The engine's load, with the backlog among those that wait.
    pub(crate) fn load(&self, engine: &Engine) -> Load {
        let mut load = engine.load();
        load.waiting += self.backlog.len();
        load
    }
}
