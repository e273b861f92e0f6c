//! Tells the keys that dsc knows from those that it does not.
//!
//! `[architecture]` accepts the keys of every family, since a `model.toml` need not state `model_type`. Any other key
//! is an error there. In a `config.json`, a key that the model's own family does not know is reported and ignored.

use super::{Map, per_layer, quantization, rope};

/// The keys of special tokens, which are read together with the tokenizer.
pub(crate) const TOKEN_IDS: [&str; 2] = ["bos_token_id", "eos_token_id"];

/// The keys of the sizes and constants that every family has.
const BASIC: &str = "
    model_type dtype torch_dtype text_config vocab_size hidden_size num_hidden_layers num_attention_heads
    max_position_embeddings rms_norm_eps tie_word_embeddings hidden_act
    is_causal attn_logit_softcapping final_logit_softcapping sliding_window use_sliding_window";

/// Keys that tools write into any configuration, and that have no effect on inference from text.
const INERT: &str = "
    _name_or_path _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled architectures auto_map
    transformers_version transformers.js_config unsloth_version unsloth_fixed use_cache attention_dropout
    initializer_range pretraining_tp pad_token_id return_dict output_attentions output_hidden_states";

const SHARED: [&str; 4] = [BASIC, rope::KEYS, quantization::KEYS, per_layer::KEYS];

/// The prefix with which a family lists a table inside `rope_parameters` among its keys.
const ROPE_TABLE: &str = "rope_parameters.";

/// The keys that all families share, together with those of some families.
#[derive(Default)]
pub(crate) struct KnownKeys {
    own: Vec<&'static str>,
}

impl KnownKeys {
    /// The shared keys, and those in `lists`, each of which has spaces between its keys.
    pub(crate) fn with(lists: impl Iterator<Item = &'static str>) -> Self {
        Self { own: lists.flat_map(str::split_whitespace).collect() }
    }

    fn listed(&self) -> impl Iterator<Item = &'static str> {
        let shared = SHARED.into_iter().flat_map(str::split_whitespace);
        shared.chain(self.own.iter().copied()).chain(TOKEN_IDS).chain(INERT.split_whitespace())
    }

    /// The keys at the top of a configuration, the most common ones first.
    pub(crate) fn top_level(&self) -> Vec<&'static str> {
        self.listed().filter(|key| !key.starts_with(ROPE_TABLE)).collect()
    }

    /// The keys of the table called `name`, or `None` if its content is free.
    pub(crate) fn inside(&self, name: &str) -> Option<Vec<&'static str>> {
        let rope_tables = || self.own.iter().copied().filter_map(|key| key.strip_prefix(ROPE_TABLE));
        let scaling = rope::SCALING_KEYS.split_whitespace();
        match name {
            "text_config" => Some(self.top_level()),
            "quantization_config" => Some(quantization::TABLE_KEYS.split_whitespace().collect()),
            "rope_parameters" => Some(scaling.chain(rope_tables()).collect()),
            _ => (name == "rope_scaling" || rope_tables().any(|table| table == name)).then(|| scaling.collect()),
        }
    }

    /// Whether `key` or `table.key` is known.
    pub(super) fn contains(&self, key: &str) -> bool {
        let is_in_table = |(table, key)| self.inside(table).is_some_and(|keys| keys.contains(&key));
        self.listed().any(|known| known == key) || key.split_once('.').is_some_and(is_in_table)
    }

    /// The keys that are set in `map` and are not known. Those with a leading `_` are private to a tool.
    pub(super) fn unknown_in(&self, map: &Map) -> Vec<String> {
        let mut set = Vec::new();
        for (key, value) in map.iter().filter(|(key, value)| !value.is_null() && !key.starts_with('_')) {
            set.push(key.clone());
            let table = value.as_object().filter(|_| self.inside(key).is_some()).into_iter().flatten();
            set.extend(table.filter(|(_, value)| !value.is_null()).map(|(inner, _)| format!("{key}.{inner}")));
        }
        set.retain(|key| !self.contains(key));
        set
    }
}
