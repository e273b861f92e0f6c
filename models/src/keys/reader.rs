//! Typed, checked reads of a configuration map, with a record of what was read.

use serde_json::Value;

use super::error::shown;
use super::kinds::{Kind, Size, VOCAB};
use super::known::KnownKeys;
use super::{ConfigError, Map, Overrides, styles};

/// Reads keys of a normalised map. `table.key` names a key in a table, and null counts as absent.
pub(crate) struct Keys<'a> {
    map: &'a Map,
    file: &'a str,
    overrides: &'a Overrides,
    /// The keys that may be read: those that all families share, and after [`Self::admit`] those of one family.
    known: KnownKeys,
    record: Value,
    defaulted: Vec<String>,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(map: &'a Map, file: &'a str, overrides: &'a Overrides) -> Self {
        Self { map, file, overrides, known: KnownKeys::default(), record: Map::new().into(), defaulted: Vec::new() }
    }

    /// Gives the sorted record, and the keys that took a default worth reporting.
    pub(crate) fn finish(mut self) -> (Map, Vec<String>) {
        self.record.sort_all_objects();
        let Value::Object(record) = self.record else { unreachable!("the record is created as an object") };
        (record, self.defaulted)
    }

    /// Lets the keys of the model's family be read too. `lists` are as in its declaration.
    pub(crate) fn admit(&mut self, lists: &[&'static str]) {
        self.known = KnownKeys::with(lists.iter().copied());
    }

    /// The keys that are set and that the model's family does not know.
    pub(crate) fn unknown(&self) -> Vec<String> {
        self.known.unknown_in(self.map)
    }

    /// The whole configuration. What is read from it is neither checked nor recorded.
    pub(crate) fn unchecked(&self) -> &'a Map {
        self.map
    }

    /// Reports all the absent keys among `keys` at once.
    pub(crate) fn require_all(&self, keys: &[&str]) -> Result<(), ConfigError> {
        let absent: Vec<&str> = keys.iter().copied().filter(|key| self.peek(key).is_none()).collect();
        if absent.is_empty() { Ok(()) } else { Err(self.missing(&absent)) }
    }

    pub(crate) fn required<K: Kind>(&mut self, key: &str, kind: K) -> Result<K::Value, ConfigError> {
        self.optional(key, kind)?.ok_or_else(|| self.missing(&[key]))
    }

    pub(crate) fn optional<K: Kind>(&mut self, key: &str, kind: K) -> Result<Option<K::Value>, ConfigError> {
        let Some(value) = self.peek(key) else { return Ok(None) };
        let value = kind.parse(value).ok_or_else(|| self.invalid(key, kind.expected()))?;
        self.record(key, value.clone());
        Ok(Some(value))
    }

    /// Reads a key that checkpoints commonly leave out.
    pub(crate) fn or<K: Kind>(&mut self, key: &str, kind: K, default: K::Value) -> Result<K::Value, ConfigError> {
        let value = self.optional(key, kind)?.unwrap_or(default);
        self.record(key, value.clone());
        Ok(value)
    }

    /// Reads a key that checkpoints commonly set, so that taking its default is a guess worth reporting.
    pub(crate) fn assume<K: Kind>(&mut self, key: &str, kind: K, default: K::Value) -> Result<K::Value, ConfigError> {
        self.note_if_absent(key);
        self.or(key, kind, default)
    }

    pub(crate) fn note_if_absent(&mut self, key: &str) {
        if self.peek(key).is_none() {
            self.defaulted.push(key.to_owned());
        }
    }

    /// Like [`Self::assume`], for a top-level key whose null has a meaning of its own.
    pub(crate) fn nullable<K: Kind>(
        &mut self,
        key: &str,
        kind: K,
        null: K::Value,
        default: K::Value,
    ) -> Result<K::Value, ConfigError> {
        let is_null = self.map.get(key).is_some_and(Value::is_null);
        if is_null { self.or(key, kind, null) } else { self.assume(key, kind, default) }
    }

    /// Reads the size of an optional part. Null or zero removes the part, and an absent key gives the default.
    pub(crate) fn removable(&mut self, key: &str, size: Size, default: usize) -> Result<Option<usize>, ConfigError> {
        let size = self.nullable(key, size.or_zero(), 0, default)?;
        let size = (size > 0).then_some(size);
        self.record(key, size);
        Ok(size)
    }

    /// Reads one of several named alternatives. With no `default` name the key is required.
    pub(crate) fn choice<T: Copy>(
        &mut self,
        key: &str,
        choices: &[(&str, T)],
        default: Option<&str>,
    ) -> Result<T, ConfigError> {
        let name = match self.peek(key) {
            Some(value) => value.as_str(),
            None => Some(default.ok_or_else(|| self.missing(&[key]))?),
        };
        let Some(&(name, choice)) = choices.iter().find(|choice| Some(choice.0) == name) else {
            let names: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
            return Err(self.unsupported(key, format!("these values of `{key}`: {}", names.join(", "))));
        };
        self.record(key, name);
        Ok(choice)
    }

    /// Refuses a key that changes the maths, unless it is absent or has the one value that is implemented.
    pub(crate) fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<(), ConfigError> {
        let implemented = implemented.into();
        match self.peek(key) {
            Some(value) if !styles::same(value, &implemented) => Err(self.unsupported(
                key,
                match implemented {
                    Value::Null => format!("this architecture only without `{key}`"),
                    _ => format!("this architecture only with `{key}` = {implemented}"),
                },
            )),
            _ => Ok(()),
        }
    }

    /// Records a token id, or a list of them, unchecked, since only the tokenizer can judge it. A whole float such as
    /// `2.0` becomes `2`.
    pub(crate) fn carry_ids(&mut self, key: &str) {
        let whole = |id: &Value| VOCAB.or_zero().parse(id).map_or_else(|| id.clone(), Value::from);
        match self.peek(key) {
            Some(Value::Array(ids)) => self.record(key, ids.iter().map(whole).collect::<Value>()),
            Some(id) => self.record(key, whole(id)),
            None => {}
        }
    }

    /// Gives a key's value, which is neither checked nor recorded.
    pub(crate) fn peek(&self, key: &str) -> Option<&'a Value> {
        assert!(self.known.contains(key), "`{key}` is read, so its family has to list it");
        self.get(key)
    }

    /// Whether `key` holds a number that is `least` or more.
    pub(crate) fn is_at_least(&self, key: &str, least: usize) -> bool {
        self.peek(key).and_then(Value::as_f64).is_some_and(|number| number >= least as f64)
    }

    /// Like [`Self::peek`], for a key that no family has to list because it is only ever refused.
    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        let value = match key.split_once('.') {
            Some((table, key)) => self.map.get(table)?.get(key),
            None => self.map.get(key),
        };
        value.filter(|value| !value.is_null())
    }

    /// Refuses `key` unless a condition that ties it to other keys holds.
    pub(crate) fn ensure(&self, holds: bool, key: &str, expected: impl Into<String>) -> Result<(), ConfigError> {
        if holds { Ok(()) } else { Err(self.invalid(key, expected.into())) }
    }

    pub(crate) fn unsupported(&self, key: &str, supported: String) -> ConfigError {
        ConfigError::Unsupported { place: self.place(key), key: key.to_owned(), found: self.found(key), supported }
    }

    pub(crate) fn invalid(&self, key: &str, expected: String) -> ConfigError {
        ConfigError::Invalid { place: self.place(key), key: key.to_owned(), found: self.found(key), expected }
    }

    fn missing(&self, keys: &[&str]) -> ConfigError {
        ConfigError::MissingKeys { place: self.file.to_owned(), keys: keys.iter().map(|&key| key.to_owned()).collect() }
    }

    fn place(&self, key: &str) -> String {
        self.place_of_any(&[key])
    }

    /// The place for a message about `keys`: the line of the first that is overridden, or else the file.
    pub(crate) fn place_of_any(&self, keys: &[&str]) -> String {
        keys.iter().find_map(|key| self.overrides.place(key)).unwrap_or_else(|| self.file.to_owned())
    }

    pub(super) fn found(&self, key: &str) -> String {
        match self.get(key) {
            Some(value) => shown(value),
            None => match key.split('.').fold(&self.record, |table, name| &table[name]) {
                Value::Null => "null".to_owned(),
                default => format!("{default} by default"),
            },
        }
    }

    /// Sets the canonical value of `key`.
    pub(crate) fn record(&mut self, key: &str, value: impl Into<Value>) {
        *key.split('.').fold(&mut self.record, |table, name| &mut table[name]) = value.into();
    }
}
