//! The chat format of DeepSeek-V3.2, which the library lacks: V3's turns, with `<think>` or `</think>` to open each
//! answer, and tool calls in DSML.

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::special_tokens::SpecialToken::{Assistant, Bos, Dsml, Eos, ThinkingEnd, ThinkingStart, User};
use serde_json::{Map, Value};

use super::push;
use crate::tools::listing;
use crate::typed_messages::{self, instructions};
use crate::{Conversation, Error, Thinking};

/// The words with which the model was trained, up to the list of tools, as DeepSeek's `encoding_dsv32.py` has them.
/// `¦` stands for the DSML token.
const TOOLS_HEAD: &str = r#"## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<¦function_calls>" block like the following as part of your reply to the user:
<¦function_calls>
<¦invoke name="$FUNCTION_NAME">
<¦parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</¦parameter>
...
</¦invoke>
<¦invoke name="$FUNCTION_NAME2">
...
</¦invoke>
</¦function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<¦function_calls>
...
</¦function_calls>

<function_results>
...
</function_results>

"#;

pub(super) fn render(conversation: &Conversation) -> Result<Prompt, Error> {
    let thinking = match conversation.thinking {
        Thinking::Usual | Thinking::Off => false,
        Thinking::On => true,
        Thinking::With(_) => return Err(Error::NoEffortLevels),
    };
    let (mut messages, tools) =
        (typed_messages::messages(conversation, thinking)?, typed_messages::tools(conversation)?);
    let is_question = |message: &InputMessage| matches!(message, InputMessage::User { .. });
    let last_question = messages.iter().rposition(is_question);
    // A reminder is no question, so the reasoning before it stays, and the prompt with it.
    typed_messages::remind_in_place(&mut messages, |_| false);

    let mut prompt = Prompt::new();
    push(&mut prompt, &[Bos], &instructions(&messages));
    if !tools.is_empty() {
        push_markup(&mut prompt, &format!("\n\n{TOOLS_HEAD}"));
        push(&mut prompt, &[ThinkingStart], "...thinking about results");
        push(&mut prompt, &[ThinkingEnd], "\n\nHere are the functions available in JSONSchema format:\n");
        prompt.push_plain(format!("<functions>\n{}</functions>\n", listing(&tools)));
    }
    if let Some(format) = conversation.response_format() {
        prompt.push_plain(format!("\n\n{format}"));
    }
    // `asked` is the kind of the latest turn, while that awaits an answer.
    let mut asked = None;
    for (index, message) in messages.iter().enumerate() {
        match message {
            InputMessage::User { content, .. } => {
                if asked.replace(Asked::Question) == Some(Asked::Results) {
                    prompt.push_plain("\n</function_results>");
                }
                push(&mut prompt, &[User], content.as_str());
            }
            InputMessage::Tool { content, .. } => {
                if asked.replace(Asked::Results) != Some(Asked::Results) {
                    prompt.push_plain("\n\n<function_results>");
                }
                prompt.push_plain(format!("\n<result>{}</result>", content.as_str()));
            }
            InputMessage::Assistant { content, reasoning_content, tool_calls, prefix } => {
                asked.take().unwrap_or(Asked::Question).open_answer(&mut prompt);
                // Reasoning from before the last question is dropped.
                let reasoning = reasoning_content.as_ref().filter(|_| Some(index) > last_question);
                if let Some(reasoning) = reasoning {
                    push(&mut prompt, &[ThinkingStart], reasoning);
                }
                if !(*prefix && reasoning.is_some() && content.is_empty()) {
                    push(&mut prompt, &[ThinkingEnd], content);
                }
                if let Some(calls) = tool_calls {
                    push_calls(&mut prompt, calls);
                }
                if !prefix {
                    push(&mut prompt, &[Eos], "");
                }
            }
            _ => {}
        }
    }
    if let Some(asked) = asked {
        asked.open_answer(&mut prompt);
        push(&mut prompt, &[if thinking { ThinkingStart } else { ThinkingEnd }], "");
    }
    Ok(prompt)
}

/// A kind of turn that the model has to answer.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    Question,
    Results,
}

impl Asked {
    fn open_answer(self, prompt: &mut Prompt) {
        match self {
            Self::Question => push(prompt, &[Assistant], ""),
            Self::Results => prompt.push_plain("\n</function_results>\n\n"),
        }
    }
}

fn push_calls(prompt: &mut Prompt, calls: &[ToolCall]) {
    push_markup(prompt, "\n\n<¦function_calls>\n");
    for ToolCall { name, arguments, .. } in calls {
        push_markup(prompt, "<¦invoke name=");
        prompt.push_plain(format!("\"{name}\">\n"));
        // A model can write arguments that are no JSON object, and a client then sends them back.
        let parsed: Map<String, Value> = serde_json::from_str(arguments)
            .unwrap_or_else(|_| Map::from_iter([("arguments".into(), (**arguments).into())]));
        for (index, (key, value)) in parsed.iter().enumerate() {
            push_markup(prompt, if index > 0 { "\n<¦parameter" } else { "<¦parameter" });
            let text = value.as_str().map_or_else(|| stringify_python_style(value), String::from);
            prompt.push_plain(format!(" name=\"{key}\" string=\"{}\">{text}", value.is_string()));
            push_markup(prompt, "</¦parameter>");
        }
        push_markup(prompt, "\n</¦invoke>\n");
    }
    push_markup(prompt, "</¦function_calls>");
}

/// Adds text of our own, in which `¦` stands for the DSML token.
fn push_markup(prompt: &mut Prompt, markup: &str) {
    for (index, text) in markup.split('¦').enumerate() {
        push(prompt, if index > 0 { &[Dsml] } else { &[] }, text);
    }
}
