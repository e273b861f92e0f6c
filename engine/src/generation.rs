//! One request's tokens so far, and how its next rows of logits are to be sampled.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use dsc_runtime::{Sample, Sampling};
use dsc_text::Phase;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::images::PromptImage;
use crate::output::OutputProcessor;
use crate::penalties::Penalizer;

/// A request that has been checked, and is ready for an [`Engine`](crate::Engine).
pub struct Generation {
    /// The prompt, and then the reply so far.
    tokens: Vec<u32>,
    /// The keys by which the prefix cache knows `tokens`. They are the ids, with a hash of each image mixed into its
    /// span, and with `salt` mixed into the first eight.
    cache_keys: Vec<u32>,
    salt: [u32; 8],
    prompt_length: usize,
    images: Arc<[PromptImage]>,
    /// The first position whose logits are still needed.
    next_output: usize,
    prompt_logprobs: Option<usize>,
    /// The sampling settings that all tokens of the reply share.
    sampling: Sampling,
    penalizer: Penalizer,
    output: OutputProcessor,
    is_observed: bool,
    keeps_draft_logits: bool,
    has_ended: bool,
}

impl Generation {
    pub(crate) fn new(
        tokens: Vec<u32>,
        prompt_logprobs: Option<usize>,
        sampling: Sampling,
        penalizer: Penalizer,
        output: OutputProcessor,
    ) -> Self {
        let prompt_length = tokens.len();
        let next_output = if prompt_logprobs.is_some() { 0 } else { prompt_length - 1 };
        let (is_observed, has_ended) = (false, false);
        Self {
            cache_keys: tokens.clone(),
            salt: [0; 8],
            tokens,
            prompt_length,
            images: Arc::new([]),
            next_output,
            prompt_logprobs,
            sampling,
            penalizer,
            output,
            is_observed,
            keeps_draft_logits: false,
            has_ended,
        }
    }

    /// Has every position of the prompt computed in full, for the [`Observer`](crate::Observer) of its steps.
    pub fn observed(self) -> Self {
        Self { next_output: 0, is_observed: true, ..self }
    }

    pub(crate) fn with_draft_logits(self, keeps_draft_logits: bool) -> Self {
        Self { keeps_draft_logits, ..self }
    }

    pub(crate) fn with_images(self, images: Arc<[PromptImage]>) -> Self {
        Self { images, ..self }.with_new_keys()
    }

    /// Leaves out the scores of the `known` tokens that follow the prompt's first, which the caller has from an earlier
    /// request. Their positions can then come from the prefix cache.
    pub fn with_known_scores(self, known: usize) -> Self {
        Self { next_output: known.clamp(self.next_output, self.prompt_length - 1), ..self }
    }

    /// Shares prefixes only with requests that have the same `salt`, which must be a cryptographic hash.
    ///
    /// The hash of each page covers all pages before it, so it is enough to change the first keys. No choice of tokens
    /// makes up for another salt, since ids leave the upper bits of each key alone.
    pub fn salted(mut self, salt: [u8; 32]) -> Self {
        self.salt = std::array::from_fn(|word| u32::from_le_bytes(salt.as_chunks().0[word]));
        self.with_new_keys()
    }

    fn with_new_keys(mut self) -> Self {
        self.cache_keys = (0..self.tokens.len()).map(|position| self.cache_key(position)).collect();
        for image in &*self.images {
            let mut stream = image.key(self.salt).finalize_xof();
            for key in &mut self.cache_keys[image.start..image.end()] {
                let mut word = [0; 4];
                stream.fill(&mut word);
                // No id has the highest bit, so no text has the keys of an image.
                *key ^= u32::from_le_bytes(word) | 1 << 31;
            }
        }
        self
    }

    pub(crate) fn images(&self) -> &[PromptImage] {
        &self.images
    }

    /// The key under which the embeddings of one of the prompt's images are cached. Like pages, they are shared only
    /// within a salt.
    pub(crate) fn image_key(&self, image: &PromptImage) -> blake3::Hash {
        image.key(self.salt).finalize()
    }

    fn cache_key(&self, position: usize) -> u32 {
        self.tokens[position] ^ self.salt.get(position).unwrap_or(&0)
    }

    pub(crate) fn cache_keys(&self) -> &[u32] {
        &self.cache_keys
    }

    /// How many tokens the prompt has.
    pub(crate) fn prompt_length(&self) -> usize {
        self.prompt_length
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn next_output(&self) -> usize {
        self.next_output
    }

    /// The cache keys up to the next output, which the prefix cache may be asked for.
    pub(crate) fn reusable(&self) -> &[u32] {
        &self.cache_keys[..=self.next_output]
    }

    /// Whether an observer is to see the rows that come next.
    pub(crate) fn is_observed(&self) -> bool {
        self.is_observed && self.next_output < self.prompt_length
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(crate) fn end(&mut self) {
        self.has_ended = true;
    }

    pub(crate) fn seed(&self) -> Option<u64> {
        (self.sampling.temperature > 0.0).then_some(self.sampling.seed)
    }

    /// How many tokens past the next one the reply may still have.
    pub(crate) fn room_for_guesses(&self) -> usize {
        self.output.room_for_guesses()
    }

    /// Whether `token` would end the reply.
    pub(crate) fn ends_with(&self, token: u32) -> bool {
        self.output.is_end_token(token)
    }

    pub(crate) fn keeps_draft_logits(&self) -> bool {
        self.keeps_draft_logits
    }

    /// The reply's sampling settings, without its penalties and its grammar.
    pub(crate) fn draft_sampling(&self) -> Sampling {
        Sampling { logprobs: None, ..self.sampling.clone() }
    }

    /// The phase of the reply that its grammar's mask is for, if it has a grammar.
    pub(crate) fn grammar_phase(&self) -> Option<Phase> {
        self.output.grammar_phase()
    }

    /// The sampling settings of the next `count` outputs. Each row after a guess is sampled as if the guesses so far
    /// were right. There are fewer rows if the grammar lets nothing follow one of the guesses.
    pub(crate) fn sampling(&mut self, count: usize, guesses: &[u32]) -> Result<Vec<Sampling>> {
        let scored = self.tokens[self.next_output + 1..].iter().take(count);
        let score = |&token| Sampling { given: Some(token), logprobs: self.prompt_logprobs, ..Sampling::default() };
        let mut rows: Vec<Sampling> = scored.map(score).collect();
        if rows.len() < count {
            let allowed = contained(|| self.output.allowed())?;
            let draw = |penalizer: &Penalizer, so_far: &[u32]| Sampling {
                repetition_penalty: penalizer.repetition,
                adjustments: penalizer.adjustments(so_far),
                ..self.sampling.clone()
            };
            let later = contained(|| Ok(self.output.allowed_after(allowed.as_deref(), guesses))).unwrap_or_default();
            rows.push(Sampling { allowed, ..draw(&self.penalizer, &self.tokens) });
            let mut ahead = None;
            for (&guess, allowed) in guesses.iter().zip(later) {
                let (penalizer, so_far) = ahead.get_or_insert_with(|| (self.penalizer.clone(), self.tokens.clone()));
                penalizer.count(guess);
                so_far.push(guess);
                rows.push(Sampling { allowed, ..draw(penalizer, so_far) });
            }
        }
        Ok(rows)
    }

    /// Takes the sample of the next output.
    pub(crate) fn accept(&mut self, sample: Sample) -> Result<Option<Event>> {
        self.next_output += 1;
        if self.next_output < self.prompt_length {
            return Ok(sample.logprobs.map(Event::Scored));
        }
        self.tokens.push(sample.token);
        self.cache_keys.push(self.cache_key(self.tokens.len() - 1));
        self.penalizer.count(sample.token);
        let update = contained(|| self.output.push(sample))?;
        self.has_ended = update.finish_reason.is_some();
        Ok(Some(Event::Updated(update)))
    }
}

/// Turns a panic in a parser into an error of the request that caused it. That is safe because the request then ends,
/// and no other shares the state that it changes.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Error::Panicked))
}
