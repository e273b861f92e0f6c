//! The host's side of sampling on a GPU. It encodes the settings that the sampling kernel reads, and decodes what that
//! writes.

use std::iter;
use std::sync::Arc;

use dsc_abi::Limits;

use super::context::{Context, DeviceRange, Stream};
use super::memory::Pinned;
use super::mirror::Mirror;
use crate::error::{Error, Result};
use crate::sampling::{Logprobs, MAX_TOP_LOGPROBS, Sample, Sampling, TokenLogprob, most_altered_rows};

/// The sizes of the kernel's `Settings`, `Adjustment` and `Scores`, in 32-bit words.
const SETTINGS_WORDS: usize = 12;
const ADJUSTMENT_WORDS: usize = 3;
const SCORES_WORDS: usize = 1 + 2 * MAX_TOP_LOGPROBS;

/// The value for a setting that is absent, and for the token of a row with a logit that is not finite.
const NONE: u32 = u32::MAX;

/// One value, such as a size or an address, for each buffer of the sampling kernel.
pub(super) struct SamplerBuffers<T> {
    pub(super) settings: T,
    /// The adjustments and masks of all rows, to which their settings point.
    pub(super) alterations: T,
    pub(super) tokens: T,
    pub(super) scores: T,
}

impl<T> SamplerBuffers<T> {
    pub(super) fn map<U>(&self, mut change: impl FnMut(T) -> U) -> SamplerBuffers<U>
    where
        T: Clone,
    {
        let [settings, alterations, tokens, scores] =
            [&self.settings, &self.alterations, &self.tokens, &self.scores].map(|buffer| change(buffer.clone()));
        SamplerBuffers { settings, alterations, tokens, scores }
    }
}

/// The bytes of each buffer.
pub(super) fn sizes(limits: Limits, vocabulary: usize) -> SamplerBuffers<usize> {
    let each_row = |words| limits.max_outputs.saturating_mul(words);
    let alterations = most_altered_rows(limits).saturating_mul(ADJUSTMENT_WORDS * vocabulary + vocabulary.div_ceil(32));
    let words = SamplerBuffers {
        settings: each_row(SETTINGS_WORDS),
        alterations,
        tokens: each_row(1),
        scores: each_row(SCORES_WORDS),
    };
    words.map(|words| words.saturating_mul(size_of::<u32>()))
}

/// Sends each step's settings to the device, and reads its samples.
pub(super) struct DeviceSampler {
    /// The sampled token of each output row, which the sampling graph copies here.
    pub(super) tokens: Pinned<u32>,
    /// The settings on the device. They do not change while a batch only decodes, and are then not sent again.
    pub(super) settings: Mirror,
    device: SamplerBuffers<DeviceRange>,
    vocabulary: usize,
    wanted_settings: Vec<i32>,
    alterations: Vec<u32>,
}

impl DeviceSampler {
    pub(super) fn new(context: &Arc<Context>, device: SamplerBuffers<DeviceRange>, vocabulary: usize) -> Result<Self> {
        Ok(Self {
            tokens: Pinned::new(context, device.tokens.bytes as usize / size_of::<u32>())?,
            settings: Mirror::new(context, device.settings)?,
            device,
            vocabulary,
            wanted_settings: Vec::new(),
            alterations: Vec::new(),
        })
    }

    /// Enqueues the upload of each output row's settings.
    ///
    /// # Safety
    /// The device's buffers must be alive, and this sampler left alone, until the stream has been waited for.
    pub(super) unsafe fn send(&mut self, stream: &Stream, rows: &[Sampling]) -> Result<()> {
        self.wanted_settings.clear();
        self.alterations.clear();
        rows.iter().for_each(|row| self.encode(row));
        let bytes = size_of_val(&self.alterations[..]);
        if bytes as u64 > self.device.alterations.bytes {
            return Err(Error::BadSampling { problem: "too many rows have penalties or masks" });
        }
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe {
            if bytes > 0 {
                stream.upload(&self.alterations[..], self.device.alterations.part(0, bytes))?;
            }
            self.settings.update(stream, &self.wanted_settings, iter::once(0..self.wanted_settings.len()))
        }
    }

    fn encode(&mut self, row: &Sampling) {
        let first_adjustment = self.alterations.len() as u32;
        for adjustment in &row.adjustments {
            self.alterations.extend([
                adjustment.token | u32::from(adjustment.is_repeated) << 31,
                adjustment.offset.to_bits(),
                0,
            ]);
        }
        let mask = if row.allowed.is_some() { self.alterations.len() as u32 } else { NONE };
        self.alterations.extend(row.allowed.iter().flatten());
        let settings: [u32; SETTINGS_WORDS] = [
            row.seed as u32,
            (row.seed >> 32) as u32,
            row.temperature.to_bits(),
            if row.top_k < self.vocabulary { row.top_k as u32 } else { 0 },
            row.top_p.to_bits(),
            row.min_p.to_bits(),
            row.repetition_penalty.to_bits(),
            if row.adjustments.is_empty() { 0 } else { first_adjustment },
            row.adjustments.len() as u32,
            mask,
            row.logprobs.map_or(NONE, |count| count.min(self.vocabulary) as u32),
            row.given.unwrap_or(NONE),
        ];
        self.wanted_settings.extend(settings.map(u32::cast_signed));
    }

    /// The samples of the step that has just run, unless a logit was not finite. The device must be idle.
    pub(super) fn samples(&self, stream: &Stream, rows: &[Sampling]) -> Result<Option<Vec<Sample>>> {
        if self.tokens[..rows.len()].iter().any(|&token| token as usize >= self.vocabulary) {
            return Ok(None);
        }
        let scored_rows = rows.iter().rposition(|row| row.logprobs.is_some()).map_or(0, |last| last + 1);
        let mut scores = vec![0u32; scored_rows * SCORES_WORDS];
        if scored_rows > 0 {
            let source = self.device.scores.part(0, size_of_val(&scores[..]));
            // SAFETY: the stream is waited for at once, so the memory outlives the copy.
            unsafe { stream.download(source, &mut scores[..]) }.and(stream.wait())?;
        }
        let sample = |(nth, (row, &token)): (usize, (&Sampling, &u32))| {
            let logprobs = row.logprobs.map(|count| {
                let (words, score) =
                    (&scores[nth * SCORES_WORDS..], |id, bits| TokenLogprob { id, logprob: f32::from_bits(bits) });
                let rivals = words[1..].as_chunks().0.iter().take(count.min(self.vocabulary));
                Logprobs { chosen: score(token, words[0]), top: rivals.map(|&[id, bits]| score(id, bits)).collect() }
            });
            Sample { token, logprobs }
        };
        Ok(Some(rows.iter().zip(self.tokens.iter()).enumerate().map(sample).collect()))
    }
}
