//! Adds guesses to the batch of each step, and learns from how many are accepted and what they cost.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::{Duration, Instant};

use dsc_abi::MAX_GUESSES;
use dsc_runtime::Error::{OutOfPages, TooManySequences};

use super::Drafting;
use super::acceptance::Acceptance;
use super::chooser::{Choice, choose, gains};
use super::costs::{Costs, Timing};
use super::lookup::Lookup;
use crate::drafter::{Draft, DraftRequest, Drafter};
use crate::error::Error;
use crate::event::RequestId;
use crate::scheduler::{BatchItem, Scheduler};

/// How many more tokens a reply is expected to have, until it is longer than that already.
const EXPECTED_TOKENS: usize = 128;

/// The part of an engine that decides on speculative decoding, and runs the drafter.
#[derive(Default)]
pub(crate) struct Speculator {
    drafting: Drafting,
    lookups: BTreeMap<RequestId, Lookup>,
    acceptance: Acceptance,
    costs: Costs,
    /// The drafts of the current round.
    drafts: Vec<PendingDraft>,
    work: DraftWork,
}

/// The work that the drafter has done in the current round.
#[derive(Default)]
struct DraftWork {
    /// The most guesses that the drafter was asked to make for one reply.
    guesses: usize,
    /// The tokens that the drafter had to read before it could guess.
    backlog: usize,
    time: Duration,
}

/// A draft that is yet to be judged.
struct PendingDraft {
    /// The index of its request in the batch.
    item: usize,
    /// How many tokens its request had before the step.
    tokens: usize,
    draft: Draft,
}

impl Speculator {
    pub(crate) fn new(drafting: Drafting) -> Self {
        Self { drafting, ..Self::default() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.drafting.lookup || self.drafting.drafter.is_some()
    }

    pub(crate) fn drafter(&mut self) -> Option<&mut (dyn Drafter + 'static)> {
        self.drafting.drafter.as_deref_mut()
    }

    /// The time that the drafter took in the latest round.
    pub(crate) fn draft_time(&self) -> Duration {
        self.work.time
    }

    /// Adds guesses to `batch`. If the drafter fails and there is no lookup to take over, it returns the index of each
    /// item that the drafter ran for, with the error.
    pub(crate) fn propose(&mut self, scheduler: &mut Scheduler, batch: &mut [BatchItem]) -> Vec<(usize, Error)> {
        (self.drafts, self.work) = Default::default();
        if !self.is_on() {
            return Vec::new();
        }
        let is_running = |id: RequestId| scheduler.running.binary_search_by_key(&id, |running| running.id).is_ok();
        self.lookups.retain(|&id, _| is_running(id));
        self.drafter().into_iter().for_each(|drafter| drafter.retain(&is_running));

        // The logits of drafts are of use only if no clock has decided which drafts there are.
        let wants_logits = batch.iter().any(|item| scheduler.running[item.index].generation.keeps_draft_logits());
        let fixed = self.drafting.tokens.or(wants_logits.then_some(MAX_GUESSES));
        // A step with prefill in it is compute-bound, so verifying a guess would only slow that prompt down.
        if fixed.is_none() && (self.costs.needs_plain_step() || batch.iter().any(|item| !item.is_round)) {
            return Vec::new();
        }
        let (mut rooms, mut draft_limits) = (Vec::new(), Vec::new());
        for (nth, item) in batch.iter().enumerate() {
            let (running, space) = (&scheduler.running[item.index], scheduler.room_for_guesses(batch, nth));
            let room = space.min(running.generation.room_for_guesses()).min(fixed.unwrap_or(MAX_GUESSES));
            let drafter = self.drafting.drafter.as_ref().filter(|_| room > 0);
            let most = drafter.map_or(0, |drafter| drafter.most(&scheduler.session, running.sequence));
            // A fixed draft is made whole even near the token limit, so that all have the same number of logits.
            draft_limits.push(most.min(fixed.map_or(room, |count| count.min(space))));
            rooms.push(room);
        }

        let mut chances = self.look_up(scheduler, batch, &rooms);
        // Each item's room is all that the step has left, so together they can promise more than it holds.
        let on_offer: usize = chances.iter().zip(&draft_limits).map(|(own, &limit)| own.len().max(limit)).sum();
        let most = on_offer.min(scheduler.spare_outputs(batch));
        let steps = if fixed.is_none() { self.costs.of_steps(batch.len(), most) } else { Vec::new() };
        let (counts, draft_cost) = match fixed {
            Some(_) => (draft_limits, 0.0),
            None => self.plan_drafts(&chances, &draft_limits, &steps, &self.backlog_costs(scheduler, batch)),
        };
        let failures = self.draft(scheduler, batch, &counts);

        self.drafts.iter().for_each(|made| chances[made.item] = self.acceptance.chances(&made.draft));
        let counts = if fixed.is_none() { choose(&chances, &steps, draft_cost).counts } else { rooms };
        for (nth, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let (running, room) = (&scheduler.running[batch[nth].index], scheduler.room_for_guesses(batch, nth));
            let guesses = match (self.drafts.iter_mut().find(|made| made.item == nth), self.lookups.get(&running.id)) {
                (Some(PendingDraft { draft, .. }), _) => {
                    batch[nth].draft_logits = std::mem::take(&mut draft.logits);
                    draft.guesses.clone()
                }
                (None, Some(lookup)) => lookup.guesses(running.generation.tokens(), count),
                (None, None) => continue,
            };
            let vocabulary = scheduler.session.executable().vocabulary;
            let can_go_on = |&guess: &u32| (guess as usize) < vocabulary && !running.generation.ends_with(guess);
            batch[nth].add_guesses(guesses.into_iter().take(count.min(room)).take_while(can_go_on));
        }
        failures
    }

    /// Learns from the step of `batch`, which has been committed. The step has a `time` only if nothing in it has
    /// failed.
    pub(crate) fn learn(&mut self, scheduler: &Scheduler, batch: &[BatchItem], time: Option<Duration>) {
        let Some(time) = time.filter(|_| self.is_on() && batch.iter().all(|item| item.is_round)) else { return };
        for PendingDraft { item, tokens, draft } in &self.drafts {
            self.acceptance.judge(draft, &scheduler.running[batch[*item].index].generation.tokens()[*tokens..]);
        }
        self.acceptance.end_round();
        let timing = Timing {
            guesses: batch.iter().map(|item| item.guesses().len()).sum(),
            step_seconds: time.as_secs_f64(),
            drafted: [self.drafts.len(), self.work.guesses],
            backlog: self.work.backlog,
            draft_seconds: self.work.time.as_secs_f64(),
        };
        self.costs.record(batch.iter().map(|item| scheduler.running[item.index].id).collect(), &timing);
    }

    /// The acceptance chances of the guesses that a lookup finds for each item, up to the item's entry in `rooms`.
    fn look_up(&mut self, scheduler: &Scheduler, batch: &[BatchItem], rooms: &[usize]) -> Vec<Vec<f64>> {
        let of_item = |(item, &room): (&BatchItem, &usize)| {
            let running = &scheduler.running[item.index];
            if !self.drafting.lookup || room == 0 {
                return Vec::new();
            }
            let lookup = self.lookups.entry(running.id).or_default();
            lookup.read(running.generation.tokens(), running.generation.prompt_length());
            lookup.chances(room)
        };
        batch.iter().zip(rooms).map(of_item).collect()
    }

    /// The cost of the drafter's backlog for each item, spread over the tokens that its reply may yet have.
    fn backlog_costs(&self, scheduler: &Scheduler, batch: &[BatchItem]) -> Vec<f64> {
        let of_item = |item: &BatchItem| {
            let running = &scheduler.running[item.index];
            let (generation, drafter) = (&running.generation, self.drafting.drafter.as_ref());
            let backlog = drafter.map_or(0, |drafter| drafter.backlog(running.id, generation.cache_keys()));
            let written = generation.tokens().len() - generation.prompt_length();
            self.costs.of_backlog(backlog) / written.max(EXPECTED_TOKENS).min(1 + generation.room_for_guesses()) as f64
        };
        batch.iter().map(of_item).collect()
    }

    /// How many guesses the drafter is to make for each item, up to its limit, and what that will cost.
    fn plan_drafts(
        &self,
        looked_up: &[Vec<f64>],
        draft_limits: &[usize],
        steps: &[f64],
        backlog_costs: &[f64],
    ) -> (Vec<usize>, f64) {
        let (mut best, mut speed) = ((vec![0; draft_limits.len()], 0.0), choose(looked_up, steps, 0.0).speed);
        for length in 1..=draft_limits.iter().copied().max().unwrap_or(0) {
            let (mut chances, mut is_drafted) = (looked_up.to_vec(), Vec::new());
            for (own, &limit) in chances.iter_mut().zip(draft_limits) {
                let expected = self.acceptance.expected(length.min(limit));
                let is_better = gains(&expected).sum::<f64>() > gains(own).sum();
                is_drafted.push(usize::from(is_better));
                if is_better {
                    *own = expected;
                }
            }
            let cost = self.costs.of_draft(is_drafted.iter().sum(), length);
            let Choice { counts, speed: with_drafts } = choose(&chances, steps, cost);
            let counts: Vec<usize> = zip(counts, is_drafted).map(|(count, is_drafted)| count * is_drafted).collect();
            let backlog_cost: f64 = zip(&counts, backlog_costs)
                .filter(|(count, _)| **count > 0)
                .map(|(_, backlog_cost)| backlog_cost)
                .sum();
            let with_drafts = (with_drafts.recip() + backlog_cost).recip();
            if with_drafts > speed {
                (best, speed) = ((counts, cost), with_drafts);
            }
        }
        best
    }

    /// Has the drafter make `counts` guesses for the items. It returns failures as [`Self::propose`] does.
    fn draft(&mut self, scheduler: &mut Scheduler, batch: &[BatchItem], counts: &[usize]) -> Vec<(usize, Error)> {
        let Scheduler { session, running, .. } = scheduler;
        let places: Vec<usize> = (0..batch.len()).filter(|&nth| counts[nth] > 0).collect();
        let Some(drafter) = self.drafting.drafter.as_mut().filter(|_| !places.is_empty()) else { return Vec::new() };
        let request_at = |&nth: &usize| {
            let (running, count) = (&running[batch[nth].index], counts[nth]);
            let generation = &running.generation;
            DraftRequest {
                id: running.id,
                sequence: running.sequence,
                tokens: generation.tokens(),
                cache_keys: generation.cache_keys(),
                count,
                sampling: generation.draft_sampling(),
                keeps_logits: generation.keeps_draft_logits(),
            }
        };
        let (requests, mut drafts) =
            (Vec::from_iter(places.iter().map(request_at)), vec![Draft::default(); places.len()]);
        let backlog = requests.iter().map(|request| drafter.backlog(request.id, request.cache_keys)).sum();
        let start = Instant::now();
        let outcome = drafter.propose(session, &requests, &mut drafts);
        self.work = DraftWork { guesses: counts.iter().copied().max().unwrap_or(0), backlog, time: start.elapsed() };
        let made = |((&item, request), draft): ((_, &DraftRequest), _)| PendingDraft {
            item,
            tokens: request.tokens.len(),
            draft,
        };
        self.drafts = places.iter().zip(&requests).zip(drafts).map(made).collect();
        match outcome {
            // Guesses take only the room that nothing else needs.
            Ok(()) | Err(OutOfPages { .. } | TooManySequences { .. }) => Vec::new(),
            // The drafter's failures count as misses, so the lookup soon takes over.
            Err(_) if self.drafting.lookup => Vec::new(),
            Err(cause) => places.into_iter().map(|nth| (nth, Error::Drafter { cause: cause.to_string() })).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drafter_is_not_started_on_a_prompt_that_it_would_take_too_long_to_read() {
        let mut speculator = Speculator::default();
        for (drafted, backlog, draft_seconds) in [([0, 0], 0, 0.0), ([0, 0], 0, 0.0), ([1, 1], 100, 20.0)] {
            let timing = Timing { guesses: 0, step_seconds: 2.0, drafted, backlog, draft_seconds };
            speculator.costs.record(vec![RequestId(1)], &timing);
        }
        assert_eq!(speculator.costs.of_backlog(50), 5.0);
        let guesses = |backlog| {
            let backlog_cost = speculator.costs.of_backlog(backlog) / EXPECTED_TOKENS as f64;
            speculator.plan_drafts(&[Vec::new()], &[1], &[1.0, 1.1], &[backlog_cost]).0[0]
        };
        assert_eq!([0, 100, 2000].map(guesses), [1, 1, 0]);
    }
}
