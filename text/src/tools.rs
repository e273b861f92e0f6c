//! Writes tools, calls and results into messages, for the templates that have no place for them.

pub(crate) mod bare;
pub(crate) mod listed;
pub(crate) mod tagged;

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::tools::ToolDefinition;
use serde_json::{Value, json};

use crate::{Conversation, Error, typed_messages};

/// The text with which a system message offers more `tools` in the midst of a conversation, as V4.1's encoder writes
/// it. Each is an object with a name, a description and parameters.
pub fn announce_tools<'a>(tools: impl IntoIterator<Item = &'a Value>) -> String {
    let lines: Vec<String> = tools.into_iter().map(stringify_python_style).collect();
    format!("### Updated Tool Schemas\n\n{}", lines.join("\n"))
}

/// Replaces the calls of each message by text. `write` makes the new content from the old content and the calls.
fn move_calls(conversation: &mut Conversation, write: impl Fn(&str, &[ToolCall]) -> String) -> Result<(), Error> {
    if !conversation.has_used_tools() {
        return Ok(());
    }
    let read = typed_messages::messages(conversation, false)?;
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
