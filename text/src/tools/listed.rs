//! Calls as one JSON list after a control token, which is the form that Granite's template asks for.

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::messages::InputMessage;
use serde_json::Value;

use super::call_object;
use crate::recipe::messages;
use crate::{Conversation, Error};

/// The token that opens the list. Granite 3.1 is apt to write the text `<tool_call>` in its place, so a reply may have
/// either.
pub(crate) const OPEN_LIST: &str = "<|tool_call|>";

/// Moves earlier calls into their messages' content, for a template that writes nothing else of a message.
pub(crate) fn calls_in_content(conversation: &mut Conversation) -> Result<(), Error> {
    let read = messages::messages(conversation, false)?;
    for (message, read) in conversation.messages.iter_mut().zip(read) {
        if let InputMessage::Assistant { content, tool_calls: Some(calls), .. } = read {
            let list = stringify_python_style(&Value::from_iter(calls.iter().map(call_object)));
            message["content"] = format!("{content}{OPEN_LIST}{list}").into();
        }
    }
    Ok(())
}
