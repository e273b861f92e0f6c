//! The ways of giving `dsc run` a prompt.

use std::io;
use std::path::{Path, PathBuf};

use clap::ArgGroup;
use dsc::{Conversation, Effort, Engine, Error, Image, Result, Thinking};
use dsc_text::{read_text, read_text_file};

const TEXT_FLAGS: [&str; 4] = ["prompt", "prompt_file", "messages", "prompt_ids"];

const THINKING_FLAGS: [&str; 3] = ["thinking", "no_thinking", "reasoning_effort"];

#[derive(clap::Args)]
#[command(next_help_heading = "Prompt")]
#[command(group = ArgGroup::new("input").args(TEXT_FLAGS))]
#[command(group = ArgGroup::new("content").required(true).multiple(true).args(TEXT_FLAGS).arg("image"))]
pub(super) struct PromptFlags {
    /// The user's message, or - to read it from standard input
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the user's message from this file, without its final line ending
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// A conversation: an array of messages, or an object with `messages` and `tools`
    #[arg(long, value_name = "FILE.json")]
    messages: Option<PathBuf>,
    /// Token ids such as 5,100,200, fed as they are: no template and no BOS
    #[arg(long, value_name = "IDS", allow_hyphen_values = true, value_parser = parse_ids, conflicts_with_all = THINKING_FLAGS)]
    prompt_ids: Option<Ids>,
    /// A PNG, JPEG, WebP or GIF file to show the model after the user's message; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "prompt_ids"])]
    image: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["raw", "prompt_ids"])]
    system: Option<String>,
    /// Continue the text, without applying the chat template
    #[arg(long, conflicts_with = "messages", conflicts_with_all = THINKING_FLAGS)]
    raw: bool,
    #[command(flatten)]
    thinking: ThinkingFlags,
}

#[derive(clap::Args)]
pub(super) struct ThinkingFlags {
    /// Reason before answering; the reasoning goes to standard error [default: as the model's makers chose]
    #[arg(long)]
    thinking: bool,
    /// Answer at once
    #[arg(long, conflicts_with_all = ["thinking", "reasoning_effort"])]
    no_thinking: bool,
    /// How thoroughly to reason: low, high, max, or 1 to 100; implies --thinking
    #[arg(long, value_name = "EFFORT", allow_negative_numbers = true)]
    reasoning_effort: Option<Effort>,
}

/// Token ids from the command line. The type is wider than a token id, so that a negative or huge one is reported as
/// outside the vocabulary.
#[derive(Clone)]
pub(super) struct Ids(Vec<i128>);

/// A prompt that has been read, but not yet encoded.
pub(super) enum Prompt {
    Ids(Ids),
    Raw(String),
    /// Text that becomes a user's message if the model has a chat format, and is continued otherwise.
    Text(String),
    Chat(Conversation),
}

impl PromptFlags {
    /// Reads the prompt. This comes before the model is loaded, so that a mistake here costs no download.
    pub(super) fn read(self) -> Result<Prompt> {
        let thinking = self.thinking.thinking();
        let images = self.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
        let has_images = !images.is_empty();
        let chat = |mut conversation: Conversation| {
            images.into_iter().for_each(|image| conversation.attach(image));
            conversation.set_thinking(thinking);
            Prompt::Chat(conversation)
        };
        if let Some(path) = self.messages {
            let mut conversation = Conversation::from_file(&path)?;
            if let Some(system) = self.system {
                conversation.set_system(&system);
            }
            return Ok(chat(conversation));
        }
        if let Some(ids) = self.prompt_ids.filter(|ids| !ids.0.is_empty()) {
            return Ok(Prompt::Ids(ids));
        }
        let text = match (self.prompt, self.prompt_file) {
            (Some(text), _) if text == "-" => {
                without_final_newline(read_text(io::stdin(), Path::new("standard input"))?)
            }
            (_, Some(path)) => without_final_newline(read_text_file(&path)?),
            (text, None) => text.unwrap_or_default(),
        };
        if text.is_empty() && !has_images {
            return Err(dsc_text::Error::EmptyPrompt.into());
        }
        Ok(match self.system {
            None if self.raw => Prompt::Raw(text),
            None if thinking == Thinking::Usual && !has_images => Prompt::Text(text),
            system => chat(Conversation::from_prompt(system.as_deref(), &text)),
        })
    }
}

impl ThinkingFlags {
    pub(super) fn thinking(&self) -> Thinking {
        match self.reasoning_effort {
            Some(effort) => Thinking::With(effort),
            None if self.thinking => Thinking::On,
            None if self.no_thinking => Thinking::Off,
            None => Thinking::Usual,
        }
    }
}

impl Prompt {
    pub(super) fn encode(&self, engine: &Engine) -> Result<Vec<u32>> {
        match self {
            Self::Ids(Ids(ids)) => {
                let vocabulary = engine.vocabulary();
                ids.iter()
                    .map(|&id| id.try_into().map_err(|_| Error::OutsideVocabulary { id: id.to_string(), vocabulary }))
                    .collect()
            }
            Self::Text(text) if engine.tokenizer()?.has_chat_format() => {
                engine.encode_chat(&Conversation::from_prompt(None, text))
            }
            Self::Text(text) | Self::Raw(text) => engine.encode_raw(text),
            Self::Chat(conversation) => engine.encode_chat(conversation),
        }
    }
}

/// Removes one final newline. Editors and `echo` add one, and it would change what the model writes.
fn without_final_newline(mut text: String) -> String {
    if text.ends_with('\n') {
        text.pop();
    }
    text
}

/// Parses comma-separated token ids, which may be in brackets as JSON or Python prints them.
fn parse_ids(text: &str) -> Result<Ids, String> {
    let text = text.trim();
    let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text).trim();
    let parse = |id: &str| id.trim().parse().map_err(|_| format!("`{id}` is not a whole number"));
    list.split_terminator(',').map(parse).collect::<Result<_, _>>().map(Ids)
}
