//! Reads a request of the Responses API into messages of the chat API's form.

use std::collections::HashMap;

use dsc_engine::MAX_TOP_LOGPROBS;
use serde_json::{Map, Value, json};

use super::{Origin, ResponseReply};
use crate::ask::{self, Ask, Chat, Input, Tool, earlier_call, text_parts, tool_name};
use crate::error::Result;
use crate::field::Field;
use crate::openai::tool_choice;
use crate::respond::Protocol;

const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];

/// What a response repeats of its request.
const ECHOED: &str = "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text \
                      tool_choice tools top_p";

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if root.get(key).is_given() {
            return Err(root.get(key).unsupported("it stores nothing, so send the whole conversation as input"));
        }
    }
    root.get("background").refuse_unless(&json!(false))?;
    root.get("n").refuse_unless(&json!(1))?;

    let (mut chat, choice) = (conversation(root)?, root.get("tool_choice"));
    let mut origins = HashMap::new();
    root.get("tools").items()?.try_for_each(|tool| add_tool(&tool, None, &mut chat.tools, &mut origins))?;
    chat.tool_choice = tool_choice(&choice, &choice.get("name"))?;
    chat.parallel_calls = root.get("parallel_tool_calls").flag()? != Some(false);
    chat.thinking = ask::thinking(&root.get("thinking"), &root.get("reasoning").object()?.get("effort"))?;

    let mut ask = Ask::read(root, Input::Chat(chat), &root.get("max_output_tokens"), &root.get("stop"))?;
    let format = root.get("text").object()?.get("format");
    ask.schema = ask::schema(&format, &format.get("schema"))?;
    let is_included = root.get("include").items()?.any(|part| part.as_str() == Some("message.output_text.logprobs"));
    let top = root.get("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    ask.logprobs = (is_included || top > 0).then_some(top);

    let mut echo = Map::from_iter(
        [("parallel_tool_calls", json!(true)), ("tool_choice", json!("auto")), ("tools", json!([]))]
            .map(|(key, default)| (key.to_owned(), default)),
    );
    echo.extend(ECHOED.split_whitespace().filter_map(|key| Some((key.to_owned(), root.get(key).value?.clone()))));
    Ok((ask, Box::new(ResponseReply { echo, origins, events: 0 })))
}

fn conversation(root: &Field) -> Result<Chat> {
    let input = root.get("input");
    let mut messages = Vec::new();
    match input.as_str() {
        Some(text) => messages.push(json!({"role": "user", "content": text})),
        None => input.items()?.try_for_each(|item| add_item(&item.object()?, &mut messages))?,
    }
    let mut chat = Chat::new(messages, &input)?;
    if let Some(instructions) = root.get("instructions").text()?.filter(|text| !text.is_empty()) {
        chat.messages.insert(0, json!({"role": "system", "content": instructions}));
    }
    Ok(chat)
}

fn add_item(item: &Field, messages: &mut Vec<Value>) -> Result<()> {
    match item.get("type").text()?.unwrap_or("message") {
        "message" => {
            let (role, content) = (item.get("role"), item.get("content"));
            let text = text_parts(&content, &TEXT_PARTS)?.concat();
            match role.as_str() {
                _ if !content.is_given() => return Err(content.bad("a string or an array of parts")),
                Some("assistant") => append(&mut answer(messages)["content"], &text),
                Some("user" | "system" | "developer") => messages.push(json!({"role": role.value, "content": text})),
                _ => return Err(role.bad("system, developer, user or assistant")),
            }
        }
        "reasoning" => {
            let text = text_parts(&item.get("content"), &["reasoning_text", "text"])?.concat();
            append(&mut answer(messages)["reasoning_content"], &text);
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => item.get("arguments").required_text()?.to_owned(),
                _ => json!({"input": item.get("input").required_text()?}).to_string(),
            };
            let namespace = item.get("namespace");
            let namespace = namespace.is_given().then(|| tool_name(&namespace)).transpose()?;
            let call =
                earlier_call(&item.get("call_id"), &qualified(namespace, tool_name(&item.get("name"))?), &arguments)?;
            match &mut answer(messages)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            let (id, text) =
                (item.get("call_id").required_text()?, ask::result_parts(&item.get("output"), &TEXT_PARTS)?);
            messages.push(json!({"role": "tool", "tool_call_id": id, "content": text.concat()}));
        }
        _ => return Err(item.get("type").unsupported("send only messages, reasoning, tool calls and their outputs")),
    }
    Ok(())
}

/// An answer's reasoning, text and calls are neighbouring items here, and one message in a chat.
fn answer(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    messages.last_mut().expect("there is an answer")
}

fn append(text: &mut Value, more: &str) {
    *text = match text.take() {
        Value::String(earlier) => (earlier + more).into(),
        _ => more.into(),
    };
}

fn add_tool(
    field: &Field,
    namespace: Option<&str>,
    tools: &mut Vec<Tool>,
    origins: &mut HashMap<String, Origin>,
) -> Result<()> {
    let kind = field.get("type").required_text()?;
    match kind {
        "function" | "custom" => {}
        "namespace" if namespace.is_none() => {
            let name = tool_name(&field.get("name"))?;
            return field.get("tools").items()?.try_for_each(|tool| add_tool(&tool, Some(name), tools, origins));
        }
        // Codex offers these to every model, and a model is free never to call them.
        "image_generation" | "tool_search" | "local_shell" => return Ok(()),
        _ if kind.starts_with("web_search") => return Ok(()),
        _ => return Err(field.get("type").unsupported("offer only tools that the client runs")),
    }
    let (mut tool, is_custom) = (Tool::read(field, "parameters")?, kind == "custom");
    if is_custom {
        let mut input = json!({"type": "string"});
        if let Some(grammar) = field.get("format").get("definition").text()? {
            input["description"] = format!("It follows this grammar:\n{grammar}").into();
        }
        tool.rule.parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false});
    }
    let qualified = qualified(namespace, &tool.rule.name);
    let name = std::mem::replace(&mut tool.rule.name, qualified.clone());
    origins.insert(qualified, Origin { namespace: namespace.map(String::from), name, is_custom });
    tools.push(tool);
    Ok(())
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}
