//! Reads messages and tools in the form of OpenAI's chat API into the library's types.
//!
//! The library's own conversion refuses the role `developer`, and conversations that its encoder can write.

use deepseek_recipe_core::messages::{InputMessage, ToolCall};
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::tools::ToolDefinition;
use serde_json::{Value, json};

use super::IMAGE_PLACEHOLDER;
use crate::conversation::{GAP, as_reminder};
use crate::files::excerpt;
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
        let place = format!("messages[{}]", usize::saturating_sub(index, conversation.prepended));
        message(&Field { value: Some(value), place }, thinking, index + 1 == count)
    };
    conversation.messages.iter().enumerate().map(read).collect()
}

pub(crate) fn tools(conversation: &Conversation) -> Result<Vec<ToolDefinition>, Error> {
    let read = |(index, value)| tool(&Field { value: Some(value), place: format!("tools[{index}]") });
    conversation.tools.iter().enumerate().map(read).collect()
}

/// The text that goes before all turns.
pub(super) fn instructions(messages: &[InputMessage]) -> String {
    messages.iter().map_while(instruction).collect::<Vec<_>>().join("\n\n")
}

/// Makes a user's message of each instruction after the first turn, unless the format `can_write` it there.
pub(super) fn remind_in_place(messages: &mut [InputMessage], can_write: impl Fn(&InputMessage) -> bool) {
    for message in messages.iter_mut().skip_while(|message| instruction(message).is_some()) {
        if let Some(text) = instruction(message).filter(|text| !text.is_empty() && !can_write(message)) {
            *message = InputMessage::User { content: Prompt::plain(as_reminder(text)), image_sources: Vec::new() };
        }
    }
}

/// Takes the ids out, since calls and results are in order already and the encoders would sort by them. V4's would shuffle
/// calls whose ids are random.
pub(super) fn forget_ids(messages: &mut [InputMessage]) {
    for message in messages {
        match message {
            InputMessage::Assistant { tool_calls: Some(calls), .. } => calls.iter_mut().for_each(|it| it.id.clear()),
            InputMessage::Tool { tool_call_id, .. } => *tool_call_id = None,
            _ => {}
        }
    }
}

pub(super) fn instruction(message: &InputMessage) -> Option<&str> {
    match message {
        InputMessage::System { content, .. } => Some(content.as_str()),
        InputMessage::LatestReminder { content } => Some(content),
        _ => None,
    }
}

fn message(message: &Field, thinking: bool, is_last: bool) -> Result<InputMessage, Error> {
    for (key, expected) in UNSUPPORTED_KEYS {
        let field = message.get(key);
        if field.value.is_some_and(|value| *value != json!([])) {
            return Err(field.bad(expected));
        }
    }
    let content = content(&message.get("content"))?;
    let text = content.as_str().to_owned();
    let image_sources = Vec::new();
    Ok(match message.get("role").text()?.as_deref() {
        Some("system" | "developer") => InputMessage::System { content, image_sources, tools: None },
        Some("user") => InputMessage::User { content, image_sources },
        Some("latest_reminder") => InputMessage::LatestReminder { content: text },
        Some("tool") => {
            let tool_call_id = message.get("tool_call_id").text()?;
            InputMessage::Tool { content, image_sources, tool_call_id }
        }
        Some("assistant") => {
            let reasoning = message.either("reasoning_content", "reasoning").text()?.unwrap_or_default();
            let calls = message.get("tool_calls");
            let tool_calls = calls.value.map(|_| calls.items().map(|call| tool_call(&call)).collect()).transpose()?;
            let flag = message.either("prefix", "wo_eos");
            let prefix = flag.optional("true or false", Value::as_bool)? == Some(true);
            if prefix && !is_last {
                return Err(flag.bad("false in all but the last message"));
            }
            InputMessage::Assistant {
                content: text,
                reasoning_content: thinking.then_some(reasoning),
                tool_calls,
                prefix,
            }
        }
        role => unreachable!("a conversation has only known roles, not {role:?}"),
    })
}

/// The text of a message, with a placeholder for each of its images.
fn content(field: &Field) -> Result<Prompt, Error> {
    let Some(Value::Array(parts)) = field.value else { return Ok(Prompt::plain(field.text()?.unwrap_or_default())) };
    let mut prompt = Prompt::new();
    for (index, part) in parts.iter().enumerate() {
        prompt.push_plain(if index == 0 { "" } else { GAP });
        match part.as_str() {
            Some(text) => prompt.push_plain(text),
            None => prompt.push_special(IMAGE_PLACEHOLDER),
        }
    }
    Ok(prompt)
}

fn tool_call(call: &Field) -> Result<ToolCall, Error> {
    let function = call.get("function");
    let arguments = match function.get("arguments").value {
        None => "{}".into(),
        Some(Value::String(json)) => json.clone(),
        Some(parsed) => parsed.to_string(),
    };
    Ok(ToolCall { id: call.get("id").text()?.unwrap_or_default(), name: function_name(&function)?, arguments })
}

fn tool(tool: &Field) -> Result<ToolDefinition, Error> {
    let function = tool.get("function");
    let schema = function.get("parameters").optional("a JSON Schema object", |value| value.as_object().cloned())?;
    Ok(ToolDefinition {
        name: function_name(&function)?,
        description: function.get("description").text()?,
        parameters: schema.unwrap_or_default().into(),
        strict: None,
        defer_loading: false,
    })
}

fn function_name(function: &Field) -> Result<String, Error> {
    let name = function.get("name");
    // The prompt quotes a name, and has no way to escape a quote.
    let usable = name.value.and_then(Value::as_str).filter(|name| !name.is_empty() && !name.contains('"'));
    usable.map(String::from).ok_or_else(|| name.bad("the function's name, with no quotes in it"))
}

/// A place in a conversation, and what is there. A null counts as nothing.
struct Field<'a> {
    value: Option<&'a Value>,
    place: String,
}

impl<'a> Field<'a> {
    fn get(&self, key: &str) -> Self {
        let value = self.value.and_then(|value| value.get(key)).filter(|value| !value.is_null());
        Self { value, place: format!("{}.{key}", self.place) }
    }

    fn either(&self, key: &str, other_name: &str) -> Self {
        Some(self.get(key)).filter(|field| field.value.is_some()).unwrap_or_else(|| self.get(other_name))
    }

    fn items(&self) -> impl Iterator<Item = Self> {
        let items = self.value.and_then(Value::as_array).into_iter().flatten();
        items.enumerate().map(|(index, item)| Self { value: Some(item), place: format!("{}[{index}]", self.place) })
    }

    fn text(&self) -> Result<Option<String>, Error> {
        self.optional("a string", |value| value.as_str().map(String::from))
    }

    fn optional<T>(
        &self,
        expected: &'static str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.value.map(|value| read(value).ok_or_else(|| self.bad(expected))).transpose()
    }

    fn bad(&self, expected: &'static str) -> Error {
        Error::ConversationField { field: self.place.clone(), found: excerpt(self.value), expected }
    }
}
