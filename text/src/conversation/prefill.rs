//! Assistant prefill: a last message that is the start of an answer, which the model is to continue.

use serde_json::Value;

use super::Conversation;
use crate::markup::Marker;
use crate::{Error, Thinking};

pub(super) const REASONING_KEYS: [&str; 2] = ["reasoning_content", "reasoning"];

/// The start of an answer. If it has neither part, the answer has only been opened.
#[derive(Debug)]
pub(crate) struct Prefill {
    pub(crate) reasoning: Option<String>,
    /// The text after the reasoning. If this is present, the reasoning is over.
    pub(crate) answer: Option<String>,
}

impl Conversation {
    /// Takes off a last message that is to be continued. If the model `reasons`, its content may have the reasoning
    /// too.
    pub(crate) fn pop_prefill(&mut self, reasons: bool) -> Option<Prefill> {
        let last = self.messages.pop_if(|last| is_continued(last))?;
        let content = last["content"].as_str().unwrap_or_default();
        let thought = content.strip_prefix(Marker::Think.spelling());
        let (reasoning, answer) = match (reasoning(&last), content.split_once(Marker::EndThink.spelling())) {
            (None, Some((before, after))) if reasons => {
                let before = before.strip_prefix(Marker::Think.spelling()).unwrap_or(before);
                (Some(before.trim_matches('\n')), Some(after.trim_start_matches('\n')))
            }
            (None, None) if reasons && thought.is_some() => (thought.map(|text| text.trim_start_matches('\n')), None),
            (reasoning, _) => (reasoning, Some(content).filter(|content| !content.is_empty())),
        };
        Some(Prefill { reasoning: reasoning.map(String::from), answer: answer.map(String::from) })
    }

    /// Turns thinking on if the answer that is to be continued has reasoning, which would otherwise be dropped. If
    /// thinking has been turned off, the content is continued without it, as in DeepSeek's encoders.
    pub(crate) fn think_if_prefilled(&mut self) -> Result<(), Error> {
        let Some(last) = self.messages.last_mut().filter(|last| is_continued(last) && has_reasoning(last)) else {
            return Ok(());
        };
        if self.thinking != Thinking::Off || last["content"].as_str().is_none_or(str::is_empty) {
            return self.require_thinking();
        }
        last.as_object_mut().expect("a message is an object").retain(|key, _| !REASONING_KEYS.contains(&&**key));
        Ok(())
    }

    pub(crate) fn require_thinking(&mut self) -> Result<(), Error> {
        match self.thinking {
            Thinking::Off => return Err(Error::CannotContinueReasoning),
            Thinking::Usual => self.thinking = Thinking::On,
            Thinking::On | Thinking::With(_) => {}
        }
        Ok(())
    }

    pub(crate) fn continues_calls(&self) -> bool {
        self.messages.last().is_some_and(|last| is_continued(last) && last.get("tool_calls").is_some())
    }
}

pub(super) fn is_continued(message: &Value) -> bool {
    message["role"] == "assistant" && (message["prefix"] == true || message["wo_eos"] == true)
}

/// Whether the message has reasoning apart from its content, in which case `</think>` in the content is mere text.
pub(crate) fn has_reasoning(message: &Value) -> bool {
    reasoning(message).is_some()
}

fn reasoning(message: &Value) -> Option<&str> {
    REASONING_KEYS.into_iter().find_map(|key| message[key].as_str().filter(|text| !text.is_empty()))
}
