//! OpenAI's `/v1/responses`, with nothing stored between requests.

mod request;
mod tools;

use dsc_engine::FinishReason;
use serde_json::{Map, Value, json};

pub(crate) use self::request::read;
use self::tools::{ClientTools, ToolKind};
use crate::error::ApiError;
use crate::openai::logprobs;
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Kind, Part, Transcript, Usage};

/// The writer of a response of this API.
struct ResponseReply {
    /// The fields of the request that the response repeats.
    echo: Map<String, Value>,
    client_tools: ClientTools,
    /// How many events have been streamed, which numbers the next.
    events: u64,
}

impl ResponseReply {
    /// The output item for the part with this `index`, which `is_open` while it is being streamed.
    fn item(&self, transcript: &Transcript, index: usize, is_open: bool) -> Value {
        let choice = &transcript.choices[0];
        let Part { kind, text } = &choice.parts[index];
        let is_cut_off = index + 1 == choice.parts.len() && choice.finish_reason == Some(FinishReason::Length);
        let status = if is_open {
            "in_progress"
        } else if is_cut_off {
            "incomplete"
        } else {
            "completed"
        };
        let content = if is_open { json!([]) } else { json!([part(transcript, index)]) };
        let id = item_id(transcript, index);
        let (call_id, name) = match kind {
            Kind::Reasoning => {
                return json!({"id": id, "type": "reasoning", "status": status, "summary": [], "content": content});
            }
            Kind::Content => {
                return json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": content});
            }
            Kind::Call { id, name } => (id, name),
        };
        let tool = self.client_tools.get(name);
        let name = tool.map_or(name, |tool| &tool.name);
        let mut item = json!({"id": id, "type": "function_call", "status": status, "call_id": call_id, "name": name});
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        match self.tool_kind(kind) {
            ToolKind::Function => item["arguments"] = text.as_str().into(),
            ToolKind::Custom => {
                let input = if is_open { String::new() } else { plain_input(text) };
                (item["type"], item["input"]) = ("custom_tool_call".into(), input.into());
            }
            ToolKind::Search => {
                (item["type"], item["execution"]) = ("tool_search_call".into(), "client".into());
                item["arguments"] = serde_json::from_str(text).unwrap_or(json!({}));
            }
        }
        item
    }

    fn tool_kind(&self, kind: &Kind) -> ToolKind {
        let Kind::Call { name, .. } = kind else { return ToolKind::Function };
        self.client_tools.get(name).map_or(ToolKind::Function, |tool| tool.kind)
    }

    /// Sends an event of this `kind`, with the keys of all of `objects`.
    fn send<const N: usize>(&mut self, kind: &str, objects: [&Value; N], frames: &mut Frames) {
        let mut event = json!({"type": format!("response.{kind}"), "sequence_number": self.events});
        for (key, value) in objects.into_iter().filter_map(Value::as_object).flatten() {
            event[key] = value.clone();
        }
        self.events += 1;
        frames.typed(&event);
    }

    fn stream_part(&mut self, transcript: &Transcript, change: Change, frames: &mut Frames) {
        let (index, Part { kind, text }) = transcript.choices[0].open_part();
        let mut place = json!({"output_index": index, "item_id": item_id(transcript, index)});
        let tool = self.tool_kind(kind);
        let (stem, key) = match kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Content => ("output_text", "text"),
            Kind::Call { .. } if tool == ToolKind::Custom => ("custom_tool_call_input", "input"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let is_text = key == "text";
        if is_text {
            place["content_index"] = 0.into();
        }
        match change {
            Change::Opened => {
                let item = self.item(transcript, index, true);
                self.send("output_item.added", [&json!({"output_index": index, "item": item})], frames);
                if is_text {
                    self.send("content_part.added", [&place, &json!({"part": part(transcript, index)})], frames);
                }
            }
            // The input of a custom tool or a search has to be parsed out of JSON, so it is sent only at the end.
            Change::Added(..) if tool != ToolKind::Function => {}
            Change::Added(delta, scored) => {
                if *kind == Kind::Content {
                    place["logprobs"] = logprobs(&transcript.tokenizer, scored, false).into();
                }
                self.send(&format!("{stem}.delta"), [&place, &json!({"delta": delta})], frames);
            }
            _ => {
                let item = self.item(transcript, index, false);
                let done = match kind {
                    Kind::Reasoning => json!({"text": text}),
                    Kind::Content => json!({"text": text, "logprobs": item["content"][0]["logprobs"]}),
                    Kind::Call { .. } => json!({key: item[key], "name": item["name"]}),
                };
                if tool == ToolKind::Custom {
                    self.send(&format!("{stem}.delta"), [&place, &json!({"delta": item[key]})], frames);
                }
                if tool != ToolKind::Search {
                    self.send(&format!("{stem}.done"), [&place, &done], frames);
                }
                if is_text {
                    self.send("content_part.done", [&place, &json!({"part": item["content"][0]})], frames);
                }
                self.send("output_item.done", [&json!({"output_index": index, "item": item})], frames);
            }
        }
    }
}

impl Protocol for ResponseReply {
    fn whole(&self, transcript: &Transcript) -> Value {
        let choice = &transcript.choices[0];
        let Usage { prompt, cached, completion, reasoning } = choice.usage;
        let usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + completion,
        });
        let (status, incomplete) = match choice.finish_reason {
            None => ("in_progress", None),
            Some(FinishReason::Length) => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let mut response = json!({
            "id": format!("resp_{}", transcript.id),
            "object": "response",
            "created_at": transcript.created,
            "model": transcript.model,
            "status": status,
            "error": null,
            "incomplete_details": incomplete,
            "output": (0..choice.parts.len()).map(|index| self.item(transcript, index, false)).collect::<Value>(),
            "store": false,
            "usage": choice.finish_reason.is_some().then_some(usage),
        });
        self.echo.iter().for_each(|(key, value)| response[key] = value.clone());
        response
    }

    fn stream(&mut self, transcript: &Transcript, _: usize, change: Change, frames: &mut Frames) {
        let kinds: &[&str] = match change {
            Change::Started if self.events == 0 => &["created", "in_progress"],
            Change::Started => &["in_progress"],
            Change::FirstToken => return,
            Change::Ended(_) if transcript.choices[0].finish_reason == Some(FinishReason::Length) => &["incomplete"],
            Change::Ended(_) => &["completed"],
            Change::Opened | Change::Added(..) | Change::Closed => return self.stream_part(transcript, change, frames),
        };
        let response = json!({"response": self.whole(transcript)});
        kinds.iter().for_each(|kind| self.send(kind, [&response], frames));
    }

    /// Sends a real event, because Codex does not count an SSE comment as activity. OpenAI's clients replace the
    /// response that they have built up with this one, so it has all that has been streamed.
    fn keep_alive(&mut self, transcript: &Transcript, frames: &mut Frames) {
        let mut response = self.whole(transcript);
        if let Some(open) = transcript.choices[0].parts.len().checked_sub(1) {
            let mut item = self.item(transcript, open, true);
            if let Some(content) = item.get_mut("content") {
                *content = json!([part(transcript, open)]);
            }
            response["output"][open] = item;
        }
        self.send(if self.events == 0 { "created" } else { "in_progress" }, [&json!({"response": response})], frames);
    }

    fn fail(&mut self, transcript: &Transcript, error: &ApiError, frames: &mut Frames) {
        let mut response = self.whole(transcript);
        let code = if error.status.is_server_error() { "server_error" } else { "invalid_prompt" };
        (response["status"], response["error"]) = ("failed".into(), json!({"code": code, "message": error.message}));
        self.send("failed", [&json!({"response": response})], frames);
    }
}

/// The text for a custom tool. A model may give its one argument another name than `input`, or write it with no JSON.
fn plain_input(arguments: &str) -> String {
    let members: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    let only = members.values().next().filter(|_| members.len() == 1);
    members.get("input").or(only).and_then(Value::as_str).unwrap_or(arguments).into()
}

fn item_id(transcript: &Transcript, index: usize) -> String {
    let prefix = match transcript.choices[0].parts[index].kind {
        Kind::Reasoning => "rs",
        Kind::Content => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", transcript.id)
}

/// The one content part of reasoning or of a message. A reply's log-probabilities go with its first message.
fn part(transcript: &Transcript, index: usize) -> Value {
    let choice = &transcript.choices[0];
    let Part { kind, text } = &choice.parts[index];
    if *kind != Kind::Content {
        return json!({"type": "reasoning_text", "text": text});
    }
    let is_first = !text.is_empty() && choice.parts[..index].iter().all(|part| part.kind != Kind::Content);
    let logprobs = logprobs(&transcript.tokenizer, if is_first { &choice.scored } else { &[] }, false);
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
}
