//! Finds a model's configuration with as little use of the network as it can.

use std::path::{Path, PathBuf};

use dsc_checkpoint::gguf::{self, Header, Reading};
use dsc_checkpoint::{Checkpoint, CheckpointError};
use dsc_models::Config;
use dsc_models::builtin::Builtin;
use dsc_models::config::Overrides;
use dsc_models::gguf::GgufHeader;

use crate::definition::{Canonical, Provenance};
use crate::files::{CONFIG_FILE, Files};
use crate::{Error, Notice, Result};

/// The sources of the configuration of a model that is not yet compiled.
pub(super) struct Description {
    /// The `config.json` of the model as it was named, if that is at hand. It need not be beside the weights.
    pub(super) file: Option<PathBuf>,
    /// The built-in definition that stands in for the checkpoint's `config.json` for as long as that is not at hand.
    pub(super) builtin: Option<&'static Builtin>,
    pub(super) overrides: Overrides,
}

impl Description {
    /// Works out the configuration for the weights in `files`, fetching it only if nothing on this machine is enough.
    pub(super) fn resolve(&self, files: Option<&Files>) -> Result<Config> {
        if let Some(file) = self.file.clone().or_else(|| files?.config_file()) {
            return load(&file, &self.overrides);
        }
        if let Some(header) = files.map(Files::fetch_header).transpose()?.flatten() {
            return of_gguf(header, &self.overrides);
        }
        if let Some(builtin) = self.builtin {
            return Ok(Config::from_builtin(builtin, &self.overrides)?);
        }
        let alone = Config::from_overrides(&self.overrides);
        let is_incomplete = match &alone {
            Ok(config) => !config.defaulted_keys().is_empty(),
            Err(error) => error.is_missing_keys(),
        };
        // Defaults are a last resort: the hub is asked first, but a folder has already been looked at.
        let Some(files) = files.filter(|files| is_incomplete && (files.is_on_hub() || alone.is_err())) else {
            return Ok(alone?);
        };
        let dir = files.fetch_config()?;
        if !files.is_on_hub()
            && let Err(error @ (CheckpointError::ForeignFormat { .. } | CheckpointError::WhichGguf { .. })) =
                Checkpoint::open(&dir)
        {
            return Err(error.into());
        }
        Ok(Config::load(&dir.join(CONFIG_FILE), &self.overrides)?)
    }

    /// The record that an artifact with this `config` keeps of its checkpoint.
    pub(super) fn provenance(&self, config: &Config, files: Option<&Files>) -> Provenance {
        let expected = match (files.and_then(Files::config_file).or_else(|| self.file.clone()), self.builtin) {
            (Some(file), _) => load(&file, &Overrides::default()).ok(),
            (None, Some(builtin)) => Config::from_builtin(builtin, &Overrides::default()).ok(),
            (None, None) => match files.and_then(|files| files.fetch_header().ok()?) {
                Some(header) => of_gguf(header, &Overrides::default()).ok(),
                None => Some(config.clone()),
            },
        };
        Provenance { source: files.and_then(Files::lasting_source), config: expected.map(Canonical) }
    }

    /// Compares `config` with the `config.json` of a checkpoint that was given in place of the model's own.
    ///
    /// `file` wins over a built-in definition and loses to `[architecture]`. The notices say where either happens.
    pub(super) fn compare_with(&self, file: &Path, config: &Config) -> Result<Vec<Notice>> {
        ensure_same(file, &self.overrides, config)?;
        let mut notices = Vec::new();
        if let Some(builtin) = self.builtin
            && let Ok(assumed) = Config::from_builtin(builtin, &self.overrides)
            && let Some((key, found, assumed)) = difference(config, &assumed)
        {
            notices.push(Notice::UnlikeBuiltin { file: file.to_owned(), key, found, builtin: builtin.name, assumed });
        }
        if let Ok(stated) = load(file, &Overrides::default())
            && let Some((key, found, used)) = difference(&stated, config)
        {
            notices.push(Notice::Overridden { file: file.to_owned(), key, found, used });
        }
        Ok(notices)
    }
}

/// Reads a `config.json`, or the metadata of a GGUF file.
pub(super) fn load(file: &Path, overrides: &Overrides) -> Result<Config> {
    match gguf::is_gguf(file) {
        true => of_gguf(&Header::open(file, Reading::WithoutVocabulary)?, overrides),
        false => Ok(Config::load(file, overrides)?),
    }
}

fn of_gguf(header: &Header, overrides: &Overrides) -> Result<Config> {
    let tensors = &header.tensors().into_iter().map(|(name, (_, shape))| (name, shape[0])).collect();
    let file = &header.file.display().to_string();
    let config = Config::from_gguf(GgufHeader { file, metadata: &header.metadata, tensors }, overrides)?;
    // A file that could not be run should not be planned or compiled as if it could.
    dsc_text::check_gguf_tokenizer(&header.metadata, &header.file)?;
    Ok(config)
}

/// Refuses a `config.json` that, under `overrides`, describes other maths than `expected`.
pub(super) fn ensure_same(file: &Path, overrides: &Overrides, expected: &Config) -> Result<()> {
    match difference(&load(file, overrides)?, expected) {
        None => Ok(()),
        Some((key, found, expected)) => Err(Error::CheckpointDiffers { file: file.to_owned(), key, found, expected }),
    }
}

/// The first key in which two configurations differ, and its two values, as messages show them.
fn difference(one: &Config, other: &Config) -> Option<(String, String, String)> {
    one.first_difference(other).map(|(key, one, other)| (key.to_owned(), one.to_string(), other.to_string()))
}
