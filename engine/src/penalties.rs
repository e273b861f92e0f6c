//! Changes to logits before a token is drawn.

use std::collections::BTreeMap;

use dsc_runtime::Adjustment;

use crate::error::Result;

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

impl Penalties {
    pub(crate) fn validate(&self, vocabulary: usize) -> Result<()> {
        let check = |name, found: f32, is_valid: bool, expected| {
            (is_valid && found.is_finite()).then_some(()).ok_or(dsc_text::Error::Setting { name, found, expected })
        };
        check("the repetition penalty", self.repetition, self.repetition > 0.0, "finite and above 0")?;
        check("the frequency penalty", self.frequency, true, "finite")?;
        check("the presence penalty", self.presence, true, "finite")?;
        for &(token, bias) in &self.bias {
            check("a token's bias", bias, true, "finite")?;
            if token as usize >= vocabulary {
                return Err(dsc_runtime::Error::UnknownToken { token, vocabulary }.into());
            }
        }
        Ok(())
    }
}

/// The tokens of one request whose logits its penalties change.
#[derive(Clone)]
pub(crate) struct Penalizer {
    pub(crate) repetition: f32,
    frequency: f32,
    presence: f32,
    tokens: BTreeMap<u32, Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    is_in_prompt: bool,
    /// How often the token is in the reply.
    count: u32,
    bias: f32,
}

impl Penalizer {
    pub(crate) fn new(&Penalties { repetition, frequency, presence, ref bias }: &Penalties, prompt: &[u32]) -> Self {
        let mut tokens = BTreeMap::<u32, Tally>::new();
        bias.iter().for_each(|&(token, bias)| tokens.entry(token).or_default().bias += bias);
        if repetition != 1.0 {
            prompt.iter().for_each(|&token| tokens.entry(token).or_default().is_in_prompt = true);
        }
        Self { repetition, frequency, presence, tokens }
    }

    /// Takes note of one more token of the reply.
    pub(crate) fn count(&mut self, token: u32) {
        if (self.repetition, self.frequency, self.presence) != (1.0, 0.0, 0.0) {
            self.tokens.entry(token).or_default().count += 1;
        }
    }

    pub(crate) fn adjustments(&self) -> Vec<Adjustment> {
        let adjustment = |(&token, &Tally { is_in_prompt, count, bias })| {
            let penalty = if count > 0 { self.frequency * count as f32 + self.presence } else { 0.0 };
            Adjustment { token, is_repeated: is_in_prompt || count > 0, offset: bias - penalty }
        };
        self.tokens.iter().map(adjustment).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_counts_the_prompt() {
        let penalties = Penalties { repetition: 2.0, frequency: 0.5, presence: 0.25, bias: vec![(4, 3.0), (3, 1.0)] };
        let mut penalizer = Penalizer::new(&penalties, &[1, 1]);
        [2, 2, 3].into_iter().for_each(|token| penalizer.count(token));
        let found: Vec<_> = penalizer.adjustments().iter().map(|it| (it.token, it.is_repeated, it.offset)).collect();
        assert_eq!(found, [(1, true, 0.0), (2, true, -1.25), (3, true, 0.25), (4, false, 3.0)]);
    }
}
