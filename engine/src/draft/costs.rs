//! Measures what drafting and verifying guesses cost, while replies are generated.
//!
//! A plain step is one with no guesses. Costs are multiples of a plain step of the same requests, so they outlast a
//! growing context and a change of requests. A busy machine only ever adds time, and may add any amount, so this takes
//! minima and medians and never a mean.

use std::collections::VecDeque;

use crate::event::RequestId;

/// How many plain steps are timed. The quickest is the unit of cost, since the first after a prompt is often slow.
const PLAIN_STEPS: std::ops::RangeInclusive<usize> = 2..=3;
/// The number of rounds for which the time of a plain step stays valid.
const PLAIN_LIFETIME: u64 = 64;
/// The rounds for which guessing may go on with no plain step to be measured against.
const MOST_BLIND_ROUNDS: u64 = 32;

const MOST_MEASUREMENTS: usize = 64;
/// The rounds in which a measurement loses half of its weight. In the end the expectation prevails, and what seemed too
/// costly is tried again.
const HALF_LIFE: f64 = 256.0;
/// The weight of the expectation. It is more than that of one measurement, which may have met cold caches.
const EXPECTATION_WEIGHT: f64 = 1.1;

/// What a drafter's step is expected to cost at first. It is low, so that the drafter gets tried.
const EXPECTED_DRAFT_STEP: f64 = 0.1;

/// The shortest backlog that is timed. A backlog is the tokens that a drafter must read before it can guess, and from
/// this length on it takes most of a draft's time.
const LEAST_BACKLOG: usize = 64;

/// The times of one round in which every request decoded.
#[derive(Default)]
pub(super) struct Timing {
    /// The guesses that the step verified, in all.
    pub(super) guesses: usize,
    pub(super) step_seconds: f64,
    /// The number of replies that the drafter ran for, and the most guesses that it made for one.
    pub(super) drafted: [usize; 2],
    /// The tokens that the drafter had to read first, in all.
    pub(super) backlog: usize,
    pub(super) draft_seconds: f64,
}

/// The measured costs of an engine's recent rounds.
#[derive(Default)]
pub(super) struct Costs {
    round: u64,
    /// The requests of the latest round.
    requests: Vec<RequestId>,
    /// The latest plain steps of those requests, each with its round.
    plain: VecDeque<(u64, f64)>,
    /// The latest round that had plain steps to be measured against.
    last_measured: Option<u64>,
    /// The cost of a guess, relative to a sequence's share of a plain step.
    guesses: Measurements,
    /// The cost of a drafter's step.
    drafts: Measurements,
    /// The least time that the drafter has taken for each token of a backlog.
    backlog_seconds: Option<f64>,
    /// The time of a plain step, when that was last known.
    plain_seconds: Option<f64>,
}

/// Recent costs for each unit of some work, the oldest first.
#[derive(Default)]
struct Measurements(VecDeque<Measurement>);

#[derive(Clone, Copy)]
struct Measurement {
    round: u64,
    /// The number of sequences, and the number of units.
    size: [usize; 2],
    cost: f64,
}

impl Costs {
    /// Whether the next round has to do without guesses, so that later ones can be measured against it.
    pub(super) fn needs_plain_step(&self) -> bool {
        self.last_measured.is_none_or(|last| self.round - last > MOST_BLIND_ROUNDS)
    }

    /// The cost of a step of so many `sequences`, for each number of guesses from none to `most`.
    pub(super) fn of_steps(&self, sequences: usize, most: usize) -> Vec<f64> {
        // A lone sequence leaves the arithmetic idle, whereas in a large batch a guess costs as much as any row.
        let (count, measured) = (sequences as f64, self.guesses.by_cost(self.round));
        let expected = 1.0 - 0.8 / count.sqrt();
        (0..=most)
            .map(|guesses| 1.0 + guesses as f64 / count * median(&measured, [sequences, guesses], expected))
            .collect()
    }

    /// The cost of drafting so many `guesses` for each of so many `sequences`.
    pub(super) fn of_draft(&self, sequences: usize, guesses: usize) -> f64 {
        guesses as f64 * median(&self.drafts.by_cost(self.round), [sequences, guesses], EXPECTED_DRAFT_STEP)
    }

    /// The cost of having the drafter read so many `tokens`. It is 0 at first, so that it gets measured.
    pub(super) fn of_backlog(&self, tokens: usize) -> f64 {
        self.backlog_seconds.zip(self.plain_seconds).map_or(0.0, |(each, plain)| tokens as f64 * each / plain)
    }

    pub(super) fn record(&mut self, requests: Vec<RequestId>, timing: &Timing) {
        let &Timing { guesses, step_seconds, drafted, backlog, draft_seconds } = timing;
        if backlog >= LEAST_BACKLOG {
            let each = draft_seconds / backlog as f64;
            self.backlog_seconds = Some(self.backlog_seconds.map_or(each, |least| least.min(each)));
        }
        let (round, sequences) = (self.round + 1, requests.len());
        self.plain.retain(|&(then, _)| requests == self.requests && round - then <= PLAIN_LIFETIME);
        (self.round, self.requests) = (round, requests);
        if guesses == 0 {
            self.plain.push_back((round, step_seconds));
            self.plain.drain(..self.plain.len().saturating_sub(*PLAIN_STEPS.end()));
        }
        let plain = self.plain.iter().map(|&(_, seconds)| seconds).fold(f64::INFINITY, f64::min);
        if !PLAIN_STEPS.contains(&self.plain.len()) {
            return;
        }
        (self.last_measured, self.plain_seconds) = (Some(round), Some(plain));
        if guesses > 0 {
            let cost = (step_seconds / plain - 1.0).max(0.0) * sequences as f64 / guesses as f64;
            self.guesses.add(Measurement { round, size: [sequences, guesses], cost });
        }
        if let ([_, steps @ (1..)], ..LEAST_BACKLOG) = (drafted, backlog) {
            self.drafts.add(Measurement { round, size: drafted, cost: draft_seconds / plain / steps as f64 });
        }
    }
}

impl Measurements {
    fn add(&mut self, measurement: Measurement) {
        self.0.push_back(measurement);
        self.0.drain(..self.0.len().saturating_sub(MOST_MEASUREMENTS));
    }

    /// The measurements in order of cost, each with the weight that its age leaves it.
    fn by_cost(&self, round: u64) -> Vec<(Measurement, f64)> {
        let weight = |measurement: &Measurement| (-((round - measurement.round) as f64) / HALF_LIFE).exp2();
        let mut all: Vec<_> = self.0.iter().map(|measurement| (*measurement, weight(measurement))).collect();
        all.sort_by(|(one, _), (other, _)| one.cost.total_cmp(&other.cost));
        all
    }
}

/// The weighted median of the `expected` cost and the `measured` ones. A measurement weighs less the further its size
/// is from `size`.
fn median(measured: &[(Measurement, f64)], size: [usize; 2], expected: f64) -> f64 {
    let weighed = |&(Measurement { size: own, cost, .. }, weight): &(Measurement, f64)| {
        let nearness: f64 = own.into_iter().zip(size).map(|(a, b)| a.min(b) as f64 / a.max(b) as f64).product();
        (cost, weight * nearness * nearness)
    };
    let (lower, higher) = measured.split_at(measured.partition_point(|(measurement, _)| measurement.cost < expected));
    let mut all = lower.iter().map(weighed).chain([(expected, EXPECTATION_WEIGHT)]).chain(higher.iter().map(weighed));
    let mut left = all.clone().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    let middle = all.find(|(_, weight)| {
        left -= weight;
        left <= 0.0
    });
    middle.map_or(expected, |(cost, _)| cost)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(costs: &mut Costs, request: u64, steps: &[(usize, f64)]) {
        for &(guesses, step_seconds) in steps {
            costs.record(vec![RequestId(request)], &Timing { guesses, step_seconds, ..Timing::default() });
        }
    }

    #[test]
    fn costs_follow_the_measurements_and_ignore_a_slow_one() {
        let costs = &mut Costs::default();
        record(costs, 1, &[(0, 9.0)]);
        assert!(costs.needs_plain_step());
        record(costs, 1, &[(0, 2.0), (4, 90.0), (4, 6.0), (4, 6.0), (4, 6.0), (1, 2.0), (1, 2.0), (1, 2.0)]);
        assert!(!costs.needs_plain_step());
        let found = costs.of_steps(1, 4);
        assert_eq!([found[0], found[1], found[4]], [1.0, 1.0, 3.0]);

        // A request with a longer context is not measured against the plain steps of another.
        record(costs, 2, &[(4, 60.0); 33]);
        assert_eq!((costs.of_steps(1, 4)[4], costs.needs_plain_step()), (3.0, true));
        record(costs, 2, &[(0, 20.0); 1000]);
        assert_eq!(costs.of_steps(1, 4), Costs::default().of_steps(1, 4));
    }
}
