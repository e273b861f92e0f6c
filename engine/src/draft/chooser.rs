//! Chooses the guesses of a round: those that are expected to give the most tokens for the time.
//!
//! Times are multiples of a plain step, which is one with no guesses. A guess is described by the chance that it is
//! accepted if all before it are.

/// How much faster than a plain step a round must promise to be. Less would be lost in the error of the estimates.
const LEAST_GAIN: f64 = 1.02;

/// The time that may go to wrong guesses, beyond what even the reply with the worst guesses gains. A batch ends with
/// its slowest reply, which would otherwise pay for the gains of the others.
const MOST_WASTE: f64 = 0.02;

/// The number of guesses that each reply gets, and the speed that this promises.
#[derive(Debug, PartialEq)]
pub(super) struct Choice {
    pub(super) counts: Vec<usize>,
    /// The expected tokens for each reply, in the time of a plain step.
    pub(super) speed: f64,
}

/// The best choice among `chances`, which has an item for every reply of the step.
///
/// `steps` has the time of a step for each number of guesses, and `draft` is the time that making them takes.
pub(super) fn choose(chances: &[Vec<f64>], steps: &[f64], draft: f64) -> Choice {
    let mut guesses: Vec<(usize, f64)> = Vec::new();
    for (reply, chances) in chances.iter().enumerate() {
        guesses.extend(gains(chances).map(|gain| (reply, gain)));
    }
    // The sort is stable, so a reply's guesses stay in their order.
    guesses.sort_by(|(_, one), (_, other)| other.total_cmp(one));

    let replies = chances.len();
    let (mut counts, mut own_gains, mut gain) = (vec![0; replies], vec![0.0; replies], 0.0);
    let mut best = Choice { counts: counts.clone(), speed: 1.0 / (1.0 + draft) };
    let mut to_beat = LEAST_GAIN * best.speed;
    for ((count, &step), (reply, more)) in steps.iter().enumerate().skip(1).zip(guesses) {
        (counts[reply], own_gains[reply], gain) = (counts[reply] + 1, own_gains[reply] + more, gain + more);
        let speed = (1.0 + gain / replies as f64) / (step + draft);
        let waste = (step - 1.0) * (1.0 - gain / count as f64);
        if speed > to_beat && waste <= MOST_WASTE + own_gains.iter().copied().fold(f64::INFINITY, f64::min) {
            (best, to_beat) = (Choice { counts: counts.clone(), speed }, speed);
        }
    }
    best
}

/// The tokens that each guess is expected to add, which is the chance that it and all before it are accepted.
pub(super) fn gains(chances: &[f64]) -> impl Iterator<Item = f64> {
    chances.iter().scan(1.0, |all, chance| {
        *all *= chance;
        Some(*all)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(chances: &[f64], each_guess: f64) -> Vec<usize> {
        let steps: Vec<f64> = (0..=8 * chances.len()).map(|guesses| 1.0 + guesses as f64 * each_guess).collect();
        choose(&Vec::from_iter(chances.iter().map(|&chance| vec![chance; 8])), &steps, 0.0).counts
    }

    #[test]
    fn likelier_and_cheaper_guesses_are_more() {
        assert_eq!([0.1, 0.5, 0.99].map(|chance| counts(&[chance], 0.2)), [[0], [1], [8]]);
        assert_eq!([0.0, 0.2, 1.0].map(|each_guess| counts(&[0.8], each_guess)), [[8], [4], [0]]);
    }

    #[test]
    fn a_reply_does_not_pay_for_the_wrong_guesses_of_another() {
        assert_eq!(counts(&[0.8, 0.8], 0.1), [4, 4]);
        assert_eq!(counts(&[0.8, 0.0], 0.09), [1, 0]);
        assert_eq!(counts(&[1.0, 0.0], 0.09), [8, 0]);
    }
}
