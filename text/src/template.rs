//! Finds a checkpoint's chat template and renders conversations with it.
//!
//! A template is compiled only when it is rendered, so a broken one does not stand in the way of plain completion.

mod probes;
mod render;

use std::collections::BTreeMap;
use std::path::PathBuf;

use minijinja::context;
use serde_json::{Value, json};

pub(crate) use self::probes::ToolHistory;
use crate::conversation::Prefill;
use crate::files::{ConfigFile, TextFiles, unify_line_endings};
use crate::jinja::Failure;
use crate::{Conversation, Error, Thinking};

/// A checkpoint's Jinja chat template.
pub(crate) struct ChatTemplate {
    default: Source,
    /// The template that is used instead when the conversation offers tools.
    tool_use: Option<Source>,
    /// The special tokens that a template knows by name, such as `bos_token`, with their text.
    named_tokens: BTreeMap<&'static str, String>,
}

/// The text of a template, and the file that errors name.
struct Source {
    path: PathBuf,
    text: String,
}

impl ChatTemplate {
    /// Finds the checkpoint's template, if it has one. As in transformers, `chat_template.jinja` wins over the key in
    /// `tokenizer_config.json`.
    pub(crate) fn open(
        files: &TextFiles,
        config: &ConfigFile,
        named_tokens: BTreeMap<&'static str, String>,
    ) -> Result<Option<Self>, Error> {
        let (default, tool_use) = match Source::from_file(files, "chat_template.jinja")? {
            Some(default) => (default, Source::from_file(files, "additional_chat_templates/tool_use.jinja")?),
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

    /// Whether the template has a place for the tools that a conversation offers.
    pub(crate) fn lists_tools(&self) -> bool {
        self.mentions("tools")
    }

    /// Whether the template for conversations with tools has this text.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.tool_use.as_ref().unwrap_or(&self.default).text.contains(text)
    }

    /// Whether the model reasons. R1 opens its own reasoning, and its template shows that only by cutting the reasoning
    /// from earlier replies.
    pub(crate) fn knows_reasoning(&self) -> bool {
        self.default.text.contains("think>")
    }

    pub(crate) fn cannot_continue(&self, conversation: &Conversation) -> Error {
        Error::CannotContinue { path: self.source_for(conversation).path.clone() }
    }

    /// Renders the prompt, which stops within a last answer that is to be continued. Templates have no switch for that,
    /// so the place is marked with `end`, which the conversation must not have.
    pub(crate) fn render(&self, mut conversation: Conversation, end: char) -> Result<String, Error> {
        self.place_system_messages(&mut conversation);
        match conversation.pop_prefill(self.knows_reasoning()) {
            None => self.render_all(&conversation),
            Some(Prefill { reasoning: Some(reasoning), answer }) if !conversation.messages.is_empty() => {
                self.continue_reasoning(conversation, &reasoning, answer)
            }
            Some(Prefill { reasoning: Some(_), .. }) => Err(self.cannot_continue(&conversation)),
            Some(Prefill { answer: None, .. }) if !conversation.messages.is_empty() => self.open_answer(&conversation),
            Some(Prefill { answer, .. }) => {
                let content = format!("{}{end}", answer.unwrap_or_default());
                conversation.messages.push(json!({"role": "assistant", "content": content}));
                let mut prompt = self.render_all(&conversation)?;
                prompt.truncate(prompt.rfind(end).ok_or_else(|| self.cannot_continue(&conversation))?);
                Ok(prompt)
            }
        }
    }

    /// Renders a prompt that ends within or after `reasoning`. Most templates drop an answer's reasoning, so it is
    /// added to the prompt that opens the answer.
    fn continue_reasoning(
        &self,
        mut conversation: Conversation,
        reasoning: &str,
        answer: Option<String>,
    ) -> Result<String, Error> {
        conversation.require_thinking()?;
        if !self.knows_reasoning() {
            return Err(Error::CannotContinueReasoning);
        }
        let mut prompt = self.open_answer(&conversation)?;
        if !prompt.trim_end().ends_with("<think>") {
            prompt += "<think>\n";
        }
        // A model that breaks the line after one tag does so around the other too.
        let gap = if prompt.ends_with('\n') { "\n" } else { "" };
        prompt += reasoning;
        prompt.extend(answer.map(|answer| format!("{gap}</think>{gap}{gap}{answer}")));
        Ok(prompt)
    }

    /// Renders a prompt that ends with the header of a new answer. Some templates write one only after a question.
    fn open_answer(&self, conversation: &Conversation) -> Result<String, Error> {
        let prompt = self.render_all(conversation)?;
        if conversation.messages.last().is_some_and(|last| last["role"] == "user" || last["role"] == "tool") {
            return Ok(prompt);
        }
        let header = self.header(conversation, self.thinking_variables(conversation)?);
        Ok(if prompt.ends_with(&header) { prompt } else { prompt + &header })
    }

    /// Rewrites the system messages that the template would drop, refuse or move.
    fn place_system_messages(&self, conversation: &mut Conversation) {
        let text = &self.source_for(conversation).text;
        // These are newer kinds of system message, and a template that predates them would drop the message.
        for role in ["developer", "latest_reminder"].into_iter().filter(|role| !text.contains(role)) {
            for message in conversation.messages.iter_mut().filter(|message| message["role"] == role) {
                message["role"] = "system".into();
            }
        }
        let has_more = conversation.messages.iter().skip(1).any(|message| message["role"] == "system");
        if has_more && !self.keeps_system_messages(conversation) {
            conversation.fold_system_messages();
        }
    }

    /// Renders all messages. A template that drops the system message, or refuses it or a role twice in a row, gets
    /// turns that alternate.
    fn render_all(&self, conversation: &Conversation) -> Result<String, Error> {
        let variables = self.thinking_variables(conversation)?;
        let first = &conversation.messages[0];
        let system = first["content"].as_str().filter(|_| first["role"] == "system").unwrap_or_default().trim();
        match self.render_with(conversation, variables.clone()) {
            Ok(prompt) if prompt.contains(system) => Ok(prompt),
            first_try @ (Ok(_) | Err(Error::ConversationRefused { .. })) => {
                let mut alternating = conversation.clone();
                alternating.alternate_turns();
                let second_try = self.render_with(&alternating, variables).ok();
                second_try.filter(|prompt| prompt.contains(system)).map_or(first_try, Ok)
            }
            Err(error) => Err(error),
        }
    }

    /// The variables that say what the conversation asks about thinking. Fails if the template would pay them no heed.
    fn thinking_variables(&self, conversation: &Conversation) -> Result<minijinja::Value, Error> {
        let Source { path, text } = self.source_for(conversation);
        let on = match conversation.thinking {
            Thinking::Usual => return Ok(context! {}),
            Thinking::With(_) if !text.contains("reasoning_effort") => {
                return Err(Error::NoEffort { path: path.clone() });
            }
            Thinking::With(effort) => {
                let reasoning_effort = effort.name().map_or(effort.score().into(), minijinja::Value::from);
                return Ok(context! { reasoning_effort, ..thinking_switch(true) });
            }
            Thinking::On => true,
            Thinking::Off => false,
        };
        match self.heeds_thinking(conversation, on)? {
            true => Ok(thinking_switch(on)),
            false => Err(Error::NoThinkingSwitch { path: path.clone(), on }),
        }
    }

    /// Runs the template. `variables` add to those that transformers sets, or replace them.
    fn render_with(&self, conversation: &Conversation, variables: minijinja::Value) -> Result<String, Error> {
        let Source { path, text } = self.source_for(conversation);
        let usual = context! {
            messages => &conversation.messages,
            tools => Some(&conversation.tools).filter(|tools| !tools.is_empty()),
            documents => (),
            add_generation_prompt => true,
            ..minijinja::Value::from_serialize(&self.named_tokens)
        };
        render::render(text, context! { ..variables, ..usual }).map_err(|failure| match failure {
            Failure::Raised(reason) => Error::ConversationRefused { path: path.clone(), reason },
            Failure::Broken(problem) => Error::Template { path: path.clone(), problem },
        })
    }

    fn source_for(&self, conversation: &Conversation) -> &Source {
        self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty()).unwrap_or(&self.default)
    }
}

/// The template variables that turn thinking on or off. DeepSeek's templates use the first name, and Qwen's the second.
fn thinking_switch(on: bool) -> minijinja::Value {
    context! { thinking => on, enable_thinking => on }
}

impl Source {
    fn from_file(files: &TextFiles, name: &str) -> Result<Option<Self>, Error> {
        Ok(files.read(name)?.map(|text| Self { path: files.path_of(name), text }))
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
