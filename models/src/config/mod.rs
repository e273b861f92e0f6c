//! `config.json` and its overrides, validated once into an [`Architecture`].
//!
//! The file and the overrides are first brought into one key style, so that an override meets the key it
//! replaces however either is spelt. The merged map is then read key by key, which checks every value and records
//! it. That record is the canonical form.

mod architecture;

use std::path::Path;

use serde_json::Value;

pub use crate::architecture::{Architecture, StoredType};
use crate::builtin::Builtin;
use crate::gguf::{self, GgufHeader};
pub use crate::keys::{ConfigError, Overrides, Quantization, Rope};
use crate::keys::{Keys, Map, foreign, known, per_layer, styles};
use crate::{families, text_file};

/// A model's resolved configuration.
#[derive(Clone, Debug)]
pub struct Config {
    architecture: Architecture,
    canonical: Map,
    defaulted: Vec<String>,
    unknown: Vec<String>,
}

impl Config {
    /// Reads a `config.json` and lays `overrides` over it.
    pub fn load(path: &Path, overrides: &Overrides) -> Result<Self, ConfigError> {
        let file = path.display().to_string();
        match text_file::read(path) {
            Ok(text) => Self::parse(&text, &file, overrides),
            Err(cause) => Err(ConfigError::Unreadable { file, cause }),
        }
    }

    /// Like [`Self::load`], for text in memory that messages call `file`.
    pub fn parse(text: &str, file: &str, overrides: &Overrides) -> Result<Self, ConfigError> {
        let map = serde_json::from_str(text.trim_start_matches('\u{FEFF}'))
            .map_err(|cause| ConfigError::Syntax { file: file.to_owned(), cause })?;
        Self::overridden(map, file, overrides)
    }

    /// Like [`Self::load`], for the metadata of a GGUF file.
    pub fn from_gguf(header: GgufHeader, overrides: &Overrides) -> Result<Self, ConfigError> {
        let (map, unknown) = gguf::restate(header, &families::gguf_architectures())?;
        let mut config = Self::overridden(map, header.file, overrides)?;
        config.unknown.extend(unknown);
        Ok(config)
    }

    fn overridden(map: Map, file: &str, overrides: &Overrides) -> Result<Self, ConfigError> {
        let mut map = styles::normalize(map, file, families::translate)?;
        styles::overlay(&mut map, &overrides.map);
        Self::read(Keys::new(&map, file, overrides))
    }

    /// Builds a configuration from `overrides` alone, with no checkpoint, or fails with [`ConfigError::MissingKeys`].
    ///
    /// The result can stand in for a checkpoint's configuration only if [`Self::defaulted_keys`] is empty.
    pub fn from_overrides(overrides: &Overrides) -> Result<Self, ConfigError> {
        let file = format!("[architecture] of {}", overrides.file);
        let map = overrides.standing_alone();
        let mut keys = Keys::new(&map, &file, overrides);
        Architecture::require_sizes(&mut keys)?;
        Self::read(keys)
    }

    /// Lays `overrides` over a built-in definition, which stands in for its release's `config.json`.
    pub fn from_builtin(builtin: &Builtin, overrides: &Overrides) -> Result<Self, ConfigError> {
        let mut map = builtin.manifest().overrides.standing_alone();
        styles::overlay(&mut map, &overrides.map);
        Self::read(Keys::new(&map, builtin.name, overrides))
    }

    /// Rebuilds a configuration from [`Self::canonical`].
    pub fn from_canonical(text: &str) -> Result<Self, ConfigError> {
        Self::parse(text, "the stored model definition", &Overrides::default())
    }

    fn read(mut keys: Keys) -> Result<Self, ConfigError> {
        foreign::refuse(&keys)?;
        let architecture = Architecture::read(&mut keys)?;
        per_layer::refuse_untranslated(&keys, per_layer::KEYS)?;
        for key in known::TOKEN_IDS {
            keys.carry_ids(key);
        }
        let unknown = keys.unknown();
        let (canonical, defaulted) = keys.finish();
        Ok(Self { architecture, canonical, defaulted, unknown })
    }

    /// The validated sizes and constants.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// One line of JSON with every key that has a meaning here, sorted, and with defaults written out.
    ///
    /// Key style, key order, the spelling of numbers and extra keys leave no trace in it.
    pub fn canonical(&self) -> String {
        Value::Object(self.canonical.clone()).to_string()
    }

    /// A value of the canonical form. Besides the architecture, that keeps `bos_token_id` and `eos_token_id`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.canonical.get(key)
    }

    /// Keys that were left out and took their family's default, although checkpoints commonly differ in them.
    pub fn defaulted_keys(&self) -> &[String] {
        &self.defaulted
    }

    /// Keys that were set and had no effect, because the model's family does not know them.
    pub fn unknown_keys(&self) -> &[String] {
        &self.unknown
    }

    /// The first key in which the two models' maths differ, with its value here and in `other`.
    pub fn first_difference<'a>(&'a self, other: &'a Self) -> Option<(&'a str, &'a Value, &'a Value)> {
        let value = |config: &'a Self, key| config.get(key).unwrap_or(&Value::Null);
        let keys = self.canonical.keys().chain(other.canonical.keys()).map(String::as_str);
        keys.filter(|key| *key != "dtype" && !known::TOKEN_IDS.contains(key))
            .map(|key| (key, value(self, key), value(other, key)))
            .find(|(_, ours, theirs)| ours != theirs)
    }
}
