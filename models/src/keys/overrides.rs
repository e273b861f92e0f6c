//! The keys that a user lays over a checkpoint's configuration, with the place where each was set.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Map, styles};

/// The `[architecture]` section of a `model.toml`. The default overrides nothing.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub(crate) map: Map,
    pub(crate) file: String,
    /// Where each key was set, by its last name alone, because a change of key style moves keys between tables.
    places: BTreeMap<String, String>,
}

impl Overrides {
    /// The overrides in `map`, which [`styles::normalize`] has brought into the one key style.
    pub(crate) fn new(map: Map, file: &str, places: BTreeMap<String, String>) -> Self {
        Self { map, file: file.to_owned(), places }
    }

    /// Lays `later` overrides over these.
    pub(crate) fn under(mut self, later: Self) -> Self {
        for (key, value) in later.map {
            match (self.map.get_mut(&key), value) {
                (Some(Value::Object(old)), Value::Object(new)) => old.extend(new),
                (_, value) => _ = self.map.insert(key, value),
            }
        }
        self.places.extend(later.places);
        Self { file: if self.file.is_empty() { later.file } else { self.file }, ..self }
    }

    /// Whether no key is overridden.
    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    /// The overrides as a whole configuration, with no `config.json` under them.
    pub(crate) fn standing_alone(&self) -> Map {
        let mut map = self.map.clone();
        // TOML has no null, so a config.json copied into it loses this key. That must not bring in the default rank.
        map.entry("q_lora_rank").or_insert(Value::Null);
        map
    }

    /// The place where `key` was set, if these overrides set it.
    pub(super) fn place(&self, key: &str) -> Option<String> {
        let name = key.rsplit('.').next()?;
        self.places.get(name).or_else(|| self.places.get(styles::older_name(name)?)).cloned()
    }
}
