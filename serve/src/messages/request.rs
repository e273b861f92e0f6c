//! Reads a request of Anthropic's API into messages of OpenAI's form.

use std::collections::HashMap;

use dsc_engine::ToolChoice;
use dsc_text::GAP;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::MessageReply;
use crate::error::Result;
use crate::json::{Count, Node};
use crate::request::{
    self, ApiRequest, Chat, EffortField, EffortSetting, Input, ThinkingField, ThinkingRequest, Tool, ToolName,
    document, earlier_call, text_part, text_parts, tool_result,
};
use crate::respond::Protocol;

/// The start of a block for Anthropic's billing, with which Claude Code opens its system prompt. The block differs from
/// request to request, so it is dropped for the sake of the prefix cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";
/// The text that is put before the result of a tool that has failed.
const FAILED: &str = "Error: ";

/// The most tool definitions that references may copy. Without a limit, a small request could take any amount of
/// memory.
const MAX_REFERENCED_MIB: usize = 16;

#[derive(Deserialize)]
struct MessagesFields {
    max_tokens: Option<Count<1>>,
    tool_choice: Option<ToolChoiceField>,
    thinking: Option<ThinkingField>,
    output_config: Option<EffortSetting>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ToolChoiceField {
    r#type: ToolChoiceType,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum ToolChoiceType {
    Auto,
    None,
    Any,
    Tool,
}

/// The fields of a tool's definition that only this API has.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ToolFields<'a> {
    r#type: Option<&'a str>,
    input_examples: Option<Vec<Value>>,
}

/// A message without its content.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Message {
    role: Role,
    clear_at: Option<ClearAt>,
    output_config: Option<EffortSetting>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum Role {
    User,
    Assistant,
    System,
}

/// When a system message leaves the prompt.
#[derive(Deserialize, PartialEq)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum ClearAt {
    Never,
    NextUserMessage,
}

#[derive(Deserialize)]
struct ToolUse<'a> {
    id: Option<&'a str>,
    name: ToolName,
    input: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct ToolResult<'a> {
    tool_use_id: &'a str,
    is_error: Option<bool>,
}

pub(crate) fn read(root: &Node) -> Result<(ApiRequest, Box<dyn Protocol>)> {
    ["mcp_servers", "container"].into_iter().try_for_each(|key| root.get(key).refuse_unless(&Value::Null))?;
    root.get("n").refuse_unless(&json!(1))?;
    let fields: MessagesFields = root.parse()?;
    let max_tokens = fields.max_tokens.map(|Count(count)| count);
    let input = Input::Chat(chat(root, fields)?);
    let mut request = ApiRequest::read(root, input, max_tokens, &root.get("stop_sequences"))?;
    let format = root.get("output_config").get("format").or(root.get("output_format"));
    request.schema = request::schema(&format, &format, true)?;
    Ok((request, Box::new(MessageReply)))
}

fn chat(root: &Node, fields: MessagesFields) -> Result<Chat> {
    let messages = root.get("messages");
    let mut system = text_parts(&root.get("system"), &["text"])?;
    system.retain(|text| !text.is_empty() && (!text.starts_with(BILLING_BLOCK) || text.contains('\n')));
    let mut reader = Reader {
        chat: Chat::new(&messages, &system.join(GAP))?,
        effort: fields.output_config.and_then(|config| config.effort),
        declared: HashMap::new(),
        referenced_bytes: 0,
    };
    for definition in root.get("tools").items()? {
        let tool = reader.declare(&definition)?;
        if definition.get("defer_loading").parse::<Option<bool>>()? != Some(true) {
            reader.chat.offer(vec![tool]);
        }
    }
    let nodes: Vec<Node> = messages.items()?.collect();
    let last_question = nodes.iter().rposition(|node| node.value["role"] == "user");
    for (index, node) in nodes.iter().enumerate() {
        reader.add_message(node, Some(index) < last_question)?;
    }
    let Reader { mut chat, effort, .. } = reader;
    chat.end(&messages, true)?;
    if let Some(choice) = fields.tool_choice {
        chat.tool_choice = match choice.r#type {
            ToolChoiceType::Auto => ToolChoice::Auto,
            ToolChoiceType::None => ToolChoice::None,
            ToolChoiceType::Any => ToolChoice::Required,
            ToolChoiceType::Tool => ToolChoice::Named(root.get("tool_choice").get("name").parse::<ToolName>()?.0),
        };
        chat.single_call = choice.disable_parallel_tool_use == Some(true);
    }
    // In this API a model thinks only if it is asked to, or is to continue reasoning that it is given.
    let has_thoughts =
        chat.continues && chat.messages.last().is_some_and(|last| last.get("reasoning_content").is_some());
    chat.thinking = match fields.thinking.is_some() || has_thoughts {
        true => ThinkingRequest::new(fields.thinking, effort),
        false => ThinkingRequest::Off,
    };
    Ok(chat)
}

/// Builds a [`Chat`] from the messages of a request, one after another.
struct Reader {
    chat: Chat,
    /// The reasoning effort, which a message may set anew.
    effort: Option<EffortField>,
    /// The tools that have been defined, by name. A deferred one is offered once a message refers to it.
    declared: HashMap<String, Tool>,
    referenced_bytes: usize,
}

/// The content blocks of one message, sorted by kind.
#[derive(Default)]
struct Blocks<'a> {
    /// The texts, and the numbers of the images.
    parts: Vec<Value>,
    thoughts: Vec<&'a str>,
    calls: Vec<Value>,
    results: Vec<Value>,
    added_tools: Vec<Tool>,
    removed_tools: Vec<ToolName>,
}

impl Reader {
    /// Adds a message, which `is_past` if a user's message follows it. Its tool results become messages of their own,
    /// before its text.
    fn add_message(&mut self, node: &Node, is_past: bool) -> Result<()> {
        let (Message { role, clear_at, output_config }, content) = (node.parse()?, node.get("content"));
        let mut blocks = Blocks::default();
        match content.value {
            Value::Array(_) => content.items()?.try_for_each(|block| self.read_block(&block, role, &mut blocks))?,
            Value::String(text) => blocks.parts.push(text.as_str().into()),
            Value::Null if role == Role::System && output_config.is_some() => {}
            _ => return Err(content.bad("a string or an array of blocks")),
        }
        self.effort = output_config.and_then(|config| config.effort).or(self.effort);
        if clear_at == Some(ClearAt::NextUserMessage) && role == Role::System && is_past {
            blocks.parts.clear();
        }
        let mut message = json!({"role": node.value["role"], "content": request::content(blocks.parts)});
        if !blocks.thoughts.is_empty() {
            message["reasoning_content"] = blocks.thoughts.join(GAP).into();
        }
        if !blocks.calls.is_empty() {
            message["tool_calls"] = blocks.calls.into();
        }
        let is_needed = message["content"] != "" || blocks.results.is_empty() && role != Role::System;
        self.chat.messages.extend(blocks.results.into_iter().chain(is_needed.then_some(message)));
        blocks.removed_tools.iter().for_each(|ToolName(name)| self.chat.withdraw(name));
        self.chat.offer(blocks.added_tools);
        Ok(())
    }

    fn read_block<'a>(&mut self, block: &Node<'a>, role: Role, blocks: &mut Blocks<'a>) -> Result<()> {
        match (block.tag(), role) {
            (Some("thinking"), Role::Assistant) => blocks.thoughts.push(block.get("thinking").parse()?),
            // Only Anthropic can decrypt such a block.
            (Some("redacted_thinking"), Role::Assistant) => {}
            (Some("tool_use"), Role::Assistant) => {
                let ToolUse { id, name, input } = block.parse()?;
                blocks.calls.push(earlier_call(id, &name.0, input.map(Value::from)));
            }
            (Some("tool_result"), Role::User | Role::System) => {
                let (ToolResult { tool_use_id, is_error }, content) = (block.parse()?, block.get("content"));
                let mut parts = tool_result(&content, &mut self.chat.images)?;
                // No chat format has a mark for a tool that has failed.
                match (is_error, parts.first_mut()) {
                    (Some(true), Some(Value::String(first))) => first.insert_str(0, FAILED),
                    (Some(true), _) => parts.insert(0, FAILED.into()),
                    _ => {}
                }
                let result = request::content(parts);
                blocks.results.push(json!({"role": "tool", "tool_call_id": tool_use_id, "content": result}));
                for part in content.one_or_many().iter().filter(|part| part.tag() == Some("tool_reference")) {
                    // An unknown name is no error, as the client may have dropped the tool since that result.
                    blocks.added_tools.extend(self.referenced(&part.get("tool_name"))?);
                }
            }
            (Some("tool_addition"), Role::System) => {
                let tool = block.get("tool");
                blocks.added_tools.push(match tool.tag() {
                    Some("tool_definition") => self.declare(&tool.get("definition"))?,
                    _ => {
                        let name = tool.get("name");
                        self.referenced(&name)?.ok_or_else(|| name.bad("the name of a tool that has been defined"))?
                    }
                });
            }
            (Some("tool_removal"), Role::System) => blocks.removed_tools.push(block.get("tool").get("name").parse()?),
            (Some("image"), Role::User) => blocks.parts.extend(self.chat.images.take(block)),
            _ => match document(block)? {
                Some(texts) => blocks.parts.extend(texts.into_iter().map(Value::from)),
                None => blocks.parts.push(text_part(block, &["text"])?.into()),
            },
        }
        Ok(())
    }

    /// Reads a tool's definition, and keeps it for later references.
    fn declare(&mut self, definition: &Node) -> Result<Tool> {
        let fields: ToolFields = definition.parse()?;
        if fields.r#type.is_some_and(|kind| kind != "custom") {
            return Err(definition.get("type").unsupported("offer only tools with an input_schema of their own"));
        }
        let mut tool = Tool::read(definition, "input_schema")?;
        // No chat format has a place for examples but the description.
        for example in fields.input_examples.into_iter().flatten() {
            tool.describe_further(&format!("Example input: {example}"));
        }
        self.declared.insert(tool.rule.name.clone(), tool.clone());
        Ok(tool)
    }

    /// The tool that has been defined with this `name`, if any.
    fn referenced(&mut self, name: &Node) -> Result<Option<Tool>> {
        let Some(tool) = self.declared.get(name.parse::<&str>()?) else { return Ok(None) };
        self.referenced_bytes += tool.function().to_string().len();
        if self.referenced_bytes > MAX_REFERENCED_MIB << 20 {
            return Err(
                name.bad(format_args!("left out, as references may add {MAX_REFERENCED_MIB} MiB of tools in all"))
            );
        }
        Ok(Some(tool.clone()))
    }
}
