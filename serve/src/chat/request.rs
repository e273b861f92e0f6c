//! Reads a request for a chat completion.

use dsc_engine::MAX_TOP_LOGPROBS;
use serde_json::{Value, json};

use super::ChatReply;
use crate::ask::{self, Ask, Chat, Images, Input, Tool, Wish, earlier_call, joined_text, question, result, tool_name};
use crate::error::Result;
use crate::field::Field;
use crate::openai::{Envelope, choose_tools, response_format};
use crate::respond::Protocol;

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    for (key, default) in [
        ("functions", Value::Null),
        ("function_call", json!("none")),
        ("modalities", json!(["text"])),
        ("audio", Value::Null),
        ("echo", json!(false)),
    ] {
        root.get(key).refuse_unless(&default)?;
    }
    // Even an empty one turns searching on.
    if let search @ Field { value: Some(_), .. } = root.get("web_search_options") {
        return Err(search.unsupported("leave it out"));
    }
    let max_tokens = root.either("max_completion_tokens", "max_tokens").count(1..=usize::MAX)?;
    let mut ask = Ask::read(root, Input::Chat(chat(root)?), max_tokens, &root.get("stop"))?;
    ask.schema = response_format(root)?;
    let top = root.get("top_logprobs");
    ask.logprobs = match (root.get("logprobs").flag()?, top.count(0..=MAX_TOP_LOGPROBS)?) {
        (Some(true), top) => Some(top.unwrap_or(0)),
        (_, None | Some(0)) => None,
        (_, Some(_)) => return Err(top.bad("left out unless logprobs is true")),
    };
    let envelope = Envelope::read(root, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?;
    let reply = ChatReply { envelope, has_logprobs: ask.logprobs.is_some() };
    Ok((ask, Box::new(reply)))
}

fn chat(root: &Field) -> Result<Chat> {
    let messages = root.get("messages");
    let mut chat = Chat::new(&messages, "")?;
    chat.offer(root.get("tools").items()?.map(tool).collect::<Result<_>>()?);
    chat.messages = messages.items()?.map(|field| message(field, &mut chat.images)).collect::<Result<_>>()?;
    chat.end(&messages, continues(root)?)?;
    choose_tools(root, &mut chat, |tool| tool_name(&tool.get("function").get("name")).map(String::from))?;
    chat.thinking = thinking(root)?;
    Ok(chat)
}

/// Whether the last message is to be continued, which DeepSeek's API says in that message and vLLM's beside it.
fn continues(root: &Field) -> Result<bool> {
    let messages = root.get("messages").one_or_many();
    let is_answer = |index: usize| messages[index].get("role").as_str() == Some("assistant");
    let mut continues = false;
    let switches = messages.iter().map(|message| message.either("prefix", "wo_eos")).enumerate();
    for (index, switch) in switches.chain([(messages.len() - 1, root.get("continue_final_message"))]) {
        match switch.flag()? {
            // A client may keep an answer that was continued in its history, with the flag still on it.
            Some(true) if is_answer(index) => continues |= index + 1 == messages.len(),
            Some(true) => return Err(switch.bad("false, as only a last message of the assistant can be continued")),
            Some(false) | None => {}
        }
    }
    root.get("add_generation_prompt").refuse_unless(&json!(!continues))?;
    Ok(continues)
}

fn message(message: Field, images: &mut Images) -> Result<Value> {
    let (role, content) = (message.clone().object()?.get("role"), message.get("content"));
    if !matches!(role.as_str(), Some("system" | "developer" | "user" | "assistant" | "tool" | "latest_reminder")) {
        return Err(role.bad("system, developer, user, assistant or tool"));
    }
    let is_answer = role.as_str() == Some("assistant");
    if !is_answer && !content.is_given() {
        return Err(content.bad("a string or an array of parts"));
    }
    // The last four would change the prompt of DeepSeek's encoders.
    ["function_call", "audio", "images", "tools", "response_format", "task", "content_blocks"]
        .into_iter()
        .try_for_each(|key| message.get(key).refuse_unless(&Value::Null))?;
    let text = match role.as_str() {
        Some("tool") => ask::content(result(&content, images)?),
        Some("user" | "system" | "developer") => question(&content, &["text"], images)?,
        _ => joined_text(&message.either("content", "refusal"), &["text"])?.into(),
    };
    let mut read = json!({"role": role.value, "content": text});
    let reasoning = message.either("reasoning_content", "reasoning");
    for (key, field) in
        [("name", message.get("name")), ("tool_call_id", message.get("tool_call_id")), ("reasoning_content", reasoning)]
    {
        if let Some(text) = field.text()? {
            read[key] = text.into();
        }
    }
    let calls: Vec<Value> = message.get("tool_calls").items()?.map(call).collect::<Result<_>>()?;
    match (calls.is_empty(), is_answer) {
        (true, _) => {}
        (false, true) => read["tool_calls"] = calls.into(),
        (false, false) => return Err(message.get("tool_calls").bad("left out, as only the assistant calls tools")),
    }
    Ok(read)
}

fn call(call: Field) -> Result<Value> {
    let function = call.get("function");
    earlier_call(&call.get("id"), tool_name(&function.get("name"))?, function.get("arguments").value)
}

fn tool(tool: Field) -> Result<Tool> {
    match tool.get("type").text()? {
        None | Some("function") => Tool::read(&tool.get("function"), "parameters"),
        Some(_) => Err(tool.get("type").unsupported("offer only functions")),
    }
}

/// Clients of vLLM pass the switch to the template.
fn thinking(root: &Field) -> Result<Wish> {
    let options = root.get("chat_template_kwargs").object()?;
    let mut keys = options.value.and_then(Value::as_object).into_iter().flat_map(|options| options.keys());
    let is_known = |key: &str| matches!(key, "thinking" | "enable_thinking" | "reasoning_effort");
    if let Some(other) = keys.find(|&key| !is_known(key) && options.get(key).is_given()) {
        return Err(options
            .get(other)
            .unsupported("only `thinking`, `enable_thinking` and `reasoning_effort` reach a template"));
    }
    let others = [root.get("reasoning").get("effort"), options.get("reasoning_effort")];
    let effort = others
        .into_iter()
        .fold(root.get("reasoning_effort"), |first, next| if first.is_given() { first } else { next });
    let stated = Wish::read(&root.get("thinking"), &effort)?;
    let switch = options.either("thinking", "enable_thinking").flag()?.or(root.get("enable_thinking").flag()?);
    Ok(match switch {
        Some(false) => Wish::Off,
        Some(true) if stated == Wish::Usual => Wish::On,
        _ => stated,
    })
}
