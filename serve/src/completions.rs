//! OpenAI's `/v1/completions`: text is continued as it is, with no chat format.

use dsc_engine::{Logprobs, MAX_TOP_LOGPROBS, TokenLogprob};
use dsc_text::Tokenizer;
use serde_json::{Map, Value, json};

use crate::ask::{self, Ask, Input, Prompt};
use crate::error::Result;
use crate::field::Field;
use crate::openai::{Envelope, finish_reason};
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Kind, Scored, Transcript};

/// The API's own default.
const MAX_TOKENS: usize = 16;

struct Completion {
    envelope: Envelope,
    has_logprobs: bool,
    /// For each prompt, what goes before its replies.
    echoes: Vec<String>,
    /// For each choice that has streamed, how many characters its tokens have had.
    offsets: Vec<usize>,
}

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    root.get("suffix").refuse_unless(&json!(""))?;
    let prompts = prompts(&root.get("prompt"))?;
    let (echo, logprobs) = (root.get("echo"), root.get("logprobs"));
    let logprobs = if logprobs.value == Some(&json!(false)) { None } else { logprobs.count(0..=MAX_TOP_LOGPROBS)? };
    let echoed = |prompt: &Prompt| match (echo.flag()?, prompt) {
        (Some(true), Prompt::Text(text)) if logprobs.is_none() => Ok(text.clone()),
        (Some(true), _) => Err(echo.unsupported("it echoes only text, and without logprobs")),
        _ => Ok(String::new()),
    };
    let echoes = prompts.iter().map(echoed).collect::<Result<_>>()?;
    let mut ask = Ask::read(root, Input::Prompts(prompts), &root.get("max_tokens"), &root.get("stop"))?;
    let format = root.get("response_format");
    ask.schema = ask::schema(&format, &format.get("json_schema").get("schema"))?;
    (ask.max_tokens, ask.logprobs) = (ask.max_tokens.or(Some(MAX_TOKENS)), logprobs);
    let envelope = Envelope::read(root, "cmpl-", ["text_completion"; 2])?;
    Ok((ask, Box::new(Completion { envelope, has_logprobs: logprobs.is_some(), echoes, offsets: Vec::new() })))
}

fn prompts(field: &Field) -> Result<Vec<Prompt>> {
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    let one = |prompt: &Value| match prompt {
        Value::String(text) if !text.is_empty() => Some(Prompt::Text(text.clone())),
        Value::Array(ids) if !ids.is_empty() => ids.iter().map(id).collect::<Option<_>>().map(Prompt::Ids),
        _ => None,
    };
    let many = |all: &Value| all.as_array().filter(|all| !all.is_empty())?.iter().map(one).collect();
    let prompts = field.value.and_then(|value| one(value).map(|prompt| vec![prompt]).or_else(|| many(value)));
    prompts.ok_or_else(|| field.bad("text or token ids that are not empty, or an array of such prompts"))
}

impl Completion {
    /// `offset` counts the characters of the tokens before these.
    fn logprobs(&self, tokenizer: &Tokenizer, scored: &[Scored], offset: &mut usize) -> Value {
        if !self.has_logprobs {
            return Value::Null;
        }
        // Parts of characters would all be spelled alike, and these are keys.
        let spell = |id| match String::from_utf8(tokenizer.bytes(id)) {
            Ok(text) => text,
            Err(error) => error.as_bytes().iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        };
        let top = |Scored { logprobs: Logprobs { chosen, top, .. }, .. }: &Scored| {
            let entry = |&TokenLogprob { id, logprob }: &TokenLogprob| (spell(id), logprob.into());
            top.iter().chain([chosen]).map(entry).collect::<Map<_, _>>()
        };
        let start = |scored: &Scored| {
            let is_first_byte = |byte: &&u8| !(0x80..0xC0).contains(*byte);
            std::mem::replace(
                offset,
                *offset + tokenizer.bytes(scored.logprobs.chosen.id).iter().filter(is_first_byte).count(),
            )
        };
        json!({
            "tokens": scored.iter().map(|scored| spell(scored.logprobs.chosen.id)).collect::<Value>(),
            "token_logprobs": scored.iter().map(|scored| scored.logprobs.chosen.logprob).collect::<Value>(),
            "top_logprobs": scored.iter().map(top).collect::<Value>(),
            "text_offset": scored.iter().map(start).collect::<Value>(),
        })
    }
}

impl Protocol for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.envelope.whole(transcript, |index, choice| {
            let text = self.echoes[index / transcript.choices_per_prompt].clone() + &choice.text(&Kind::Content);
            let logprobs = self.logprobs(&transcript.tokenizer, &choice.scored, &mut 0);
            json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason(choice)})
        })
    }

    fn stream(&mut self, transcript: &Transcript, index: usize, change: Change, frames: &mut Frames) {
        self.offsets.resize(transcript.choices.len(), 0);
        let echo = self.echoes[index / transcript.choices_per_prompt].as_str();
        let (text, scored, finish) = match change {
            Change::Started if !echo.is_empty() => (echo, &[][..], None),
            Change::Added(text, scored) => (text, scored, None),
            Change::Ended(scored) => ("", scored, finish_reason(&transcript.choices[index])),
            Change::Started | Change::Opened | Change::Closed => return,
        };
        let mut offset = self.offsets[index];
        let logprobs = self.logprobs(&transcript.tokenizer, scored, &mut offset);
        let chunk = json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish});
        self.offsets[index] = offset;
        self.envelope.chunk(transcript, chunk, frames);
        if finish.is_some() {
            self.envelope.close(transcript, frames);
        }
    }
}
