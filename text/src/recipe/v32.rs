//! The chat format of DeepSeek-V3.2, which the library lacks: V3's, with `<think>` or `</think>` to open each answer.

use deepseek_recipe_core::messages::InputMessage;
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::special_tokens::SpecialToken::{self, Assistant, Bos, Eos, ThinkingEnd, ThinkingStart, User};

use super::messages;
use crate::{Conversation, Error, Thinking};

pub(super) fn render(conversation: &Conversation) -> Result<Prompt, Error> {
    let thinking = match conversation.thinking {
        Thinking::Usual | Thinking::Off => false,
        Thinking::On => true,
        Thinking::With(_) => return Err(Error::NoEffortLevels),
    };
    let uses_tools = |message: &serde_json::Value| message["role"] == "tool" || message.get("tool_calls").is_some();
    if !conversation.tools.is_empty() || conversation.messages.iter().any(uses_tools) {
        return Err(Error::NoToolFormat);
    }
    let messages = messages::messages(conversation, thinking)?;
    let is_question = |message: &InputMessage| matches!(message, InputMessage::User { .. });
    let last_question = messages.iter().rposition(is_question);

    let mut prompt = Prompt::new();
    push(&mut prompt, &[Bos], &messages.iter().filter_map(instruction).collect::<Vec<_>>().join("\n\n"));
    let mut is_asked = false;
    for (index, message) in messages.iter().enumerate() {
        match message {
            InputMessage::User { content, .. } => {
                push(&mut prompt, &[User], content.as_str());
                is_asked = true;
            }
            InputMessage::Assistant { content, reasoning_content, prefix, .. } => {
                push(&mut prompt, &[Assistant], "");
                // Reasoning from before the last question is dropped.
                let reasoning = reasoning_content.as_ref().filter(|_| Some(index) > last_question);
                if let Some(reasoning) = reasoning {
                    push(&mut prompt, &[ThinkingStart], reasoning);
                }
                if !(*prefix && reasoning.is_some() && content.is_empty()) {
                    push(&mut prompt, &[ThinkingEnd], content);
                }
                if !prefix {
                    push(&mut prompt, &[Eos], "");
                }
                is_asked = false;
            }
            _ => {}
        }
    }
    if is_asked {
        push(&mut prompt, &[Assistant, if thinking { ThinkingStart } else { ThinkingEnd }], "");
    }
    Ok(prompt)
}

/// The text of a message that goes before all turns.
fn instruction(message: &InputMessage) -> Option<&str> {
    match message {
        InputMessage::System { content, .. } => Some(content.as_str()),
        InputMessage::LatestReminder { content } => Some(content),
        _ => None,
    }
}

fn push(prompt: &mut Prompt, tokens: &[SpecialToken], text: &str) {
    for token in tokens {
        prompt.push_special(token.default_str());
    }
    prompt.push_plain(text);
}
