//! Settings for sampling tokens on a GPU.

use crate::error::{Error, Result};

/// How a GPU samples tokens. The filters apply in the order temperature, top-k, top-p, min-p.
///
/// A draw depends only on these settings, the row of logits and its position in its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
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

impl Sampling {
    /// Greedy sampling, which always takes the best token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    pub(crate) const WORDS: usize = 6;

    /// Checks the settings, and lays them out as the support module's `Settings`.
    pub(super) fn encode(&self, vocabulary: usize) -> Result<[i32; Self::WORDS]> {
        let Self { temperature, top_k, top_p, min_p, seed } = *self;
        let check = |name, found: f32, is_valid: bool, expected| {
            is_valid.then_some(found.to_bits()).ok_or(Error::BadSampling { name, found, expected })
        };
        let words = [
            seed as u32,
            (seed >> 32) as u32,
            check("temperature", temperature, (0.0..f32::INFINITY).contains(&temperature), "finite and 0 or more")?,
            if top_k < vocabulary { top_k as u32 } else { 0 },
            check("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?,
            check("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?,
        ];
        Ok(words.map(u32::cast_signed))
    }
}
