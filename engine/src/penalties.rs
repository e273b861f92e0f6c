//! Penalties, biases and bans, which change the logits before a token is sampled.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsc_runtime::Adjustment;
use dsc_text::Bans;

use crate::error::Result;

/// Penalties and biases on logits. They apply in the order of the fields. The default is what the checkpoint asks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Penalties {
    /// Divides the positive logits, and multiplies the negative ones, of the tokens of the prompt and the reply.
    /// 1 turns that off. If it is not set, it comes from the checkpoint's `generation_config.json`.
    pub repetition: Option<f32>,
    /// The amount subtracted from a token's logit for each time that it is in the reply.
    pub frequency: f32,
    /// The amount subtracted from a token's logit if it is in the reply at all.
    pub presence: f32,
    /// Token ids, each with an amount to add to its logit.
    pub bias: Vec<(u32, f32)>,
}

impl Penalties {
    pub(crate) fn validate(&self, vocabulary: usize) -> Result<()> {
        let check = |name, found: f32, is_valid: bool, expected| {
            (is_valid && found.is_finite()).then_some(()).ok_or(dsc_text::Error::Setting { name, found, expected })
        };
        if let Some(repetition) = self.repetition {
            check("the repetition penalty", repetition, repetition > 0.0, "finite and above 0")?;
        }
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

/// A checkpoint's bans, with what they need to know of the model.
#[derive(Default)]
pub(crate) struct Banned {
    pub(crate) bans: Bans,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) vocabulary: usize,
}

/// The penalty state of one request: the tokens whose logits are changed, and how often each has appeared.
#[derive(Clone)]
pub(crate) struct Penalizer {
    pub(crate) repetition: f32,
    frequency: f32,
    presence: f32,
    tokens: BTreeMap<u32, Tally>,
    banned: Arc<Banned>,
    prompt_length: usize,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    is_in_prompt: bool,
    /// How often the token is in the reply.
    count: u32,
    bias: f32,
}

impl Penalizer {
    /// Starts with the tokens of `prompt`. `repetition` is the request's repetition penalty, or else the checkpoint's.
    pub(crate) fn new(penalties: &Penalties, repetition: f32, banned: Arc<Banned>, prompt: &[u32]) -> Self {
        let &Penalties { frequency, presence, ref bias, .. } = penalties;
        let mut tokens = BTreeMap::<u32, Tally>::new();
        bias.iter().for_each(|&(token, bias)| tokens.entry(token).or_default().bias += bias);
        if repetition != 1.0 {
            prompt.iter().for_each(|&token| tokens.entry(token).or_default().is_in_prompt = true);
        }
        Self { repetition, frequency, presence, tokens, banned, prompt_length: prompt.len() }
    }

    /// Takes note of one more token of the reply.
    pub(crate) fn count(&mut self, token: u32) {
        if (self.repetition, self.frequency, self.presence) != (1.0, 0.0, 0.0) {
            self.tokens.entry(token).or_default().count += 1;
        }
    }

    /// The changes to the logits that follow `so_far`, which is the prompt and the tokens that have been counted.
    pub(crate) fn adjustments(&self, so_far: &[u32]) -> Vec<Adjustment> {
        let adjustment = |(&token, &Tally { is_in_prompt, count, bias })| {
            let penalty = if count > 0 { self.frequency * count as f32 + self.presence } else { 0.0 };
            Adjustment { token, is_repeated: is_in_prompt || count > 0, offset: bias - penalty }
        };
        let Banned { bans, end_tokens, vocabulary } = &*self.banned;
        // A banned token gets the lowest logit and is not masked, so a grammar that allows no other still goes on.
        let ban = |token| Adjustment { token, is_repeated: false, offset: f32::MIN };
        let banned = bans.after(so_far, self.prompt_length, end_tokens).into_iter();
        let mut all: Vec<_> = banned.filter(|&token| (token as usize) < *vocabulary).map(ban).collect();
        all.extend(self.tokens.iter().map(adjustment));
        // The sort is stable, so a token's ban comes first and is the one that stays.
        all.sort_by_key(|adjustment| adjustment.token);
        all.dedup_by_key(|adjustment| adjustment.token);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_counts_the_prompt() {
        let penalties = Penalties { repetition: None, frequency: 0.5, presence: 0.25, bias: vec![(4, 3.0), (3, 1.0)] };
        let mut penalizer = Penalizer::new(&penalties, 2.0, Arc::default(), &[1, 1]);
        [2, 2, 3].into_iter().for_each(|token| penalizer.count(token));
        let found: Vec<_> =
            penalizer.adjustments(&[1, 1, 2, 2, 3]).iter().map(|it| (it.token, it.is_repeated, it.offset)).collect();
        assert_eq!(found, [(1, true, 0.0), (2, true, -1.25), (3, true, 0.25), (4, false, 3.0)]);
    }
}
