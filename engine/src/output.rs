//! The output processor, which turns the tokens of one reply into text, and decides where the reply ends.

use std::sync::Arc;

use dsc_runtime::Sample;
use dsc_text::{Delta, Grammar, Phase, Piece, ReplyStream, Tokenizer};

use crate::error::Result;
use crate::event::{FinishReason, Update};

/// The conditions that end a reply, beside its stop strings and its grammar.
#[derive(Clone)]
pub(crate) struct StopConditions {
    pub(crate) max_tokens: usize,
    pub(crate) max_calls: usize,
    pub(crate) end_tokens: Vec<u32>,
}

/// The state of one reply's detokenizer, parser and grammar.
pub(crate) struct OutputProcessor {
    /// Turns tokens into text. It is absent without a tokenizer, and once the reply has ended.
    stream: Option<(Arc<Tokenizer>, ReplyStream)>,
    /// Constrains the answer, once any reasoning has ended.
    grammar: Option<Grammar>,
    limits: StopConditions,
    tokens: usize,
    calls: usize,
}

impl OutputProcessor {
    pub(crate) fn new(
        stream: Option<(Arc<Tokenizer>, ReplyStream)>,
        grammar: Option<Grammar>,
        limits: StopConditions,
    ) -> Self {
        Self { stream, grammar, limits, tokens: 0, calls: 0 }
    }

    /// How many tokens past the next one the reply may still have.
    pub(crate) fn room_for_guesses(&self) -> usize {
        (self.limits.max_tokens - self.tokens).saturating_sub(1)
    }

    pub(crate) fn is_end_token(&self, token: u32) -> bool {
        self.limits.end_tokens.contains(&token)
    }

    /// The phase that the grammar's next mask is for, if there is a grammar.
    pub(crate) fn grammar_phase(&self) -> Option<Phase> {
        self.grammar.as_ref().map(|_| match self.phase() {
            Phase::Undecided if self.tokens > 0 => Phase::Answer,
            phase => phase,
        })
    }

    /// The bit mask of the tokens that may come next, unless all may.
    pub(crate) fn allowed(&mut self) -> Result<Option<Vec<u32>>> {
        let phase = self.grammar_phase();
        Ok(self.grammar.as_mut().zip(phase).map(|(grammar, phase)| grammar.mask(phase)).transpose()?)
    }

    /// The [mask](Self::allowed) after each of `guesses`, if the reply stays in its phase. `first` is the current mask.
    /// The list ends at a guess that the grammar rules out, or lets nothing follow.
    pub(crate) fn allowed_after(&self, first: Option<&[u32]>, guesses: &[u32]) -> Vec<Option<Vec<u32>>> {
        let Some(((grammar, phase), first)) = self.grammar.as_ref().zip(self.grammar_phase()).zip(first) else {
            return vec![None; guesses.len()];
        };
        let (mut ahead, mut mask) = (None, first.to_vec());
        let after = |&guess: &u32| {
            (mask[guess as usize / 32] >> (guess % 32) & 1 == 1).then_some(())?;
            // Reasoning does not move the grammar on. A copy takes the guesses, so their failures are not the reply's.
            if phase != Phase::Reasoning {
                let ahead = ahead.get_or_insert_with(|| grammar.clone());
                ahead.accept(guess).ok().filter(|is_complete| !is_complete)?;
                mask = ahead.mask(phase).ok()?;
            }
            Some(Some(mask.clone()))
        };
        guesses.iter().map_while(after).collect()
    }

    /// Takes the next token of a reply that has not ended.
    pub(crate) fn push(&mut self, Sample { token, logprobs }: Sample) -> Result<Update> {
        if self.limits.max_tokens == 0 {
            return self.finish(FinishReason::Length, Update::default());
        }
        if self.is_end_token(token) {
            self.stream.iter_mut().for_each(|(_, stream)| stream.push_end_token());
            return self.finish(FinishReason::Stop, Update { end_logprobs: logprobs, ..Update::default() });
        }
        let before = self.phase();
        let piece = self.stream.as_mut().map(|(tokenizer, stream)| stream.push(tokenizer, token)).transpose()?;
        let is_reasoning = [before, self.phase()].contains(&Phase::Reasoning);
        let mut update = Update { token: Some(token), logprobs, is_reasoning, ..Update::default() };
        self.tokens += 1;
        self.read(piece.unwrap_or_default(), &mut update);
        let is_complete = match &mut self.grammar {
            Some(grammar) if !is_reasoning => grammar.accept(token)?,
            _ => false,
        };
        match update.finish_reason {
            None if is_complete => self.finish(FinishReason::Stop, update),
            None if self.tokens == self.limits.max_tokens => self.finish(FinishReason::Length, update),
            _ => Ok(update),
        }
    }

    fn phase(&self) -> Phase {
        self.stream.as_ref().map_or(Phase::Answer, |(_, stream)| stream.phase())
    }

    /// Adds `piece` to `update`, and ends the reply before a tool call that exceeds the limit.
    fn read(&mut self, Piece { text, deltas, stop }: Piece, update: &mut Update) {
        update.text += &text;
        for delta in deltas {
            self.calls += usize::from(matches!(delta, Delta::ToolCall(_)));
            if self.calls > self.limits.max_calls {
                update.finish_reason = Some(FinishReason::Stop);
                return;
            }
            update.deltas.push(delta);
        }
        if stop.is_some() {
            (update.finish_reason, update.stop_string) = (Some(FinishReason::Stop), stop);
        }
    }

    /// Gives out what was held back, in which a stop string may yet be completed.
    fn finish(&mut self, reason: FinishReason, mut update: Update) -> Result<Update> {
        let rest = self.stream.take().map(|(tokenizer, stream)| stream.finish(&tokenizer)).transpose()?;
        self.read(rest.unwrap_or_default(), &mut update);
        update.finish_reason.get_or_insert(reason);
        Ok(update)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Completion, Event};

    /// The reply of a model that writes `script`.
    fn write(script: &str, stops: &[&str], max_tokens: usize, max_calls: usize) -> Completion {
        let tokenizer = Tokenizer::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/llama").as_ref()).unwrap();
        let (tokens, end_tokens) =
            (tokenizer.encode(script).unwrap(), tokenizer.encode("<｜end▁of▁sentence｜>").unwrap());
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let stream = ReplyStream::reading_calls(&tokenizer, &[], &stops, true).unwrap();
        let limits = StopConditions { max_tokens, max_calls, end_tokens };
        let mut output = OutputProcessor::new(Some((Arc::new(tokenizer), stream)), None, limits);
        let (mut tokens, mut reply) = (tokens.into_iter(), Completion::default());
        while reply.finish_reason.is_none() {
            reply.record(&Event::Updated(
                output.push(Sample { token: tokens.next().unwrap(), logprobs: None }).unwrap(),
            ));
        }
        reply
    }

    #[test]
    fn a_reply_ends_at_its_length_with_what_was_held_back() {
        for (max_tokens, expected) in [(0, ""), (2, "~@")] {
            let reply = write("~@#$", &["@x"], max_tokens, 1);
            assert_eq!((&*reply.text, &*reply.message.content), (expected, expected));
            assert_eq!((reply.token_ids.len(), reply.finish_reason), (max_tokens, Some(FinishReason::Length)));
        }
    }

    #[test]
    fn a_stop_string_is_named_and_does_not_count_in_a_call() {
        let reply = write("<tool_call>{\"name\": \"end\"}</tool_call>the end.", &["never", "end"], 99, 1);
        assert_eq!((&*reply.message.content, &*reply.message.tool_calls[0].name), ("the ", "end"));
        assert_eq!((reply.finish_reason, reply.stop_string.as_deref()), (Some(FinishReason::Stop), Some("end")));
        assert!(reply.text.ends_with("</tool_call>the "), "{}", reply.text);
    }

    #[test]
    fn a_reply_ends_before_a_call_too_many() {
        let calls = "<tool_call>{\"name\": \"f\"}</tool_call>".repeat(3) + "<｜end▁of▁sentence｜>";
        for max_calls in 1..5 {
            let reply = write(&calls, &[], 3000, max_calls);
            assert_eq!(
                (reply.message.tool_calls.len(), reply.finish_reason),
                (max_calls.min(3), Some(FinishReason::Stop))
            );
        }
    }
}
