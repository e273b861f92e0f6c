//! Anthropic's `/v1/messages`.

mod request;

use dsc_engine::FinishReason;
use serde_json::{Value, json};

pub(crate) use self::request::read;
use crate::error::{ApiError, Vendor};
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Kind, Part, Transcript, Usage};

/// The writer of a message's response.
struct MessageReply;

impl Protocol for MessageReply {
    fn vendor(&self) -> Vendor {
        Vendor::Anthropic
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        let choice = &transcript.choices[0];
        let (stop_reason, stop_sequence) = stop(transcript).unzip();
        json!({
            "id": format!("msg_{}", transcript.id),
            "type": "message",
            "role": "assistant",
            "model": transcript.model,
            "content": choice.parts.iter().map(|part| block(part, &transcript.id)).collect::<Value>(),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(choice.usage),
        })
    }

    fn stream(&mut self, transcript: &Transcript, _: usize, change: Change, frames: &mut Frames) {
        let choice = &transcript.choices[0];
        let index = choice.parts.len().saturating_sub(1);
        let delta = |delta: Value| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match change {
            Change::Started => frames.typed(&json!({"type": "message_start", "message": self.whole(transcript)})),
            Change::FirstToken => {}
            Change::Opened => {
                let block = block(choice.open_part().1, "");
                frames.typed(&json!({"type": "content_block_start", "index": index, "content_block": block}));
            }
            Change::Added(text, _) => frames.typed(&delta(match choice.open_part().1.kind {
                Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                Kind::Content => json!({"type": "text_delta", "text": text}),
                Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
            })),
            Change::Closed => {
                if choice.open_part().1.kind == Kind::Reasoning {
                    frames.typed(&delta(json!({"type": "signature_delta", "signature": transcript.id})));
                }
                frames.typed(&json!({"type": "content_block_stop", "index": index}));
            }
            Change::Ended(_) => {
                let (stop_reason, stop_sequence) = stop(transcript).unzip();
                let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
                frames.typed(&json!({"type": "message_delta", "delta": delta, "usage": usage(choice.usage)}));
                frames.typed(&json!({"type": "message_stop"}));
            }
        }
    }

    fn fail(&mut self, _: &Transcript, error: &ApiError, frames: &mut Frames) {
        frames.typed(&error.json(Vendor::Anthropic));
    }

    fn keep_alive(&mut self, _: &Transcript, frames: &mut Frames) {
        frames.typed(&json!({"type": "ping"}));
    }
}

/// The content block for a part. Clients expect thinking to have a `signature` and send it back, but it is never
/// checked.
fn block(Part { kind, text }: &Part, signature: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        Kind::Content => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            // The API takes only an object, so arguments that are cut off or are no JSON are wrapped in one.
            let input = match serde_json::from_str(text) {
                Ok(object @ Value::Object(_)) => object,
                _ if text.is_empty() => json!({}),
                _ => json!({"arguments": text}),
            };
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

/// The `stop_reason` and the `stop_sequence`, once the reply has ended.
fn stop(transcript: &Transcript) -> Option<(&'static str, Option<&str>)> {
    let choice = &transcript.choices[0];
    let is_full = choice.usage.prompt + choice.usage.completion >= transcript.context;
    Some(match choice.finish_reason.as_ref()? {
        FinishReason::Length if is_full => ("model_context_window_exceeded", None),
        FinishReason::Length => ("max_tokens", None),
        _ if choice.stop_string.is_some() => ("stop_sequence", choice.stop_string.as_deref()),
        _ if choice.calls() > 0 => ("tool_use", None),
        _ => ("end_turn", None),
    })
}

/// The `usage` object. In this API, `input_tokens` leaves out the cached tokens.
fn usage(Usage { prompt, cached, completion, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": completion,
    })
}
