//! Turns a conversation into a prompt, by the checkpoint's template or by a format that is built in.

use deepseek_recipe_core::prompt::Prompt;

use super::{ChatFormat, Tokenizer, guard, unusable};
use crate::builtin::v3;
use crate::markup::{
    CALL_TOKENS, DsmlNames, FENCE, IMAGE_PLACEHOLDER, Marker, OPEN_LIST, OPEN_TAG, SectionForm, ToolFormat,
};
use crate::template::{ChatTemplate, ToolHistory};
use crate::tools::{bare, listed, tagged};
use crate::{Conversation, Error};

/// A prompt in which control tokens can still be told from text that spells them.
enum Rendered {
    /// A built-in format's output, which lists the ranges of its control tokens.
    Marked(Prompt),
    /// A template's output, in which `wedge` breaks up each spelling of a control token that is mere text.
    Broken { text: String, wedge: char },
}

/// Like [`Tokenizer::encode_chat`], with one of `spans` in place of each image's placeholder.
pub fn encode_chat_with(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    spans: &[Vec<u32>],
) -> Result<Vec<u32>, Error> {
    tokenizer.encode_with_spans(conversation, spans)
}

impl Tokenizer {
    /// Whether the checkpoint has a chat template, or is of a model whose chat format is built in.
    pub fn has_chat_format(&self) -> bool {
        self.chat.is_some()
    }

    /// Whether tool calls can be read from a reply. They cannot if the template asks for a form that is not known.
    pub fn reads_tool_calls(&self) -> bool {
        self.tool_format().is_some()
    }

    /// The text that asks the model for the next assistant message.
    pub fn render_chat(&self, conversation: &Conversation) -> Result<String, Error> {
        Ok(match self.render(conversation)? {
            Rendered::Marked(prompt) => prompt.to_string(),
            Rendered::Broken { text, wedge } => text.replace(wedge, ""),
        })
    }

    /// The ids of [`render_chat`](Self::render_chat). Any BOS is the format's own.
    ///
    /// A control token that a message spells out stays text. An image is one placeholder here, since only a model knows
    /// how many positions it takes.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        self.encode_with_spans(conversation, &[])
    }

    fn encode_with_spans(&self, conversation: &Conversation, spans: &[Vec<u32>]) -> Result<Vec<u32>, Error> {
        let ids = match self.render(conversation)? {
            Rendered::Marked(prompt) => self.encode_marked(&prompt, spans),
            Rendered::Broken { text, wedge } if text.contains(wedge) => guard::encode_broken(self, &text, wedge),
            Rendered::Broken { text, .. } => return self.encode_prompt(&text),
        };
        ids.map_err(|cause| unusable(&self.path, cause))
    }

    pub(crate) fn has_builtin_format(&self) -> bool {
        matches!(self.chat, Some(ChatFormat::Builtin(_)))
    }

    pub(crate) fn tool_format(&self) -> Option<ToolFormat> {
        let template = match self.chat.as_ref()? {
            ChatFormat::Builtin(builtin) => return Some(builtin.tool_format()),
            ChatFormat::Template(template) => template,
        };
        let knows = |token: &str| template.mentions(token) && self.added_token_id(token).is_some();
        Some(if template.lists_tools() && knows(Marker::Dsml.spelling()) {
            ToolFormat::Dsml(if template.mentions(DsmlNames::V32.calls) { DsmlNames::V32 } else { DsmlNames::V4 })
        } else if CALL_TOKENS.into_iter().all(knows) {
            // Models distilled from R1 have its template, but not its tokens, so they do not come here.
            ToolFormat::Sections(if template.mentions(FENCE) { SectionForm::Fenced } else { SectionForm::Bare })
        } else if self.writes_list(template) {
            ToolFormat::Listed
        } else if template.lists_tools() && !template.mentions(OPEN_TAG) {
            return None;
        } else {
            ToolFormat::Tagged
        })
    }

    /// Whether the model writes tool calls as a JSON list after Granite's token. A template that writes earlier calls
    /// itself does not count, as it may put them in any form after that token.
    fn writes_list(&self, template: &ChatTemplate) -> bool {
        template.lists_tools()
            && template.mentions(OPEN_LIST)
            && !template.mentions("tool_calls")
            && self.added_token_id(OPEN_LIST).is_some()
    }

    fn render(&self, conversation: &Conversation) -> Result<Rendered, Error> {
        let format = self.chat.as_ref().ok_or_else(|| Error::NoChatTemplate { dir: self.dir.clone() })?;
        if conversation.ends_with_empty_question() {
            return Err(Error::EmptyPrompt);
        }
        let writes_images = matches!(format, ChatFormat::Builtin(builtin) if builtin.writes_images());
        if !writes_images && let Some(image) = conversation.images().first() {
            return Err(Error::NoVision { image: dsc_images::name_of(image).to_owned() });
        }
        let mut conversation = conversation.clone();
        conversation.order_results();
        conversation.think_if_prefilled()?;
        match format {
            ChatFormat::Builtin(builtin) => builtin.render(&conversation).map(Rendered::Marked),
            ChatFormat::Template(template) => self.render_by(template, conversation),
        }
    }

    /// Renders by a template, after moving all that it would drop into messages that it writes.
    fn render_by(&self, template: &ChatTemplate, mut conversation: Conversation) -> Result<Rendered, Error> {
        if conversation.continues_calls() {
            return Err(template.cannot_continue(&conversation));
        }
        let (format, lists_tools) = (self.tool_format(), template.lists_tools());
        if conversation.uses_tools() && !lists_tools && format == Some(ToolFormat::Sections(SectionForm::Fenced)) {
            return v3::render(conversation, template).map(Rendered::Marked);
        }
        let history = match format {
            Some(ToolFormat::Tagged) if !lists_tools => ToolHistory::UNWRITTEN,
            _ => template.tool_history(&conversation),
        };
        // An escape could hide a control token, so arguments are parsed before the guard sees them.
        if history.takes_text {
            conversation.arguments_as_text()
        } else {
            conversation.arguments_as_objects()
        }
        if let Some(format) = conversation.response_format() {
            conversation.add_to_system(&format);
        }
        let [wedge, end] = guard::unused_letters(&conversation).ok_or(Error::PrivateLetters)?;
        self.guard.break_spellings(&mut conversation, wedge);
        match format {
            _ if history.has_calls => {}
            Some(ToolFormat::Listed) => listed::calls_in_content(&mut conversation)?,
            _ => tagged::calls_in_content(&mut conversation)?,
        }
        if !history.has_results {
            tagged::results_as_questions(&mut conversation);
        }
        match format {
            _ if lists_tools => {}
            Some(ToolFormat::Sections(_)) => bare::tools_in_system_message(&mut conversation)?,
            _ => tagged::tools_in_system_message(&mut conversation)?,
        }
        Ok(Rendered::Broken { text: template.render(conversation, end)?, wedge })
    }

    fn encode_marked(&self, prompt: &Prompt, mut spans: &[Vec<u32>]) -> tokenizers::Result<Vec<u32>> {
        let (text, mut ids, mut done) = (prompt.as_str(), Vec::new(), 0);
        for range in prompt.special_ranges() {
            let token = &text[range.clone()];
            ids.extend(self.encode_plain(&text[done..range.start])?);
            match if token == IMAGE_PLACEHOLDER { spans.split_off_first() } else { None } {
                Some(span) => ids.extend(span),
                None => {
                    ids.push(self.added_token_id(token).ok_or_else(|| format!("it lacks the control token {token}"))?)
                }
            }
            done = range.end;
        }
        ids.extend(self.encode_plain(&text[done..])?);
        Ok(ids)
    }
}
