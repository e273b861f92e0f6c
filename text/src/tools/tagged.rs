//! Tools for a model whose template has no place for them: they are explained, called and answered in plain messages.

use deepseek_recipe_core::json::stringify_python_style;
use deepseek_recipe_core::messages::ToolCall;
use serde_json::{Value, json};

use super::{call_object, listing, move_calls};
use crate::markup::{CLOSE_TAG, OPEN_TAG};
use crate::{Conversation, Error, typed_messages};

/// Moves earlier calls into their messages' content.
pub(crate) fn calls_in_content(conversation: &mut Conversation) -> Result<(), Error> {
    move_calls(conversation, |content, calls| {
        let parts = [content.to_owned()].into_iter().filter(|text| !text.is_empty()).chain(calls.iter().map(call));
        parts.collect::<Vec<_>>().join("\n")
    })
}

/// Makes one user's message of each run of results, since some templates refuse two of the user's turns in a row.
pub(crate) fn results_as_questions(conversation: &mut Conversation) {
    let is_result = |message: &Value| message["role"] == "tool";
    let tagged = |result: &Value| {
        format!("<tool_response>\n{}\n</tool_response>", result["content"].as_str().unwrap_or_default())
    };
    let question = |run: &[Value]| match is_result(&run[0]) {
        true => json!({"role": "user", "content": run.iter().map(tagged).collect::<Vec<_>>().join("\n")}),
        false => run[0].clone(),
    };
    let runs = conversation.messages.chunk_by(|one, next| is_result(one) && is_result(next));
    conversation.messages = runs.map(question).collect();
}

/// Moves the tools into the system message, with an example of a call.
pub(crate) fn tools_in_system_message(conversation: &mut Conversation) -> Result<(), Error> {
    let tools = typed_messages::tools(conversation)?;
    conversation.tools.clear();
    if !tools.is_empty() {
        conversation.add_to_system(&format!(
            "You can call these tools:\n{}\nTo call one, write its name and its arguments as JSON, like this:\n\
             {OPEN_TAG}\n{{\"name\": \"NAME\", \"arguments\": {{\"KEY\": \"VALUE\"}}}}\n{CLOSE_TAG}",
            listing(&tools),
        ));
    }
    Ok(())
}

fn call(call: &ToolCall) -> String {
    format!("{OPEN_TAG}\n{}\n{CLOSE_TAG}", stringify_python_style(&call_object(call)))
}
