//! Calls as one JSON list after a control token, which is the form that Granite's template asks for.

use deepseek_recipe_core::json::stringify_python_style;
use serde_json::Value;

use super::{call_object, move_calls};
use crate::markup::OPEN_LIST;
use crate::{Conversation, Error};

/// Moves earlier calls into their messages' content, for a template that writes nothing else of a message.
pub(crate) fn calls_in_content(conversation: &mut Conversation) -> Result<(), Error> {
    move_calls(conversation, |content, calls| {
        format!("{content}{OPEN_LIST}{}", stringify_python_style(&Value::from_iter(calls.iter().map(call_object))))
    })
}
