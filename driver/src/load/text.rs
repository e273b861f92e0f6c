//! Finds and reads the files that say how a model's tokens and text turn into each other.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsc_engine::InputProcessor;
use dsc_models::Config;
use dsc_runtime::Session;
use dsc_text::{GenerationConfig, Tokenizer};
use serde_json::Value;

use super::room::ensure_device;
use crate::bundle::Folder;
use crate::files::Files;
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
    /// Reads the tokenizer and generation settings in `dir`. `config` is the model's, which a `model.toml` or an
    /// artifact may state in place of the folder.
    pub(super) fn open(dir: Option<&Path>, config: &Config) -> Result<Self> {
        let configured = match config.get("eos_token_id") {
            Some(Value::Array(ids)) => &ids[..],
            id => id.map_or(&[][..], std::slice::from_ref),
        };
        let mut text = Self::default();
        if let Some(dir) = dir {
            let tokenizer = match dsc_text::open_tokenizer_for(dir, config.architecture().chat_format) {
                Err(dsc_text::Error::NoTokenizer { .. }) => None,
                other => Some(other?),
            };
            let generation = GenerationConfig::open(dir, tokenizer.as_ref())?;
            let end_tokens = generation.end_tokens().to_vec();
            text = Self { dir: dir.to_owned(), tokenizer: tokenizer.map(Arc::new), end_tokens, generation };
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

    /// What readies requests for an engine that runs on `session`.
    pub fn input_processor(&self, session: &Session) -> InputProcessor {
        InputProcessor::new(session, self.tokenizer.clone(), self.generation.clone(), self.end_tokens.clone())
    }

    /// The first of so many ids that `other` spells differently, if both have a tokenizer.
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

/// The folder with the tokenizer, which is fetched unless the weights are random.
pub(super) fn text_dir(model: &Model) -> Result<Option<Folder>> {
    ensure_device(model)?;
    match model.options.random_weights && model.bundle.is_none() {
        true => Ok(model.files.as_ref().and_then(Files::dir).map(Folder::Lasting)),
        false => fetch_text_files(model).map(Some),
    }
}

pub(super) fn fetch_text_files(model: &Model) -> Result<Folder> {
    match &model.bundle {
        Some(bundle) => bundle.unpack_text(),
        None => {
            model.required_files()?.fetch_text_files(model.config()?.architecture().chat_format).map(Folder::Lasting)
        }
    }
}
