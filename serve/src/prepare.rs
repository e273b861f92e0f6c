//! From an [`Ask`] to what the engine runs. This can be slow, so it has a thread of its own.

mod prompt;

use std::sync::Arc;

use axum::http::StatusCode;
use dsc_engine::{Drawn, Generation, InputProcessor, Request, ToolChoice};
use dsc_images::Image;
use dsc_text::{SamplingOptions, SamplingSettings, Tokenizer};

use crate::access::Caller;
use crate::ask::{Ask, Chat, Input, Schema, Switches};
use crate::error::{ApiError, Result};
use crate::scores::PromptScores;
use crate::server::Model;

/// Roughly what a reply takes while it waits, with its connection but without its prompt.
const REPLY_BYTES: usize = 32 << 10;
/// Roughly what a compiled grammar takes.
const GRAMMAR_BYTES: usize = 256 << 10;
/// A prompt's token is held as an id, as a key of the prefix cache, and for the response.
const TOKEN_BYTES: usize = 3 * size_of::<u32>();
const PIXEL_BYTES: usize = 3;

/// Roughly what the log-probability of a prompt's token takes, with as many alternatives as can be asked for.
const SCORE_BYTES: usize = 256;
/// Roughly what that takes while its response is turned into JSON, by itself and for each alternative.
const WRITTEN_SCORE_BYTES: usize = 1024;
const WRITTEN_ALTERNATIVE_BYTES: usize = 320;

/// A model, and what has been found out about it.
pub(crate) struct Served {
    pub(crate) model: Model,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// What an absent field stands for.
    sampling: SamplingSettings,
    /// What the chat format can do about thinking, without tools and with them.
    switches: [Switches; 2],
}

/// A request whose prompts are known, and which has not yet taken the memory that its replies need.
pub(crate) struct Encoded {
    request: Request,
    prompts: Vec<Arc<[u32]>>,
    /// The memory of its images once they are decoded, which all its replies share.
    canvas_bytes: usize,
    /// The request's images that have been decoded so far, in order.
    pub(crate) drawn: Vec<Drawn>,
}

/// One reply that is ready for the engine.
pub(crate) struct Prepared {
    pub(crate) generation: Generation,
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) scores: Option<PromptScores>,
}

impl Served {
    pub(crate) fn new(model: Model) -> dsc_engine::Result<Self> {
        let tokenizer = model.input.tokenizer().cloned().ok_or(dsc_engine::Error::NoTokenizer { what: "an API" })?;
        let switches = [false, true].map(|offer_tools| Switches::probe(&tokenizer, offer_tools));
        Ok(Self { sampling: usual_sampling(&model.input)?, switches, tokenizer, model })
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

    pub(crate) fn encode(&self, ask: &Ask) -> Result<Encoded> {
        self.check_ids(ask.penalties.bias.iter().map(|&(id, _)| id), "logit_bias")?;
        let (SamplingOptions { temperature, top_k, top_p, min_p }, usual) = (ask.sampling, self.sampling);
        let request = Request {
            max_tokens: ask.max_tokens,
            sampling: SamplingOptions {
                temperature: temperature.or(Some(usual.temperature)),
                top_k: top_k.or(Some(usual.top_k)),
                top_p: top_p.or(Some(usual.top_p)),
                min_p: min_p.or(Some(usual.min_p)),
            },
            seed: ask.seed,
            penalties: ask.penalties.clone(),
            stop: ask.stop.clone(),
            ignore_eos: ask.ignore_eos,
            logprobs: ask.logprobs,
            prompt_logprobs: ask.logprobs.filter(|_| ask.scores_prompts),
            schema: ask.schema.as_ref().map(|schema| schema.json.clone()),
            lenient_schema: ask.schema.as_ref().is_some_and(|schema| !schema.is_strict),
            ..Request::default()
        };
        Ok(match &ask.input {
            Input::Chat(chat) => {
                let request = self.with_tools(request, chat)?;
                let (ids, images) = self.encode_chat(chat, ask.schema.as_ref())?;
                let sizes = self.model.input.image_format().into_iter();
                let sizes = sizes.flat_map(|format| images.iter().map(move |it| format.sizing.canvas_size(it.size())));
                let canvas_bytes = sizes.map(|[width, height]| width * height * PIXEL_BYTES).sum();
                Encoded {
                    request: Request { images, ..request },
                    prompts: vec![ids.into()],
                    canvas_bytes,
                    drawn: Vec::new(),
                }
            }
            Input::Prompts(prompts) => Encoded {
                canvas_bytes: 0,
                drawn: Vec::new(),
                request: Request { verbatim: true, ..request },
                prompts: prompts.iter().map(|prompt| self.encode_raw(prompt).map(Arc::from)).collect::<Result<_>>()?,
            },
        })
    }

    /// The choices, prompt by prompt.
    pub(crate) fn prepare(
        &self,
        ask: &Ask,
        Encoded { request, prompts, drawn, .. }: Encoded,
        caller: Caller,
    ) -> Result<Vec<Prepared>> {
        let (field, salt) = (constraining_field(ask, &request)?, caller.salt(&ask.cache_salt));
        let mut replies = Vec::new();
        for prompt in prompts {
            let choices = self.model.input.process_choices(&prompt, &request, &drawn, ask.choices).map_err(
                |error| match error {
                    dsc_engine::Error::Text(error @ dsc_text::Error::Grammar { .. }) => {
                        ApiError::from(error).within(field)
                    }
                    other => other.into(),
                },
            )?;
            replies.extend(choices.into_iter().map(|generation| Prepared {
                generation: generation.salted(salt),
                prompt: Arc::clone(&prompt),
                scores: request.prompt_logprobs.map(|alternatives| PromptScores::new(&prompt, alternatives, &salt)),
            }));
        }
        Ok(replies)
    }

    fn with_tools(&self, request: Request, chat: &Chat) -> Result<Request> {
        let tools = &chat.callable_tools;
        if chat.tool_choice == ToolChoice::None || tools.is_empty() && chat.tool_choice == ToolChoice::Auto {
            return Ok(Request { tool_choice: ToolChoice::None, ..request });
        }
        if !tools.is_empty() && self.tokenizer.has_chat_format() && !self.tokenizer.reads_tool_calls() {
            let message = "tools is not supported for this model: its template asks for calls in an unknown form";
            return Err(ApiError::invalid(message).about("tools").coded("unsupported_parameter"));
        }
        let tool_choice = chat.tool_choice.clone();
        Ok(Request {
            tools: tools.values().cloned().collect(),
            tool_choice,
            single_tool_call: chat.single_call,
            ..request
        })
    }
}

impl Encoded {
    /// The first image that is still to be decoded, and that no recent request with this `salt` had.
    pub(crate) fn next_image(&mut self, served: &Served, salt: &[u8]) -> Option<Image> {
        let rest = self.request.images[self.drawn.len()..].iter();
        self.drawn.extend(rest.map_while(|image| served.model.input.recall(image, salt)));
        self.request.images.get(self.drawn.len()).cloned()
    }

    /// Roughly the memory that this many `choices` for each prompt take until they end.
    pub(crate) fn bytes(&self, choices: usize) -> usize {
        let Request { schema, tools, prompt_logprobs, penalties, stop, .. } = &self.request;
        let has_grammar = schema.is_some() || self.request.must_call() || tools.iter().any(|tool| tool.strict);
        let settings = penalties.bias.len() * 4 * size_of::<f32>() + stop.iter().map(String::len).sum::<usize>();
        let reply = REPLY_BYTES + settings + usize::from(has_grammar) * GRAMMAR_BYTES;
        let token = TOKEN_BYTES + prompt_logprobs.map_or(0, |_| SCORE_BYTES);
        let each: usize = self.prompts.iter().map(|prompt| reply + token * prompt.len()).sum();
        each.saturating_mul(choices).saturating_add(self.canvas_bytes)
    }

    /// Roughly the further memory that writing the prompts' scores takes. Only one response is written at a time.
    pub(crate) fn writing_bytes(&self, choices: usize) -> usize {
        let score = |alternatives| WRITTEN_SCORE_BYTES + alternatives * WRITTEN_ALTERNATIVE_BYTES;
        let tokens: usize = self.prompts.iter().map(|prompt| prompt.len()).sum();
        tokens.saturating_mul(choices).saturating_mul(self.request.prompt_logprobs.map_or(0, score))
    }
}

/// The checkpoint's sampling settings. The APIs sample by default, so these hold whatever its `do_sample` says.
fn usual_sampling(input: &InputProcessor) -> dsc_engine::Result<SamplingSettings> {
    // Stating any one setting turns sampling on, and leaves the others to the checkpoint.
    let min_p = input.sampling(&SamplingOptions { top_k: Some(0), ..SamplingOptions::default() })?.min_p;
    input.sampling(&SamplingOptions { min_p: Some(min_p), ..SamplingOptions::default() })
}

/// The field that is to blame if the request's grammar cannot be compiled. Refuses one that cannot be enforced.
fn constraining_field<'a>(ask: &'a Ask, request: &Request) -> Result<&'a str> {
    let (stated, blamed) = match &ask.schema {
        _ if request.must_call() => ("tool_choice", "tools"),
        Some(Schema { place, .. }) => (&**place, &**place),
        None => return Ok("tools"),
    };
    if matches!(&ask.input, Input::Chat(chat) if chat.continues) {
        let message = format!("{stated} cannot be enforced on a final assistant message that is continued");
        return Err(ApiError::invalid(message).about(stated).coded("unsupported_parameter"));
    }
    Ok(blamed)
}
