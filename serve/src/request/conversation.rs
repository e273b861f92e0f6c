//! A conversation and its tools, as each protocol builds them up from its own items.

use std::collections::{BTreeMap, HashSet};

use dsc_engine::ToolChoice;
use dsc_text::{GAP, ToolRule, announce_tools};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::images::Images;
use super::thinking::ThinkingRequest;
use crate::error::Result;
use crate::json::Node;

/// A conversation with its tools and settings, before any chat format is applied.
#[derive(Default)]
pub(crate) struct Chat {
    /// The path of the field that the messages came from.
    pub(crate) path: String,
    /// The messages, in the form of OpenAI's chat API.
    pub(crate) messages: Vec<Value>,
    pub(crate) images: Images,
    /// Whether the reply goes on from the last message, which is then the assistant's.
    pub(crate) continues: bool,
    /// Whether the oldest turns may be left out of a prompt that is too long.
    pub(crate) may_truncate: bool,
    /// The tools that the prompt lists at its start.
    pub(crate) listed_tools: Vec<Tool>,
    /// The tools that the reply may call, by name, wherever the prompt has offered them.
    pub(crate) callable_tools: BTreeMap<String, ToolRule>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) single_call: bool,
    pub(crate) thinking: ThinkingRequest,
}

/// A tool that a request offers to the model.
#[derive(Clone)]
pub(crate) struct Tool {
    pub(crate) rule: ToolRule,
    pub(crate) description: Option<String>,
}

impl Chat {
    /// Starts a conversation whose messages are in `node`. It opens with a `system` message unless that is empty.
    pub(crate) fn new(node: &Node, system: &str) -> Result<Self> {
        if !node.is_given() || node.value.as_array().is_some_and(Vec::is_empty) {
            return Err(node.bad("an array of at least one message"));
        }
        let messages = Vec::from_iter((!system.is_empty()).then(|| json!({"role": "system", "content": system})));
        Ok(Self { path: node.path.clone(), messages, ..Self::default() })
    }

    /// Checks that the conversation can be answered. If it `continues` and ends with an answer, the reply extends that
    /// answer.
    pub(crate) fn end(&mut self, node: &Node, continues: bool) -> Result<()> {
        let last = self.messages.last().ok_or_else(|| node.bad("an array of at least one message"))?;
        if last.get("tool_calls").is_some() {
            return Err(node.bad("a conversation whose last tool calls are followed by their results"));
        }
        self.continues = continues && last["role"] == "assistant";
        Ok(())
    }

    /// Offers `tools` from this place in the conversation on.
    ///
    /// Tools that come after the first turn are announced in a system message, because a change to the list at the
    /// start would cost the prefix cache all turns since. The first tools always go in that list, as it also teaches
    /// the form of a call.
    pub(crate) fn offer(&mut self, tools: Vec<Tool>) {
        if tools.is_empty() {
            return;
        }
        self.callable_tools.extend(tools.iter().map(|tool| (tool.rule.name.clone(), tool.rule.clone())));
        if self.listed_tools.is_empty() || self.opening() == self.messages.len() {
            self.listed_tools.extend(tools);
        } else {
            self.add_system_note(&announce_tools(&tools.iter().map(Tool::function).collect::<Vec<_>>()));
        }
    }

    /// Withdraws a tool from this place in the conversation on.
    pub(crate) fn withdraw(&mut self, name: &str) {
        self.callable_tools.remove(name);
        self.add_system_note(&format!("The tool `{name}` is no longer available."));
    }

    /// Leaves only the tools with these `names`.
    pub(crate) fn allow_only(&mut self, names: &HashSet<String>) {
        self.listed_tools.retain(|tool| names.contains(&tool.rule.name));
        self.callable_tools.retain(|name, _| names.contains(name));
    }

    /// How many system messages open the conversation.
    pub(crate) fn opening(&self) -> usize {
        self.messages.iter().take_while(|message| message["role"] == "system" || message["role"] == "developer").count()
    }

    /// Adds a paragraph to a system message at the end, which is made if there is none.
    fn add_system_note(&mut self, text: &str) {
        match self.messages.last_mut().filter(|last| last["role"] == "system").map(|last| &mut last["content"]) {
            Some(Value::String(content)) => content.extend([GAP, text]),
            _ => self.messages.push(json!({"role": "system", "content": format!("{GAP}{text}")})),
        }
    }
}

impl Tool {
    /// Reads a tool's definition, which has the schema of its arguments under `schema_key`.
    pub(crate) fn read(definition: &Node, schema_key: &str) -> Result<Self> {
        let ToolName(name) = definition.get("name").parse()?;
        Self::read_as(name, definition, schema_key)
    }

    /// Like [`Self::read`], for a tool that has no name of its own.
    pub(crate) fn read_as(name: String, definition: &Node, schema_key: &str) -> Result<Self> {
        let ToolFields { description, strict } = definition.parse()?;
        let schema: Option<Map<String, Value>> = definition.get(schema_key).parse()?;
        let parameters = schema.map_or_else(|| json!({"type": "object", "properties": {}}), Value::from);
        Ok(Self { rule: ToolRule { name, parameters, strict: strict == Some(true) }, description })
    }

    /// Adds a paragraph to the description.
    pub(crate) fn describe_further(&mut self, text: &str) {
        match &mut self.description {
            Some(own) => own.extend([GAP, text]),
            none => *none = Some(text.into()),
        }
    }

    /// The tool's definition, as the chat API has it under `function`.
    pub(crate) fn function(&self) -> Value {
        let mut function = json!({"name": self.rule.name});
        if let Some(description) = &self.description {
            function["description"] = description.as_str().into();
        }
        function["parameters"] = self.rule.parameters.clone();
        function
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ToolFields {
    description: Option<String>,
    strict: Option<bool>,
}

/// The name of a tool. It has no quotes or control characters, since no chat format can escape those.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct ToolName(pub(crate) String);

impl TryFrom<Value> for ToolName {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(name) if !name.is_empty() && !name.contains(|c: char| c == '"' || c.is_control()) => {
                Ok(Self(name))
            }
            _ => Err("a name with no quotes or line breaks"),
        }
    }
}

/// A call in an earlier message, as [`Chat::messages`] holds it. Its `arguments` are JSON text or an object.
pub(crate) fn earlier_call(id: Option<&str>, name: &str, arguments: Option<Value>) -> Value {
    let arguments = arguments.filter(|arguments| arguments != "").unwrap_or(json!({}));
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
