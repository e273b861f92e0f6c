//! Turns the lists that transformers 5 writes, with an item for each layer, back into the keys of the releases.
//!
//! A list is removed once it is translated. One that is left would be ignored, so it is refused.

use serde_json::Value;

use super::styles::{invalid, take, unite};
use super::{ConfigError, Keys, Map};

pub(crate) const KEYS: &str = "layer_types mlp_layer_types";

/// Refuses any of the `listed` keys, which a family's `translate` would have removed had it met them.
pub(crate) fn refuse_untranslated(keys: &Keys, listed: &str) -> Result<(), ConfigError> {
    let supported = |key| format!("`{key}` only beside a `model_type` that has it, in the same file");
    let left = listed.split_whitespace().find(|key| keys.peek(key).is_some());
    left.map_or(Ok(()), |key| Err(keys.unsupported(key, supported(key))))
}

/// The `translate` function of a family in which every layer attends to the whole context.
pub(crate) fn full_attention(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    uniform_layers(map, &["full_attention"], file)
}

/// Removes the list called `key`, if it is there, and gives the index in `names` of each layer's type.
pub(crate) fn take_types(
    map: &mut Map,
    key: &str,
    names: &[&str],
    file: &str,
) -> Result<Option<Vec<usize>>, ConfigError> {
    let Some(list) = take(map, key) else { return Ok(None) };
    let layers = map.get("num_hidden_layers").and_then(Value::as_f64).unwrap_or(0.0);
    let Some(items) = list.as_array().filter(|items| items.len() as f64 >= layers) else {
        return Err(invalid(key, &list, "a list with a name for each of the `num_hidden_layers`", file));
    };
    let place = |(layer, item): (usize, &Value)| {
        let refusal = || invalid(&format!("{key}[{layer}]"), item, &names.join(" or "), file);
        names.iter().position(|name| item == name).ok_or_else(refusal)
    };
    items.iter().enumerate().map(place).collect::<Result<_, _>>().map(Some)
}

/// Removes `layer_types`, in which each of `names` stands for the family's one kind of attention.
pub(crate) fn uniform_layers(map: &mut Map, names: &[&str], file: &str) -> Result<(), ConfigError> {
    take_types(map, "layer_types", names, file).map(drop)
}

/// Replaces `mlp_layer_types` by `count_key`, the number of leading layers that have the first of the two types.
pub(crate) fn leading_layers(map: &mut Map, names: [&str; 2], count_key: &str, file: &str) -> Result<(), ConfigError> {
    const KEY: &str = "mlp_layer_types";
    let Some(types) = take_types(map, KEY, &names, file)? else { return Ok(()) };
    let stated = map.get(count_key).and_then(Value::as_f64);
    let count = stated.map_or_else(|| types.iter().take_while(|&&kind| kind == 0).count(), |count| count as usize);
    if let Some(layer) = (0..types.len()).find(|&layer| (types[layer] == 0) != (layer < count)) {
        let [first, _] = names;
        let expected = format!("{}, as only the first `{count_key}` ({count}) are {first}", names[1 - types[layer]]);
        return Err(invalid(&format!("{KEY}[{layer}]"), &names[types[layer]].into(), &expected, file));
    }
    unite(map, count_key, count.into(), file)
}
