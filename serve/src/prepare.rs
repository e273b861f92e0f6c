//! From an [`Ask`] to prompts and their writers. This can be slow, so it has a thread of its own.

use axum::http::StatusCode;
use dsc_text::{
    Constraint, Conversation, Effort, Form, Grammar, OutputProcessor, ReplyParams, SamplingOptions, SamplingSettings,
    Thinking, Tokenizer, TokenizerBundle,
};
use serde_json::{Value, json};

use crate::ask::{Ask, Chat, Input, Prompt, Schema, Tool, ToolChoice};
use crate::error::{ApiError, Result};
use crate::server::Model;

/// Tokens are counted for a prompt of up to this many contexts.
const COUNTED_CONTEXTS: usize = 2;

/// A model, and what has been found out about it.
pub(crate) struct Served {
    pub(crate) model: Model,
    /// What an absent field stands for.
    sampling: SamplingSettings,
    /// The wishes about thinking that its chat format can heed.
    can_stop_thinking: bool,
    can_think: bool,
    has_efforts: bool,
    has_scores: bool,
}

/// One choice of a request.
pub(crate) struct Work {
    pub(crate) prompt: Vec<u32>,
    pub(crate) writer: OutputProcessor<'static>,
}

impl Served {
    pub(crate) fn new(model: Model) -> Result<Self, dsc_text::Error> {
        let own = model.language.sampling(&SamplingOptions::default())?;
        let heeds = |thinking| {
            let mut probe = Conversation::from_prompt(None, "Hi");
            probe.set_thinking(thinking);
            model.language.tokenizer().render_chat(&probe).is_ok()
        };
        Ok(Self {
            // The APIs sample by default, and a request that states their default must get the same.
            sampling: if own.is_greedy() { SamplingSettings { temperature: 1.0, ..own } } else { own },
            can_stop_thinking: heeds(Thinking::Off),
            can_think: heeds(Thinking::On),
            has_efforts: heeds(Thinking::With(Effort::HIGH)),
            has_scores: "1".parse().is_ok_and(|score| heeds(Thinking::With(score))),
            model,
        })
    }

    pub(crate) fn language(&self) -> &'static TokenizerBundle {
        self.model.language
    }

    fn tokenizer(&self) -> &'static Tokenizer {
        self.language().tokenizer()
    }

    pub(crate) fn check_name(&self, name: Option<&str>) -> Result<()> {
        let own = &self.model.name;
        match name {
            Some(name) if self.model.requires_name && name != own => {
                let message = format!("there is no model `{name}`; this server has `{own}`");
                Err(ApiError::new(StatusCode::NOT_FOUND, message).about("model").coded("model_not_found"))
            }
            _ => Ok(()),
        }
    }

    /// The choices, prompt by prompt.
    pub(crate) fn prepare(&self, ask: &Ask) -> Result<Vec<Work>> {
        self.check_ids(ask.penalties.bias.iter().map(|&(id, _)| id), "logit_bias")?;
        let (prompts, form, constraint) = match &ask.input {
            Input::Chat(chat) => {
                let (form, constraint) = self.calling(chat)?;
                (vec![self.encode_chat(chat)?], form, constraint)
            }
            Input::Prompts(prompts) => {
                let prompts = prompts.iter().map(|prompt| self.encode_raw(prompt)).collect::<Result<_>>()?;
                (prompts, Form::Text, Constraint::default())
            }
        };
        let (SamplingOptions { temperature, top_k, top_p, min_p }, usual) = (ask.sampling, self.sampling);
        let params = ReplyParams {
            sampling: SamplingSettings {
                temperature: temperature.unwrap_or(usual.temperature),
                top_k: top_k.unwrap_or(usual.top_k),
                top_p: top_p.unwrap_or(usual.top_p),
                min_p: min_p.unwrap_or(usual.min_p),
            },
            seed: ask.seed.unwrap_or_else(rand::random),
            penalties: ask.penalties.clone(),
            max_tokens: ask.max_tokens.unwrap_or(usize::MAX),
            stop: ask.stop.clone(),
            ignore_eos: ask.ignore_eos,
            logprobs: ask.logprobs,
            form,
            grammar: self.grammar(ask, constraint)?,
        };
        let mut work = Vec::new();
        for prompt in prompts {
            let room = self.room_after(prompt.len(), "")?;
            for choice in 0..ask.choices as u64 {
                let (seed, max_tokens) = (params.seed.wrapping_add(choice), params.max_tokens.min(room));
                let writer =
                    OutputProcessor::new(self.language(), &prompt, ReplyParams { seed, max_tokens, ..params.clone() })?;
                work.push(Work { prompt: prompt.clone(), writer });
            }
        }
        Ok(work)
    }

    /// The length of a prompt, even one that does not quite fit.
    pub(crate) fn count_tokens(&self, chat: &Chat) -> Result<usize> {
        self.encode_within(chat, COUNTED_CONTEXTS * self.model.max_context).map(|ids| ids.len())
    }

    fn encode_within(&self, chat: &Chat, limit: usize) -> Result<Vec<u32>> {
        let conversation = self.conversation(chat)?;
        let tools = chat.tools.iter().map(|tool| tool_json(tool).to_string().len());
        let bytes: usize = chat.messages.iter().map(|message| message.to_string().len()).chain(tools).sum();
        if bytes > Tokenizer::LONG_TEXT_BYTES {
            self.check_start(&self.tokenizer().render_chat(&conversation)?, limit)?;
        }
        Ok(self.tokenizer().encode_chat(&conversation)?)
    }

    fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let ids = self.encode_within(chat, self.model.max_context)?;
        self.check_ids(ids.iter().copied(), "messages").map(|()| ids)
    }

    fn encode_raw(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = match prompt {
            Prompt::Ids(ids) => ids.clone(),
            Prompt::Text(text) => self
                .check_start(text, self.model.max_context)
                .and_then(|()| Ok(self.tokenizer().encode_raw(text)?))?,
        };
        self.check_ids(ids.iter().copied(), "prompt").map(|()| ids)
    }

    fn check_start(&self, text: &str, limit: usize) -> Result<()> {
        let beyond = self.tokenizer().tokens_beyond(text, limit)?;
        beyond.map_or(Ok(()), |tokens| self.room_after(tokens, "at least ").map(drop))
    }

    /// Coding agents shorten their history when they see this wording, or this code.
    fn room_after(&self, tokens: usize, bound: &str) -> Result<usize> {
        let context = self.model.max_context;
        context.checked_sub(tokens).filter(|&room| room > 0).ok_or_else(|| {
            let most = context - 1;
            let message = format!(
                "prompt is too long: {bound}{tokens} tokens > {most} maximum; this model's maximum context length is \
                 {context} tokens, of which the reply needs one"
            );
            ApiError::invalid(message).coded("context_length_exceeded")
        })
    }

    fn check_ids(&self, mut ids: impl Iterator<Item = u32>, field: &str) -> Result<()> {
        let vocabulary = self.language().vocabulary();
        ids.find(|&id| id as usize >= vocabulary).map_or(Ok(()), |id| {
            let message = format!("{field} has the token id {id}, but the vocabulary has {vocabulary} tokens");
            Err(ApiError::invalid(message).about(field))
        })
    }

    fn conversation(&self, chat: &Chat) -> Result<Conversation> {
        let mut messages = chat.messages.clone();
        if let Some(last) = messages.last_mut().filter(|_| chat.continues) {
            last["prefix"] = true.into();
        }
        // Some formats would open no answer, and the model would go on with the instructions.
        if !messages.is_empty()
            && messages.iter().all(|message| message["role"] == "system" || message["role"] == "developer")
        {
            messages.push(json!({"role": "assistant", "content": "", "prefix": true}));
        }
        let offered = chat.tools.iter().filter(|_| chat.tool_choice != ToolChoice::None);
        let mut conversation = Conversation::from_request(messages, offered.map(tool_json).collect())?;
        // Agents send these to every model, so they are wishes, and come down to what this one can do.
        conversation.set_thinking(match chat.thinking {
            Thinking::With(_) if self.has_scores => chat.thinking,
            Thinking::With(Effort::LOW | Effort::HIGH | Effort::MAX) if self.has_efforts => chat.thinking,
            Thinking::With(_) | Thinking::On if self.can_think => Thinking::On,
            Thinking::Off if self.can_stop_thinking => Thinking::Off,
            _ => Thinking::Usual,
        });
        Ok(conversation)
    }

    /// How many calls to read, and what they are held to.
    fn calling(&self, chat: &Chat) -> Result<(Form, Constraint)> {
        let is_allowed = |tool: &&Tool| match &chat.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(name) => tool.rule.name == *name,
        };
        let tools: Vec<_> = chat.tools.iter().filter(is_allowed).map(|tool| tool.rule.clone()).collect();
        let must_call = matches!(chat.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        if must_call && tools.is_empty() {
            return Err(ApiError::invalid("tool_choice asks for a tool that is not in tools").about("tool_choice"));
        }
        if !tools.is_empty() && self.tokenizer().has_chat_format() && !self.tokenizer().reads_tool_calls() {
            let message = "tools is not supported for this model: its template asks for calls in an unknown form";
            return Err(ApiError::invalid(message).about("tools").coded("unsupported_parameter"));
        }
        let single_call = !chat.parallel_calls || matches!(chat.tool_choice, ToolChoice::Named(_));
        let max_calls = if tools.is_empty() {
            0
        } else if single_call {
            1
        } else {
            usize::MAX
        };
        Ok((Form::Message { max_calls }, Constraint { schema: None, tools, must_call, single_call }))
    }

    fn grammar(&self, ask: &Ask, mut constraint: Constraint) -> Result<Option<Grammar>> {
        let field = match &ask.schema {
            _ if constraint.must_call => "tool_choice",
            Some(Schema { place, .. }) => place,
            None if constraint.tools.iter().any(|tool| tool.strict) => "tools",
            None => return Ok(None),
        };
        if field != "tools" && matches!(&ask.input, Input::Chat(chat) if chat.continues) {
            let message = format!("{field} cannot be enforced on a final assistant message that is continued");
            return Err(ApiError::invalid(message).about(field).coded("unsupported_parameter"));
        }
        constraint.schema = ask.schema.as_ref().map(|schema| schema.json.clone());
        Grammar::new(self.language(), &constraint).map(Some).map_err(|error| {
            let field = if constraint.must_call { "tools" } else { field };
            ApiError::invalid(format!("{field}: {}", ApiError::from(error).message)).about(field)
        })
    }
}

fn tool_json(Tool { rule, description }: &Tool) -> Value {
    let mut function = json!({"name": rule.name});
    if let Some(description) = description {
        function["description"] = description.as_str().into();
    }
    function["parameters"] = rule.parameters.clone();
    json!({"type": "function", "function": function})
}
