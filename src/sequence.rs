//! Feeds one sequence its tokens, and samples the next: on the GPU if the session can, and otherwise on the host.

use dsc_runtime::{Sampling, Segment, SequenceId, Session};
use dsc_text::{Sampler, SamplingSettings};

use crate::layers::LayerReader;
use crate::{LogitsSink, Result};

/// One sequence of a session, closed when this is dropped. Each way of adding tokens returns the one sampled next.
pub(crate) struct Sequence<'a> {
    session: &'a mut Session,
    id: SequenceId,
    sampler: Sampler,
    /// The same settings as `sampler`'s, for a device that samples tokens itself.
    sampling: Sampling,
}

impl<'a> Sequence<'a> {
    pub(crate) fn open(session: &'a mut Session, settings: SamplingSettings, seed: u64) -> Result<Self> {
        let sampler = Sampler::new(settings, seed, session.executable().vocabulary)?;
        let SamplingSettings { temperature, top_k, top_p, min_p } = settings;
        Ok(Self {
            id: session.open()?,
            session,
            sampler,
            sampling: Sampling { temperature, top_k, top_p, min_p, seed },
        })
    }

    /// Adds a `prompt` that is not empty, in steps of `chunk` tokens.
    pub(crate) fn prefill(&mut self, prompt: &[u32], chunk: usize) -> Result<u32> {
        let (earlier, last) = split_last_chunk(prompt, chunk);
        self.session.hint_first_output(self.id, self.session.length(self.id) + prompt.len() - 1);
        for tokens in earlier.chunks(chunk) {
            self.session.step(&[Segment { sequence: self.id, tokens, outputs: 0 }])?;
        }
        self.extend(last)
    }

    /// Like [`Self::prefill`], but computes every row of every layer, and every position's logits for `sink`.
    pub(crate) fn prefill_observed(
        &mut self,
        prompt: &[u32],
        chunk: usize,
        mut sink: Option<LogitsSink<'_>>,
        mut layers: Option<&mut LayerReader<'_>>,
    ) -> Result<u32> {
        let vocabulary = self.session.executable().vocabulary;
        let mut last_row = Vec::new();
        for tokens in prompt.chunks(chunk) {
            let logits = match &mut layers {
                Some(layers) => layers.step(self.session, self.id, tokens)?,
                None => self.session.step(&[Segment { sequence: self.id, tokens, outputs: tokens.len() }])?,
            };
            sink.as_mut().map_or(Ok(()), |sink| sink(logits))?;
            logits[logits.len() - vocabulary..].clone_into(&mut last_row);
        }
        if self.session.samples_tokens() {
            // The device draws other random numbers than the host's sampler, and a seed has to give the same reply
            // whether or not it is observed.
            self.session.truncate(self.id, prompt.len() - 1)?;
            return self.extend(&prompt[prompt.len() - 1..]);
        }
        Ok(self.sampler.sample(&last_row)?)
    }

    pub(crate) fn extend(&mut self, tokens: &[u32]) -> Result<u32> {
        let segments = [Segment { sequence: self.id, tokens, outputs: 1 }];
        match self.session.samples_tokens() {
            true => Ok(self.session.step_sampling(&segments, &self.sampling)?[0]),
            false => Ok(self.sampler.sample(self.session.step(&segments)?)?),
        }
    }
}

impl Drop for Sequence<'_> {
    fn drop(&mut self) {
        self.session.close(self.id);
    }
}

fn split_last_chunk(tokens: &[u32], chunk: usize) -> (&[u32], &[u32]) {
    tokens.split_at((tokens.len() - 1) / chunk * chunk)
}
