//! How well a model predicts a text, and how far its predictions are from a reference's.

use dsc::{Engine, Request, Result, Sinks};
use serde::Serialize;

use super::Outcome;

/// The perplexity over the tokens that have been read so far.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Score {
    pub(super) perplexity: f64,
    /// How many tokens were predicted.
    pub(super) tokens: usize,
    #[serde(flatten)]
    pub(super) against: Option<Comparison>,
}

/// How a model differs from its reference.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Comparison {
    pub(super) exact_perplexity: f64,
    /// The mean KL divergence from the reference's distribution, in nats.
    pub(super) mean_kl: f64,
    /// The share of positions at which both favour the same token.
    pub(super) top1_agreement: f64,
}

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[error("the text has no token to predict")]
#[diagnostic(help("give a text, and a window, of at least two tokens"))]
struct NothingToPredict;

/// Scores `text` in windows of up to `window` tokens, each read from an empty KV cache.
///
/// A window opens with what the tokenizer puts before any text. Its first token is not predicted, and all others are.
/// `progress` is told the score and the share of the text after each window.
pub(super) fn score(
    engine: &mut Engine,
    mut reference: Option<&mut Engine>,
    text: &str,
    window: usize,
    progress: &mut dyn FnMut(&Score, f64),
) -> Outcome<Score> {
    if text.is_empty() {
        return Err(NothingToPredict.into());
    }
    let (whole, plain) = (engine.tokenizer()?.encode_raw(text)?, engine.tokenizer()?.encode(text)?);
    let (opening, body) = whole.split_at(whole.len().saturating_sub(plain.len()));
    let vocabulary = engine.vocabulary();
    let (mut sums, parts) = (Sums::default(), body.chunks(window.saturating_sub(opening.len()).max(1)));
    for (done, part) in parts.clone().enumerate() {
        let prompt = [opening, part].concat();
        let mut expected = Vec::new();
        if let Some(reference) = &mut reference {
            read(reference, &prompt, |logits| expected.extend(logits))?;
        }
        let (mut next, mut expected) = (prompt[1..].iter(), expected.chunks(vocabulary));
        read(engine, &prompt, |logits| {
            logits
                .chunks(vocabulary)
                .zip(&mut next)
                .for_each(|(row, &token)| sums.add(row, expected.next(), token as usize));
        })?;
        if sums.tokens > 0 {
            progress(&sums.score(reference.is_some()), (done + 1) as f64 / parts.len() as f64);
        }
    }
    if sums.tokens == 0 { Err(NothingToPredict.into()) } else { Ok(sums.score(reference.is_some())) }
}

fn read(engine: &mut Engine, prompt: &[u32], mut sink: impl FnMut(&[f32])) -> Result<()> {
    let mut logits = |rows: &[f32]| {
        sink(rows);
        Ok(())
    };
    let request = Request { max_tokens: Some(0), ..Request::default() };
    engine.generate_observed(prompt, &request, Sinks { logits: Some(&mut logits), layers: None }).map(drop)
}

#[derive(Default)]
struct Sums {
    tokens: usize,
    loss: f64,
    exact_loss: f64,
    divergence: f64,
    agreements: usize,
}

impl Sums {
    fn add(&mut self, logits: &[f32], exact: Option<&[f32]>, token: usize) {
        let (best, total) = summarize(logits);
        self.tokens += 1;
        self.loss += total - f64::from(logits[token]);
        let Some(exact) = exact else { return };
        let (exact_best, exact_total) = summarize(exact);
        self.exact_loss += exact_total - f64::from(exact[token]);
        self.agreements += usize::from(best == exact_best);
        for (&logit, &exact) in logits.iter().zip(exact) {
            let (log_p, log_q) = (f64::from(exact) - exact_total, f64::from(logit) - total);
            self.divergence += log_p.exp() * (log_p - log_q);
        }
    }

    fn score(&self, has_reference: bool) -> Score {
        let count = self.tokens as f64;
        let against = has_reference.then(|| Comparison {
            exact_perplexity: (self.exact_loss / count).exp(),
            mean_kl: self.divergence / count,
            top1_agreement: self.agreements as f64 / count,
        });
        Score { perplexity: (self.loss / count).exp(), tokens: self.tokens, against }
    }
}

/// The argmax of `logits`, with ties going to the lower id, and their log-sum-exp.
fn summarize(logits: &[f32]) -> (usize, f64) {
    let best = (1..logits.len()).fold(0, |best, token| if logits[token] > logits[best] { token } else { best });
    let sum: f64 = logits.iter().map(|&logit| f64::from((logit - logits[best]).exp())).sum();
    (best, f64::from(logits[best]) + sum.ln())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_those_of_their_definitions() {
        let logits = |odds: [f32; 2]| odds.map(|odds| odds.ln() + 50.0);
        let mut sums = Sums::default();
        sums.add(&logits([1.0, 3.0]), Some(&logits([1.0, 1.0])), 0);
        sums.add(&logits([3.0, 1.0]), Some(&logits([3.0, 1.0])), 0);
        let Score { perplexity, tokens: 2, against: Some(against) } = sums.score(true) else { panic!("it has both") };
        let found = [perplexity, against.exact_perplexity, against.mean_kl, against.top1_agreement];
        let expected = [(16f64 / 3.0).sqrt(), (8f64 / 3.0).sqrt(), (4f64 / 3.0).ln() / 4.0, 0.5];
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4), "{found:?}");
    }
}
