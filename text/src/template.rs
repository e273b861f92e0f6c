//! Finds a checkpoint's chat template and renders conversations with it.
//!
//! A template is compiled only when it is rendered, so a broken one does not stand in the way of plain completion.

mod dialect;
mod python;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use self::dialect::Failure;
use crate::files::{ConfigFile, read_optional, unify_line_endings};
use crate::{Conversation, Error};

pub(crate) struct ChatTemplate {
    default: Source,
    /// Takes over when the conversation offers tools.
    tool_use: Option<Source>,
    /// `bos_token` and the like, with their text.
    named_tokens: BTreeMap<&'static str, String>,
}

struct Source {
    path: PathBuf,
    text: String,
}

impl ChatTemplate {
    /// As in transformers, `chat_template.jinja` wins over the key in `tokenizer_config.json`.
    pub(crate) fn open(
        dir: &Path,
        config: &ConfigFile,
        named_tokens: BTreeMap<&'static str, String>,
    ) -> Result<Option<Self>, Error> {
        let (default, tool_use) = match Source::from_file(dir.join("chat_template.jinja"))? {
            Some(default) => (default, Source::from_file(dir.join("additional_chat_templates/tool_use.jinja"))?),
            None => {
                const EXPECTED: &str = "a string, or a list of named templates with one named `default`";
                let named = |name| Source::from_config(config, name);
                let Some(default) = config.read("chat_template", EXPECTED, |_| named("default"))? else {
                    return Ok(None);
                };
                (default, named("tool_use"))
            }
        };
        Ok((!default.text.trim().is_empty()).then_some(Self { default, tool_use, named_tokens }))
    }

    pub(crate) fn ignores_tools(&self, conversation: &Conversation) -> bool {
        !conversation.tools.is_empty() && !self.source_for(conversation).text.contains("tools")
    }

    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String, Error> {
        let Source { path, text } = self.source_for(conversation);
        let mut messages = conversation.messages.clone();
        // `developer` is a newer name for `system`, and a template that predates it would drop the message.
        if !text.contains("developer") {
            for message in messages.iter_mut().filter(|message| message["role"] == "developer") {
                message["role"] = "system".into();
            }
        }
        let variables = minijinja::context! {
            messages,
            tools => Some(&conversation.tools).filter(|tools| !tools.is_empty()),
            documents => (),
            add_generation_prompt => true,
            ..minijinja::Value::from_serialize(&self.named_tokens)
        };
        dialect::render(text, variables).map_err(|failure| match failure {
            Failure::Raised(reason) => Error::ConversationRefused { path: path.clone(), reason },
            Failure::Broken(problem) => Error::Template { path: path.clone(), problem },
        })
    }

    fn source_for(&self, conversation: &Conversation) -> &Source {
        self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty()).unwrap_or(&self.default)
    }
}

impl Source {
    fn from_file(path: PathBuf) -> Result<Option<Self>, Error> {
        Ok(read_optional(&path)?.map(|text| Self { path, text }))
    }

    fn from_config(config: &ConfigFile, name: &str) -> Option<Self> {
        let text = match config.get("chat_template")? {
            Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
            Value::Object(by_name) => by_name.get(name)?,
            only if name == "default" => only,
            _ => return None,
        };
        // Jinja does the same to a template's own line endings.
        Some(Self { path: config.path.clone(), text: unify_line_endings(text.as_str()?.into()) })
    }
}
