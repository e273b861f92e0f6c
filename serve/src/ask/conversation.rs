//! A conversation and its tools, as each protocol builds them up from its own items.

use std::collections::{BTreeMap, HashSet};

use dsc_engine::ToolChoice;
use dsc_text::{ToolRule, announce_tools};
use serde_json::{Value, json};

use super::{GAP, Images, Wish};
use crate::error::Result;
use crate::field::Field;

#[derive(Default)]
pub(crate) struct Chat {
    /// The field that the messages came from.
    pub(crate) place: String,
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
    pub(crate) thinking: Wish,
}

#[derive(Clone)]
pub(crate) struct Tool {
    pub(crate) rule: ToolRule,
    pub(crate) description: Option<String>,
}

impl Chat {
    /// Starts a conversation whose messages are in `field`, after a `system` message unless that is empty.
    pub(crate) fn new(field: &Field, system: &str) -> Result<Self> {
        if field.value.is_none_or(|messages| messages.as_array().is_some_and(Vec::is_empty)) {
            return Err(field.bad("an array of at least one message"));
        }
        let messages = Vec::from_iter((!system.is_empty()).then(|| json!({"role": "system", "content": system})));
        Ok(Self { place: field.place.clone(), messages, ..Self::default() })
    }

    /// Checks how the messages of `field` end, and has a last answer continued if `continues` says so.
    pub(crate) fn end(&mut self, field: &Field, continues: bool) -> Result<()> {
        let last = self.messages.last().ok_or_else(|| field.bad("an array of at least one message"))?;
        if last.get("tool_calls").is_some() {
            return Err(field.bad("a conversation whose last tool calls are followed by their results"));
        }
        self.continues = continues && last["role"] == "assistant";
        Ok(())
    }

    /// Offers `tools` from this place in the conversation on.
    ///
    /// Once turns follow the list at the start, a system message announces them, so that the prefix cache keeps those
    /// turns. The first tools always go in that list, as it also teaches the form of a call.
    pub(crate) fn offer(&mut self, tools: Vec<Tool>) {
        if tools.is_empty() {
            return;
        }
        self.callable_tools.extend(tools.iter().map(|tool| (tool.rule.name.clone(), tool.rule.clone())));
        if self.listed_tools.is_empty() || self.opening() == self.messages.len() {
            self.listed_tools.extend(tools);
        } else {
            self.remark(&announce_tools(&tools.iter().map(Tool::function).collect::<Vec<_>>()));
        }
    }

    /// Withdraws a tool from this place in the conversation on.
    pub(crate) fn withdraw(&mut self, name: &str) {
        self.callable_tools.remove(name);
        self.remark(&format!("The tool `{name}` is no longer available."));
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
    fn remark(&mut self, text: &str) {
        match self.messages.last_mut().filter(|last| last["role"] == "system").map(|last| &mut last["content"]) {
            Some(Value::String(content)) => content.extend([GAP, text]),
            _ => self.messages.push(json!({"role": "system", "content": format!("{GAP}{text}")})),
        }
    }
}

impl Tool {
    /// Reads `name`, `description`, `strict`, and the schema under the key `parameters`.
    pub(crate) fn read(function: &Field, parameters: &str) -> Result<Self> {
        Self::read_as(tool_name(&function.get("name"))?, function, parameters)
    }

    /// Like [`Self::read`], for a tool that has no name of its own.
    pub(crate) fn read_as(name: &str, function: &Field, parameters: &str) -> Result<Self> {
        let schema = function.get(parameters).object()?.value.cloned();
        let rule = ToolRule {
            name: name.into(),
            parameters: schema.unwrap_or(json!({"type": "object", "properties": {}})),
            strict: function.get("strict").flag()? == Some(true),
        };
        Ok(Self { rule, description: function.get("description").text()?.map(String::from) })
    }

    /// Adds a paragraph to the description.
    pub(crate) fn describe_further(&mut self, text: &str) {
        match &mut self.description {
            Some(own) => own.extend([GAP, text]),
            none => *none = Some(text.into()),
        }
    }

    /// The tool as the chat API has it under `function`.
    pub(crate) fn function(&self) -> Value {
        let mut function = json!({"name": self.rule.name});
        if let Some(description) = &self.description {
            function["description"] = description.as_str().into();
        }
        function["parameters"] = self.rule.parameters.clone();
        function
    }
}

/// Reads the name of a tool. No chat format can escape one.
pub(crate) fn tool_name<'a>(field: &Field<'a>) -> Result<&'a str> {
    let is_plain =
        |name: &&str| !name.is_empty() && !name.contains(|letter: char| letter == '"' || letter.is_control());
    field.as_str().filter(is_plain).ok_or_else(|| field.bad("a name with no quotes or line breaks"))
}

/// A call in an earlier message, as [`Chat::messages`] holds it. Its `arguments` are JSON text or an object.
pub(crate) fn earlier_call(id: &Field, name: &str, arguments: Option<&Value>) -> Result<Value> {
    let arguments = arguments.filter(|&arguments| arguments != "").cloned().unwrap_or(json!({}));
    Ok(json!({"id": id.text()?, "type": "function", "function": {"name": name, "arguments": arguments}}))
}
