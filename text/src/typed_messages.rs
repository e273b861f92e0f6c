//! Converts messages and tools from the JSON of OpenAI's chat API to the types of the `deepseek-recipe` library.
//!
//! The library's own conversion refuses the role `developer`, and conversations that its encoder can write.

use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::tools::ToolDefinition;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::conversation::{GAP, as_reminder};
use crate::files::excerpt;
use crate::markup::IMAGE_PLACEHOLDER;
use crate::mismatch::{Mismatch, deserialize};
use crate::{Conversation, Error};

/// Keys of a message that would change the prompt of DeepSeek's reference encoder, each with what to do about it.
const UNSUPPORTED_KEYS: [(&str, &str); 4] = [
    ("tools", "beside `messages`, not within one"),
    ("task", "left out, as quick tasks are not implemented"),
    ("response_format", "left out; describe the format in the system message"),
    ("content_blocks", "left out; give the text as `content`"),
];

pub(crate) fn messages(conversation: &Conversation, thinking: bool) -> Result<Vec<InputMessage>, Error> {
    let count = conversation.messages.len();
    let read = |(index, value)| {
        // A system message that was put in front has no place in the user's file, and nothing can be wrong with it.
        let path = format!("messages[{}]", usize::saturating_sub(index, conversation.prepended));
        message(value, &path, thinking, index + 1 == count)
    };
    conversation.messages.iter().enumerate().map(read).collect()
}

pub(crate) fn tools(conversation: &Conversation) -> Result<Vec<ToolDefinition>, Error> {
    let read = |(index, value)| tool(value, &format!("tools[{index}]"));
    conversation.tools.iter().enumerate().map(read).collect()
}

/// The text that goes before all turns.
pub(crate) fn instructions(messages: &[InputMessage]) -> String {
    messages.iter().map_while(instruction).collect::<Vec<_>>().join("\n\n")
}

/// Makes a user's message of each instruction after the first turn, unless the format `can_write` it there.
pub(crate) fn remind_in_place(messages: &mut [InputMessage], can_write: impl Fn(&InputMessage) -> bool) {
    for message in messages.iter_mut().skip_while(|message| instruction(message).is_some()) {
        if let Some(text) = instruction(message).filter(|text| !text.is_empty() && !can_write(message)) {
            *message = InputMessage::User { content: Prompt::plain(as_reminder(text)), image_sources: Vec::new() };
        }
    }
}

/// Takes the ids out, since calls and results are in order already and the encoders would sort by them. V4's would
/// shuffle calls whose ids are random.
pub(crate) fn forget_ids(messages: &mut [InputMessage]) {
    for message in messages {
        match message {
            InputMessage::Assistant { tool_calls: Some(calls), .. } => calls.iter_mut().for_each(|it| it.id.clear()),
            InputMessage::Tool { tool_call_id, .. } => *tool_call_id = None,
            _ => {}
        }
    }
}

/// The text of a system message or a reminder.
pub(crate) fn instruction(message: &InputMessage) -> Option<&str> {
    match message {
        InputMessage::System { content, .. } => Some(content.as_str()),
        InputMessage::LatestReminder { content } => Some(content),
        _ => None,
    }
}

#[derive(Deserialize)]
struct AnswerFields {
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    /// Whether the model is to continue this answer. DeepSeek's encoders call it `wo_eos`.
    prefix: Option<bool>,
    wo_eos: Option<bool>,
}

#[derive(Deserialize)]
struct FunctionFields {
    description: Option<String>,
    parameters: Option<Map<String, Value>>,
}

/// Converts the `message` at `path`, whose role and content the conversation has checked.
fn message(message: &Value, path: &str, thinking: bool, is_last: bool) -> Result<InputMessage, Error> {
    let bad = |key: &str, expected| bad_value(format!("{path}.{key}"), &message[key], expected);
    let is_given = |&(key, _): &(&str, &str)| !message[key].is_null() && message[key] != json!([]);
    if let Some((key, expected)) = UNSUPPORTED_KEYS.into_iter().find(is_given) {
        return Err(bad(key, expected));
    }
    let content = content(&message["content"]);
    let text = content.as_str().to_owned();
    let image_sources = Vec::new();
    Ok(match message["role"].as_str() {
        Some("system" | "developer") => InputMessage::System { content, image_sources, tools: None },
        Some("user") => InputMessage::User { content, image_sources },
        Some("latest_reminder") => InputMessage::LatestReminder { content: text },
        Some("tool") => {
            let tool_call_id = parse(&message["tool_call_id"], &format!("{path}.tool_call_id"))?;
            InputMessage::Tool { content, image_sources, tool_call_id }
        }
        Some("assistant") => {
            let fields: AnswerFields = parse(message, path)?;
            let call = |(index, call)| tool_call(call, &format!("{path}.tool_calls[{index}]"));
            let calls = message["tool_calls"].as_array().map(|calls| calls.iter().enumerate().map(call).collect());
            let prefix = fields.prefix.or(fields.wo_eos) == Some(true);
            if prefix && !is_last {
                let key = if fields.prefix.is_some() { "prefix" } else { "wo_eos" };
                return Err(bad(key, "false in all but the last message"));
            }
            InputMessage::Assistant {
                content: text,
                reasoning_content: thinking.then(|| fields.reasoning_content.or(fields.reasoning).unwrap_or_default()),
                tool_calls: calls.transpose()?,
                prefix,
            }
        }
        role => unreachable!("a conversation has only known roles, not {role:?}"),
    })
}

/// The text of a message, with a placeholder for each of its images.
fn content(content: &Value) -> Prompt {
    let Value::Array(parts) = content else { return Prompt::plain(content.as_str().unwrap_or_default()) };
    let mut prompt = Prompt::new();
    for (index, part) in parts.iter().enumerate() {
        prompt.push_plain(if index == 0 { "" } else { GAP });
        match part.as_str() {
            Some(text) => prompt.push_plain(text),
            None => prompt.push_special(IMAGE_PLACEHOLDER),
        }
    }
    prompt
}

fn tool_call(call: &Value, path: &str) -> Result<ToolCall, Error> {
    let id: Option<String> = parse(&call["id"], &format!("{path}.id"))?;
    let arguments = match &call["function"]["arguments"] {
        Value::Null => "{}".into(),
        Value::String(json) => json.clone(),
        parsed => parsed.to_string(),
    };
    Ok(ToolCall { id: id.unwrap_or_default(), name: function_name(call, path)?, arguments })
}

fn tool(tool: &Value, path: &str) -> Result<ToolDefinition, Error> {
    let name = function_name(tool, path)?;
    let FunctionFields { description, parameters } = parse(&tool["function"], &format!("{path}.function"))?;
    let parameters = parameters.unwrap_or_default().into();
    Ok(ToolDefinition { name, description, parameters, strict: None, defer_loading: false })
}

/// The name of the function in the tool or the call at `path`.
fn function_name(owner: &Value, path: &str) -> Result<String, Error> {
    const EXPECTED: &str = "the function's name, with no quotes in it";
    let name = &owner["function"]["name"];
    // The prompt quotes a name, and has no way to escape a quote.
    let usable = name.as_str().filter(|name| !name.is_empty() && !name.contains('"'));
    usable.map(String::from).ok_or_else(|| bad_value(format!("{path}.function.name"), name, EXPECTED))
}

fn parse<'a, T: Deserialize<'a>>(value: &'a Value, path: &str) -> Result<T, Error> {
    deserialize(value, path).map_err(|Mismatch { path, found, expected }| bad_value(path, found, &expected))
}

fn bad_value(field: String, found: &Value, expected: &str) -> Error {
    let found = excerpt(Some(found).filter(|found| !found.is_null()));
    Error::ConversationField { field, found, expected: expected.into() }
}
