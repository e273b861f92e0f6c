//! The forms in which models call tools.

pub(crate) mod bare;
pub(crate) mod listed;
pub(crate) mod tagged;

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::tools::ToolDefinition;
use serde_json::{Value, json};

use crate::recipe::messages;
use crate::{Conversation, Error};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ToolFormat {
    /// DeepSeek-V3.2 and later: elements whose names start with the token `｜DSML｜`.
    Dsml(DsmlNames),
    /// DeepSeek-V3, R1 and V3.1: a name and JSON between control tokens.
    Sections(SectionForm),
    /// A JSON object between `<tool_call>` tags. It is Qwen's form, and is taught to models that have none.
    Tagged,
    /// A JSON list of such objects after `<|tool_call|>` or `<tool_call>`, with no closing tag. It is Granite's form.
    Listed,
}

impl ToolFormat {
    /// Whether a call is a JSON object of its name and arguments, which plain text can open.
    pub(crate) fn is_json(self) -> bool {
        matches!(self, Self::Tagged | Self::Listed)
    }
}

/// What stands between the control tokens of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SectionForm {
    /// V3 and R1 write `function`, the separator, the name, and the JSON in a code fence.
    Fenced,
    /// V3.1 and V3.2-Exp write the name, the separator and the JSON.
    Bare,
}

/// What follows `｜DSML｜` in each kind of element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DsmlNames {
    pub(crate) calls: &'static str,
    pub(crate) invoke: &'static str,
    pub(crate) parameter: &'static str,
}

impl DsmlNames {
    pub(crate) const V32: Self = Self { calls: "function_calls", invoke: "invoke", parameter: "parameter" };
    pub(crate) const V4: Self = Self { calls: "tool_calls", ..Self::V32 };
    pub(crate) const V41: Self = Self { calls: " calls", invoke: " invoke", parameter: " parameter" };
}

/// The text with which a system message offers more `tools` in the midst of a conversation, as V4.1's encoder writes it.
/// Each is an object with a name, a description and parameters.
pub fn announce_tools<'a>(tools: impl IntoIterator<Item = &'a Value>) -> String {
    let lines: Vec<String> = tools.into_iter().map(stringify_python_style).collect();
    format!("### Updated Tool Schemas\n\n{}", lines.join("\n"))
}

/// Takes the calls out of each message that has any, and gives it the content that `write` makes of its content and them.
fn move_calls(conversation: &mut Conversation, write: impl Fn(&str, &[ToolCall]) -> String) -> Result<(), Error> {
    if !conversation.has_used_tools() {
        return Ok(());
    }
    let read = messages::messages(conversation, false)?;
    for (message, read) in conversation.messages.iter_mut().zip(read) {
        if let InputMessage::Assistant { content, tool_calls: Some(calls), .. } = read {
            *message = json!({"role": "assistant", "content": write(&content, &calls)});
        }
    }
    Ok(())
}

/// A call as the formats that are all JSON write it.
fn call_object(ToolCall { name, arguments, .. }: &ToolCall) -> Value {
    let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| Value::from(arguments.as_str()));
    json!({"name": name, "arguments": arguments})
}

/// A line of JSON for each tool.
pub(crate) fn listing(tools: &[ToolDefinition]) -> String {
    let line = |tool: &ToolDefinition| {
        let mut entry = json!({"name": tool.name});
        if let Some(description) = &tool.description {
            entry["description"] = description.as_str().into();
        }
        entry["parameters"] = tool.parameters.clone();
        stringify_python_style(&entry) + "\n"
    };
    tools.iter().map(line).collect()
}
