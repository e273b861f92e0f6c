//! The settings for sampling a token from a row of logits, and the results. Every back end gives the same row the same
//! token.
//!
//! A draw is a Gumbel-max: the admitted token whose scaled logit plus noise is largest. The noise is a pure function of
//! the seed, the position and the token id, so a draw depends neither on earlier draws nor on the rest of the batch,
//! and a last-bit change of a logit seldom changes it.

mod sampler;
#[cfg(test)]
mod tests;

use dsc_abi::{Limits, MAX_GUESSES};
use serde::{Deserialize, Serialize};

pub use self::sampler::Sampler;
use crate::error::{Error, Result};

/// The largest number of top tokens whose log-probabilities can be asked for.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// The settings for sampling one row of logits. The fields apply in their order. The default is greedy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Asks for the token's log-probability, and for those of this many of the likeliest.
    pub logprobs: Option<usize>,
    /// The token that is known to come next, in which case none is drawn.
    pub given: Option<u32>,
    /// The factor that penalises the logits of repeated tokens. See [`Adjustment::is_repeated`].
    pub repetition_penalty: f32,
    /// Changes to some of the logits, in ascending order of token.
    pub adjustments: Vec<Adjustment>,
    /// A mask with a bit for each token that may be drawn, starting at the lowest bit of the first word. With `None`,
    /// all may.
    pub allowed: Option<Vec<u32>>,
    /// Divides the logits. 0 is greedy, with ties going to the lower id.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the best. 0 keeps all.
    pub min_p: f32,
    pub seed: u64,
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub token: u32,
    /// Whether the repetition penalty applies, which divides a positive logit and multiplies a negative one.
    pub is_repeated: bool,
    /// The amount that is added to the logit after any penalty.
    pub offset: f32,
}

/// The result of sampling one row of logits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// The log-probabilities of a token and of the top tokens, as the model gave them: before penalties, grammar,
/// temperature and filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that came next.
    pub chosen: TokenLogprob,
    /// The likeliest tokens, best first, and the lower id first among equals.
    pub top: Vec<TokenLogprob>,
}

/// A token and its log-probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprob {
    /// The token's id.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
}

/// A logit that is infinite or NaN. It fails one step, and leaves the device and the other ranks able to go on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NonFinite {
    token: usize,
    value: f32,
}

/// The samples of a step's output rows.
pub(crate) type Samples = Result<Vec<Sample>, NonFinite>;

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logprobs: None,
            given: None,
            repetition_penalty: 1.0,
            adjustments: Vec::new(),
            allowed: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Whether the logits are changed before the draw.
    pub(crate) fn alters_logits(&self) -> bool {
        !self.adjustments.is_empty() || self.allowed.is_some()
    }

    /// Refuses `rows` unless there is a valid one for each of a step's `outputs`.
    pub(crate) fn check_all(rows: &[Self], outputs: usize, vocabulary: usize) -> Result<()> {
        let problem = (rows.len() != outputs).then_some("there is not one setting for each output row");
        let problem = problem.or_else(|| rows.iter().find_map(|row| row.problem(vocabulary)));
        problem.map_or(Ok(()), |problem| Err(Error::BadSampling { problem }))
    }

    fn problem(&self, vocabulary: usize) -> Option<&'static str> {
        let tokens = || self.adjustments.iter().map(|adjustment| adjustment.token);
        let allows_some = |words: &Vec<u32>| {
            let first = words.iter().zip(0..).find(|(word, _)| **word != 0);
            first.is_some_and(|(word, nth): (_, usize)| 32 * nth + (word.trailing_zeros() as usize) < vocabulary)
        };
        let rules = [
            ((0.0..f32::INFINITY).contains(&self.temperature), "the temperature is negative or not finite"),
            (self.top_p > 0.0 && self.top_p <= 1.0, "top-p is out of range"),
            ((0.0..=1.0).contains(&self.min_p), "min-p is out of range"),
            (self.logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "too many log-probabilities are asked for"),
            (tokens().is_sorted_by(|one, next| one < next), "adjustments are out of order"),
            (tokens().chain(self.given).all(|token| (token as usize) < vocabulary), "a token is out of range"),
            (self.allowed.iter().all(|words| words.len() == vocabulary.div_ceil(32)), "a mask has the wrong size"),
            (self.allowed.iter().all(allows_some), "no token is allowed"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem)
    }
}

/// The most rows of one step whose logits may be altered.
pub(crate) fn most_altered_rows(limits: Limits) -> usize {
    limits.max_outputs.min(limits.max_batch.saturating_mul(1 + MAX_GUESSES))
}

/// Refuses logits that hold an infinity or a NaN.
pub(crate) fn check_finite(logits: &[f32], vocabulary: usize) -> Result<(), NonFinite> {
    // With no early exit, this scan is vectorised.
    if logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return Ok(());
    }
    let first = logits.iter().position(|logit| !logit.is_finite()).expect("the scan found one");
    Err(NonFinite { token: first % vocabulary, value: logits[first] })
}

impl From<NonFinite> for Error {
    fn from(NonFinite { token, value }: NonFinite) -> Self {
        Self::NonFiniteLogits { token, value }
    }
}
