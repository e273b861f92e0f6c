//! OpenAI's `/v1/chat/completions`, with DeepSeek's `reasoning_content`.

mod request;

use serde_json::{Value, json};

pub(crate) use self::request::read;
use crate::openai::{Envelope, finish_reason, logprobs};
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Kind, Part, Scored, Transcript};

/// The writer of a chat completion's response.
struct ChatReply {
    envelope: Envelope,
    has_logprobs: bool,
}

impl ChatReply {
    fn logprobs(&self, transcript: &Transcript, scored: &[Scored]) -> Value {
        let [content, reasoning] = [false, true].map(|kind| logprobs(&transcript.tokenizer, scored, kind));
        match (self.has_logprobs, reasoning.is_empty()) {
            (false, _) => Value::Null,
            (true, true) => json!({"content": content}),
            (true, false) => json!({"content": content, "reasoning_content": reasoning}),
        }
    }
}

impl Protocol for ChatReply {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.envelope.whole(transcript, |index, choice| {
            let (content, reasoning) = (choice.text(&Kind::Content), choice.text(&Kind::Reasoning));
            let calls: Vec<Value> = choice.parts.iter().filter_map(call).collect();
            let content = (!content.is_empty() || calls.is_empty()).then_some(content);
            let mut message = json!({"role": "assistant", "content": content});
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let logprobs = self.logprobs(transcript, &choice.scored);
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(choice)})
        })
    }

    fn stream(&mut self, transcript: &Transcript, index: usize, change: Change, frames: &mut Frames) {
        let choice = &transcript.choices[index];
        let numbered = |mut call: Value| {
            call["index"] = (choice.calls() - 1).into();
            json!({"tool_calls": [call]})
        };
        let (delta, scored, finish) = match change {
            // Benchmarks take the time of the first chunk for the time to first token, so the role is not sent earlier.
            Change::FirstToken => (json!({"role": "assistant", "content": ""}), &[][..], None),
            Change::Opened => match call(choice.open_part().1) {
                Some(call) => (numbered(call), &[][..], None),
                None => return,
            },
            Change::Added(text, scored) => match choice.open_part().1.kind {
                Kind::Reasoning => (json!({"reasoning_content": text}), scored, None),
                Kind::Content => (json!({"content": text}), scored, None),
                Kind::Call { .. } => (numbered(json!({"function": {"arguments": text}})), scored, None),
            },
            Change::Started | Change::Closed => return,
            Change::Ended(scored) => (json!({}), scored, finish_reason(choice)),
        };
        let logprobs = if scored.is_empty() { Value::Null } else { self.logprobs(transcript, scored) };
        let chunk = json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish});
        self.envelope.chunk(transcript, chunk, frames);
        if finish.is_some() {
            self.envelope.close(transcript, frames);
        }
    }
}

fn call(part: &Part) -> Option<Value> {
    let Kind::Call { id, name } = &part.kind else { return None };
    Some(json!({"id": id, "type": "function", "function": {"name": name, "arguments": part.text}}))
}
