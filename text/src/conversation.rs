//! A chat's messages and tools, checked once and kept in the form that templates expect.

mod content;
mod placement;
mod prefill;

use std::path::Path;

use deepseek_recipe_core::json::stringify_python_style;
use dsc_images::Image;
use serde_json::{Value, json};

pub use self::content::GAP;
use self::content::Origin;
pub(crate) use self::placement::as_reminder;
pub(crate) use self::prefill::{Prefill, has_reasoning};
use crate::files::{bad_field, one_or_many, parse_json, read_text_file};
use crate::{Error, Thinking, replace_lone_surrogates};

/// The roles that a message may have. Templates silently drop messages of other roles, so those are refused.
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "latest_reminder"];

/// The messages so far, the tools that the model may call, and whether it should think.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// The messages, of which there is at least one. Each is an object with a known `role`, and a `content` that is as
    /// [`content`] says or, beside tool calls, null. Other fields are the chat format's business.
    pub(crate) messages: Vec<Value>,
    images: Vec<Image>,
    pub(crate) tools: Vec<Value>,
    pub(crate) thinking: Thinking,
    /// The JSON schema that the model is told to answer in.
    pub(crate) response_schema: Option<Value>,
    /// How many messages were put before the user's own, which errors must not count.
    pub(crate) prepended: usize,
}

/// A tool's name, and the schema that its calls are held to.
#[derive(Clone, Debug)]
pub struct ToolRule {
    /// The name by which the model calls the tool.
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    /// Whether the whole schema must be enforced. Otherwise, the parts that cannot be are ignored.
    pub strict: bool,
}

impl Conversation {
    /// One user message, after a system message if there is one.
    pub fn from_prompt(system: Option<&str>, user: &str) -> Self {
        let mut conversation = Self::new(vec![json!({"role": "user", "content": user})], Vec::new());
        if let Some(system) = system {
            conversation.set_system(system);
        }
        conversation
    }

    /// Reads a JSON array of messages, or an object with `messages` and optionally `tools`.
    ///
    /// A message's content is a string or a list of `text` and `image_url` parts, which are joined by an empty line. An
    /// image's `url` is a `data:` URL, or a path that is relative to this file.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let mut json = read_text_file(path)?.into_bytes();
        replace_lone_surrogates(&mut json);
        Self::from_json(&parse_json(&String::from_utf8_lossy(&json), path)?, path, Origin::Files, Vec::new())
    }

    /// Like [`Self::from_file`], for messages and tools in the JSON of OpenAI's chat API. Images have to be `data:`
    /// URLs.
    pub fn from_request(messages: Vec<Value>, tools: Vec<Value>) -> Result<Self, Error> {
        let root = Value::from_iter([("messages", messages), ("tools", tools)]);
        Self::from_json(&root, Path::new("the request"), Origin::Nowhere, Vec::new())
    }

    /// Adds a message in the JSON of OpenAI's chat API.
    pub fn push(&mut self, message: &Value) -> Result<(), Error> {
        let place = format!("messages[{}]", self.messages.len() - self.prepended);
        self.messages.push(parse_message(
            message,
            &place,
            Path::new("the conversation"),
            Origin::Nowhere,
            &mut self.images,
        )?);
        Ok(())
    }

    /// Adds `image` to the end of the last message if that is the user's or a tool's, and else in a new one of the
    /// user's.
    pub fn attach(&mut self, image: Image) {
        let number = Value::from(self.images.len());
        self.images.push(image);
        match self.messages.last_mut().filter(|last| last["role"] == "user" || last["role"] == "tool") {
            Some(last) => {
                let parts = one_or_many(&last["content"]).iter().filter(|&part| part != "");
                last["content"] = parts.cloned().chain([number]).collect();
            }
            None => self.messages.push(json!({"role": "user", "content": [number]})),
        }
    }

    /// The images, in the order in which the prompt has them.
    pub fn images(&self) -> Vec<Image> {
        if self.images.is_empty() {
            return Vec::new();
        }
        let mut ordered = Self::new(self.messages.clone(), Vec::new());
        ordered.order_results();
        ordered.messages.iter().flat_map(content::images_in).map(|number| self.images[number].clone()).collect()
    }

    /// Makes `text` the opening system message, in place of any that opens the conversation now.
    pub fn set_system(&mut self, text: &str) {
        let replaced = usize::from(self.messages[0]["role"] == "system");
        self.messages.splice(..replaced, [json!({"role": "system", "content": text})]);
        self.prepended += 1 - replaced;
    }

    /// Says whether the next answer is to be reasoned first. Rendering fails if the model cannot be told so.
    pub fn set_thinking(&mut self, thinking: Thinking) {
        self.thinking = thinking;
    }

    /// The schema that the model is told to answer in, if one has been set.
    pub fn response_schema(&self) -> Option<&Value> {
        self.response_schema.as_ref()
    }

    /// Tells the model to answer in JSON that follows `schema`. This only changes the prompt. To enforce the schema,
    /// set it in the request too.
    pub fn set_response_schema(&mut self, schema: Value) {
        self.response_schema = Some(schema);
    }

    /// Makes the prompt open a new answer whatever the last message is, unless that is an answer to be continued.
    pub fn open_answer(&mut self) {
        if !self.messages.last().is_some_and(prefill::is_continued) {
            self.messages.push(json!({"role": "assistant", "content": "", "prefix": true}));
        }
    }

    /// Whether the model has tools to call.
    pub fn offers_tools(&self) -> bool {
        !self.tools.is_empty()
    }

    /// The name and the schema of each tool.
    pub fn tool_rules(&self) -> Vec<ToolRule> {
        let rule = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            let parameters = function.get("parameters").cloned().unwrap_or(json!({"type": "object", "properties": {}}));
            Some(ToolRule { name: function["name"].as_str()?.into(), parameters, strict: function["strict"] == true })
        };
        self.tools.iter().filter_map(rule).collect()
    }

    pub(crate) fn uses_tools(&self) -> bool {
        self.offers_tools() || self.has_used_tools()
    }

    /// Whether any message has calls or is a result.
    pub(crate) fn has_used_tools(&self) -> bool {
        self.messages.iter().any(|message| message["role"] == "tool" || message.get("tool_calls").is_some())
    }

    /// Adds a paragraph to the opening system message, which is made if there is none.
    pub(crate) fn add_to_system(&mut self, text: &str) {
        let first = &self.messages[0];
        let own = first["content"].as_str().filter(|_| first["role"] == "system");
        self.set_system(&own.map_or_else(|| text.into(), |own| format!("{own}{GAP}{text}")));
    }

    /// The words with which DeepSeek's encoders ask for the response schema.
    pub(crate) fn response_format(&self) -> Option<String> {
        let schema = stringify_python_style(self.response_schema.as_ref()?);
        Some(format!("## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{schema}"))
    }

    /// Turns the arguments of earlier calls into JSON text.
    pub(crate) fn arguments_as_text(&mut self) {
        for arguments in self.arguments_mut().filter(|arguments| !arguments.is_string()) {
            *arguments = Value::from(stringify_python_style(arguments));
        }
    }

    /// Turns the arguments of earlier calls into objects. A model can write arguments that are not a JSON object, and a
    /// client then sends them back. Such text becomes one argument, as in DeepSeek's encoders.
    pub(crate) fn arguments_as_objects(&mut self) {
        for arguments in self.arguments_mut() {
            match arguments.as_str().map(serde_json::from_str) {
                None => {}
                Some(Ok(parsed @ Value::Object(_))) => *arguments = parsed,
                Some(_) => *arguments = json!({"arguments": arguments}),
            }
        }
    }

    fn arguments_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let calls = self.messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
        calls.flatten().filter_map(|call| call.pointer_mut("/function/arguments"))
    }

    pub(crate) fn ends_with_empty_question(&self) -> bool {
        self.messages.last().is_some_and(|last| last["role"] == "user" && last["content"] == "")
    }

    pub(crate) fn new(messages: Vec<Value>, tools: Vec<Value>) -> Self {
        Self { messages, images: Vec::new(), tools, thinking: Thinking::default(), response_schema: None, prepended: 0 }
    }

    fn from_json(root: &Value, path: &Path, origin: Origin, mut images: Vec<Image>) -> Result<Self, Error> {
        const SHAPE: &str = "an array of messages, or an object with only `messages` and `tools`";
        let messages = match root {
            Value::Array(_) => Some(root),
            Value::Object(fields) => match fields.keys().find(|&key| key != "messages" && key != "tools") {
                Some(key) => {
                    let found = format!("an object with the key `{key}`");
                    return Err(Error::Field {
                        path: path.into(),
                        field: "the top level".into(),
                        found,
                        expected: SHAPE,
                    });
                }
                None => fields.get("messages"),
            },
            _ => return Err(bad_field(path, "the top level", Some(root), SHAPE)),
        };
        let messages = messages
            .and_then(Value::as_array)
            .filter(|messages| !messages.is_empty())
            .ok_or_else(|| bad_field(path, "messages", messages, "an array of at least one message"))?
            .iter()
            .enumerate()
            .map(|(index, message)| parse_message(message, &format!("messages[{index}]"), path, origin, &mut images))
            .collect::<Result<_, _>>()?;
        let tools = match &root["tools"] {
            Value::Null => Vec::new(),
            Value::Array(tools) if tools.iter().all(Value::is_object) => tools.clone(),
            other => return Err(bad_field(path, "tools", Some(other), "an array of objects")),
        };
        Ok(Self { images, ..Self::new(messages, tools) })
    }
}

/// Like [`Conversation::from_request`], where a part that is a number names one of `images`.
pub fn conversation_with(messages: Vec<Value>, tools: Vec<Value>, images: Vec<Image>) -> Result<Conversation, Error> {
    let root = Value::from_iter([("messages", messages), ("tools", tools)]);
    Conversation::from_json(&root, Path::new("the request"), Origin::Attached, images)
}

fn parse_message(
    message: &Value,
    place: &str,
    path: &Path,
    origin: Origin,
    images: &mut Vec<Image>,
) -> Result<Value, Error> {
    let Some(mut fields) = message.as_object().cloned() else {
        return Err(bad_field(path, place, Some(message), "an object with `role` and `content`"));
    };
    let bad = |key: &str, expected| bad_field(path, &format!("{place}.{key}"), message.get(key), expected);
    if !ROLES.iter().any(|&role| message["role"] == role) {
        return Err(bad("role", "system, developer, user, assistant, tool or latest_reminder"));
    }
    if let Some(key) = content::stray_image(message) {
        return Err(bad(key, "left out; give an image as an `image_url` part of `content`"));
    }
    let calls_tools = match &message["tool_calls"] {
        Value::Null => false,
        Value::Array(calls) => !calls.is_empty(),
        _ => return Err(bad("tool_calls", "an array")),
    };
    if calls_tools && message["role"] != "assistant" {
        return Err(bad("tool_calls", "left out, as only the assistant calls tools"));
    }
    if !calls_tools {
        // Client libraries write out an empty field, and R1's template takes its mere presence for a call.
        fields.shift_remove("tool_calls");
    }
    let content = match &message["content"] {
        Value::String(text) => text.as_str().into(),
        Value::Array(parts) => content::read(parts, (path, place), origin, images)?,
        Value::Null if calls_tools => Value::Null,
        _ => return Err(bad("content", "a string or an array of parts")),
    };
    if content.is_array() && (message["role"] == "assistant" || message["role"] == "latest_reminder") {
        return Err(bad("content", "text, as a message of this role cannot have images"));
    }
    fields.insert("content".into(), content);
    Ok(fields.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(root: Value) -> Result<Conversation, Error> {
        Conversation::from_json(&root, Path::new("m.json"), Origin::Nowhere, Vec::new())
    }

    #[test]
    fn every_form_gives_the_same_conversation() {
        let plain = json!([{"role": "user", "content": "Hi\n\nthere"}]);
        let parts = json!([{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]);
        for root in [
            plain.clone(),
            json!({"messages": plain, "tools": null}),
            json!({"messages": [{"role": "user", "content": parts, "tool_calls": null}], "tools": []}),
        ] {
            assert_eq!(parse(root).unwrap(), Conversation::from_prompt(None, "Hi\n\nthere"));
        }
    }

    #[test]
    fn tools_and_calls_are_kept() {
        let call = json!({"role": "assistant", "tool_calls": [{"id": "1"}], "content": null});
        let conversation = parse(json!({"messages": [call], "tools": [{"type": "function"}]})).unwrap();
        assert_eq!(conversation.messages, [call]);
        assert_eq!(conversation.tools, [json!({"type": "function"})]);
    }

    #[test]
    fn a_message_that_is_added_is_checked_like_any() {
        let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]);
        let mut conversation = Conversation::from_prompt(None, "Hi");
        let refusal = conversation.push(&json!({"role": "user"})).unwrap_err().to_string();
        assert_eq!(refusal, "the conversation: messages[1].content is missing");
        conversation.push(&messages[1]).unwrap();
        assert_eq!(conversation, parse(messages).unwrap());
    }

    #[test]
    fn a_system_message_replaces_the_opening_one() {
        let mut conversation = Conversation::from_prompt(Some("old"), "Hi");
        conversation.set_system("new");
        assert_eq!(conversation, Conversation::from_prompt(Some("new"), "Hi"));
    }

    #[test]
    fn an_image_in_another_form_is_refused_and_never_dropped() {
        for (mut message, place) in [
            (json!({"content": [{"type": "input_image"}]}), "content[0]"),
            (json!({"content": [{"image": "cat.png"}]}), "content[0]"),
            (json!({"content": [{"type": "text", "text": "", "image_url": "cat.png"}]}), "content[0]"),
            (json!({"content": [0]}), "content[0]"),
            (json!({"content": {"type": "image"}}), "content"),
            (json!({"content": [{"type": "tool_result", "content": [{"type": "image"}]}]}), "content[0]"),
            (json!({"content": "Look", "content_blocks": [{"type": "image"}]}), "content_blocks"),
            (json!({"content": "Look", "images": ["cat.png"]}), "images"),
        ] {
            message["role"] = "user".into();
            let error = parse(json!([message])).unwrap_err().to_string();
            assert!(error.starts_with(&format!("m.json: messages[0].{place} is ")), "{error}");
        }
        assert!(parse(json!([{"role": "user", "content": "Hi", "images": []}])).is_ok());
    }

    #[test]
    fn errors_name_the_field() {
        let hi = json!({"role": "user", "content": "Hi"});
        for (root, message) in [
            (json!("Hi"), r#"the top level is "Hi""#),
            (json!([]), "messages is []"),
            (json!({"tools": []}), "messages is missing"),
            (json!({"messages": [hi], "seed": 1}), "the top level is an object with the key `seed`"),
            (json!({"messages": [hi], "tools": [1]}), "tools is [1]"),
            (json!([hi, 3]), "messages[1] is 3"),
            (json!([{"role": "human", "content": "Hi"}]), r#"messages[0].role is "human""#),
            (json!([{"role": "user"}]), "messages[0].content is missing"),
            (
                json!([{"role": "user", "content": [{"type": "audio"}]}]),
                r#"messages[0].content[0] is {"type":"audio"}"#,
            ),
        ] {
            assert_eq!(parse(root).unwrap_err().to_string(), format!("m.json: {message}"));
        }
    }
}
