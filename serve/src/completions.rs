//! OpenAI's `/v1/completions`: text is continued as it is, with no chat format.

use dsc_engine::{Logprobs, MAX_TOP_LOGPROBS, TokenLogprob};
use dsc_text::Tokenizer;
use serde_json::{Map, Value, json};

use crate::ask::{Ask, Input, Prompt};
use crate::error::Result;
use crate::field::Field;
use crate::openai::{Envelope, finish_reason, response_format};
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Choice, Kind, Scored, Transcript};

/// The API's own default.
const MAX_TOKENS: usize = 16;

struct Completion {
    envelope: Envelope,
    has_logprobs: bool,
    /// If prompts are echoed, the text of each that was given as text.
    echoes: Option<Vec<Option<String>>>,
    /// For each choice that has streamed, how many characters its tokens have had.
    offsets: Vec<usize>,
}

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    let (echo, logprobs) = (root.get("echo"), root.get("logprobs"));
    let logprobs = if logprobs.value == Some(&json!(false)) { None } else { logprobs.count(0..=MAX_TOP_LOGPROBS)? };
    let is_echoed = echo.flag()? == Some(true);
    let prompts = match root.get("suffix").text()? {
        None | Some("") => prompts(&root.get("prompt"))?,
        Some(_) if is_echoed => return Err(echo.bad("false if there is a suffix")),
        Some(suffix) => infills(&root.get("prompt"), suffix)?,
    };
    let text = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
    let echoes = is_echoed.then(|| prompts.iter().map(text).collect());
    // A request that only scores its prompt needs no reply.
    let max_tokens = root.get("max_tokens").count(usize::from(!is_echoed)..=usize::MAX)?.unwrap_or(MAX_TOKENS);
    let mut ask = Ask::read(root, Input::Prompts(prompts), Some(max_tokens), &root.get("stop"))?;
    (ask.schema, ask.logprobs, ask.scores_prompts) =
        (response_format(root)?, logprobs, is_echoed && logprobs.is_some());
    let envelope = Envelope::read(root, "cmpl-", ["text_completion"; 2])?;
    Ok((ask, Box::new(Completion { envelope, has_logprobs: logprobs.is_some(), echoes, offsets: Vec::new() })))
}

/// The prefix may be empty, as it is at the start of a file.
fn infills(field: &Field, suffix: &str) -> Result<Vec<Prompt>> {
    let infill = |prefix: &Field| Ok(Prompt::Infill { prefix: prefix.required_text()?.into(), suffix: suffix.into() });
    let prompts = field.one_or_many().iter().map(infill).collect::<Result<Vec<_>>>()?;
    if prompts.is_empty() { Err(field.bad("text, or an array of texts")) } else { Ok(prompts) }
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

/// A stretch of a choice: its text, and each of its tokens with their scores. A prompt's first token has none.
#[derive(Default)]
struct Stretch<'a> {
    text: String,
    tokens: Vec<(u32, Option<&'a Logprobs>)>,
    /// Whether the first token is a BOS that the text does not spell.
    has_hidden_bos: bool,
}

impl<'a> Stretch<'a> {
    fn add(mut self, text: &str, scored: impl IntoIterator<Item = &'a Logprobs>) -> Self {
        self.text += text;
        self.tokens.extend(scored.into_iter().map(|logprobs| (logprobs.chosen.id, Some(logprobs))));
        self
    }
}

impl Completion {
    /// The prompt of the choice with this `index`, if prompts are echoed.
    fn echo<'a>(&self, transcript: &'a Transcript, index: usize) -> Option<Stretch<'a>> {
        let (tokenizer, Choice { prompt, prompt_scores, .. }) = (&transcript.tokenizer, &transcript.choices[index]);
        let given = self.echoes.as_ref()?[index / transcript.choices_per_prompt].clone();
        let spelled = |ids| dsc_text::decode_all(tokenizer, ids).unwrap_or_default();
        let is_special = tokenizer.decode(&prompt[..1]).is_ok_and(|text| text.is_empty());
        let has_hidden_bos = is_special && given.as_ref().is_some_and(|text| !text.starts_with(&spelled(&prompt[..1])));
        let first = Stretch { text: String::new(), tokens: vec![(prompt[0], None)], has_hidden_bos };
        Some(first.add(&given.unwrap_or_else(|| spelled(prompt)), prompt_scores))
    }

    /// The end token's scores, which an echoed choice lists. Harnesses drop its last entry, and take the rest for the prompt's.
    fn end_token<'a>(&self, choice: &'a Choice) -> Option<&'a Logprobs> {
        choice.end_logprobs.as_ref().filter(|_| self.echoes.is_some())
    }

    /// `offset` counts the characters of the tokens before these.
    fn logprobs(&self, tokenizer: &Tokenizer, stretch: &Stretch, offset: &mut usize) -> Value {
        if !self.has_logprobs {
            return Value::Null;
        }
        // Parts of characters would all be spelled alike, and these are keys.
        let spell = |id| match String::from_utf8(tokenizer.bytes(id)) {
            Ok(text) => text,
            Err(error) => error.as_bytes().iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        };
        let top = |Logprobs { chosen, top, .. }: &Logprobs| {
            let entry = |&TokenLogprob { id, logprob }: &TokenLogprob| (spell(id), logprob.into());
            top.iter().chain([chosen]).map(entry).collect::<Map<_, _>>()
        };
        let start = |&(id, scores): &(u32, Option<_>)| {
            let is_first_byte = |byte: &&u8| !(0x80..0xC0).contains(*byte);
            let is_hidden = scores.is_none() && stretch.has_hidden_bos;
            let width = if is_hidden { 0 } else { tokenizer.bytes(id).iter().filter(is_first_byte).count() };
            std::mem::replace(offset, *offset + width)
        };
        let tokens = || stretch.tokens.iter();
        json!({
            "tokens": tokens().map(|&(id, _)| spell(id)).collect::<Value>(),
            "token_logprobs": tokens().map(|(_, scores)| scores.map(|scores| scores.chosen.logprob)).collect::<Value>(),
            "top_logprobs": tokens().map(|(_, scores)| scores.map(top)).collect::<Value>(),
            "text_offset": tokens().map(start).collect::<Value>(),
        })
    }
}

impl Protocol for Completion {
    fn whole(&self, transcript: &Transcript) -> Value {
        self.envelope.whole(transcript, |index, choice| {
            let scored = scores(&choice.scored).chain(self.end_token(choice));
            let all = self.echo(transcript, index).unwrap_or_default().add(&choice.text(&Kind::Content), scored);
            let logprobs = self.logprobs(&transcript.tokenizer, &all, &mut 0);
            json!({"index": index, "text": all.text, "logprobs": logprobs, "finish_reason": finish_reason(choice)})
        })
    }

    fn stream(&mut self, transcript: &Transcript, index: usize, change: Change, frames: &mut Frames) {
        self.offsets.resize(transcript.choices.len(), 0);
        let choice = &transcript.choices[index];
        let (stretch, finish) = match change {
            Change::FirstToken => (self.echo(transcript, index), None),
            Change::Added(text, scored) => (Some(Stretch::default().add(text, scores(scored))), None),
            Change::Ended(scored) => {
                (Some(Stretch::default().add("", scores(scored).chain(self.end_token(choice)))), finish_reason(choice))
            }
            Change::Started | Change::Opened | Change::Closed => (None, None),
        };
        let Some(stretch) = stretch else { return };
        let mut offset = self.offsets[index];
        let logprobs = self.logprobs(&transcript.tokenizer, &stretch, &mut offset);
        let chunk = json!({"index": index, "text": stretch.text, "logprobs": logprobs, "finish_reason": finish});
        self.offsets[index] = offset;
        self.envelope.chunk(transcript, chunk, frames);
        if finish.is_some() {
            self.envelope.close(transcript, frames);
        }
    }
}

fn scores(scored: &[Scored]) -> impl Iterator<Item = &Logprobs> {
    scored.iter().map(|scored| &scored.logprobs)
}
