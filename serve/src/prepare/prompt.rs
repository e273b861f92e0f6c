//! Turns a request's messages or texts into token ids that fit the context.

use dsc_engine::ToolChoice;
use dsc_images::Image;
use serde_json::{Value, json};

use super::ServedModel;
use crate::error::{ApiError, Result, TOO_LONG};
use crate::request::{Chat, Prompt, Schema};

/// The longest prompt whose tokens are counted, as a multiple of the context.
const COUNTED_CONTEXTS: usize = 2;
/// The divisor that gives the part of the context which a truncated prompt leaves to its reply.
const REPLY_SHARE: usize = 8;

impl ServedModel {
    /// The ids of a chat, even of one that does not quite fit.
    pub(crate) fn tokenize_chat(&self, chat: &Chat, schema: Option<&Schema>) -> Result<Vec<u32>> {
        self.encode_messages(chat, chat.messages.clone(), schema, COUNTED_CONTEXTS * self.context()).map(|(ids, _)| ids)
    }

    /// The ids of a text, even of one that does not quite fit. If it `has_bos`, they start with the model's BOS, if
    /// there is one.
    pub(crate) fn tokenize_text(&self, text: &str, has_bos: bool) -> Result<Vec<u32>> {
        self.check_start(text, COUNTED_CONTEXTS * self.context())?;
        Ok(if has_bos && !text.is_empty() { self.tokenizer.encode_raw(text) } else { self.tokenizer.encode(text) }?)
    }

    /// The ids of a chat, and the images whose spans they have. A chat that may be truncated loses its oldest turns
    /// until it fits.
    pub(super) fn encode_chat(&self, chat: &Chat, schema: Option<&Schema>) -> Result<(Vec<u32>, Vec<Image>)> {
        let opening = chat.opening();
        let from = |start: usize| {
            let messages = [&chat.messages[..opening], &chat.messages[start..]].concat();
            let (ids, images) = self.encode_messages(chat, messages, schema, self.context())?;
            Ok::<_, ApiError>((self.checked(ids, &chat.path)?, images))
        };
        match from(opening) {
            Err(error) if chat.may_truncate && error.has_code(TOO_LONG) => {
                // Whole turns are left out, so that no result loses its call.
                let is_question = |&index: &usize| chat.messages[index]["role"] == "user";
                let starts: Vec<usize> = (opening..chat.messages.len()).filter(is_question).collect();
                let room = self.context() - self.context() / REPLY_SHARE;
                let first = starts.partition_point(|&start| !from(start).is_ok_and(|(ids, _)| ids.len() <= room));
                starts.get(first).or(starts.last()).map_or(Err(error), |&start| from(start))
            }
            whole => whole,
        }
    }

    pub(super) fn encode_raw(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = match prompt {
            Prompt::Ids(ids) => ids.clone(),
            Prompt::Text(text) => {
                self.check_start(text, self.context())?;
                self.tokenizer.encode_raw(text)?
            }
            Prompt::Infill { prefix, suffix } => {
                [prefix, suffix].into_iter().try_for_each(|text| self.check_start(text, self.context()))?;
                dsc_text::encode_infill(&self.tokenizer, prefix, suffix)?.ok_or_else(|| {
                    let message = "suffix is not supported for this model: it has no fill-in-the-middle tokens";
                    ApiError::invalid(message).about("suffix").coded("unsupported_parameter")
                })?
            }
        };
        self.checked(ids, "prompt")
    }

    pub(crate) fn check_ids(&self, mut ids: impl Iterator<Item = u32>, field: &str) -> Result<()> {
        let vocabulary = self.model.input.vocabulary();
        ids.find(|&id| id as usize >= vocabulary).map_or(Ok(()), |id| {
            let message = format!("{field} has the token id {id}, but the vocabulary has {vocabulary} tokens");
            Err(ApiError::invalid(message).about(field))
        })
    }

    fn context(&self) -> usize {
        self.model.input.max_context()
    }

    /// Encodes these `messages` with the tools and settings of `chat`, unless their start alone has over `limit`
    /// tokens.
    fn encode_messages(
        &self,
        chat: &Chat,
        mut messages: Vec<Value>,
        schema: Option<&Schema>,
        limit: usize,
    ) -> Result<(Vec<u32>, Vec<Image>)> {
        let images = chat.images.resolve(&mut messages, self.model.input.image_format().is_none())?;
        if let Some(last) = messages.last_mut().filter(|_| chat.continues) {
            last["prefix"] = true.into();
        }
        let listed = chat.listed_tools.iter().filter(|_| chat.tool_choice != ToolChoice::None);
        let tools: Vec<Value> = listed.map(|tool| json!({"type": "function", "function": tool.function()})).collect();
        let schema = schema.map(|schema| &schema.json);
        let bytes: usize = messages.iter().chain(&tools).chain(schema).map(|json| json.to_string().len()).sum();
        let support = &self.thinking[usize::from(!tools.is_empty())];

        let placed = |error| ApiError::from(error).within(&chat.path);
        let mut conversation = dsc_text::conversation_with(messages, tools, images).map_err(placed)?;
        conversation.set_thinking(support.nearest(chat.thinking));
        conversation.open_answer();
        if let Some(schema) = schema {
            conversation.set_response_schema(schema.clone());
        }
        if bytes > dsc_text::LONG_TEXT_BYTES {
            self.check_start(&self.tokenizer.render_chat(&conversation).map_err(placed)?, limit)?;
        }
        let ids =
            self.model.input.encode_chat(&conversation).map_err(|error| ApiError::from(error).within(&chat.path))?;
        Ok((ids, conversation.images()))
    }

    fn checked(&self, ids: Vec<u32>, field: &str) -> Result<Vec<u32>> {
        self.check_ids(ids.iter().copied(), field)?;
        self.check_room(ids.len(), "").map(|()| ids)
    }

    /// Refuses a very long text whose start alone has over `limit` tokens, without encoding all of it.
    fn check_start(&self, text: &str, limit: usize) -> Result<()> {
        let beyond = dsc_text::tokens_beyond(&self.tokenizer, text, limit)?;
        beyond.map_or(Ok(()), |tokens| self.check_room(tokens, "at least "))
    }

    /// Refuses a prompt that leaves no room for a reply. Coding agents shorten their history when they see this wording
    /// or this code, so neither may change.
    fn check_room(&self, tokens: usize, bound: &str) -> Result<()> {
        let context = self.context();
        (tokens < context).then_some(()).ok_or_else(|| {
            let most = context - 1;
            let message = format!(
                "prompt is too long: {bound}{tokens} tokens > {most} maximum; this model's maximum context length is \
                 {context} tokens, of which the reply needs one"
            );
            ApiError::invalid(message).coded(TOO_LONG)
        })
    }
}
