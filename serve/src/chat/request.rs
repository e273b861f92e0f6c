//! Reads a request for a chat completion.

use dsc_engine::MAX_TOP_LOGPROBS;
use serde::Deserialize;
use serde_json::{Value, json};

use super::ChatReply;
use crate::error::Result;
use crate::json::{Count, Node};
use crate::openai::{Envelope, choose_tools, response_format};
use crate::request::{
    self, ApiRequest, Chat, EffortField, Images, Input, ThinkingField, ThinkingRequest, Tool, ToolName, earlier_call,
    joined_text, mixed_content, tool_result,
};
use crate::respond::Protocol;

/// What a flag that asks to continue a message must be, if that message is not the assistant's.
const NOT_CONTINUED: &str = "false, as only a last message of the assistant can be continued";

#[derive(Deserialize)]
struct ChatFields {
    max_completion_tokens: Option<Count<1>>,
    max_tokens: Option<Count<1>>,
    logprobs: Option<bool>,
    top_logprobs: Option<Count<0, MAX_TOP_LOGPROBS>>,
    /// vLLM's flag for what DeepSeek's API says with [`Message::prefix`].
    continue_final_message: Option<bool>,
    thinking: Option<ThinkingField>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<EffortField>,
    chat_template_kwargs: Option<TemplateOptions>,
}

/// The variables that clients of vLLM pass to the chat template.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(expecting = "an object")]
struct TemplateOptions {
    thinking: Option<bool>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<EffortField>,
}

/// A message without its content, whose form depends on the role.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Message {
    role: Role,
    name: Option<String>,
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    /// Whether the reply is to continue this message. DeepSeek's encoders call it `wo_eos`.
    prefix: Option<bool>,
    wo_eos: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    LatestReminder,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ToolCall {
    id: Option<String>,
    function: FunctionCall,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct FunctionCall {
    name: ToolName,
    arguments: Option<Value>,
}

pub(crate) fn read(root: &Node) -> Result<(ApiRequest, Box<dyn Protocol>)> {
    for (key, default) in [
        ("functions", Value::Null),
        ("function_call", json!("none")),
        ("modalities", json!(["text"])),
        ("audio", Value::Null),
        ("echo", json!(false)),
    ] {
        root.get(key).refuse_unless(&default)?;
    }
    // Even an empty object turns searching on.
    let search = root.get("web_search_options");
    if search.is_given() {
        return Err(search.unsupported("leave it out"));
    }
    let fields: ChatFields = root.parse()?;
    let max_tokens = fields.max_completion_tokens.or(fields.max_tokens).map(|Count(count)| count);
    let mut request = ApiRequest::read(root, Input::Chat(chat(root, &fields)?), max_tokens, &root.get("stop"))?;
    request.schema = response_format(root)?;
    request.logprobs = match (fields.logprobs, fields.top_logprobs.map_or(0, |Count(count)| count)) {
        (Some(true), top) => Some(top),
        (_, 0) => None,
        _ => return Err(root.get("top_logprobs").bad("left out unless logprobs is true")),
    };
    let envelope = Envelope::read(root, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?;
    let reply = ChatReply { envelope, has_logprobs: request.logprobs.is_some() };
    Ok((request, Box::new(reply)))
}

fn chat(root: &Node, fields: &ChatFields) -> Result<Chat> {
    let messages = root.get("messages");
    let mut chat = Chat::new(&messages, "")?;
    chat.offer(root.get("tools").items()?.map(tool).collect::<Result<_>>()?);
    let (mut continues, mut is_answer) = (false, false);
    for node in messages.items()? {
        let message: Message = node.parse()?;
        // Only the last flag counts, as a client may keep the flag on an earlier answer in its history.
        (continues, is_answer) = (message.prefix.or(message.wo_eos) == Some(true), message.role == Role::Assistant);
        if continues && !is_answer {
            return Err(node.get("prefix").or(node.get("wo_eos")).bad(NOT_CONTINUED));
        }
        chat.messages.push(normalised(message, &node, &mut chat.images)?);
    }
    continues |= fields.continue_final_message == Some(true);
    if continues && !is_answer {
        return Err(root.get("continue_final_message").bad(NOT_CONTINUED));
    }
    root.get("add_generation_prompt").refuse_unless(&json!(!continues))?;
    chat.end(&messages, continues)?;
    choose_tools(root, &mut chat, |tool| tool.get("function").get("name").parse().map(|ToolName(name)| name))?;
    chat.thinking = thinking(root, fields)?;
    Ok(chat)
}

/// The `message` at `node`, as [`Chat::messages`] holds it.
fn normalised(message: Message, node: &Node, images: &mut Images) -> Result<Value> {
    let (content, is_answer) = (node.get("content"), message.role == Role::Assistant);
    if !is_answer && !content.is_given() {
        return Err(content.bad("a string or an array of parts"));
    }
    // The last four keys would change the prompt of DeepSeek's encoders.
    ["function_call", "audio", "images", "tools", "response_format", "task", "content_blocks"]
        .into_iter()
        .try_for_each(|key| node.get(key).refuse_unless(&Value::Null))?;
    let content = match message.role {
        Role::Tool => request::content(tool_result(&content, images)?),
        Role::User | Role::System | Role::Developer => mixed_content(&content, &["text"], images)?,
        Role::Assistant | Role::LatestReminder => joined_text(&content.or(node.get("refusal")), &["text"])?.into(),
    };
    let mut json = json!({"role": node.value["role"], "content": content});
    let reasoning = message.reasoning_content.or(message.reasoning);
    for (key, text) in
        [("name", message.name), ("tool_call_id", message.tool_call_id), ("reasoning_content", reasoning)]
    {
        if let Some(text) = text {
            json[key] = text.into();
        }
    }
    if let Some(calls) = message.tool_calls.filter(|calls| !calls.is_empty()) {
        if !is_answer {
            return Err(node.get("tool_calls").bad("left out, as only the assistant calls tools"));
        }
        let call = |ToolCall { id, function }| earlier_call(id.as_deref(), &function.name.0, function.arguments);
        json["tool_calls"] = calls.into_iter().map(call).collect();
    }
    Ok(json)
}

fn tool(tool: Node) -> Result<Tool> {
    let kind = tool.get("type");
    match kind.parse()? {
        None | Some("function") => Tool::read(&tool.get("function"), "parameters"),
        Some(_) => Err(kind.unsupported("offer only functions")),
    }
}

/// Combines the many fields with which clients turn thinking on and off.
fn thinking(root: &Node, fields: &ChatFields) -> Result<ThinkingRequest> {
    let variables = root.get("chat_template_kwargs");
    let is_known = |key: &str| matches!(key, "thinking" | "enable_thinking" | "reasoning_effort");
    let mut stated = variables.value.as_object().into_iter().flatten();
    if let Some((key, _)) = stated.find(|(key, value)| !is_known(key) && !value.is_null()) {
        let advice = "only `thinking`, `enable_thinking` and `reasoning_effort` reach a template";
        return Err(variables.get(key).unsupported(advice));
    }
    let options = fields.chat_template_kwargs.unwrap_or_default();
    let effort = fields.reasoning_effort.or(root.get("reasoning").get("effort").parse()?).or(options.reasoning_effort);
    let asked = ThinkingRequest::new(fields.thinking, effort);
    Ok(match options.thinking.or(options.enable_thinking).or(fields.enable_thinking) {
        Some(false) => ThinkingRequest::Off,
        Some(true) if asked == ThinkingRequest::Usual => ThinkingRequest::On,
        _ => asked,
    })
}
