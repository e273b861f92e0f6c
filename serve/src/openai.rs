//! The fields and objects that OpenAI's three APIs have in common.

use dsc_engine::{FinishReason, Logprobs, TokenLogprob, ToolChoice};
use dsc_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::json::Node;
use crate::request::{self, Chat, Schema};
use crate::respond::Frames;
use crate::transcript::{Choice, Scored, Transcript, Usage};

/// The object around the choices of chat completions and of completions.
pub(crate) struct Envelope {
    id_prefix: &'static str,
    /// The `object` of a whole response, and of a chunk.
    objects: [&'static str; 2],
    streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Envelope {
    pub(crate) fn read(root: &Node, id_prefix: &'static str, objects: [&'static str; 2]) -> Result<Self> {
        let options: Option<StreamOptions> = root.get("stream_options").parse()?;
        let streams_usage = options.is_some_and(|options| options.include_usage == Some(true));
        Ok(Self { id_prefix, objects, streams_usage })
    }

    pub(crate) fn whole(&self, transcript: &Transcript, choice: impl Fn(usize, &Choice) -> Value) -> Value {
        let choices = transcript.choices.iter().enumerate().map(|(index, each)| choice(index, each)).collect();
        let mut whole = self.around(transcript, self.objects[0], choices);
        whole["usage"] = usage(transcript.usage());
        whole
    }

    pub(crate) fn chunk(&self, transcript: &Transcript, choice: Value, frames: &mut Frames) {
        let mut chunk = self.around(transcript, self.objects[1], vec![choice]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        frames.data(chunk);
    }

    /// Writes the end of the stream, if all choices have ended.
    pub(crate) fn close(&self, transcript: &Transcript, frames: &mut Frames) {
        if !transcript.is_whole() {
            return;
        }
        if self.streams_usage {
            let mut chunk = self.around(transcript, self.objects[1], Vec::new());
            chunk["usage"] = usage(transcript.usage());
            frames.data(chunk);
        }
        frames.data("[DONE]");
    }

    fn around(&self, Transcript { id, created, model, .. }: &Transcript, object: &str, choices: Vec<Value>) -> Value {
        let id = format!("{}{id}", self.id_prefix);
        json!({"id": id, "object": object, "created": created, "model": model, "choices": choices})
    }
}

/// The `usage` object. Its last two keys are those of DeepSeek's own API.
fn usage(Usage { prompt, cached, completion, reasoning }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "prompt_cache_hit_tokens": cached,
        "prompt_cache_miss_tokens": prompt - cached,
    })
}

pub(crate) fn finish_reason(choice: &Choice) -> Option<&'static str> {
    Some(match choice.finish_reason.as_ref()? {
        FinishReason::Length => "length",
        _ if choice.calls() > 0 => "tool_calls",
        _ => "stop",
    })
}

/// The `logprobs` entries for the tokens of `scored` that are reasoning, or for those that are not.
pub(crate) fn logprobs(tokenizer: &Tokenizer, scored: &[Scored], of_reasoning: bool) -> Vec<Value> {
    let entry = |&TokenLogprob { id, logprob }: &TokenLogprob| {
        let bytes = tokenizer.bytes(id);
        json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes})
    };
    let with_top = |Scored { logprobs: Logprobs { chosen, top, .. }, .. }: &Scored| {
        let mut chosen = entry(chosen);
        chosen["top_logprobs"] = top.iter().map(entry).collect();
        chosen
    };
    scored.iter().filter(|scored| scored.is_reasoning == of_reasoning).map(with_top).collect()
}

/// Reads `response_format`, as chat completions and completions have it.
pub(crate) fn response_format(root: &Node) -> Result<Option<Schema>> {
    let format = root.get("response_format");
    let details = format.get("json_schema");
    request::schema(&format, &details, details.get("strict").parse::<Option<bool>>()? == Some(true))
}

/// Reads `tool_choice` and `parallel_tool_calls` into `chat`. `name` reads the name of a tool from an object for it.
pub(crate) fn choose_tools(root: &Node, chat: &mut Chat, name: fn(&Node) -> Result<String>) -> Result<()> {
    let mut choice = root.get("tool_choice");
    if choice.tag() == Some("allowed_tools") {
        // The chat API has these fields one level further down.
        let allowed = choice.get("allowed_tools").or(choice);
        chat.allow_only(&allowed.get("tools").items()?.map(|tool| name(&tool)).collect::<Result<_>>()?);
        choice = allowed.get("mode");
    }
    chat.tool_choice = match (choice.value.as_str(), choice.tag()) {
        _ if !choice.is_given() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some("function" | "custom")) => ToolChoice::Named(name(&choice)?),
        _ => return Err(choice.bad("auto, none, required, or an object that names a function or the allowed tools")),
    };
    chat.single_call = root.get("parallel_tool_calls").parse::<Option<bool>>()? == Some(false);
    Ok(())
}
