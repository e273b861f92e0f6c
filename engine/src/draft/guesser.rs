//! Gives the replies of each step their guesses, and learns from what becomes of them.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::{Duration, Instant};

use dsc_abi::MAX_GUESSES;
use dsc_runtime::Error::{OutOfPages, TooManySequences};

use super::acceptance::Acceptance;
use super::chooser::{Choice, choose, gains};
use super::costs::{Costs, Timing};
use super::lookup::Lookup;
use super::{Ask, Draft, Drafter, Drafting};
use crate::error::Error;
use crate::event::RequestId;
use crate::scheduler::{Scheduler, Turn};

/// How many more tokens a reply is expected to have, until it is longer than that already.
const EXPECTED_TOKENS: usize = 128;

#[derive(Default)]
pub(crate) struct Guesser {
    drafting: Drafting,
    lookups: BTreeMap<RequestId, Lookup>,
    acceptance: Acceptance,
    costs: Costs,
    /// The drafts of the current round.
    drafts: Vec<Made>,
    effort: Effort,
}

/// What the drafter has done in the current round.
#[derive(Default)]
struct Effort {
    /// The most guesses that it was asked for one reply.
    guesses: usize,
    /// The tokens that it had to read first.
    backlog: usize,
    time: Duration,
}

/// A draft that is yet to be judged.
struct Made {
    /// The place of its turn in the step.
    turn: usize,
    /// How many tokens its request had.
    tokens: usize,
    draft: Draft,
}

impl Guesser {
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
        self.effort.time
    }

    /// Adds guesses to `turns`. Gives the places of those that fail, because the only source of guesses has.
    pub(crate) fn propose(&mut self, scheduler: &mut Scheduler, turns: &mut [Turn]) -> Vec<(usize, Error)> {
        (self.drafts, self.effort) = Default::default();
        if !self.is_on() {
            return Vec::new();
        }
        let is_running = |id: RequestId| scheduler.running.binary_search_by_key(&id, |running| running.id).is_ok();
        self.lookups.retain(|&id, _| is_running(id));
        self.drafter().into_iter().for_each(|drafter| drafter.retain(&is_running));

        // The logits of drafts are of use only if no clock has decided which drafts there are.
        let wants_logits = turns.iter().any(|turn| scheduler.running[turn.index].generation.keeps_draft_logits());
        let fixed = self.drafting.tokens.or(wants_logits.then_some(MAX_GUESSES));
        // Beside a prompt, a step is bound by arithmetic, so a guess would take its row's time from that prompt.
        if fixed.is_none() && (self.costs.needs_plain_step() || turns.iter().any(|turn| !turn.is_round)) {
            return Vec::new();
        }
        let (mut rooms, mut reaches) = (Vec::new(), Vec::new());
        for (nth, turn) in turns.iter().enumerate() {
            let (running, space) = (&scheduler.running[turn.index], scheduler.room_for_guesses(turns, nth));
            let room = space.min(running.generation.room_for_guesses()).min(fixed.unwrap_or(MAX_GUESSES));
            let drafter = self.drafting.drafter.as_ref().filter(|_| room > 0);
            let most = drafter.map_or(0, |drafter| drafter.most(&scheduler.session, running.sequence));
            // A fixed draft is made whole even near the token limit, so that all have the same number of logits.
            reaches.push(most.min(fixed.map_or(room, |count| count.min(space))));
            rooms.push(room);
        }

        let mut chances = self.look_up(scheduler, turns, &rooms);
        // Each turn's room is all that the step has left, so together they can promise more than it holds.
        let on_offer: usize = chances.iter().zip(&reaches).map(|(own, &reach)| own.len().max(reach)).sum();
        let most = on_offer.min(scheduler.spare_outputs(turns));
        let steps = if fixed.is_none() { self.costs.of_steps(turns.len(), most) } else { Vec::new() };
        let (counts, draft_cost) = match fixed {
            Some(_) => (reaches, 0.0),
            None => self.plan_drafts(&chances, &reaches, &steps, &self.burdens(scheduler, turns)),
        };
        let failures = self.draft(scheduler, turns, &counts);

        self.drafts.iter().for_each(|made| chances[made.turn] = self.acceptance.chances(&made.draft));
        let counts = if fixed.is_none() { choose(&chances, &steps, draft_cost).counts } else { rooms };
        for (nth, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let (running, room) = (&scheduler.running[turns[nth].index], scheduler.room_for_guesses(turns, nth));
            let guesses = match (self.drafts.iter_mut().find(|made| made.turn == nth), self.lookups.get(&running.id)) {
                (Some(Made { draft, .. }), _) => {
                    turns[nth].draft_logits = std::mem::take(&mut draft.logits);
                    draft.guesses.clone()
                }
                (None, Some(lookup)) => lookup.guesses(running.generation.tokens(), count),
                (None, None) => continue,
            };
            let vocabulary = scheduler.session.executable().vocabulary;
            let can_go_on = |&guess: &u32| (guess as usize) < vocabulary && !running.generation.ends_with(guess);
            turns[nth].add_guesses(guesses.into_iter().take(count.min(room)).take_while(can_go_on));
        }
        failures
    }

    /// Learns from the step of these `turns`, which has been committed. It has a `time` if nothing in it has failed.
    pub(crate) fn learn(&mut self, scheduler: &Scheduler, turns: &[Turn], time: Option<Duration>) {
        let Some(time) = time.filter(|_| self.is_on() && turns.iter().all(|turn| turn.is_round)) else { return };
        for Made { turn, tokens, draft } in &self.drafts {
            self.acceptance.judge(draft, &scheduler.running[turns[*turn].index].generation.tokens()[*tokens..]);
        }
        self.acceptance.end_round();
        let timing = Timing {
            guesses: turns.iter().map(|turn| turn.guesses().len()).sum(),
            step_seconds: time.as_secs_f64(),
            drafted: [self.drafts.len(), self.effort.guesses],
            backlog: self.effort.backlog,
            draft_seconds: self.effort.time.as_secs_f64(),
        };
        self.costs.record(turns.iter().map(|turn| scheduler.running[turn.index].id).collect(), &timing);
    }

    /// The chances of the guesses that a lookup has for each turn, within its room.
    fn look_up(&mut self, scheduler: &Scheduler, turns: &[Turn], rooms: &[usize]) -> Vec<Vec<f64>> {
        let of_turn = |(turn, &room): (&Turn, &usize)| {
            let running = &scheduler.running[turn.index];
            if !self.drafting.lookup || room == 0 {
                return Vec::new();
            }
            let lookup = self.lookups.entry(running.id).or_default();
            lookup.read(running.generation.tokens(), running.generation.prompt_length());
            lookup.chances(room)
        };
        turns.iter().zip(rooms).map(of_turn).collect()
    }

    /// For each turn, the cost of the drafter's backlog, spread over the tokens that the reply may yet have.
    fn burdens(&self, scheduler: &Scheduler, turns: &[Turn]) -> Vec<f64> {
        let of_turn = |turn: &Turn| {
            let running = &scheduler.running[turn.index];
            let (generation, drafter) = (&running.generation, self.drafting.drafter.as_ref());
            let backlog = drafter.map_or(0, |drafter| drafter.backlog(running.id, generation.cache_keys()));
            let written = generation.tokens().len() - generation.prompt_length();
            self.costs.of_backlog(backlog) / written.max(EXPECTED_TOKENS).min(1 + generation.room_for_guesses()) as f64
        };
        turns.iter().map(of_turn).collect()
    }

    /// How many guesses the drafter is to make for each turn, within its reach, and what that will cost.
    fn plan_drafts(
        &self,
        looked_up: &[Vec<f64>],
        reaches: &[usize],
        steps: &[f64],
        burdens: &[f64],
    ) -> (Vec<usize>, f64) {
        let (mut best, mut speed) = ((vec![0; reaches.len()], 0.0), choose(looked_up, steps, 0.0).speed);
        for length in 1..=reaches.iter().copied().max().unwrap_or(0) {
            let (mut chances, mut is_drafted) = (looked_up.to_vec(), Vec::new());
            for (own, &reach) in chances.iter_mut().zip(reaches) {
                let expected = self.acceptance.expected(length.min(reach));
                let is_better = gains(&expected).sum::<f64>() > gains(own).sum();
                is_drafted.push(usize::from(is_better));
                if is_better {
                    *own = expected;
                }
            }
            let cost = self.costs.of_draft(is_drafted.iter().sum(), length);
            let Choice { counts, speed: with_drafts } = choose(&chances, steps, cost);
            let counts: Vec<usize> = zip(counts, is_drafted).map(|(count, is_drafted)| count * is_drafted).collect();
            let burden: f64 = zip(&counts, burdens).filter(|(count, _)| **count > 0).map(|(_, burden)| burden).sum();
            let with_drafts = (with_drafts.recip() + burden).recip();
            if with_drafts > speed {
                (best, speed) = ((counts, cost), with_drafts);
            }
        }
        best
    }

    /// Has the drafter make so many guesses for each turn.
    fn draft(&mut self, scheduler: &mut Scheduler, turns: &[Turn], counts: &[usize]) -> Vec<(usize, Error)> {
        let Scheduler { session, running, .. } = scheduler;
        let places: Vec<usize> = (0..turns.len()).filter(|&nth| counts[nth] > 0).collect();
        let Some(drafter) = self.drafting.drafter.as_mut().filter(|_| !places.is_empty()) else { return Vec::new() };
        let ask = |&nth: &usize| {
            let (running, count) = (&running[turns[nth].index], counts[nth]);
            let generation = &running.generation;
            Ask {
                request: running.id,
                sequence: running.sequence,
                tokens: generation.tokens(),
                cache_keys: generation.cache_keys(),
                count,
                sampling: generation.draft_sampling(),
                keeps_logits: generation.keeps_draft_logits(),
            }
        };
        let (asks, mut drafts) = (Vec::from_iter(places.iter().map(ask)), vec![Draft::default(); places.len()]);
        let backlog = asks.iter().map(|ask| drafter.backlog(ask.request, ask.cache_keys)).sum();
        let start = Instant::now();
        let outcome = drafter.propose(session, &asks, &mut drafts);
        self.effort = Effort { guesses: counts.iter().copied().max().unwrap_or(0), backlog, time: start.elapsed() };
        let made = |((&turn, ask), draft): ((_, &Ask), _)| Made { turn, tokens: ask.tokens.len(), draft };
        self.drafts = places.iter().zip(&asks).zip(drafts).map(made).collect();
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
        let mut guesser = Guesser::default();
        for (drafted, backlog, draft_seconds) in [([0, 0], 0, 0.0), ([0, 0], 0, 0.0), ([1, 1], 100, 20.0)] {
            let timing = Timing { guesses: 0, step_seconds: 2.0, drafted, backlog, draft_seconds };
            guesser.costs.record(vec![RequestId(1)], &timing);
        }
        assert_eq!(guesser.costs.of_backlog(50), 5.0);
        let guesses = |backlog| {
            let burden = guesser.costs.of_backlog(backlog) / EXPECTED_TOKENS as f64;
            guesser.plan_drafts(&[Vec::new()], &[1], &[1.0, 1.1], &[burden]).0[0]
        };
        assert_eq!([0, 100, 2000].map(guesses), [1, 1, 0]);
    }
}
