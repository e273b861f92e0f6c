//! The loop that generates a reply.

use dsc_text::{Delta, Message, Piece, ReplyStream};
use serde::Serialize;

use crate::Result;
use crate::sequence::Sequence;

/// A reply as it is written. Each item is the text that one more token has made final, which may be none.
/// That text has the markup of reasoning and tool calls in it, which [`Self::deltas`] and [`Self::message`] resolve.
///
/// The model runs only when the next item is asked for, so no step follows the last token. An error ends the reply.
pub struct Reply<'a> {
    sequence: Sequence<'a>,
    /// The first token, sampled from the prompt's last logits.
    first: u32,
    max_tokens: usize,
    end_tokens: &'a [u32],
    /// Turns tokens into text. It is absent without a tokenizer, and once the reply has ended.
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
    /// The reply reached an end token or a stop string.
    Stop,
    /// The reply reached the most tokens that were asked for, or filled the context.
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

    /// Ends the reply, and returns the text that was held back, in which a stop string may yet be completed.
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
