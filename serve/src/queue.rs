//! The queue in front of the engine. It holds a burst of requests, gives the engine only the next few, and routes
//! events back to their jobs.

use std::collections::{HashMap, VecDeque};

use dsc_engine::{Engine, Event, Generation, Load, RequestId};

use crate::error::ApiError;
use crate::job::Job;
use crate::scores::ScoreCache;

/// How many requests the engine is given beyond those that can run. Its scheduler looks through all of them before each
/// step.
const LOOKAHEAD: usize = 64;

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

    /// Gives the engine the oldest jobs, until it has enough to choose from for its `slots`. A prompt waits for scores
    /// that another is about to compute.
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
