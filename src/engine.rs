//! A running model together with its tokenizer: prompts in, replies out.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use dsc_models::Config;
use dsc_text::{Conversation, GenerationConfig, ReplyStream, SamplingOptions, Tokenizer, TokenizerBundle};
use serde_json::Value;

use crate::layers::LayerReader;
use crate::sequence::Sequence;
use crate::{Compiled, Error, Instance, Notice, Notify, Reply, Result};

/// A loaded model that writes one reply at a time.
pub struct Engine {
    name: String,
    instance: Instance,
    text: Text,
}

/// How to write a reply. The default samples as the checkpoint asks, until an end token or a full context.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The most tokens to generate. Prompt and reply together never exceed the context.
    pub max_tokens: Option<usize>,
    /// The sampling settings. Those that are not set come from the checkpoint's `generation_config.json`.
    pub sampling: SamplingOptions,
    /// The seed for sampling. By default each reply gets a new one, which [`Reply::seed`] returns.
    pub seed: Option<u64>,
    /// Stop strings. The reply ends before the first of them to appear.
    pub stop: Vec<String>,
    /// Goes on past end tokens.
    pub ignore_eos: bool,
    /// Whether the prompt offers tools. Calls that no control token marks are parsed only then. [`Engine::chat`] sets
    /// it.
    pub offers_tools: bool,
}

/// Receives whole rows of logits, in order of position.
pub type LogitsSink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// Receives the number of a layer and whole rows of the residual state after it, in order of position.
pub type LayerSink<'a> = &'a mut dyn FnMut(usize, &[f32]) -> Result<()>;

/// Callbacks that receive what a model computes at every position of a prompt.
#[derive(Default)]
pub struct Sinks<'a> {
    /// Receives the logits. Each row has [`Engine::vocabulary`] numbers.
    pub logits: Option<LogitsSink<'a>>,
    /// Receives the residual state after each layer. Each row is one token's state, flattened.
    pub layers: Option<LayerSink<'a>>,
}

/// A checkpoint's tokenizer, sampling defaults and end tokens. A model can do without any of them.
#[derive(Default)]
pub(crate) struct Text {
    dir: PathBuf,
    tokenizer: Option<Tokenizer>,
    generation: GenerationConfig,
    end_tokens: Vec<u32>,
}

impl Text {
    /// Reads the tokenizer and generation settings in `dir`. `config` is the model's, which a `model.toml` or an
    /// artifact may state in place of the folder.
    pub(crate) fn open(dir: Option<&Path>, config: &Config) -> Result<Self> {
        let configured = match config.get("eos_token_id") {
            Some(Value::Array(ids)) => &ids[..],
            id => id.map_or(&[][..], std::slice::from_ref),
        };
        let mut text = Self::default();
        if let Some(dir) = dir {
            let tokenizer = match Tokenizer::open_for(dir, config.architecture().chat_format) {
                Err(dsc_text::Error::NoTokenizer { .. }) => None,
                other => Some(other?),
            };
            let generation = GenerationConfig::open(dir, tokenizer.as_ref())?;
            text = Self { dir: dir.to_owned(), tokenizer, end_tokens: generation.end_tokens().to_vec(), generation };
        }
        for id in configured {
            let parsed = id.as_u64().and_then(|id| u32::try_from(id).ok());
            text.end_tokens.push(parsed.ok_or_else(|| Error::BadEndToken { found: id.to_string() })?);
        }
        Ok(text)
    }

    pub(crate) fn tokenizer(&self, model: &str) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| self.no_tokenizer(model))
    }

    fn no_tokenizer(&self, model: &str) -> Error {
        match self.dir.is_dir() {
            true => dsc_text::Error::NoTokenizer { dir: self.dir.clone() }.into(),
            false => Error::NoTokenizer { model: model.to_owned() },
        }
    }
}

impl Engine {
    pub(crate) fn new(name: String, instance: Instance, text: Text, notify: &Notify) -> Self {
        for key in text.generation.unsupported_keys() {
            notify.send(Notice::IgnoredSamplingKey { file: text.dir.join("generation_config.json"), key });
        }
        Self { name, instance, text }
    }

    /// Splits the engine into the instance that a scheduler runs, and the tokenizer bundle that the output processors
    /// of its replies share. There must be a tokenizer.
    #[doc(hidden)]
    pub fn into_parts(self) -> Result<(Instance, TokenizerBundle)> {
        let (vocabulary, Self { name, instance, mut text }) = (self.vocabulary(), self);
        let tokenizer = text.tokenizer.take().ok_or_else(|| text.no_tokenizer(&name))?;
        Ok((instance, TokenizerBundle::new(tokenizer, text.generation, vocabulary, text.end_tokens)))
    }

    /// The code that the engine runs, and its limits.
    #[doc(hidden)]
    pub fn compiled(&self) -> &Compiled {
        &self.instance.compiled
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn max_context(&self) -> usize {
        self.compiled().limits().max_context
    }

    /// How many logits a row has. Every token id is below it.
    pub fn vocabulary(&self) -> usize {
        self.compiled().executable().vocabulary
    }

    /// The name that the GPU's driver or the CPU reports.
    pub fn device_name(&self) -> String {
        self.instance.session.device_name()
    }

    /// The tokenizer, or the reason why there is none. Without one, replies have token ids but no text.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.text.tokenizer(&self.name)
    }

    /// The prompt that asks for the next message of `conversation`.
    ///
    /// A checkpoint's chat template is not trusted, so it runs in a forked process, with limits on time and memory.
    pub fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.check_start(&self.tokenizer()?.render_chat(conversation)?)?;
        Ok(self.tokenizer()?.encode_chat(conversation)?)
    }

    /// The prompt that asks for `text` to be continued.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.check_start(text)?;
        Ok(self.tokenizer()?.encode_raw(text)?)
    }

    fn check_start(&self, text: &str) -> Result<()> {
        let max_context = self.max_context();
        let beyond = self.tokenizer()?.tokens_beyond(text, max_context)?;
        beyond.map_or(Ok(()), |tokens| Err(Error::PromptFarTooLong { tokens, max_context }))
    }

    /// The next message of `conversation`, in which calls of its tools are read.
    pub fn chat(&mut self, conversation: &Conversation, request: &Request) -> Result<Reply<'_>> {
        let request = Request { offers_tools: conversation.offers_tools(), ..request.clone() };
        self.generate(&self.encode_chat(conversation)?, &request)
    }

    /// Reads `prompt`, and returns the reply for the caller to pull, one token at a time.
    pub fn generate(&mut self, prompt: &[u32], request: &Request) -> Result<Reply<'_>> {
        self.generate_observed(prompt, request, Sinks::default())
    }

    /// Like [`Self::generate`], but also feeds `sinks`, for which no row of the prompt is skipped.
    ///
    /// That is much faster for a model that was compiled with [`Options::all_logits`](crate::Options::all_logits).
    pub fn generate_observed(&mut self, prompt: &[u32], request: &Request, sinks: Sinks<'_>) -> Result<Reply<'_>> {
        let Instance { compiled, session } = &mut self.instance;
        let (limits, vocabulary) = (compiled.limits(), compiled.executable().vocabulary);
        validate(prompt, vocabulary, limits.max_context)?;

        let settings = self.text.generation.sampling(&request.sampling)?;
        // A default seed is short, so that it is easy to type again and exact in any reader of JSON.
        let seed = request.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let stream = match self.text.tokenizer(&self.name) {
            Err(_) if request.stop.is_empty() => None,
            tokenizer if request.offers_tools => {
                Some(ReplyStream::reading_calls(tokenizer?, prompt, &request.stop, true)?)
            }
            tokenizer => Some(ReplyStream::new(tokenizer?, prompt, &request.stop)?),
        };

        let mut layers = sinks.layers.map(LayerReader::new);
        let mut sequence = Sequence::open(session, settings, seed)?;
        let chunk = compiled.prefill_chunk();
        let first = match (sinks.logits, layers.as_mut()) {
            (None, None) => sequence.prefill(prompt, chunk)?,
            (logits, layers) => sequence.prefill_observed(prompt, chunk.min(limits.max_outputs), logits, layers)?,
        };
        let max_tokens = request.max_tokens.unwrap_or(usize::MAX).min(limits.max_context - prompt.len());
        let end_tokens = if request.ignore_eos { &[][..] } else { &self.text.end_tokens };
        Ok(Reply::new(sequence, first, max_tokens, end_tokens, stream, (!settings.is_greedy()).then_some(seed)))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Engine").field("name", &self.name).finish_non_exhaustive()
    }
}

fn validate(prompt: &[u32], vocabulary: usize, max_context: usize) -> Result<()> {
    if prompt.is_empty() {
        return Err(dsc_text::Error::EmptyPrompt.into());
    }
    if let Some(&id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
        return Err(Error::OutsideVocabulary { id: id.to_string(), vocabulary });
    }
    if prompt.len() > max_context {
        return Err(Error::PromptTooLong { tokens: prompt.len(), max_context });
    }
    Ok(())
}
