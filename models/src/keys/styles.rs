//! Brings the key styles of `config.json` into one, and lays overrides over it.
//!
//! In that one style `text_config` is merged into the top level, the element type is `dtype`, `rope_theta` is at the
//! top level, and `rope_scaling` is absent, null for no scaling, or a table whose kind is under `rope_type`.

use serde_json::Value;

use super::error::shown;
use super::{ConfigError, Map};

/// A rewriting of the keys that only some families have. The `&str` names the file, for messages.
pub(crate) type Translate = fn(&mut Map, &str) -> Result<(), ConfigError>;

/// Keys that the newer style keeps in `rope_parameters` although they apply without scaling too.
const UNSCALED_ROPE_KEYS: [&str; 2] = ["rope_theta", "partial_rotary_factor"];

/// The older spelling of `key`, which the file may have used.
pub(super) fn older_name(key: &str) -> Option<&'static str> {
    match key {
        "dtype" => Some("torch_dtype"),
        "rope_type" => Some("type"),
        _ => None,
    }
}

/// Brings `map` into the one style. `translate` is applied to it, and to any `text_config` in it.
pub(crate) fn normalize(mut map: Map, file: &str, translate: Translate) -> Result<Map, ConfigError> {
    if let Some(dtype) = map.remove("torch_dtype") {
        map.entry("dtype").or_insert(dtype);
    }
    translate(&mut map, file)?;
    unify_rope(&mut map, file)?;
    if let Some(text) = take_table(&mut map, "text_config", file)? {
        let mut text = normalize(text, file, translate)?;
        // The outer type decides how the tensors are named.
        if map.contains_key("model_type") {
            text.remove("model_type");
        }
        // A key that is unset inside does not undo the outer one.
        text.retain(|key, value| !value.is_null() || !map.contains_key(key));
        overlay(&mut map, &text);
    }
    Ok(map)
}

/// Lays the keys of `over` over `base`. A table that has a [`kind_key`] is changed key by key, unless `over` names
/// another kind.
pub(crate) fn overlay(base: &mut Map, over: &Map) {
    for (key, value) in over {
        match (base.get_mut(key), value) {
            (Some(Value::Object(old)), Value::Object(new))
                if kind_key(key).is_some_and(|kind| new.get(kind).is_none_or(|new| old.get(kind) == Some(new))) =>
            {
                old.extend(new.clone());
            }
            _ => {
                base.insert(key.clone(), value.clone());
            }
        }
    }
}

/// The key that decides what the other keys of `table` mean.
fn kind_key(table: &str) -> Option<&'static str> {
    match table {
        "rope_scaling" => Some("rope_type"),
        "quantization_config" => Some("quant_method"),
        _ => None,
    }
}

/// Merges `rope_parameters` into `rope_scaling` and the top level. A second call changes nothing.
pub(crate) fn unify_rope(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let mut scaling = Map::new();
    let mut unscaled = false;
    for style in ["rope_scaling", "rope_parameters"] {
        unscaled |= map.get(style).is_some_and(|value| value.is_null() || value == "default");
        if map.get(style).is_some_and(|value| value == "default") {
            map.remove(style);
        }
        let mut table = Map::new();
        for (key, value) in take_table(map, style, file)?.unwrap_or_default() {
            match key.as_str() {
                key if UNSCALED_ROPE_KEYS.contains(&key) => unite(map, key, value, file)?,
                key if value.is_object() => {
                    let expected = "left out: this architecture has one rotation for all its types of layer";
                    return Err(invalid(&format!("{style}.{key}"), &value, expected, file));
                }
                "type" => unite(&mut table, "rope_type", value, file)?,
                key => unite(&mut table, key, value, file)?,
            }
        }
        if table.get("rope_type").is_some_and(|kind| kind == "default" || kind.is_null()) {
            unscaled = true;
            continue;
        }
        for (key, value) in table {
            unite(&mut scaling, &key, value, file)?;
        }
    }
    if !scaling.is_empty() {
        map.insert("rope_scaling".to_owned(), scaling.into());
    } else if unscaled {
        map.insert("rope_scaling".to_owned(), Value::Null);
    }
    Ok(())
}

/// Sets a key that another spelling may have set already. Libraries disagree on which wins, so the two must agree.
pub(crate) fn unite(map: &mut Map, key: &str, value: Value, file: &str) -> Result<(), ConfigError> {
    match map.get(key).filter(|old| !old.is_null()) {
        None => {
            map.insert(key.to_owned(), value);
            Ok(())
        }
        Some(old) if value.is_null() || same(old, &value) => Ok(()),
        Some(old) => Err(ConfigError::Conflict {
            place: file.to_owned(),
            key: key.to_owned(),
            first: shown(old),
            second: shown(&value),
        }),
    }
}

/// Whether two values are equal, counting `40` as equal to `40.0`.
pub(crate) fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

/// Removes `key`, and gives its value unless that is null.
pub(crate) fn take(map: &mut Map, key: &str) -> Option<Value> {
    map.remove(key).filter(|value| !value.is_null())
}

pub(crate) fn take_table(map: &mut Map, key: &str, file: &str) -> Result<Option<Map>, ConfigError> {
    match map.remove(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::Object(table)) => Ok(Some(table)),
        Some(other) => Err(invalid(key, &other, "a table of keys", file)),
    }
}

pub(crate) fn invalid(key: &str, found: &Value, expected: &str, file: &str) -> ConfigError {
    ConfigError::Invalid { place: file.into(), key: key.into(), found: shown(found), expected: expected.into() }
}
