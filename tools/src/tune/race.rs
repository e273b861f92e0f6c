//! Times two builds of one model in turn, so that whatever drifts on the machine meets both alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsc_abi::executable::Executable;
use dsc_driver::Result;
use dsc_passes::{Invocation, Planned};

use super::runner::{Clock, PlanRunner};
use crate::figures::{Figures, Step};
use crate::machine::Roofline;
use crate::measure::{Phase, median};

/// The number of rounds in one race.
pub(crate) const ROUNDS: usize = 6;

/// The number of decode steps in one round.
pub(super) const DECODE_STEPS: usize = 16;

/// The least relative gain that counts. A smaller one is not worth a stored choice.
const LEAST_GAIN: f64 = 0.01;

/// How many standard errors a gain must exceed. Chance alone puts the mean of six rounds this low in about one race of
/// seventy.
const STANDARD_ERRORS: f64 = 3.0;

/// The plans and the code that a model compiles to under one tuning.
pub(super) struct Compilation {
    pub(super) planned: Planned,
    pub(super) executable: Arc<Executable>,
}

/// A compiled model, ready to run.
pub(super) struct Build {
    pub(super) compilation: Compilation,
    pub(super) runner: PlanRunner,
}

/// The times of one round.
#[derive(Default)]
pub(super) struct RoundTimes {
    pub(super) seconds_per_token: f64,
    /// The time spent in the steps, and in each block and each kernel if calls were timed, by key.
    pub(super) seconds: BTreeMap<Arc<str>, f64>,
}

impl Compilation {
    /// The calls of a plan, each with the name of its kernel.
    pub(super) fn calls(&self, plan: usize) -> impl Iterator<Item = (&str, &Invocation)> {
        self.planned.plans[plan]
            .launches
            .iter()
            .flatten()
            .map(|call| (&*self.planned.kernels[call.kernel.0].name, call))
    }

    /// The name of the kernel or the block that has this `key` in a plan, or else a word for the whole step.
    pub(super) fn name_of(&self, plan: usize, key: &str) -> String {
        let named = |(name, call): (&str, &Invocation)| match &call.keys {
            keys if *keys.kernel == *key => Some(name.to_owned()),
            keys => (*keys.block == *key).then(|| self.planned.kernels[call.kernel.0].block.clone()),
        };
        self.calls(plan).find_map(named).unwrap_or_else(|| "step".to_owned())
    }

    /// The least times that `roofline` allows for this many `rounds` of a `step`.
    pub(super) fn roofs(&self, plan: usize, (step, rounds): &(Step, usize), roofline: &Roofline) -> RoundTimes {
        let (mut lap, whole) = (RoundTimes::default(), self.planned.plans[plan].key());
        for (_, call) in self.calls(plan) {
            let seconds = roofline.least_seconds(&Figures::of_call(&self.planned, call, step, 1));
            [&whole, &call.keys.block, &call.keys.kernel]
                .into_iter()
                .for_each(|key| lap.add(key, seconds * *rounds as f64));
        }
        lap
    }

    /// The keys of a plan, and of its blocks and kernels.
    pub(super) fn keys(&self, plan: usize) -> impl Iterator<Item = Arc<str>> {
        let of_calls = self.calls(plan).flat_map(|(_, call)| [call.keys.block.clone(), call.keys.kernel.clone()]);
        of_calls.chain([self.planned.plans[plan].key()])
    }
}

impl RoundTimes {
    /// The time of `key` beyond its `roof`. Measured limits drift, so this is never less than a small share of its
    /// time.
    pub(super) fn excess(&self, key: &str, roof: &Self) -> f64 {
        const LEAST_EXCESS: f64 = 0.05;
        (self.seconds[key] - roof.seconds.get(key).unwrap_or(&0.0)).max(LEAST_EXCESS * self.seconds[key])
    }

    pub(super) fn add(&mut self, key: &Arc<str>, seconds: f64) {
        *self.seconds.entry(key.clone()).or_default() += seconds;
    }
}

impl Build {
    pub(super) fn lap(&mut self, phase: Phase, plan: usize, tokens: usize, clock: Clock) -> Result<RoundTimes> {
        let (timing, step) = (self.runner.time(phase, tokens, clock)?, self.compilation.planned.plans[plan].key());
        let mut lap = RoundTimes { seconds_per_token: timing.tokens_per_s.recip(), ..RoundTimes::default() };
        match clock {
            Clock::Steps => lap.add(&step, timing.seconds),
            Clock::Calls => {
                for ((_, call), &seconds) in self.compilation.calls(plan).zip(&timing.calls[plan]) {
                    [&step, &call.keys.block, &call.keys.kernel].into_iter().for_each(|key| lap.add(key, seconds));
                }
            }
        }
        Ok(lap)
    }
}

/// A pair of times from each round of a race: that of the best build so far, and that of the challenger.
pub(crate) struct Pairs(pub(crate) Vec<[f64; 2]>);

impl Pairs {
    pub(crate) fn medians(&self) -> [f64; 2] {
        [0, 1].map(|side| median(self.0.iter().map(|pair| pair[side]).collect()).unwrap_or(f64::NAN))
    }

    /// Whether `side` is faster beyond the noise.
    ///
    /// One round in which the system took a thread away can hide any gain, so the most extreme round on each side is
    /// trimmed. The standard error is then that of Tukey and McLaughlin, from the winsorised variance.
    pub(crate) fn is_won_by(&self, side: usize) -> bool {
        let mut logs: Vec<f64> = self.0.iter().map(|pair| (pair[side] / pair[1 - side]).ln()).collect();
        logs.sort_by(f64::total_cmp);
        let [_, kept @ .., _] = &logs[..] else { return false };
        let (Some(&least), Some(&most)) = (kept.first(), kept.last()) else { return false };
        let (count, mean) = (logs.len() as f64, kept.iter().sum::<f64>() / kept.len() as f64);
        let winsorised = || logs.iter().map(|log| log.max(least).min(most));
        let centre = winsorised().sum::<f64>() / count;
        let variance = winsorised().map(|log| (log - centre).powi(2)).sum::<f64>() / (count - 1.0);
        let error = (variance * count).sqrt() / kept.len() as f64;
        mean < -LEAST_GAIN && mean + STANDARD_ERRORS * error < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_steady_and_real_gain_wins() {
        let winners = |ratios: [f64; ROUNDS]| {
            // The machine drifts by far more than any gain.
            let pairs = Pairs(
                ratios
                    .iter()
                    .zip(1..)
                    .map(|(ratio, drift)| [1.0, *ratio].map(|time| time * f64::from(drift)))
                    .collect(),
            );
            [0, 1].map(|side| pairs.is_won_by(side))
        };
        assert_eq!(winners([0.95, 0.96, 0.94, 0.97, 0.95, 0.96]), [false, true]);
        assert_eq!(winners([1.05, 1.06, 1.04, 1.07, 1.05, 1.06]), [true, false]);
        assert_eq!(winners([0.5, 0.52, 2.4, 0.49, 0.51, 0.5]), [false, true]);
        assert_eq!(winners([0.7, 1.1, 0.8, 1.2, 0.75, 0.9]), [false, false]);
        assert_eq!(winners([0.995; ROUNDS]), [false, false]);
        assert_eq!(winners([f64::NAN; ROUNDS]), [false, false]);
    }
}
