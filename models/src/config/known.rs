//! Gathers the keys that dsc knows from the modules and families that read them.
//!
//! `[architecture]` accepts the keys of every family, since a `model.toml` need not state `model_type`. Any other key
//! is an error there. In a `config.json`, a key that the model's own family does not know is reported and ignored.

use super::{Map, architecture, per_layer, quantization, rope};
use crate::families;
use crate::family::Family;

/// The keys of special tokens, which are read together with the tokenizer.
pub(super) const TOKEN_IDS: [&str; 2] = ["bos_token_id", "eos_token_id"];

/// Keys that tools write into any configuration, and that have no effect on inference from text.
const INERT: &str = "
    _name_or_path _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled architectures auto_map
    transformers_version transformers.js_config unsloth_version unsloth_fixed use_cache attention_dropout
    initializer_range pretraining_tp pad_token_id return_dict output_attentions output_hidden_states";

const SHARED: [&str; 4] = [architecture::KEYS, rope::KEYS, quantization::KEYS, per_layer::KEYS];

/// The prefix with which a family lists a table inside `rope_parameters` among its keys.
const ROPE_TABLE: &str = "rope_parameters.";

fn words(lists: &'static [&'static str]) -> impl Iterator<Item = &'static str> {
    lists.iter().flat_map(|list| list.split_whitespace())
}

fn of_every_family() -> impl Iterator<Item = &'static str> {
    families::ALL.iter().flat_map(|family| words(family.keys))
}

/// The keys at the top of any configuration, the most common ones first.
pub(crate) fn top_level() -> Vec<&'static str> {
    let own = of_every_family().filter(|key| !key.starts_with(ROPE_TABLE));
    words(&SHARED).chain(own).chain(TOKEN_IDS).chain(INERT.split_whitespace()).collect()
}

/// The keys of the table called `name`, or `None` if its content is free.
pub(crate) fn inside(name: &str) -> Option<Vec<&'static str>> {
    let rope_tables = || of_every_family().filter_map(|key| key.strip_prefix(ROPE_TABLE));
    let scaling = rope::SCALING_KEYS.split_whitespace();
    match name {
        "text_config" => Some(top_level()),
        "quantization_config" => Some(quantization::TABLE_KEYS.split_whitespace().collect()),
        "rope_parameters" => Some(scaling.chain(rope_tables()).collect()),
        _ => (name == "rope_scaling" || rope_tables().any(|table| table == name)).then(|| scaling.collect()),
    }
}

/// Whether `family` knows `key` or `table.key`. With no family, only the keys that all families share count.
pub(super) fn is_known(family: Option<&Family>, key: &str) -> bool {
    let own = family.map_or(&[][..], |family| family.keys);
    let is_listed = words(&SHARED).chain(words(own)).chain(TOKEN_IDS).chain(words(&[INERT])).any(|known| known == key);
    is_listed || key.split_once('.').is_some_and(|(table, key)| inside(table).is_some_and(|keys| keys.contains(&key)))
}

/// The keys that are set in `map` and that `family` does not know. Those with a leading `_` are private to a tool.
pub(super) fn unknown_keys(family: Option<&Family>, map: &Map) -> Vec<String> {
    let mut set = Vec::new();
    for (key, value) in map.iter().filter(|(key, value)| !value.is_null() && !key.starts_with('_')) {
        set.push(key.clone());
        let table = value.as_object().filter(|_| inside(key).is_some()).into_iter().flatten();
        set.extend(table.filter(|(_, value)| !value.is_null()).map(|(inner, _)| format!("{key}.{inner}")));
    }
    set.retain(|key| !is_known(family, key));
    set
}
