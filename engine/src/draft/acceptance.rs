//! Estimates acceptance rates: how often recent guesses have proved right.

use dsc_abi::MAX_GUESSES;

use crate::drafter::Draft;

/// The weight of a prior expectation, as a number of trials.
const PRIOR_TRIALS: f64 = 3.0;
/// The most trials that are remembered. Beyond that, the older ones are scaled down.
const MOST_TRIALS: f64 = 32.0;
/// The share of a drafter's trials that is kept from one round to the next, so that one which is out of favour is tried
/// again after a hundred rounds or so.
const KEPT_EACH_ROUND: f64 = 0.995;
/// The prior acceptance rate of a drafter's first guess. Published figures for MTP and DSpark are 0.8 to 0.9.
const FIRST_GUESS: f64 = 0.75;
/// The prior acceptance rate of each further guess, relative to the one before.
const FURTHER_GUESS: f64 = 0.9;

/// The recent outcomes of one kind of guess.
#[derive(Clone, Copy, Default)]
pub(super) struct Rate {
    hits: f64,
    trials: f64,
}

impl Rate {
    /// Counts an outcome, with the weight of so many `trials`.
    pub(super) fn add(&mut self, is_hit: bool, trials: f64) {
        (self.hits, self.trials) = (self.hits + f64::from(is_hit), self.trials + trials);
        self.scale((MOST_TRIALS / self.trials).min(1.0));
    }

    /// The estimated hits per trial. With no trials yet, it is `expected`.
    pub(super) fn get(self, expected: f64) -> f64 {
        (self.hits + PRIOR_TRIALS * expected) / (self.trials + PRIOR_TRIALS)
    }

    fn scale(&mut self, factor: f64) {
        (self.hits, self.trials) = (self.hits * factor, self.trials * factor);
    }
}

/// A drafter's acceptance rates, over all requests.
#[derive(Default)]
pub(super) struct Acceptance {
    /// The acceptance rate at each position of a draft, given that all earlier guesses were accepted.
    places: [Rate; MAX_GUESSES],
    /// The ratio of accepted guesses to the number that the drafter's confidence promised.
    calibration: Rate,
}

impl Acceptance {
    /// The chance that each of `count` future guesses is accepted if all before it are.
    pub(super) fn expected(&self, count: usize) -> Vec<f64> {
        let next = |expected: &mut f64, place: &Rate| {
            let chance = place.get(*expected);
            *expected = chance * FURTHER_GUESS;
            Some(chance)
        };
        self.places.iter().take(count).scan(FIRST_GUESS, next).collect()
    }

    /// The chance that each guess of `draft` is accepted if all before it are, by the drafter's confidence if given.
    pub(super) fn chances(&self, draft: &Draft) -> Vec<f64> {
        match &draft.confidences[..] {
            [] => self.expected(draft.guesses.len()),
            own => own.iter().map(|confidence| (confidence * self.calibration.get(1.0)).min(1.0)).collect(),
        }
    }

    /// Compares `draft` with the tokens that were `drawn` after it. That also judges the first guess that was not
    /// verified.
    pub(super) fn judge(&mut self, draft: &Draft, drawn: &[u32]) {
        // A drafter that had no guess at all has missed.
        for (place, token) in drawn.iter().enumerate().take(draft.guesses.len().clamp(1, MAX_GUESSES)) {
            let is_hit = draft.guesses.get(place) == Some(token);
            self.places[place].add(is_hit, 1.0);
            draft.confidences.get(place).into_iter().for_each(|&promised| self.calibration.add(is_hit, promised));
        }
    }

    pub(super) fn end_round(&mut self) {
        self.places.iter_mut().for_each(|place| place.scale(KEPT_EACH_ROUND));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drafter_that_misses_loses_favour_and_regains_it_with_time() {
        let (mut acceptance, draft) = (Acceptance::default(), Draft { guesses: vec![1, 2], ..Draft::default() });
        (0..20).for_each(|_| acceptance.judge(&draft, &[1, 3]));
        assert!(matches!(acceptance.expected(2)[..], [0.9..1.0, 0.0..0.2]));
        (0..1000).for_each(|_| acceptance.end_round());
        assert!(acceptance.expected(2)[1] > 0.6);
    }

    #[test]
    fn overconfidence_is_discounted() {
        let mut acceptance = Acceptance::default();
        let draft = Draft { guesses: vec![1], confidences: vec![0.9], ..Draft::default() };
        assert_eq!(acceptance.chances(&draft), [0.9]);
        (0..100).for_each(|round| acceptance.judge(&draft, &[round % 2]));
        assert!((0.45..0.6).contains(&acceptance.chances(&draft)[0]));
    }
}
