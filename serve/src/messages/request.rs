//! Reads a request of Anthropic's API into messages of OpenAI's form.

use std::collections::HashMap;

use dsc_engine::ToolChoice;
use serde_json::{Value, json};

use super::MessageReply;
use crate::ask::{
    self, Ask, Chat, GAP, Input, Tool, Wish, document, earlier_call, result, text_part, text_parts, tool_name,
};
use crate::error::Result;
use crate::field::Field;
use crate::respond::Protocol;

/// Claude Code opens its system prompt with a block for Anthropic's accounts. It differs from request to request, so it
/// would make the prefix cache useless.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";
/// What the result of a tool that has failed starts with.
const FAILED: &str = "Error: ";

/// Each reference copies its tool, so without a limit a small request could take any amount of memory.
const MAX_REFERENCED_MIB: usize = 16;

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    ["mcp_servers", "container"].into_iter().try_for_each(|key| root.get(key).refuse_unless(&Value::Null))?;
    root.get("n").refuse_unless(&json!(1))?;
    let max_tokens = root.get("max_tokens").count(1..=usize::MAX)?;
    let mut ask = Ask::read(root, Input::Chat(chat(root)?), max_tokens, &root.get("stop_sequences"))?;
    let format = Some(root.get("output_config").get("format")).filter(Field::is_given);
    let format = format.unwrap_or(root.get("output_format"));
    ask.schema = ask::schema(&format, &format, true)?;
    Ok((ask, Box::new(MessageReply)))
}

fn chat(root: &Field) -> Result<Chat> {
    let (turns, choice) = (root.get("messages"), root.get("tool_choice").object()?);
    let mut system = text_parts(&root.get("system"), &["text"])?;
    system.retain(|text| !text.is_empty() && (!text.starts_with(BILLING_BLOCK) || text.contains('\n')));
    let mut reader =
        Reader { chat: Chat::new(&turns, &system.join(GAP))?, declared: HashMap::new(), referenced_bytes: 0 };
    for field in root.get("tools").items()? {
        let tool = reader.declare(&field)?;
        if field.get("defer_loading").flag()? != Some(true) {
            reader.chat.offer(vec![tool]);
        }
    }
    let all: Vec<Field> = turns.items()?.map(Field::object).collect::<Result<_>>()?;
    let last_question = all.iter().rposition(|turn| turn.get("role").as_str() == Some("user"));
    for (index, turn) in all.iter().enumerate() {
        reader.add_turn(turn, Some(index) < last_question)?;
    }
    let mut chat = reader.chat;
    chat.end(&turns, true)?;
    chat.tool_choice = match choice.get("type").as_str() {
        _ if !choice.is_given() => ToolChoice::Auto,
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(tool_name(&choice.get("name"))?.into()),
        _ => return Err(choice.get("type").bad("auto, none, any or tool")),
    };
    chat.single_call = choice.get("disable_parallel_tool_use").flag()? == Some(true);
    // In this API a model thinks only if it is asked to, or is to go on from thoughts that it is given.
    let switch = root.get("thinking");
    // A system message may set the effort anew.
    let restated = all.iter().map(|turn| turn.get("output_config").get("effort")).rfind(Field::is_given);
    let asked = Wish::read(&switch, &restated.unwrap_or(root.get("output_config").object()?.get("effort")))?;
    let has_thoughts =
        chat.continues && chat.messages.last().is_some_and(|last| last.get("reasoning_content").is_some());
    chat.thinking = if switch.is_given() || has_thoughts { asked } else { Wish::Off };
    Ok(chat)
}

struct Reader {
    chat: Chat,
    /// The tools that have been defined, by name. A deferred one is offered once a message refers to it.
    declared: HashMap<String, Tool>,
    referenced_bytes: usize,
}

/// The blocks of one turn, by kind.
#[derive(Default)]
struct Turn<'a> {
    /// Each is a text, or the number of an image.
    parts: Vec<Value>,
    thoughts: Vec<&'a str>,
    calls: Vec<Value>,
    results: Vec<Value>,
    added_tools: Vec<Tool>,
    removed_tools: Vec<&'a str>,
}

impl Reader {
    /// A turn's tool results become messages of their own, before its text. It `is_past` if a user's turn follows it.
    fn add_turn(&mut self, field: &Field, is_past: bool) -> Result<()> {
        let (role, content) = (field.get("role"), field.get("content"));
        let known = |role: &&str| matches!(*role, "user" | "assistant" | "system");
        let role = role.as_str().filter(known).ok_or_else(|| role.bad("user, assistant or system"))?;
        let mut turn = Turn::default();
        match content.value {
            Some(Value::Array(_)) => content.items()?.try_for_each(|block| self.read_block(&block, role, &mut turn))?,
            Some(Value::String(text)) => turn.parts.push(text.as_str().into()),
            None if role == "system" && field.get("output_config").is_given() => {}
            _ => return Err(content.bad("a string or an array of blocks")),
        }
        match field.get("clear_at").text()? {
            Some("next_user_message") if role == "system" && is_past => turn.parts.clear(),
            None | Some("never" | "next_user_message") => {}
            Some(_) => return Err(field.get("clear_at").bad("never or next_user_message")),
        }
        let mut message = json!({"role": role, "content": ask::content(turn.parts)});
        if !turn.thoughts.is_empty() {
            message["reasoning_content"] = turn.thoughts.join(GAP).into();
        }
        if !turn.calls.is_empty() {
            message["tool_calls"] = turn.calls.into();
        }
        let is_needed = message["content"] != "" || turn.results.is_empty() && role != "system";
        self.chat.messages.extend(turn.results.into_iter().chain(is_needed.then_some(message)));
        turn.removed_tools.into_iter().for_each(|name| self.chat.withdraw(name));
        self.chat.offer(turn.added_tools);
        Ok(())
    }

    fn read_block<'a>(&mut self, block: &Field<'a>, role: &str, turn: &mut Turn<'a>) -> Result<()> {
        match (block.get("type").as_str(), role) {
            (Some("thinking"), "assistant") => turn.thoughts.push(block.get("thinking").required_text()?),
            // Only Anthropic can read this.
            (Some("redacted_thinking"), "assistant") => {}
            (Some("tool_use"), "assistant") => {
                let input = block.get("input").object()?;
                turn.calls.push(earlier_call(&block.get("id"), tool_name(&block.get("name"))?, input.value)?);
            }
            (Some("tool_result"), "user" | "system") => {
                let (id, content) = (block.get("tool_use_id").required_text()?, block.get("content"));
                let mut parts = result(&content, &mut self.chat.images)?;
                // No chat format has a mark for a tool that has failed.
                match (block.get("is_error").flag()?, parts.first_mut()) {
                    (Some(true), Some(Value::String(first))) => first.insert_str(0, FAILED),
                    (Some(true), _) => parts.insert(0, FAILED.into()),
                    _ => {}
                }
                turn.results.push(json!({"role": "tool", "tool_call_id": id, "content": ask::content(parts)}));
                for part in content.one_or_many().iter().filter(|part| is_of_type(part, "tool_reference")) {
                    // The tool may be gone by now, and the result still says its name.
                    turn.added_tools.extend(self.referenced(&part.get("tool_name"))?);
                }
            }
            (Some("tool_addition"), "system") => {
                let tool = block.get("tool");
                turn.added_tools.push(match is_of_type(&tool, "tool_definition") {
                    true => self.declare(&tool.get("definition"))?,
                    false => {
                        let name = tool.get("name");
                        self.referenced(&name)?.ok_or_else(|| name.bad("the name of a tool that has been defined"))?
                    }
                });
            }
            (Some("tool_removal"), "system") => turn.removed_tools.push(tool_name(&block.get("tool").get("name"))?),
            (Some("image"), "user") => turn.parts.extend(self.chat.images.take(block)),
            _ => match document(block)? {
                Some(texts) => turn.parts.extend(texts.into_iter().map(Value::from)),
                None => turn.parts.push(text_part(block, &["text"])?.into()),
            },
        }
        Ok(())
    }

    fn declare(&mut self, field: &Field) -> Result<Tool> {
        let mut tool = match field.get("type").text()? {
            None | Some("custom") => Tool::read(field, "input_schema")?,
            Some(_) => return Err(field.get("type").unsupported("offer only tools with an input_schema of their own")),
        };
        // No chat format has a place for examples but the description.
        for example in field.get("input_examples").items()?.filter_map(|example| example.value) {
            tool.describe_further(&format!("Example input: {example}"));
        }
        self.declared.insert(tool.rule.name.clone(), tool.clone());
        Ok(tool)
    }

    /// The tool that has been defined with this `name`, if any.
    fn referenced(&mut self, name: &Field) -> Result<Option<Tool>> {
        let Some(tool) = self.declared.get(name.required_text()?) else { return Ok(None) };
        self.referenced_bytes += tool.function().to_string().len();
        if self.referenced_bytes > MAX_REFERENCED_MIB << 20 {
            return Err(
                name.bad(format_args!("left out, as references may add {MAX_REFERENCED_MIB} MiB of tools in all"))
            );
        }
        Ok(Some(tool.clone()))
    }
}

fn is_of_type(field: &Field, kind: &str) -> bool {
    field.get("type").as_str() == Some(kind)
}
