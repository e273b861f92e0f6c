//! A running model together with its tokenizer: prompts in, replies out.

use std::fmt;

use dsc_driver::load::Loaded;

use crate::frontend::{Frontend, scoring};
use crate::observe::Feeder;
use crate::{
    Completion, Conversation, Error, Event, Logprobs, Reply, Request, RequestId, Result, SharedEngine, Sinks, Tokenizer,
};

/// A loaded model.
///
/// [`Self::chat`] and [`Self::generate`] stream one reply. [`Self::generate_batch`] writes many at once, and
/// [`Self::submit`] and [`Self::step`] stream many at once. Up to `max_batch` of the [`Settings`](crate::Settings) run
/// together, and the rest wait. Unless `invariant` is turned off there, a reply does not depend on which way is taken.
///
/// A prompt that starts as an earlier one did, as the turns of a conversation do, reuses its KV cache.
pub struct Engine {
    frontend: Frontend,
    engine: dsc_engine::Engine,
}

impl From<Loaded> for Engine {
    fn from(Loaded { name, instance, text }: Loaded) -> Self {
        Self { frontend: Frontend::new(name, text, &instance), engine: instance.into_engine() }
    }
}

impl Engine {
    /// The most tokens that a prompt and its reply can have together.
    pub fn max_context(&self) -> usize {
        self.frontend.input.max_context()
    }

    /// The size of the vocabulary, which is the length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.frontend.input.vocabulary()
    }

    /// Whether the model has a vision tower, so that conversations may have images.
    pub fn sees_images(&self) -> bool {
        self.frontend.input.image_format().is_some()
    }

    /// The name that the GPU's driver or the CPU reports.
    pub fn device_name(&self) -> String {
        self.engine.session().device_name()
    }

    /// The tokenizer, or the reason why there is none. Without one, replies have token ids but no text.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.frontend.tokenizer()
    }

    /// The prompt that asks for the next message of `conversation`. Each image takes a span of it, and the request has to
    /// [bring those images](Request::with_images_of).
    ///
    /// A checkpoint's chat template is not trusted, so it runs in a worker process, with limits on time and memory.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.frontend.encode_chat(conversation)
    }

    /// The prompt that asks for `text` to be continued.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.frontend.encode_raw(text)
    }

    /// Starts the next message of `conversation`. Calls of its tools are parsed.
    ///
    /// The model is shown the request's schema, unless the conversation has [one](Conversation::set_response_schema).
    /// The schema goes before the first turn, so the KV cache of an earlier prompt without it cannot be reused.
    pub fn chat(&mut self, conversation: &Conversation, request: &Request) -> Result<Reply<'_>> {
        let (prompt, request) = self.frontend.chat(conversation, request)?;
        self.generate(&prompt, &request)
    }

    /// Reads `prompt`, and returns the reply for the caller to pull, one token at a time.
    pub fn generate(&mut self, prompt: &[u32], request: &Request) -> Result<Reply<'_>> {
        self.generate_observed(prompt, request, Sinks::default())
    }

    /// Like [`Self::generate`], but also feeds `sinks`, for which no row of the prompt is skipped.
    ///
    /// It is much faster for a model that was compiled with [`Options::all_logits`](crate::Options::all_logits).
    pub fn generate_observed(&mut self, prompt: &[u32], request: &Request, sinks: Sinks<'_>) -> Result<Reply<'_>> {
        let generation = self.frontend.process(prompt, request)?;
        let is_observed = sinks.logits.is_some() || sinks.layers.is_some();
        let id = self.engine.submit(if is_observed { generation.observed() } else { generation });
        Reply::start(&mut self.engine, id, Feeder { sinks, error: None })
    }

    /// Generates the whole reply to each prompt. A request that fails disturbs no other.
    pub fn generate_batch<'a>(
        &mut self,
        batch: impl IntoIterator<Item = (&'a [u32], &'a Request)>,
    ) -> Vec<Result<Completion>> {
        let ids: Vec<_> = batch.into_iter().map(|(prompt, request)| self.submit(prompt, request)).collect();
        ids.into_iter().map(|id| self.wait(id?)).collect()
    }

    /// The log-probability of each of `tokens` but the first, given those before it, and of the `top` likeliest there.
    ///
    /// It is much faster for a model that was compiled with [`Options::all_logits`](crate::Options::all_logits).
    pub fn score(&mut self, tokens: &[u32], top: usize) -> Result<Vec<Logprobs>> {
        let id = self.submit(tokens, &scoring(top))?;
        Ok(self.wait(id)?.prompt_logprobs)
    }

    /// Queues a request, whose events [`Self::step`] then gives. The last event is an error, or has a finish reason.
    pub fn submit(&mut self, prompt: &[u32], request: &Request) -> Result<RequestId> {
        Ok(self.engine.submit(self.frontend.process(prompt, request)?))
    }

    /// Runs the model once for the requests that have been submitted, and gives their events since the last call.
    pub fn step(&mut self) -> Vec<(RequestId, Result<Event>)> {
        self.engine.step(None);
        self.engine.take_events().map(|(id, event)| (id, event.map_err(Error::from))).collect()
    }

    /// Ends a submitted request and frees its memory. It has no further events.
    pub fn cancel(&mut self, request: RequestId) {
        self.engine.cancel(request);
    }

    /// Whether [`Self::step`] has given the last event of every submitted request.
    pub fn is_idle(&self) -> bool {
        self.engine.is_idle() && !self.engine.has_events()
    }

    /// Moves the engine to a thread of its own, so that other threads can share it. Nobody is told of the events of
    /// requests that were submitted before.
    pub fn into_shared(self) -> Result<SharedEngine> {
        SharedEngine::start(self.frontend, self.engine)
    }

    fn wait(&mut self, id: RequestId) -> Result<Completion> {
        Reply::start(&mut self.engine, id, Feeder { sinks: Sinks::default(), error: None })?.complete()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Engine").field("name", &self.frontend.name).finish_non_exhaustive()
    }
}
