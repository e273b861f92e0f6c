//! Picks the next token from a row of logits.
//!
//! The filters apply in transformers' order: temperature, top-k, top-p, min-p. Nothing is sorted. Each filter
//! finds its last admitted token by selection, in linear time, and the candidates stay in id order, so a seed's
//! draws do not depend on how the standard library happens to permute them.

use std::cmp::Ordering;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Error;

/// The log-probability, relative to the best token's, below which a token is not worth its `exp`: a million such tokens
/// together hold under 1e-11 of the mass.
const NEGLIGIBLE_LOG_WEIGHT: f32 = -40.0;

/// How to sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingSettings {
    /// Divides the logits. 0 is greedy, with ties going to the lower id.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the best. 0 keeps all.
    pub min_p: f32,
}

impl SamplingSettings {
    /// Greedy sampling, which always takes the best token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// Whether the temperature is 0, so that the seed plays no part.
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let Self { temperature, top_p, min_p, .. } = *self;
        let check =
            |name, found, valid: bool, expected| valid.then_some(()).ok_or(Error::Setting { name, found, expected });
        check("temperature", temperature, (0.0..f32::INFINITY).contains(&temperature), "finite and 0 or more")?;
        check("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        check("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")
    }
}

/// A seeded sampler for one sequence. It allocates only when it is made.
#[derive(Debug)]
pub struct Sampler {
    settings: SamplingSettings,
    vocab: usize,
    rng: ChaCha8Rng,
    /// The tokens still in the running, in id order.
    candidates: Vec<Candidate>,
    /// A copy of `candidates` for selection to permute.
    scratch: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    id: u32,
    logit: f32,
    /// The probability, relative to that of the best token.
    weight: f32,
}

impl Candidate {
    /// Better tokens come first, and the lower id among equals.
    fn rank(&self, other: &Self) -> Ordering {
        other.logit.partial_cmp(&self.logit).unwrap_or(Ordering::Equal).then(self.id.cmp(&other.id))
    }
}

impl Sampler {
    /// A sampler for rows of `vocab` logits. The same seed and rows give the same tokens.
    pub fn new(settings: SamplingSettings, seed: u64, vocab: usize) -> Result<Self, Error> {
        settings.validate()?;
        let buffer = || Vec::with_capacity(if settings.is_greedy() { 0 } else { vocab });
        Ok(Self { settings, vocab, rng: ChaCha8Rng::seed_from_u64(seed), candidates: buffer(), scratch: buffer() })
    }

    /// Picks a token id. A logit that is NaN or infinite is an error.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32, Error> {
        if logits.len() != self.vocab || logits.is_empty() {
            return Err(Error::LogitCount { found: logits.len(), vocab: self.vocab });
        }
        let (best_id, best_logit) = best_token(logits)?;
        if self.settings.is_greedy() {
            return Ok(best_id);
        }
        self.filter(logits, best_logit);

        let mut remaining = self.rng.random::<f64>() * mass(&self.candidates);
        let drawn = self.candidates.iter().find(|candidate| {
            remaining -= f64::from(candidate.weight);
            remaining < 0.0
        });
        // Rounding can leave a sliver of mass past the last candidate.
        Ok(drawn.map_or(best_id, |candidate| candidate.id))
    }

    /// Leaves the tokens that pass every filter in `candidates`. The best token always does.
    fn filter(&mut self, logits: &[f32], best_logit: f32) {
        let SamplingSettings { temperature, top_k, top_p, min_p } = self.settings;
        let mut floor = best_logit + NEGLIGIBLE_LOG_WEIGHT * temperature;
        self.candidates.clear();
        for (id, &logit) in (0..).zip(logits) {
            if logit >= floor {
                self.candidates.push(Candidate { id, logit, weight: 0.0 });
                // Raising the floor on the way turns most of the row away with one comparison.
                if top_k > 0 && self.candidates.len() / 4 > top_k {
                    floor = self.keep_best(top_k).logit;
                }
            }
        }
        if top_k > 0 && self.candidates.len() > top_k {
            self.keep_best(top_k);
        }
        for candidate in &mut self.candidates {
            candidate.weight = ((candidate.logit - best_logit) / temperature).exp();
        }
        if top_p < 1.0 {
            self.keep_nucleus(top_p.into());
        }
        if min_p > 0.0 {
            self.candidates.retain(|candidate| candidate.weight >= min_p);
        }
    }

    /// Keeps the `count` best candidates and returns the worst of them.
    fn keep_best(&mut self, count: usize) -> Candidate {
        self.keep_through(|all| *all.select_nth_unstable_by(count - 1, Candidate::rank).1)
    }

    fn keep_nucleus(&mut self, top_p: f64) {
        let total = mass(&self.candidates);
        // Tokens this light cannot add up to the mass that is to be dropped, so they are all part of it.
        let too_light = (1.0 - top_p) * total / self.candidates.len() as f64;
        self.candidates.retain(|candidate| f64::from(candidate.weight) >= too_light.min(1.0));

        let mut wanted = top_p * total;
        self.keep_through(|mut undecided| {
            while undecided.len() > 1 {
                let half = undecided.len() / 2;
                undecided.select_nth_unstable_by(half, Candidate::rank);
                let (better, worse) = undecided.split_at_mut(half);
                let better_mass = mass(better);
                if better_mass >= wanted {
                    undecided = better;
                } else {
                    wanted -= better_mass;
                    undecided = worse;
                }
            }
            undecided[0]
        });
    }

    /// Drops the candidates that rank after the one that `find_last` picks from a copy of them.
    fn keep_through(&mut self, find_last: impl FnOnce(&mut [Candidate]) -> Candidate) -> Candidate {
        self.scratch.clone_from(&self.candidates);
        let last = find_last(&mut self.scratch);
        self.candidates.retain(|candidate| candidate.rank(&last).is_le());
        last
    }
}

/// The first of the largest logits, with its id.
fn best_token(logits: &[f32]) -> Result<(u32, f32), Error> {
    const BLOCK: usize = 64;
    let mut best = (0, f32::MIN);
    for (start, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
        // This test has no branches, so it vectorises, and few blocks fail it.
        if block.iter().fold(true, |dull, &logit| dull & (logit <= best.1) & (logit >= f32::MIN)) {
            continue;
        }
        for (id, &value) in (start..).zip(block) {
            if !value.is_finite() {
                return Err(Error::NonFiniteLogit { id, value });
            }
            if value > best.1 {
                best = (id as u32, value);
            }
        }
    }
    Ok(best)
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: SamplingSettings = SamplingSettings { temperature: 1.0, ..SamplingSettings::GREEDY };

    /// The filters as defined: sort everything, then cut.
    fn survivors_by_sorting(logits: &[f32], settings: SamplingSettings) -> Vec<u32> {
        let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
        ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let best = logits[ids[0] as usize];
        let weight = |id: u32| f64::from(((logits[id as usize] - best) / settings.temperature).exp());
        if settings.top_k > 0 {
            ids.truncate(settings.top_k);
        }
        let wanted = f64::from(settings.top_p) * ids.iter().copied().map(weight).sum::<f64>();
        let mut before = 0.0;
        ids.retain(|&id| {
            let in_nucleus = before < wanted || settings.top_p == 1.0;
            before += weight(id);
            in_nucleus && weight(id) >= settings.min_p.into()
        });
        ids.sort_unstable();
        ids
    }

    #[test]
    fn filters_agree_with_sorting_and_never_grow_a_buffer() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..2000 {
            let vocab = rng.random_range(1..400);
            // Coarse steps make ties common.
            let logits: Vec<f32> = (0..vocab).map(|_| rng.random_range(-24..24) as f32 / 4.0).collect();
            let settings = SamplingSettings {
                temperature: rng.random_range(0.4..3.0),
                top_k: [0, 1, 7, 50, usize::MAX][rng.random_range(0..5)],
                top_p: if rng.random() { 1.0 } else { rng.random_range(0.001..1.0) },
                min_p: if rng.random() { 0.0 } else { rng.random() },
            };
            let mut sampler = Sampler::new(settings, 0, vocab).unwrap();
            let expected = survivors_by_sorting(&logits, settings);
            assert!(expected.contains(&sampler.sample(&logits).unwrap()));
            assert_eq!(sampler.candidates.iter().map(|kept| kept.id).collect::<Vec<_>>(), expected, "{settings:?}");
            assert_eq!((sampler.candidates.capacity(), sampler.scratch.capacity()), (vocab, vocab));
        }
    }

    fn draws(settings: SamplingSettings, seed: u64, logits: &[f32], count: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(settings, seed, logits.len()).unwrap();
        (0..count).map(|_| sampler.sample(logits).unwrap()).collect()
    }

    #[test]
    fn draws_follow_the_distribution_and_the_seed() {
        let shares = [0.1f32, 0.6, 0.3];
        let logits = shares.map(|share| 2.0 * share.ln());
        let settings = SamplingSettings { temperature: 2.0, ..PLAIN };
        let drawn = draws(settings, 7, &logits, 20_000);
        for (id, share) in (0..).zip(shares) {
            let seen = drawn.iter().filter(|&&drawn| drawn == id).count() as f32 / 20_000.0;
            // Four standard deviations.
            assert!((seen - share).abs() < 0.014, "token {id}: {seen}");
        }
        assert_eq!(draws(settings, 7, &logits, 50), drawn[..50]);
        assert_ne!(draws(settings, 8, &logits, 50), drawn[..50]);
    }

    #[test]
    fn greedy_ties_go_to_the_lower_id() {
        let mut logits = [-1.0; 200];
        (logits[70], logits[71], logits[199]) = (-0.0, 0.0, 0.0);
        assert_eq!(draws(SamplingSettings::GREEDY, 0, &logits, 1), [70]);
    }

    #[test]
    fn extreme_values_still_give_the_best_token() {
        for temperature in [f32::MIN_POSITIVE, 1.0, f32::MAX] {
            let settings = SamplingSettings { temperature, top_p: f32::MIN_POSITIVE, ..PLAIN };
            assert_eq!(draws(settings, 0, &[f32::MIN, f32::MAX, 0.0], 3), [1; 3]);
        }
    }

    #[test]
    fn bad_logits_and_settings_are_errors() {
        for settings in [SamplingSettings::GREEDY, PLAIN] {
            let mut sampler = Sampler::new(settings, 0, 200).unwrap();
            assert!(matches!(sampler.sample(&[0.0]), Err(Error::LogitCount { found: 1, vocab: 200 })));
            for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut logits = [0.0; 200];
                logits[130] = value;
                assert!(matches!(sampler.sample(&logits), Err(Error::NonFiniteLogit { id: 130, .. })));
            }
        }
        for (settings, message) in [
            (SamplingSettings { temperature: -1.0, ..PLAIN }, "temperature is -1"),
            (SamplingSettings { temperature: f32::NAN, ..PLAIN }, "temperature is NaN"),
            (SamplingSettings { top_p: 0.0, ..PLAIN }, "top_p is 0"),
            (SamplingSettings { min_p: 1.5, ..PLAIN }, "min_p is 1.5"),
        ] {
            assert_eq!(Sampler::new(settings, 0, 1).unwrap_err().to_string(), message);
        }
    }
}
