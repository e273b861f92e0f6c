//! The chat format of DeepSeek-V3 and R1 for conversations with tools.
//!
//! Their templates show how calls and results are written, but list no tools, and lose control tokens after the first
//! call. This format writes every call as they write the first.

use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::special_tokens::SpecialToken::{Assistant, Bos, Eos, ThinkingEnd, ThinkingStart, User};

use super::push;
use crate::markup::{CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, FENCE, SEPARATOR};
use crate::template::ChatTemplate;
use crate::tools::listing;
use crate::typed_messages::{self, instruction, instructions};
use crate::{Conversation, Error, Thinking};

/// Renders the prompt for a model that has this `template`.
pub(crate) fn render(mut conversation: Conversation, template: &ChatTemplate) -> Result<Prompt, Error> {
    let reasons = template.knows_reasoning();
    let prefill = conversation.pop_prefill(reasons);
    match conversation.thinking {
        _ if !reasons && prefill.as_ref().is_some_and(|prefill| prefill.reasoning.is_some()) => {
            return Err(Error::CannotContinueReasoning);
        }
        Thinking::With(_) => return Err(Error::NoEffortLevels),
        Thinking::On if !reasons => return Err(Error::FixedThinking { on: true }),
        Thinking::Off if reasons => return Err(Error::FixedThinking { on: false }),
        _ => {}
    }
    let (mut messages, tools) = (typed_messages::messages(&conversation, true)?, typed_messages::tools(&conversation)?);
    typed_messages::remind_in_place(&mut messages, |_| false);
    let mut prompt = Prompt::new();
    let system = instructions(&messages);
    push(&mut prompt, &[Bos], &system);
    if !tools.is_empty() {
        let gap = if system.is_empty() { "" } else { "\n\n" };
        prompt.push_plain(format!("{gap}## Tools\n\nYou can call these functions:\n{}", listing(&tools)));
        prompt.push_plain("\nTo call them, write:\n");
        let example = ToolCall { id: String::new(), name: "NAME".into(), arguments: r#"{"KEY": "VALUE"}"#.into() };
        push_calls(&mut prompt, &[example]);
    }
    if let Some(format) = conversation.response_format() {
        prompt.push_plain(format!("\n\n{format}"));
    }

    let mut in_results = false;
    let turns = messages.iter().filter(|message| instruction(message).is_none());
    for message in turns {
        let is_result = matches!(message, InputMessage::Tool { .. });
        let follows_results = std::mem::replace(&mut in_results, is_result);
        match (follows_results, is_result) {
            (false, true) => prompt.push_special("<｜tool▁outputs▁begin｜>"),
            (true, true) => prompt.push_plain("\n"),
            (true, false) => prompt.push_special("<｜tool▁outputs▁end｜>"),
            (false, false) => {}
        }
        match message {
            InputMessage::User { content, .. } => push(&mut prompt, &[User], content.as_str()),
            InputMessage::Tool { content, .. } => {
                prompt.push_special("<｜tool▁output▁begin｜>");
                prompt.push_plain(content.as_str());
                prompt.push_special("<｜tool▁output▁end｜>");
            }
            InputMessage::Assistant { content, reasoning_content, tool_calls, .. } => {
                let may_have_reasoning = reasons && reasoning_content.as_deref().is_none_or(str::is_empty);
                let cut = content.rsplit_once(ThinkingEnd.default_str()).filter(|_| may_have_reasoning);
                let answer = cut.map_or(&**content, |(_, answer)| answer);
                push(&mut prompt, if follows_results { &[] } else { &[Assistant] }, answer);
                if let Some(calls) = tool_calls {
                    push_calls(&mut prompt, calls);
                }
                push(&mut prompt, &[Eos], "");
            }
            _ => {}
        }
    }
    match in_results {
        true => prompt.push_special("<｜tool▁outputs▁end｜>"),
        false => push(&mut prompt, &[Assistant], ""),
    }
    match prefill.map_or((None, None), |prefill| (prefill.reasoning, prefill.answer)) {
        (Some(reasoning), None) => push(&mut prompt, &[ThinkingStart], &format!("\n{reasoning}")),
        (Some(reasoning), Some(answer)) => {
            push(&mut prompt, &[ThinkingStart], &format!("\n{reasoning}\n"));
            push(&mut prompt, &[ThinkingEnd], &format!("\n\n{answer}"));
        }
        (None, Some(answer)) => prompt.push_plain(answer),
        (None, None) if !in_results && template.mentions("<｜Assistant｜><think>") => {
            push(&mut prompt, &[ThinkingStart], "\n");
        }
        (None, None) => {}
    }
    Ok(prompt)
}

fn push_calls(prompt: &mut Prompt, calls: &[ToolCall]) {
    prompt.push_special(CALLS_BEGIN);
    for (index, ToolCall { name, arguments, .. }) in calls.iter().enumerate() {
        prompt.push_plain(if index > 0 { "\n" } else { "" });
        prompt.push_special(CALL_BEGIN);
        prompt.push_plain("function");
        prompt.push_special(SEPARATOR);
        prompt.push_plain(format!("{name}\n{FENCE}\n{arguments}\n```"));
        prompt.push_special(CALL_END);
    }
    prompt.push_special(CALLS_END);
}
