//! Turns an [`ApiRequest`] into the generations that the engine runs. This can be slow, so the server does it on other
//! threads than the engine's.

mod prompt;

use std::sync::Arc;

use axum::http::StatusCode;
use dsc_engine::{DecodedImage, Generation, InputProcessor, Request, ToolChoice};
use dsc_images::Image;
use dsc_text::{SamplingOptions, SamplingSettings, Tokenizer};

use crate::access::Caller;
use crate::error::{ApiError, Result};
use crate::request::{ApiRequest, Chat, Input, Schema, ThinkingSupport};
use crate::scores::PromptScores;
use crate::settings::Model;

/// The approximate memory of a waiting reply, with its connection but without its prompt.
const REPLY_BYTES: usize = 32 << 10;
/// The approximate memory of a compiled grammar.
const GRAMMAR_BYTES: usize = 256 << 10;
/// The memory of a prompt's token, which is held as an id, as a key of the prefix cache, and for the response.
const TOKEN_BYTES: usize = 3 * size_of::<u32>();
const PIXEL_BYTES: usize = 3;

/// The approximate memory of a prompt token's log-probability, with as many alternatives as can be asked for.
const SCORE_BYTES: usize = 256;
/// The approximate memory of a log-probability while the response is turned into JSON, and of each alternative.
const WRITTEN_SCORE_BYTES: usize = 1024;
const WRITTEN_ALTERNATIVE_BYTES: usize = 320;

/// A model, with its defaults and with what its chat format supports.
pub(crate) struct ServedModel {
    pub(crate) model: Model,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The sampling settings for fields that a request leaves out.
    sampling: SamplingSettings,
    /// The chat format's thinking settings, without tools and with them.
    thinking: [ThinkingSupport; 2],
}

/// A request whose prompts have been tokenized, and which has not yet taken the memory that its replies need.
pub(crate) struct Encoded {
    request: Request,
    prompts: Vec<Arc<[u32]>>,
    /// The memory of its images once they are decoded, which all its replies share.
    canvas_bytes: usize,
    /// The request's images that have been decoded so far, in order.
    pub(crate) decoded: Vec<DecodedImage>,
}

/// One reply that is ready for the engine.
pub(crate) struct Prepared {
    pub(crate) generation: Generation,
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) scores: Option<PromptScores>,
}

impl ServedModel {
    pub(crate) fn new(model: Model) -> dsc_engine::Result<Self> {
        let tokenizer = model.input.tokenizer().cloned().ok_or(dsc_engine::Error::NoTokenizer { what: "an API" })?;
        let thinking = [false, true].map(|offer_tools| ThinkingSupport::probe(&tokenizer, offer_tools));
        Ok(Self { sampling: usual_sampling(&model.input)?, thinking, tokenizer, model })
    }

    /// Refuses a request for another model, if the server requires its own name.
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

    /// Tokenizes the prompts of a request, and fills in its default settings.
    pub(crate) fn encode(&self, api_request: &ApiRequest) -> Result<Encoded> {
        self.check_ids(api_request.penalties.bias.iter().map(|&(id, _)| id), "logit_bias")?;
        let (SamplingOptions { temperature, top_k, top_p, min_p }, usual) = (api_request.sampling, self.sampling);
        let request = Request {
            max_tokens: api_request.max_tokens,
            sampling: SamplingOptions {
                temperature: temperature.or(Some(usual.temperature)),
                top_k: top_k.or(Some(usual.top_k)),
                top_p: top_p.or(Some(usual.top_p)),
                min_p: min_p.or(Some(usual.min_p)),
            },
            seed: api_request.seed,
            penalties: api_request.penalties.clone(),
            stop: api_request.stop.clone(),
            ignore_eos: api_request.ignore_eos,
            logprobs: api_request.logprobs,
            prompt_logprobs: api_request.logprobs.filter(|_| api_request.scores_prompts),
            schema: api_request.schema.as_ref().map(|schema| schema.json.clone()),
            lenient_schema: api_request.schema.as_ref().is_some_and(|schema| !schema.is_strict),
            ..Request::default()
        };
        Ok(match &api_request.input {
            Input::Chat(chat) => {
                let request = self.with_tools(request, chat)?;
                let (ids, images) = self.encode_chat(chat, api_request.schema.as_ref())?;
                let sizes = self.model.input.image_format().into_iter();
                let sizes = sizes.flat_map(|format| images.iter().map(move |it| format.sizing.canvas_size(it.size())));
                let canvas_bytes = sizes.map(|[width, height]| width * height * PIXEL_BYTES).sum();
                Encoded {
                    request: Request { images, ..request },
                    prompts: vec![ids.into()],
                    canvas_bytes,
                    decoded: Vec::new(),
                }
            }
            Input::Prompts(prompts) => Encoded {
                canvas_bytes: 0,
                decoded: Vec::new(),
                request: Request { verbatim: true, ..request },
                prompts: prompts.iter().map(|prompt| self.encode_raw(prompt).map(Arc::from)).collect::<Result<_>>()?,
            },
        })
    }

    /// Makes a generation for each choice, prompt by prompt. This compiles any grammar.
    pub(crate) fn prepare(
        &self,
        api_request: &ApiRequest,
        Encoded { request, prompts, decoded, .. }: Encoded,
        caller: Caller,
    ) -> Result<Vec<Prepared>> {
        let (field, salt) = (constraining_field(api_request, &request)?, caller.salt(&api_request.cache_salt));
        let mut replies = Vec::new();
        for prompt in prompts {
            let choices = self.model.input.process_choices(&prompt, &request, &decoded, api_request.choices).map_err(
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
    /// Takes the next images from the cache of those that recent requests with this `salt` had, and returns the first
    /// that has to be decoded.
    pub(crate) fn next_image(&mut self, served: &ServedModel, salt: &[u8]) -> Option<Image> {
        let rest = self.request.images[self.decoded.len()..].iter();
        self.decoded.extend(rest.map_while(|image| served.model.input.cached_image(image, salt)));
        self.request.images.get(self.decoded.len()).cloned()
    }

    /// The approximate memory that this many `choices` for each prompt take until they end.
    pub(crate) fn bytes(&self, choices: usize) -> usize {
        let Request { schema, tools, prompt_logprobs, penalties, stop, .. } = &self.request;
        let has_grammar = schema.is_some() || self.request.must_call() || tools.iter().any(|tool| tool.strict);
        let settings = penalties.bias.len() * 4 * size_of::<f32>() + stop.iter().map(String::len).sum::<usize>();
        let reply = REPLY_BYTES + settings + usize::from(has_grammar) * GRAMMAR_BYTES;
        let token = TOKEN_BYTES + prompt_logprobs.map_or(0, |_| SCORE_BYTES);
        let each: usize = self.prompts.iter().map(|prompt| reply + token * prompt.len()).sum();
        each.saturating_mul(choices).saturating_add(self.canvas_bytes)
    }

    /// The approximate further memory for writing the prompts' scores as JSON. Only one response is written at a time.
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
fn constraining_field<'a>(api_request: &'a ApiRequest, request: &Request) -> Result<&'a str> {
    let (stated, blamed) = match &api_request.schema {
        _ if request.must_call() => ("tool_choice", "tools"),
        Some(Schema { path, .. }) => (&**path, &**path),
        None => return Ok("tools"),
    };
    if matches!(&api_request.input, Input::Chat(chat) if chat.continues) {
        let message = format!("{stated} cannot be enforced on a final assistant message that is continued");
        return Err(ApiError::invalid(message).about(stated).coded("unsupported_parameter"));
    }
    Ok(blamed)
}
