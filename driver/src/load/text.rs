//! Finds and reads a model's tokenizer, sampling defaults and end tokens.

use std::path::PathBuf;
use std::sync::Arc;

use dsc_engine::InputProcessor;
use dsc_models::Config;
use dsc_text::{GenerationConfig, TextFiles, Tokenizer};
use serde_json::Value;

use super::Instance;
use super::fit::ensure_device;
use crate::{Error, Model, Notice, Notify, Result};

/// A checkpoint's tokenizer, sampling defaults and end tokens. A model can do without any of them.
#[derive(Default)]
pub struct Text {
    dir: PathBuf,
    tokenizer: Option<Arc<Tokenizer>>,
    generation: GenerationConfig,
    end_tokens: Vec<u32>,
}

impl Text {
    /// Reads the tokenizer and generation settings in `files`. `config` is the model's, which a `model.toml` or an
    /// artifact may state in place of the folder.
    pub(super) fn open(files: Option<&TextFiles>, config: Option<&Config>) -> Result<Self> {
        let configured = match config.and_then(|config| config.get("eos_token_id")) {
            Some(Value::Array(ids)) => &ids[..],
            id => id.map_or(&[][..], std::slice::from_ref),
        };
        let mut text = Self::default();
        if let Some(files) = files {
            let tokenizer = match dsc_text::open_tokenizer_for(
                files,
                config.and_then(|config| config.architecture().chat_format),
            ) {
                Err(dsc_text::Error::NoTokenizer { .. }) => None,
                other => Some(other?),
            };
            let generation = GenerationConfig::open(files, tokenizer.as_ref())?;
            let end_tokens = generation.end_tokens().to_vec();
            text = Self { dir: files.origin().to_owned(), tokenizer: tokenizer.map(Arc::new), end_tokens, generation };
        }
        for id in configured {
            let parsed = id.as_u64().and_then(|id| u32::try_from(id).ok());
            text.end_tokens.push(parsed.ok_or_else(|| Error::BadEndToken { found: id.to_string() })?);
        }
        Ok(text)
    }

    /// The tokenizer, or the reason why the model of this name has none.
    pub fn tokenizer(&self, model: &str) -> Result<&Tokenizer> {
        self.tokenizer.as_deref().ok_or_else(|| self.no_tokenizer(model))
    }

    /// Refuses a `prompt` whose start alone is over the context, so that a huge one is not tokenised whole.
    pub fn check_start(&self, model: &str, prompt: &str, max_context: usize) -> Result<()> {
        let beyond = dsc_text::tokens_beyond(self.tokenizer(model)?, prompt, max_context)?;
        beyond.map_or(Ok(()), |tokens| Err(Error::PromptFarTooLong { tokens, max_context }))
    }

    /// The processor that turns prompts and requests into work for the engine of `instance`.
    pub fn input_processor(&self, Instance { session, compiled, .. }: &Instance) -> InputProcessor {
        InputProcessor::new(session, self.tokenizer.clone(), self.generation.clone(), self.end_tokens.clone())
            .with_images(compiled.definition().image_format())
    }

    /// The first id below `vocabulary` that stands for other bytes in `other`, if both have a tokenizer.
    pub(super) fn first_difference(&self, other: &Self, vocabulary: usize) -> Option<u32> {
        let (own, other) = self.tokenizer.as_ref().zip(other.tokenizer.as_ref())?;
        (0..vocabulary as u32).find(|&id| own.bytes(id) != other.bytes(id))
    }

    pub(super) fn warn_of_ignored_keys(&self, notify: &Notify) {
        for key in self.generation.unsupported_keys() {
            notify.send(Notice::IgnoredSamplingKey { file: self.dir.join("generation_config.json"), key });
        }
    }

    fn no_tokenizer(&self, model: &str) -> Error {
        match self.dir.is_dir() {
            true => dsc_text::Error::NoTokenizer { dir: self.dir.clone() }.into(),
            false => Error::NoTokenizer { model: model.to_owned() },
        }
    }
}

/// The files of the tokenizer and the generation settings. They are fetched, unless the weights are random.
pub(super) fn text_files(model: &Model) -> Result<Option<TextFiles>> {
    model.ensure_whole()?;
    ensure_device(model)?;
    match model.options.random_weights && model.bundle.is_none() {
        true => model.files.as_ref().map_or(Ok(None), |files| files.text_files()),
        false => fetch_text_files(model).map(Some),
    }
}

pub(super) fn fetch_text_files(model: &Model) -> Result<TextFiles> {
    match &model.bundle {
        Some(bundle) => bundle.text_files(),
        None => model.required_files()?.fetch_text_files(model.chat_format()?),
    }
}
