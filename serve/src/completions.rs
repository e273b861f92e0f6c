//! OpenAI's `/v1/completions`: text is continued as it is, with no chat format.

use dsc_engine::{Logprobs, MAX_TOP_LOGPROBS, TokenLogprob};
use dsc_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::json::{Count, Node};
use crate::openai::{Envelope, finish_reason, response_format};
use crate::request::{ApiRequest, Input, Prompt};
use crate::respond::{Frames, Protocol};
use crate::transcript::{Change, Choice, Kind, Scored, Transcript};

/// The default of `max_tokens` in OpenAI's API.
const MAX_TOKENS: usize = 16;

/// The writer of a completion's response.
struct Completion {
    envelope: Envelope,
    has_logprobs: bool,
    /// The text of each prompt that was given as text, if prompts are echoed.
    echoes: Option<Vec<Option<String>>>,
    /// The number of characters that each choice has streamed, for `text_offset`.
    offsets: Vec<usize>,
}

#[derive(Deserialize)]
struct CompletionFields<'a> {
    echo: Option<bool>,
    suffix: Option<&'a str>,
    max_tokens: Option<Count<0>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "text or token ids, or an array of such prompts")]
enum Prompts {
    One(RawPrompt),
    Many(Vec<RawPrompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum RawPrompt {
    Text(String),
    Ids(Vec<u32>),
}

pub(crate) fn read(root: &Node) -> Result<(ApiRequest, Box<dyn Protocol>)> {
    let CompletionFields { echo, suffix, max_tokens } = root.parse()?;
    // Some clients send the chat API's `false` in place of a number.
    let top = root.get("logprobs");
    let top: Option<Count<0, MAX_TOP_LOGPROBS>> = if *top.value == false { None } else { top.parse()? };
    let (is_echoed, logprobs) = (echo == Some(true), top.map(|Count(count)| count));
    let prompts = match suffix {
        None | Some("") => prompts(&root.get("prompt"))?,
        Some(_) if is_echoed => return Err(root.get("echo").bad("false if there is a suffix")),
        Some(suffix) => infills(&root.get("prompt"), suffix)?,
    };
    let text = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
    let echoes = is_echoed.then(|| prompts.iter().map(text).collect());
    // Only a request that scores its prompt can do without a reply.
    let max_tokens = max_tokens.map_or(MAX_TOKENS, |Count(count)| count);
    if max_tokens == 0 && !is_echoed {
        return Err(root.get("max_tokens").bad("a whole number, 1 or more"));
    }
    let mut request = ApiRequest::read(root, Input::Prompts(prompts), Some(max_tokens), &root.get("stop"))?;
    request.schema = response_format(root)?;
    (request.logprobs, request.scores_prompts) = (logprobs, is_echoed && logprobs.is_some());
    let envelope = Envelope::read(root, "cmpl-", ["text_completion"; 2])?;
    Ok((request, Box::new(Completion { envelope, has_logprobs: logprobs.is_some(), echoes, offsets: Vec::new() })))
}

/// Reads the prefixes of fill-in-the-middle prompts. One may be empty, as it is at the start of a file.
fn infills(node: &Node, suffix: &str) -> Result<Vec<Prompt>> {
    let infill = |prefix: &Node| Ok(Prompt::Infill { prefix: prefix.parse()?, suffix: suffix.into() });
    let prompts = node.one_or_many().iter().map(infill).collect::<Result<Vec<_>>>()?;
    if prompts.is_empty() { Err(node.bad("text, or an array of texts")) } else { Ok(prompts) }
}

fn prompts(node: &Node) -> Result<Vec<Prompt>> {
    let prompts = match node.parse()? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    let checked = |prompt| match prompt {
        RawPrompt::Text(text) if !text.is_empty() => Ok(Prompt::Text(text)),
        RawPrompt::Ids(ids) if !ids.is_empty() => Ok(Prompt::Ids(ids)),
        _ => Err(node.bad("text or token ids that are not empty, or an array of such prompts")),
    };
    prompts.into_iter().map(checked).collect()
}

/// A piece of a choice's text, and each of its tokens with its log-probabilities. A prompt's first token has none.
#[derive(Default)]
struct TextRun<'a> {
    text: String,
    tokens: Vec<(u32, Option<&'a Logprobs>)>,
    /// Whether the first token is a BOS that the text does not spell.
    has_hidden_bos: bool,
}

impl<'a> TextRun<'a> {
    fn add(mut self, text: &str, scored: impl IntoIterator<Item = &'a Logprobs>) -> Self {
        self.text += text;
        self.tokens.extend(scored.into_iter().map(|logprobs| (logprobs.chosen.id, Some(logprobs))));
        self
    }
}

impl Completion {
    /// The prompt of the choice with this `index`, if prompts are echoed.
    fn echo<'a>(&self, transcript: &'a Transcript, index: usize) -> Option<TextRun<'a>> {
        let (tokenizer, Choice { prompt, prompt_scores, .. }) = (&transcript.tokenizer, &transcript.choices[index]);
        let given = self.echoes.as_ref()?[index / transcript.choices_per_prompt].clone();
        let spelled = |ids| dsc_text::decode_all(tokenizer, ids).unwrap_or_default();
        let is_special = tokenizer.decode(&prompt[..1]).is_ok_and(|text| text.is_empty());
        let has_hidden_bos = is_special && given.as_ref().is_some_and(|text| !text.starts_with(&spelled(&prompt[..1])));
        let first = TextRun { text: String::new(), tokens: vec![(prompt[0], None)], has_hidden_bos };
        Some(first.add(&given.unwrap_or_else(|| spelled(prompt)), prompt_scores))
    }

    /// The end token's log-probabilities, which an echoed choice lists. Evaluation harnesses drop the last entry and
    /// take the rest for the prompt's, so there must be one.
    fn end_token<'a>(&self, choice: &'a Choice) -> Option<&'a Logprobs> {
        choice.end_logprobs.as_ref().filter(|_| self.echoes.is_some())
    }

    /// The `logprobs` object for `run`. `offset` counts the characters of the earlier tokens, and is advanced past
    /// these.
    fn logprobs(&self, tokenizer: &Tokenizer, run: &TextRun, offset: &mut usize) -> Value {
        if !self.has_logprobs {
            return Value::Null;
        }
        // Tokens that are parts of characters would all decode to U+FFFD, and so collide as keys of `top_logprobs`.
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
            let is_hidden = scores.is_none() && run.has_hidden_bos;
            let width = if is_hidden { 0 } else { tokenizer.bytes(id).iter().filter(is_first_byte).count() };
            std::mem::replace(offset, *offset + width)
        };
        let tokens = || run.tokens.iter();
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
        let (run, finish) = match change {
            Change::FirstToken => (self.echo(transcript, index), None),
            Change::Added(text, scored) => (Some(TextRun::default().add(text, scores(scored))), None),
            Change::Ended(scored) => {
                (Some(TextRun::default().add("", scores(scored).chain(self.end_token(choice)))), finish_reason(choice))
            }
            Change::Started | Change::Opened | Change::Closed => (None, None),
        };
        let Some(run) = run else { return };
        let mut offset = self.offsets[index];
        let logprobs = self.logprobs(&transcript.tokenizer, &run, &mut offset);
        let chunk = json!({"index": index, "text": run.text, "logprobs": logprobs, "finish_reason": finish});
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
