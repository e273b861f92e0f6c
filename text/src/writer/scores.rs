//! Changes to logits before a token is sampled, and the probabilities that the model itself gave.

use std::collections::{HashMap, HashSet};

/// Penalties and biases on logits. They apply in the order of the fields. The default changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Penalties {
    /// Divides the positive logits, and multiplies the negative ones, of the tokens of the prompt and the reply.
    pub repetition: f32,
    /// The amount subtracted from a token's logit for each time that it is in the reply.
    pub frequency: f32,
    /// The amount subtracted from a token's logit if it is in the reply at all.
    pub presence: f32,
    /// Token ids, each with an amount to add to its logit.
    pub bias: Vec<(u32, f32)>,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, frequency: 0.0, presence: 0.0, bias: Vec::new() }
    }
}

pub(super) struct Adjuster {
    penalties: Penalties,
    /// The tokens of the prompt and the reply, if there is a repetition penalty.
    seen: HashSet<u32>,
    counts: HashMap<u32, u32>,
}

impl Adjuster {
    pub(super) fn new(penalties: Penalties, prompt: &[u32]) -> Self {
        let seen = if penalties.repetition == 1.0 { HashSet::new() } else { prompt.iter().copied().collect() };
        Self { penalties, seen, counts: HashMap::new() }
    }

    pub(super) fn is_neutral(&self) -> bool {
        self.penalties == Penalties::default()
    }

    pub(super) fn count(&mut self, token: u32) {
        if !self.is_neutral() {
            self.seen.insert(token);
            *self.counts.entry(token).or_default() += 1;
        }
    }

    pub(super) fn apply(&self, logits: &mut [f32]) {
        let Penalties { repetition, frequency, presence, ref bias } = self.penalties;
        let mut change = |token: u32, how: &dyn Fn(f32) -> f32| {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = how(*logit);
            }
        };
        for &token in &self.seen {
            change(token, &|logit| if logit > 0.0 { logit / repetition } else { logit * repetition });
        }
        for (&token, &count) in &self.counts {
            change(token, &|logit| logit - frequency * count as f32 - presence);
        }
        for &(token, bias) in bias {
            change(token, &|logit| logit + bias);
        }
    }
}

/// The log-probabilities of a sampled token and its rivals, as the model gave them: before temperature, filters,
/// penalties and grammar.
#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub chosen: TokenScore,
    /// The likeliest tokens, best first, and the lower id first among equals.
    pub top: Vec<TokenScore>,
    pub is_reasoning: bool,
}

/// A token, and the natural logarithm of its probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenScore {
    pub id: u32,
    pub logprob: f32,
}

impl Scored {
    pub(super) fn new(logits: &[f32], token: u32, count: usize, is_reasoning: bool) -> Self {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let log_mass = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
        let score = |id: u32| TokenScore { id, logprob: logits[id as usize] - best - log_mass };
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
        for (id, &logit) in (0..).zip(logits) {
            if top.len() < count || top.last().is_some_and(|&(_, worst)| logit > worst) {
                top.insert(top.partition_point(|&(_, better)| better >= logit), (id, logit));
                top.truncate(count);
            }
        }
        Self { chosen: score(token), top: top.into_iter().map(|(id, _)| score(id)).collect(), is_reasoning }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_counts_the_prompt() {
        let penalties = Penalties { repetition: 2.0, frequency: 0.5, presence: 0.25, bias: vec![(4, 3.0), (9, 1.0)] };
        let mut adjuster = Adjuster::new(penalties, &[0, 1, 1]);
        [2, 2, 3].into_iter().for_each(|token| adjuster.count(token));
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0, 4.0];
        adjuster.apply(&mut logits);
        assert_eq!(logits, [2.0, -8.0, 0.75, 1.25, 7.0, 4.0]);
    }

    #[test]
    fn scores_are_logarithms_of_shares() {
        let shares = [0.1f32, 0.3, 0.05, 0.3, 0.25];
        let scored = Scored::new(&shares.map(|share| share.ln() + 90.0), 2, 3, false);
        assert_eq!(scored.top.iter().map(|score| score.id).collect::<Vec<_>>(), [1, 3, 4]);
        for TokenScore { id, logprob } in scored.top.into_iter().chain([scored.chosen]) {
            // Logits near 90 are rounded by up to 4e-6.
            assert!((logprob - shares[id as usize].ln()).abs() < 2e-5);
        }
        assert_eq!(Scored::new(&shares, 0, 0, false).top, []);
    }
}
