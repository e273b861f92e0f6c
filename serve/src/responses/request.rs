//! Reads a request of the Responses API into messages of the chat API's form.

use dsc_engine::MAX_TOP_LOGPROBS;
use dsc_text::GAP;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ResponseReply;
use super::tools::{ClientTools, TOOL_SEARCH, model_name};
use crate::error::Result;
use crate::json::{Count, Node};
use crate::openai::choose_tools;
use crate::request::{
    self, ApiRequest, Chat, EffortField, EffortSetting, Input, ThinkingField, ThinkingRequest, earlier_call,
    joined_text, mixed_content, tool_result,
};
use crate::respond::Protocol;

const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];

/// The fields that a response repeats from its request.
const ECHOED: &str = "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text \
                      tool_choice tools top_p truncation";

#[derive(Deserialize)]
struct ResponsesFields<'a> {
    instructions: Option<&'a str>,
    max_output_tokens: Option<Count<1>>,
    include: Option<Vec<String>>,
    top_logprobs: Option<Count<0, MAX_TOP_LOGPROBS>>,
    truncation: Option<Truncation>,
    thinking: Option<ThinkingField>,
    reasoning: Option<EffortSetting>,
}

#[derive(Deserialize, PartialEq)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum Truncation {
    Auto,
    Disabled,
}

/// An item of the input, whose other fields depend on its type. An item with no type is a message.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Item<'a> {
    r#type: Option<&'a str>,
    call_id: Option<&'a str>,
}

#[derive(Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
}

pub(crate) fn read(root: &Node) -> Result<(ApiRequest, Box<dyn Protocol>)> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if root.get(key).is_given() {
            return Err(root.get(key).unsupported("it stores nothing, so send the whole conversation as input"));
        }
    }
    root.get("background").refuse_unless(&json!(false))?;
    root.get("n").refuse_unless(&json!(1))?;

    let (fields, input, text) = (root.parse::<ResponsesFields>()?, root.get("input"), root.get("text"));
    if text.is_given() && !text.value.is_object() {
        return Err(text.bad("an object"));
    }
    let mut reader = Reader {
        chat: Chat::new(&input, fields.instructions.unwrap_or_default())?,
        client_tools: ClientTools::default(),
        effort: fields.reasoning.and_then(|reasoning| reasoning.effort),
        format: text.get("format"),
    };
    reader.offer(&root.get("tools"))?;
    match input.value.as_str() {
        Some(text) => reader.chat.messages.push(json!({"role": "user", "content": text})),
        None => input.items()?.try_for_each(|item| reader.add_item(&item))?,
    }
    let Reader { mut chat, client_tools, effort, format } = reader;
    chat.end(&input, false)?;
    choose_tools(root, &mut chat, model_name)?;
    chat.thinking = ThinkingRequest::new(fields.thinking, effort);
    chat.may_truncate = fields.truncation == Some(Truncation::Auto);

    let max_tokens = fields.max_output_tokens.map(|Count(count)| count);
    let mut request = ApiRequest::read(root, Input::Chat(chat), max_tokens, &root.get("stop"))?;
    request.schema = request::schema(&format, &format, format.get("strict").parse::<Option<bool>>()? == Some(true))?;
    let is_included = fields.include.iter().flatten().any(|part| part == "message.output_text.logprobs");
    let top = fields.top_logprobs.map_or(0, |Count(count)| count);
    request.logprobs = (is_included || top > 0).then_some(top);

    let mut echo = Map::from_iter(
        [("parallel_tool_calls", json!(true)), ("tool_choice", json!("auto")), ("tools", json!([]))]
            .map(|(key, default)| (key.to_owned(), default)),
    );
    let given = ECHOED.split_whitespace().filter(|&key| !root.value[key].is_null());
    echo.extend(given.map(|key| (key.to_owned(), root.value[key].clone())));
    Ok((request, Box::new(ResponseReply { echo, client_tools, events: 0 })))
}

/// Builds a [`Chat`] from the items of a request, one after another.
struct Reader<'a> {
    chat: Chat,
    client_tools: ClientTools,
    /// The reasoning effort, which an item may set anew.
    effort: Option<EffortField>,
    /// The response format, which an item may set anew.
    format: Node<'a>,
}

impl<'a> Reader<'a> {
    fn add_item(&mut self, item: &Node<'a>) -> Result<()> {
        let Item { r#type: kind, call_id } = item.parse()?;
        match kind.unwrap_or("message") {
            "message" => self.add_message(item)?,
            "reasoning" => {
                let text = joined_text(&item.get("content"), &["reasoning_text", "text"])?;
                let text = if text.is_empty() { joined_text(&item.get("summary"), &["summary_text"])? } else { text };
                append(&mut self.answer()["reasoning_content"], &text);
            }
            "function_call" => {
                let arguments: &str = item.get("arguments").parse()?;
                self.add_call(earlier_call(call_id, &model_name(item)?, Some(arguments.into())));
            }
            "custom_tool_call" => {
                let input: &str = item.get("input").parse()?;
                self.add_call(earlier_call(call_id, &model_name(item)?, Some(json!({"input": input}))));
            }
            "tool_search_call" => self.add_call(earlier_call(call_id, TOOL_SEARCH, item.get("arguments").parse()?)),
            "function_call_output" | "custom_tool_call_output" => {
                let parts = tool_result(&item.get("output"), &mut self.chat.images)?;
                self.add_result(item.get("call_id").parse()?, request::content(parts));
            }
            "tool_search_output" => {
                let tools = self.client_tools.read(&item.get("tools"))?;
                let names: Vec<&str> = tools.iter().map(|tool| &*tool.rule.name).collect();
                self.add_result(call_id.unwrap_or_default(), names.join(GAP).into());
                self.chat.offer(tools);
            }
            "additional_tools" => self.offer(&item.get("tools"))?,
            "configuration_update" => {
                item.get("tools").refuse_unless(&Value::Null)?;
                self.effort = item.get("reasoning").get("effort").parse::<Option<_>>()?.or(self.effort);
                self.format = item.get("text").get("format").or(self.format.clone());
            }
            // This item only records that another server has searched. What it found is in the answer after it.
            "web_search_call" => {}
            "item_reference" => {
                return Err(item.get("type").unsupported("it stores nothing, so send `store: false` and whole items"));
            }
            _ => {
                let advice = "send only messages, reasoning, tools, tool calls and their outputs";
                return Err(item.get("type").unsupported(advice));
            }
        }
        Ok(())
    }

    fn add_message(&mut self, item: &Node) -> Result<()> {
        let (role, content) = (item.get("role"), item.get("content"));
        if !content.is_given() {
            return Err(content.bad("a string or an array of parts"));
        }
        match role.parse()? {
            Role::Assistant => append(&mut self.answer()["content"], &joined_text(&content, &TEXT_PARTS)?),
            Role::User | Role::System | Role::Developer => {
                let content = mixed_content(&content, &TEXT_PARTS, &mut self.chat.images)?;
                self.chat.messages.push(json!({"role": role.value, "content": content}))
            }
        }
        Ok(())
    }

    fn add_call(&mut self, call: Value) {
        match &mut self.answer()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    fn add_result(&mut self, id: &str, content: Value) {
        self.chat.messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
    }

    fn offer(&mut self, tools: &Node) -> Result<()> {
        self.client_tools.read(tools).map(|tools| self.chat.offer(tools))
    }

    /// The assistant's message that is being built. Its reasoning, text and calls are neighbouring items in this API,
    /// and one message in a chat.
    fn answer(&mut self) -> &mut Value {
        let messages = &mut self.chat.messages;
        if messages.last().is_none_or(|last| last["role"] != "assistant") {
            messages.push(json!({"role": "assistant", "content": ""}));
        }
        messages.last_mut().expect("there is an answer")
    }
}

fn append(text: &mut Value, more: &str) {
    *text = match text.take() {
        Value::String(earlier) if earlier.is_empty() || more.is_empty() => (earlier + more).into(),
        Value::String(earlier) => (earlier + GAP + more).into(),
        _ => more.into(),
    };
}
