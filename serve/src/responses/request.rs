//! Reads a request of the Responses API into messages of the chat API's form.

use dsc_engine::MAX_TOP_LOGPROBS;
use serde_json::{Map, Value, json};

use super::ResponseReply;
use super::tools::{Origins, TOOL_SEARCH, model_name};
use crate::ask::{self, Ask, Chat, GAP, Input, Wish, earlier_call, joined_text, question, result};
use crate::error::Result;
use crate::field::Field;
use crate::openai::choose_tools;
use crate::respond::Protocol;

const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];

/// What a response repeats of its request.
const ECHOED: &str = "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text \
                      tool_choice tools top_p truncation";

pub(crate) fn read(root: &Field) -> Result<(Ask, Box<dyn Protocol>)> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        if root.get(key).is_given() {
            return Err(root.get(key).unsupported("it stores nothing, so send the whole conversation as input"));
        }
    }
    root.get("background").refuse_unless(&json!(false))?;
    root.get("n").refuse_unless(&json!(1))?;

    let input = root.get("input");
    let mut reader = Reader {
        chat: Chat::new(&input, root.get("instructions").text()?.unwrap_or_default())?,
        origins: Origins::default(),
        effort: root.get("reasoning").object()?.get("effort"),
        format: root.get("text").object()?.get("format"),
    };
    reader.offer(&root.get("tools"))?;
    match input.as_str() {
        Some(text) => reader.chat.messages.push(json!({"role": "user", "content": text})),
        None => input.items()?.try_for_each(|item| reader.add_item(&item.object()?))?,
    }
    let Reader { mut chat, origins, effort, format } = reader;
    chat.end(&input, false)?;
    choose_tools(root, &mut chat, model_name)?;
    chat.thinking = Wish::read(&root.get("thinking"), &effort)?;
    chat.may_truncate = match root.get("truncation").text()? {
        None | Some("disabled") => false,
        Some("auto") => true,
        Some(_) => return Err(root.get("truncation").bad("auto or disabled")),
    };

    let max_tokens = root.get("max_output_tokens").count(1..=usize::MAX)?;
    let mut ask = Ask::read(root, Input::Chat(chat), max_tokens, &root.get("stop"))?;
    ask.schema = ask::schema(&format, &format, format.get("strict").flag()? == Some(true))?;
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

struct Reader<'a> {
    chat: Chat,
    origins: Origins,
    /// The effort and the format of the reply, which an item may set anew.
    effort: Field<'a>,
    format: Field<'a>,
}

impl<'a> Reader<'a> {
    fn add_item(&mut self, item: &Field<'a>) -> Result<()> {
        let kind = item.get("type");
        match kind.text()?.unwrap_or("message") {
            "message" => self.add_message(item)?,
            "reasoning" => {
                let text = joined_text(&item.get("content"), &["reasoning_text", "text"])?;
                let text = if text.is_empty() { joined_text(&item.get("summary"), &["summary_text"])? } else { text };
                append(&mut self.answer()["reasoning_content"], &text);
            }
            "function_call" => {
                let arguments = item.get("arguments").required_text()?;
                self.add_call(item, &model_name(item)?, Some(&arguments.into()))?;
            }
            "custom_tool_call" => {
                let arguments = json!({"input": item.get("input").required_text()?});
                self.add_call(item, &model_name(item)?, Some(&arguments))?;
            }
            "tool_search_call" => self.add_call(item, TOOL_SEARCH, item.get("arguments").value)?,
            "function_call_output" | "custom_tool_call_output" => {
                let parts = result(&item.get("output"), &mut self.chat.images)?;
                self.add_result(item.get("call_id").required_text()?, ask::content(parts));
            }
            "tool_search_output" => {
                let tools = self.origins.read(&item.get("tools"))?;
                let names: Vec<&str> = tools.iter().map(|tool| &*tool.rule.name).collect();
                self.add_result(item.get("call_id").text()?.unwrap_or_default(), names.join(GAP).into());
                self.chat.offer(tools);
            }
            "additional_tools" => self.offer(&item.get("tools"))?,
            "configuration_update" => {
                item.get("tools").refuse_unless(&Value::Null)?;
                let updates = [item.get("reasoning").get("effort"), item.get("text").get("format")];
                for (setting, update) in [&mut self.effort, &mut self.format].into_iter().zip(updates) {
                    if update.is_given() {
                        *setting = update;
                    }
                }
            }
            // This only records that another server has searched. What it found is in the answer after it.
            "web_search_call" => {}
            "item_reference" => {
                return Err(kind.unsupported("it stores nothing, so send `store: false` and whole items"));
            }
            _ => return Err(kind.unsupported("send only messages, reasoning, tools, tool calls and their outputs")),
        }
        Ok(())
    }

    fn add_message(&mut self, item: &Field) -> Result<()> {
        let (role, content) = (item.get("role"), item.get("content"));
        match role.as_str() {
            _ if !content.is_given() => return Err(content.bad("a string or an array of parts")),
            Some("assistant") => append(&mut self.answer()["content"], &joined_text(&content, &TEXT_PARTS)?),
            Some("user" | "system" | "developer") => {
                let content = question(&content, &TEXT_PARTS, &mut self.chat.images)?;
                self.chat.messages.push(json!({"role": role.value, "content": content}))
            }
            _ => return Err(role.bad("system, developer, user or assistant")),
        }
        Ok(())
    }

    fn add_call(&mut self, item: &Field, name: &str, arguments: Option<&Value>) -> Result<()> {
        let call = earlier_call(&item.get("call_id"), name, arguments)?;
        match &mut self.answer()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
        Ok(())
    }

    fn add_result(&mut self, id: &str, content: Value) {
        self.chat.messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
    }

    fn offer(&mut self, tools: &Field) -> Result<()> {
        self.origins.read(tools).map(|tools| self.chat.offer(tools))
    }

    /// An answer's reasoning, text and calls are neighbouring items here, and one message in a chat.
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
