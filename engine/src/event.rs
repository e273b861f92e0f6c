//! The events that an engine reports for its requests.

use dsc_runtime::Logprobs;
use dsc_text::{Delta, Message};
use serde::Serialize;

/// The id of a request that an engine has been given. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Something that has happened to a request. Its events come in the order of these variants.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Work on the request has begun.
    Started {
        /// How many of the prompt's tokens the prefix cache had.
        cached_tokens: usize,
        /// The seed that gives this reply again, unless it is greedy and needs none.
        seed: Option<u64>,
    },
    /// One more token of the prompt has been scored.
    Scored(Logprobs),
    /// The reply has grown by a token, or has ended, or both.
    Updated(Update),
}

/// The addition that one sampled token makes to a reply.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The token, unless it is an end token that has ended the reply.
    pub token: Option<u32>,
    /// The token's log-probabilities, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// The log-probabilities of an end token that has ended the reply, if they were asked for.
    pub end_logprobs: Option<Logprobs>,
    /// Whether the token is part of the reasoning.
    pub is_reasoning: bool,
    /// The text that has become final, with the markup of reasoning and tool calls in it. It may be empty.
    pub text: String,
    /// The additions to the message.
    pub deltas: Vec<Delta>,
    /// Why the reply has ended, if it has.
    pub finish_reason: Option<FinishReason>,
    /// The stop string before which it has ended, if any.
    pub stop_string: Option<String>,
    /// The outcome of the step's guesses, if the engine drafts and this is the step's last token.
    pub round: Option<Round>,
}

/// One step of a reply after its first token, with the guesses that it verified.
///
/// Unless the number of guesses is fixed, rounds depend on the clock. The reply does not.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Round {
    /// The last position that the model had read. The token after it was known, and the guesses are for those that
    /// follow.
    pub position: usize,
    /// How many guesses were verified, which may be none.
    pub proposed: usize,
    /// How many of the guesses were accepted.
    pub accepted: usize,
    /// The drafter's row of logits for each guess that it made, if the request asked for those.
    pub logits: Vec<f32>,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The reply reached an end token or a stop string, or a point after which nothing is allowed.
    Stop,
    /// The reply reached the most tokens that were asked for, or filled the context.
    Length,
}

/// A reply so far: the sum of its events.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The tokens, without an end token that ended the reply.
    pub token_ids: Vec<u32>,
    /// The text, with its markup.
    pub text: String,
    /// The reasoning, content and tool calls.
    pub message: Message,
    /// The log-probabilities at each of `token_ids`, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The log-probabilities at each token of the prompt but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
    /// How many of the prompt's tokens the prefix cache had.
    pub cached_tokens: usize,
    /// The seed that gives this reply again, unless it is greedy and needs none.
    pub seed: Option<u64>,
    /// Why the reply ended, once it has.
    pub finish_reason: Option<FinishReason>,
    /// The stop string before which it ended, if any.
    pub stop_string: Option<String>,
}

impl Completion {
    /// Adds the next event of the request.
    pub fn record(&mut self, event: &Event) {
        match event {
            &Event::Started { cached_tokens, seed } => (self.cached_tokens, self.seed) = (cached_tokens, seed),
            Event::Scored(logprobs) => self.prompt_logprobs.push(logprobs.clone()),
            Event::Updated(update) => {
                self.token_ids.extend(update.token);
                self.text += &update.text;
                self.message.extend(&update.deltas);
                self.logprobs.extend(update.logprobs.clone());
                (self.finish_reason, self.stop_string) = (update.finish_reason, update.stop_string.clone());
            }
        }
    }
}
