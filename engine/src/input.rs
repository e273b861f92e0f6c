//! The input processor, which checks a request and does its slow preparation, such as compiling a grammar.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};

use dsc_images::Image;
use dsc_runtime::{MAX_TOP_LOGPROBS, Sampling};
use dsc_text::{
    Constraint, Conversation, GenerationConfig, Grammar, GrammarCompiler, ReplyStream, SamplingOptions,
    SamplingSettings, Tokenizer,
};

use crate::error::{Error, Result};
use crate::generation::Generation;
use crate::images::{DecodedImage, ImageFormat, ImageReader};
use crate::output::{OutputProcessor, StopConditions};
use crate::penalties::{Banned, Penalizer};
use crate::request::{Request, ToolChoice};

/// The factory of [`Generation`]s for one model. It holds what all requests share, and threads may share it.
pub struct InputProcessor {
    tokenizer: Option<Arc<Tokenizer>>,
    defaults: GenerationConfig,
    end_tokens: Vec<u32>,
    banned: Arc<Banned>,
    images: ImageReader,
    vocabulary: usize,
    max_context: usize,
    /// The grammar compiler. It is slow to make, so it is made only when a request needs it.
    grammars: OnceLock<GrammarCompiler>,
}

impl InputProcessor {
    /// Makes the processor for the model of `session`. Without a tokenizer, replies have token ids but no text.
    pub fn new(
        session: &dsc_runtime::Session,
        tokenizer: Option<Arc<Tokenizer>>,
        defaults: GenerationConfig,
        end_tokens: Vec<u32>,
    ) -> Self {
        let (vocabulary, max_context) = (session.executable().vocabulary, session.options().limits.max_context);
        let banned = Arc::new(Banned { bans: defaults.bans().clone(), end_tokens: end_tokens.clone(), vocabulary });
        let (images, grammars) = (ImageReader::default(), OnceLock::new());
        Self { tokenizer, defaults, end_tokens, banned, images, vocabulary, max_context, grammars }
    }

    /// Sets the `format` in which the model takes images, if it has a vision tower.
    #[must_use]
    pub fn with_images(mut self, format: Option<ImageFormat>) -> Self {
        self.images.format = format;
        self
    }

    /// How the model takes images, if it does.
    pub fn image_format(&self) -> Option<ImageFormat> {
        self.images.format
    }

    /// The prompt for `conversation`, in which each image has its whole span.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer().ok_or(Error::NoTokenizer { what: "a conversation" })?;
        Ok(dsc_text::encode_chat_with(tokenizer, conversation, &self.images.spans(&conversation.images())?)?)
    }

    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.tokenizer.as_ref()
    }

    /// How many logits a row has.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn max_context(&self) -> usize {
        self.max_context
    }

    /// See [`GenerationConfig::sampling`].
    pub fn sampling(&self, options: &SamplingOptions) -> Result<SamplingSettings> {
        Ok(self.defaults.sampling(options)?)
    }

    /// Checks `request`, and prepares its reply to `prompt`.
    pub fn process(&self, prompt: &[u32], request: &Request) -> Result<Generation> {
        Ok(self.process_choices(prompt, request, &[], 1)?.remove(0))
    }

    /// Decodes `image`, unless a recent request with the same `salt` had that file. It may take seconds and gigabytes.
    pub fn decode_image(&self, image: &Image, salt: &[u8]) -> Result<DecodedImage> {
        self.images.decode_image(image, salt)
    }

    /// The decoded `image`, if a recent request with the same `salt` had that file.
    pub fn cached_image(&self, image: &Image, salt: &[u8]) -> Option<DecodedImage> {
        self.images.cached_image(image, salt)
    }

    /// Prepares `count` replies to `prompt`, whose seeds count up from the request's. `decoded` may have the first few
    /// of its images.
    pub fn process_choices(
        &self,
        prompt: &[u32],
        request: &Request,
        decoded: &[DecodedImage],
        count: usize,
    ) -> Result<Vec<Generation>> {
        self.validate(prompt, request)?;
        let SamplingSettings { temperature, top_k, top_p, min_p } = self.sampling(&request.sampling)?;
        let repetition = request.penalties.repetition.map_or_else(|| self.defaults.repetition_penalty(), Ok)?;
        // A default seed is short, so that it is easy to type again and exact in any reader of JSON.
        let seed = request.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let grammar = request.constraint()?.map(|constraint| self.compile(&constraint)).transpose()?;
        let images = Arc::from(self.images.read(prompt, &request.images, decoded)?);
        let limits = StopConditions {
            max_tokens: request.max_tokens.unwrap_or(usize::MAX).min(self.max_context - prompt.len()),
            max_calls: if request.is_single_call() { 1 } else { usize::MAX },
            // A grammar leaves nothing to write after an end token.
            end_tokens: if request.ignore_eos && grammar.is_none() { Vec::new() } else { self.end_tokens.clone() },
        };
        let choice = |nth: u64| {
            let (logprobs, seed) = (request.logprobs, seed.wrapping_add(nth));
            let sampling = Sampling { logprobs, temperature, top_k, top_p, min_p, seed, ..Sampling::default() };
            let output = OutputProcessor::new(self.stream(prompt, request)?, grammar.clone(), limits.clone());
            let penalizer = Penalizer::new(&request.penalties, repetition, Arc::clone(&self.banned), prompt);
            let generation = Generation::new(prompt.to_vec(), request.prompt_logprobs, sampling, penalizer, output);
            Ok(generation.with_draft_logits(request.draft_logits).with_images(Arc::clone(&images)))
        };
        (0..count as u64).map(choice).collect()
    }

    fn validate(&self, prompt: &[u32], request: &Request) -> Result<()> {
        let Self { vocabulary, max_context: limit, .. } = *self;
        match prompt.len() {
            0 => Err(dsc_text::Error::EmptyPrompt)?,
            added if added > limit => Err(dsc_runtime::Error::ContextFull { length: 0, added, limit })?,
            _ => {}
        }
        if let Some(&token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(dsc_runtime::Error::UnknownToken { token, vocabulary }.into());
        }
        match request.logprobs.max(request.prompt_logprobs) {
            Some(found) if found > MAX_TOP_LOGPROBS => Err(Error::TooManyLogprobs { found }),
            _ => request.penalties.validate(vocabulary),
        }
    }

    fn compile(&self, constraint: &Constraint) -> Result<Grammar> {
        let tokenizer = self.tokenizer().ok_or(Error::NoTokenizer { what: "a schema or a choice of tool" })?;
        let compiler = match self.grammars.get() {
            Some(compiler) => compiler,
            None => {
                let compiler = GrammarCompiler::new(tokenizer, self.vocabulary, &self.end_tokens)?;
                self.grammars.get_or_init(|| compiler)
            }
        };
        Ok(compiler.compile(tokenizer, constraint)?)
    }

    fn stream(&self, prompt: &[u32], request: &Request) -> Result<Option<(Arc<Tokenizer>, ReplyStream)>> {
        let Request { stop, tools, tool_choice, .. } = request;
        // The checkpoint's stop strings say where its replies end, just as its end tokens do. Without a tokenizer
        // there is no text to find them in, and a request that has not asked for them must not fail for that.
        let usual = if request.ignore_eos || self.tokenizer.is_none() { &[] } else { self.defaults.stop_strings() };
        let stop = &[&stop[..], usual].concat();
        let Some(tokenizer) = self.tokenizer() else {
            return if stop.is_empty() { Ok(None) } else { Err(Error::NoTokenizer { what: "a stop string" }) };
        };
        let stream = match tool_choice {
            _ if request.verbatim => ReplyStream::verbatim(stop),
            ToolChoice::None => ReplyStream::reading_calls(tokenizer, prompt, stop, false),
            _ if request.offers_tools || !tools.is_empty() => ReplyStream::reading_calls(tokenizer, prompt, stop, true),
            _ => ReplyStream::new(tokenizer, prompt, stop),
        }?;
        Ok(Some((Arc::clone(tokenizer), if request.stop_anywhere { stream.stopping_anywhere() } else { stream })))
    }
}
