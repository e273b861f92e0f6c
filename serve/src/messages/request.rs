//! Reads a request of Anthropic's API into messages of OpenAI's form.

use dsc_engine::ToolChoice;
use dsc_text::Thinking;
use serde_json::{Value, json};

use super::MessageReply;
use crate::ask::{self, Ask, Chat, Input, Tool, earlier_call, text_part, text_parts, tool_name};
use crate::error::Result;
use crate::field::Field;
use crate::respond::Protocol;

/// What goes between blocks of text.
const GAP: &str = "\n\n";

/// Claude Code opens its system prompt with a block for Anthropic's accounts. It differs from request to request, so it
/// would make the prefix cache useless.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    ["mcp_servers", "container"].into_iter().try_for_each(|key| root.get(key).refuse_unless(&Value::Null))?;
    root.get("n").refuse_unless(&json!(1))?;
    let mut ask = Ask::read(root, Input::Chat(chat(root)?), &root.get("max_tokens"), &root.get("stop_sequences"))?;
    let format = Some(root.get("output_config").get("format")).filter(Field::is_given);
    let format = format.unwrap_or(root.get("output_format"));
    ask.schema = ask::schema(&format, &format.get("schema"))?;
    Ok((ask, Box::new(MessageReply)))
}

fn chat(root: &Field) -> Result<Chat> {
    let (turns, choice) = (root.get("messages"), root.get("tool_choice").object()?);
    let mut messages = Vec::new();
    turns.items()?.try_for_each(|turn| add_turn(&turn.object()?, &mut messages))?;
    let mut chat = Chat::new(messages, &turns)?;
    let mut system = text_parts(&root.get("system"), &["text"])?;
    system.retain(|text| !text.is_empty() && (!text.starts_with(BILLING_BLOCK) || text.contains('\n')));
    if !system.is_empty() {
        chat.messages.insert(0, json!({"role": "system", "content": system.join(GAP)}));
    }
    chat.tools = root.get("tools").items()?.map(tool).collect::<Result<_>>()?;
    chat.tool_choice = match choice.get("type").as_str() {
        _ if !choice.is_given() => ToolChoice::Auto,
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(tool_name(&choice.get("name"))?.into()),
        _ => return Err(choice.get("type").bad("auto, none, any or tool")),
    };
    chat.parallel_calls = choice.get("disable_parallel_tool_use").flag()? != Some(true);
    // In this API a model thinks only if it is asked to.
    let switch = root.get("thinking");
    let asked = ask::thinking(&switch, &root.get("output_config").object()?.get("effort"))?;
    chat.thinking = if switch.is_given() { asked } else { Thinking::Off };
    Ok(chat)
}

/// A turn's tool results become messages of their own, before its text.
fn add_turn(turn: &Field, messages: &mut Vec<Value>) -> Result<()> {
    let (role, content) = (turn.get("role"), turn.get("content"));
    let is_answer = match role.as_str() {
        Some("assistant") => true,
        Some("user" | "system") => false,
        _ => return Err(role.bad("user or assistant")),
    };
    let (mut texts, mut thoughts, mut calls, mut has_results) = (Vec::new(), Vec::new(), Vec::new(), false);
    let blocks = match content.value {
        Some(Value::Array(_)) => content.one_or_many(),
        Some(Value::String(text)) => {
            texts.push(text.as_str());
            Vec::new()
        }
        _ => return Err(content.bad("a string or an array of blocks")),
    };
    for block in blocks {
        match (block.get("type").as_str(), is_answer) {
            (Some("thinking"), true) => thoughts.push(block.get("thinking").required_text()?),
            (Some("redacted_thinking"), true) => {}
            (Some("tool_use"), true) => {
                let input = block.get("input").object()?.value.map_or("{}".into(), Value::to_string);
                calls.push(earlier_call(&block.get("id"), tool_name(&block.get("name"))?, &input)?);
            }
            (Some("tool_result"), false) => {
                let (id, text) =
                    (block.get("tool_use_id").required_text()?, ask::result_parts(&block.get("content"), &["text"])?);
                messages.push(json!({"role": "tool", "tool_call_id": id, "content": text.join(GAP)}));
                has_results = true;
            }
            _ => texts.push(text_part(&block, &["text"])?),
        }
    }
    let mut message = json!({"role": role.value, "content": texts.join(GAP)});
    if !thoughts.is_empty() {
        message["reasoning_content"] = thoughts.join(GAP).into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    if !has_results || message["content"] != "" {
        messages.push(message);
    }
    Ok(())
}

fn tool(tool: Field) -> Result<Tool> {
    match tool.get("type").text()? {
        None | Some("custom") => Tool::read(&tool, "input_schema"),
        Some(_) => Err(tool.get("type").unsupported("offer only tools with an input_schema of their own")),
    }
}
