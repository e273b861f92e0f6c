//! Turns `[architecture]` into the JSON that `config.json` would hold.

use std::collections::BTreeMap;

use serde_json::{Number, Value};
use toml::de::DeValue;

use super::ManifestError;
use super::document::{Document, Entry};
use crate::families::{self, known_keys};
use crate::keys::{Map, Overrides, styles};

pub(super) fn read(document: &Document) -> Result<Overrides, ManifestError> {
    let mut places = BTreeMap::new();
    let map = checked_table(document.section("architecture"), "architecture", &known_keys().top_level(), &mut places)?;
    Ok(Overrides::new(styles::normalize(map, document.file, families::translate)?, document.file, places))
}

/// The place that messages name for a key that is set on the command line.
pub(super) const SET_FLAG: &str = "--set";

impl Overrides {
    /// Overrides `key` with `value`, which is written as in TOML, except that a word needs no quotes.
    pub fn with(self, key: &str, value: &str) -> Result<Self, ManifestError> {
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let key = Vec::from_iter(key.split('.').map(quoted)).join(".");
        let value = value.parse::<toml::Value>().map_or_else(|_| quoted(value), |value| value.to_string());
        let text = format!("[architecture]\n{key} = {value}");
        Ok(self.under(read(&Document::parse(&text, SET_FLAG)?)?))
    }
}

/// Converts a table whose keys must be `known`, and notes the place of each.
fn checked_table(
    entries: Vec<Entry>,
    section: &str,
    known: &[&str],
    places: &mut BTreeMap<String, String>,
) -> Result<Map, ManifestError> {
    let mut map = Map::new();
    for entry in entries {
        let name = entry.name();
        if !known.contains(&name) {
            return Err(entry.unknown(Some(section), known));
        }
        places.insert(name.to_owned(), entry.place());
        let value = match (entry.entries(), known_keys().inside(name)) {
            (Some(inner), Some(known)) => checked_table(inner, &format!("{section}.{name}"), &known, places)?.into(),
            _ => json(entry.value.get_ref()).ok_or_else(|| entry.invalid("a value that config.json could hold"))?,
        };
        map.insert(name.to_owned(), value);
    }
    Ok(map)
}

/// Converts a TOML value, or gives `None` for dates, infinities and oversized integers. TOML has no null, so a word
/// stands for it.
fn json(value: &DeValue) -> Option<Value> {
    Some(match value {
        DeValue::String(text) if text == "none" || text == "null" => Value::Null,
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix()).ok()?.into(),
        DeValue::Float(number) => Number::from_f64(number.as_str().parse().ok()?)?.into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(_) => return None,
        DeValue::Array(items) => items.iter().map(|item| json(item.get_ref())).collect::<Option<Vec<_>>>()?.into(),
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| Some((key.get_ref().to_string(), json(value.get_ref())?)));
            entries.collect::<Option<Map>>()?.into()
        }
    })
}
