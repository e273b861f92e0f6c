//! The loop that generates a reply.

use dsc_runtime::{Choice, Segment, SequenceId, Session};
use dsc_text::{Delta, Message, Piece, ReplyStream, Sampler, SamplingSettings};
use serde::Serialize;

use crate::layers::LayerReader;
use crate::{LogitsSink, Result};

/// A reply as it is written. Each item is the text that one more token has made final, which may be none.
/// That text has the markup of reasoning and tool calls in it, which [`Self::deltas`] and [`Self::message`] resolve.
///
/// The model runs only when the next item is asked for, so no step follows the last token. An error ends the reply.
pub struct Reply<'a> {
    sequence: Sequence<'a>,
    /// The token that the prompt's last logits gave.
    first: u32,
    max_tokens: usize,
    end_tokens: &'a [u32],
    /// Absent without a tokenizer, and once the reply has ended.
    stream: Option<ReplyStream<'a>>,
    seed: Option<u64>,
    token_ids: Vec<u32>,
    deltas: Vec<Delta>,
    message: Message,
    state: State,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token or a stop string.
    Stop,
    /// At the most tokens that were asked for, or with the context full.
    Length,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Writing,
    Finished(FinishReason),
    Failed,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(
        sequence: Sequence<'a>,
        first: u32,
        max_tokens: usize,
        end_tokens: &'a [u32],
        stream: Option<ReplyStream<'a>>,
        seed: Option<u64>,
    ) -> Self {
        Self {
            sequence,
            first,
            max_tokens,
            end_tokens,
            stream,
            seed,
            token_ids: Vec::new(),
            deltas: Vec::new(),
            message: Message::default(),
            state: State::Writing,
        }
    }

    /// The tokens so far, without an end token that ended the reply.
    pub fn token_ids(&self) -> &[u32] {
        &self.token_ids
    }

    /// The reasoning, content and tool calls so far.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// What the latest item added to [`Self::message`].
    pub fn deltas(&self) -> &[Delta] {
        &self.deltas
    }

    /// Why the reply ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        match self.state {
            State::Finished(reason) => Some(reason),
            State::Writing | State::Failed => None,
        }
    }

    /// The seed that gives this reply again, unless it is greedy and needs none.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    fn advance(&mut self) -> Result<String> {
        self.deltas.clear();
        if self.token_ids.len() == self.max_tokens {
            return self.finish(FinishReason::Length);
        }
        let token = match self.token_ids.last() {
            Some(&last) => self.sequence.extend(&[last])?,
            None => self.first,
        };
        if self.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop);
        }
        self.token_ids.push(token);
        let Some(stream) = &mut self.stream else { return Ok(String::new()) };
        let piece = stream.push(token)?;
        let stopped = piece.stopped;
        let text = self.record(piece);
        if stopped { Ok(text + &self.finish(FinishReason::Stop)?) } else { Ok(text) }
    }

    /// Returns the text that was held back, in which a stop string may yet be completed.
    fn finish(&mut self, reason: FinishReason) -> Result<String> {
        let rest = self.stream.take().map(ReplyStream::finish).transpose()?;
        let stopped = rest.as_ref().is_some_and(|rest| rest.stopped);
        self.state = State::Finished(if stopped { FinishReason::Stop } else { reason });
        Ok(rest.map(|rest| self.record(rest)).unwrap_or_default())
    }

    /// Keeps the deltas of `piece`, and returns its text.
    fn record(&mut self, piece: Piece) -> String {
        self.message.extend(&piece.deltas);
        self.deltas.extend(piece.deltas);
        piece.text
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.state == State::Writing).then(|| self.advance().inspect_err(|_| self.state = State::Failed))
    }
}

/// One sequence of a session, closed when this is dropped. Each way of adding tokens returns the one sampled next.
pub(crate) struct Sequence<'a> {
    session: &'a mut Session,
    id: SequenceId,
    sampler: Sampler,
    /// The same settings, for a device that chooses tokens itself.
    choice: Choice,
}

impl<'a> Sequence<'a> {
    pub(crate) fn open(session: &'a mut Session, settings: SamplingSettings, seed: u64) -> Result<Self> {
        let sampler = Sampler::new(settings, seed, session.executable().vocabulary)?;
        let SamplingSettings { temperature, top_k, top_p, min_p } = settings;
        Ok(Self { id: session.open()?, session, sampler, choice: Choice { temperature, top_k, top_p, min_p, seed } })
    }

    /// Adds a `prompt` that is not empty, in steps of `chunk` tokens.
    pub(crate) fn prefill(&mut self, prompt: &[u32], chunk: usize) -> Result<u32> {
        let (earlier, last) = split_last_chunk(prompt, chunk);
        self.session.announce(self.id, self.session.length(self.id) + prompt.len() - 1);
        for tokens in earlier.chunks(chunk) {
            self.session.step(&[Segment { sequence: self.id, tokens, wanted: 0 }])?;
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
                None => self.session.step(&[Segment { sequence: self.id, tokens, wanted: tokens.len() }])?,
            };
            sink.as_mut().map_or(Ok(()), |sink| sink(logits))?;
            logits[logits.len() - vocabulary..].clone_into(&mut last_row);
        }
        if self.session.chooses_tokens() {
            // The device draws other numbers than the sampler, and a seed has to give the same reply unobserved.
            self.session.truncate(self.id, prompt.len() - 1)?;
            return self.extend(&prompt[prompt.len() - 1..]);
        }
        Ok(self.sampler.sample(&last_row)?)
    }

    fn extend(&mut self, tokens: &[u32]) -> Result<u32> {
        let segments = [Segment { sequence: self.id, tokens, wanted: 1 }];
        match self.session.chooses_tokens() {
            true => Ok(self.session.step_choosing(&segments, &self.choice)?[0]),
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
