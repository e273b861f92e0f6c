//! Translates GGUF files for a family: its keys and its tensors have other names there, and the converter rearranges
//! some.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::keys::{ConfigError, Map, shown};

const ARCHITECTURE: &str = "general.architecture";
const EMBEDDING: &str = "token_embd.weight";

/// Pairs of names: the release's or dsc's own, and then that of GGUF.
pub(crate) type Names = &'static [(&'static str, &'static str)];

/// Restates the metadata of one architecture as the keys of `config.json`.
pub(crate) type Restate = fn(&mut Metadata) -> Result<(), ConfigError>;

/// The names and keys that a family has in GGUF files.
#[derive(Debug)]
pub(crate) struct Dialect {
    /// Each value of `general.architecture` that belongs to the family.
    pub(crate) architectures: &'static [(&'static str, Restate)],
    /// The prefix that the release puts before the number of a layer, such as `model.layers.`.
    pub(crate) layers: &'static str,
    /// The names of the tensors, without the layer's prefix and number. A name that has no `.weight` or `.bias` stands
    /// for both.
    pub(crate) tensors: &'static [Names],
}

impl Dialect {
    /// The name in GGUF of the tensor that the release calls `name`, or the same name if GGUF has no such tensor.
    pub(crate) fn rename(&self, name: String) -> String {
        let (layer, within) = name.strip_prefix(self.layers).and_then(|rest| rest.split_once('.')).unzip();
        let within = within.unwrap_or(&name);
        let find = |name: &str| self.tensors.iter().copied().flatten().find(|pair| pair.0 == name).map(|pair| pair.1);
        let found = match (find(within), within.rsplit_once('.')) {
            (Some(whole), _) if whole.ends_with(".bias") => Some((whole, "")),
            (Some(stem), _) => Some((stem, ".weight")),
            (None, Some((stem, "weight" | "bias"))) => find(stem).map(|found| (found, &within[stem.len()..])),
            (None, _) => None,
        };
        match (found, layer) {
            (Some((stem, end)), Some(layer)) => format!("blk.{layer}.{stem}{end}"),
            (Some((stem, end)), None) => format!("{stem}{end}"),
            (None, _) => name,
        }
    }
}

/// The choices that a converter has made, which only the tensors of a GGUF file show.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct GgufLayout {
    /// Whether MLA's `kv_b` is stored as `k_b`, transposed for each head, and `v_b`.
    pub splits_kv_b: bool,
    /// Whether a tensor says how much each of RoPE's frequencies is slowed. Llama 3's scaling is stored so.
    pub has_rope_factors: bool,
}

/// The parts of a GGUF header that a configuration is read from.
#[derive(Clone, Copy)]
pub struct GgufHeader<'a> {
    /// The name of the file, for messages.
    pub file: &'a str,
    pub metadata: &'a Map,
    /// The outermost extent of each tensor.
    pub tensors: &'a BTreeMap<&'a str, usize>,
}

/// The metadata of a file while it is restated. Keys are named without their architecture.
pub(crate) struct Metadata<'a> {
    header: GgufHeader<'a>,
    architecture: &'a str,
    /// The keys that nothing has asked for yet.
    unread: BTreeMap<&'a str, &'a Value>,
    config: Value,
}

/// Restates `header` as the keys of `config.json`, if its architecture is `known`. It also returns the header's keys
/// that have no meaning here.
pub(crate) fn restate(
    header: GgufHeader,
    known: &[(&'static str, Restate)],
) -> Result<(Map, Vec<String>), ConfigError> {
    let stated = header.metadata.get(ARCHITECTURE).unwrap_or(&Value::Null);
    let Some(&(architecture, restate)) = known.iter().find(|(name, _)| stated == name) else {
        let names: Vec<&str> = known.iter().map(|&(name, _)| name).collect();
        let (place, supported) = (header.file.to_owned(), format!("these architectures: {}", names.join(", ")));
        return Err(ConfigError::Unsupported { place, key: ARCHITECTURE.to_owned(), found: shown(stated), supported });
    };
    let own = |key: &'_ str| key.strip_prefix(architecture).is_some_and(|rest| rest.starts_with('.'));
    let unread =
        header.metadata.iter().filter(|(key, _)| own(key)).map(|(key, value)| (&key[architecture.len() + 1..], value));
    let mut metadata = Metadata { header, architecture, unread: unread.collect(), config: Map::new().into() };
    // JSON has no NaN or infinity, so those arrive as null, which a configuration would take for an absent key.
    if let Some((key, _)) = metadata.unread.iter().find(|(_, value)| value.is_null()) {
        return Err(ConfigError::NotFinite { file: metadata.header.file.to_owned(), key: metadata.full_name(key) });
    }
    metadata.shared()?;
    restate(&mut metadata)?;
    let unknown = metadata.unread.keys().map(|key| metadata.full_name(key)).collect();
    let Value::Object(config) = metadata.config else { unreachable!("it is created as an object") };
    Ok((config, unknown))
}

impl<'a> Metadata<'a> {
    /// Restates the keys that all families share.
    fn shared(&mut self) -> Result<(), ConfigError> {
        // llama.cpp takes a zero in these as their absence.
        let zero_is_unset =
            ["rope.scaling.factor", "rope.scale_linear", "expert_group_count", "expert_group_used_count"];
        self.unread.retain(|key, value| !zero_is_unset.contains(key) || value.as_f64() != Some(0.0));
        self.require(&[
            ("hidden_size", "embedding_length"),
            ("max_position_embeddings", "context_length"),
            ("num_attention_heads", "attention.head_count"),
            ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
        ])?;
        // Draft layers count as blocks.
        let (blocks, drafts) = (self.count("block_count")?, self.count_or("nextn_predict_layers", 0)?);
        self.set("num_hidden_layers", blocks.saturating_sub(drafts));
        self.ignore(&["vocab_size"]);
        let &vocab = self.header.tensors.get(EMBEDDING).ok_or_else(|| self.lacks(EMBEDDING.to_owned()))?;
        self.set("vocab_size", vocab);
        self.set("tie_word_embeddings", !self.has_tensor("output.weight"));
        self.only("attention.causal", true)?;
        self.rope()
    }

    fn rope(&mut self) -> Result<(), ConfigError> {
        self.copy_or("rope_theta", "rope.freq_base", 10000);
        self.only("rope.scale_linear", 1)?;
        self.only("rope.scaling.yarn_ext_factor", 1)?;
        if self
            .take("rope.scaling.type")
            .inspect(|&kind| self.set("rope_scaling.rope_type", kind.clone()))
            .is_none_or(|kind| kind == "none")
        {
            self.set("rope_scaling", Value::Null);
            self.unread.retain(|key, _| {
                !key.starts_with("rope.scaling.yarn_") && *key != "rope.scaling.original_context_length"
            });
            return self.only("rope.scaling.factor", 1);
        }
        self.copy(&[
            ("rope_scaling.factor", "rope.scaling.factor"),
            ("rope_scaling.original_max_position_embeddings", "rope.scaling.original_context_length"),
            ("rope_scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
            ("rope_scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
            ("rope_scaling.truncate", "rope.scaling.yarn_truncate"),
            ("rope_scaling.attn_factor", "rope.scaling.attn_factor"),
        ]);
        // The converter writes either `attn_factor` or `attention_factor` under this key. The latter is an amplitude
        // and so at least one, which makes a smaller value the former.
        if let Some(factor) = self.take("rope.scaling.yarn_attn_factor") {
            let multiplies = factor.as_f64().is_some_and(|factor| factor < 1.0);
            self.set(
                if multiplies { "rope_scaling.attn_factor" } else { "rope_scaling.attention_factor" },
                factor.clone(),
            );
        }
        Ok(())
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.header.tensors.contains_key(name)
    }

    pub(crate) fn take(&mut self, key: &str) -> Option<&'a Value> {
        self.unread.remove(key)
    }

    /// Marks `keys` as read, because they follow from others or have no effect.
    pub(crate) fn ignore(&mut self, keys: &[&str]) {
        self.unread.retain(|key, _| !keys.contains(key));
    }

    /// The value that has been restated for `key` so far.
    pub(crate) fn restated(&self, key: &str) -> &Value {
        &self.config[key]
    }

    /// Sets a key of the configuration. `table.key` names a key in a table.
    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        *key.split('.').fold(&mut self.config, |table, name| &mut table[name]) = value.into();
    }

    /// Copies those of `keys` that the file has into the configuration.
    pub(crate) fn copy(&mut self, keys: Names) {
        for (name, key) in keys {
            if let Some(value) = self.take(key) {
                self.set(name, value.clone());
            }
        }
    }

    /// Copies `key` into the configuration as `name`. If it is absent, sets the `default` that llama.cpp takes.
    pub(crate) fn copy_or(&mut self, name: &str, key: &str, default: impl Into<Value>) {
        let value = self.take(key).cloned().unwrap_or_else(|| default.into());
        self.set(name, value);
    }

    /// Copies `keys` into the configuration, and fails if the file lacks one.
    pub(crate) fn require(&mut self, keys: Names) -> Result<(), ConfigError> {
        match keys.iter().find(|(_, key)| !self.unread.contains_key(key)) {
            Some((_, key)) => Err(self.lacks(self.full_name(key))),
            None => {
                self.copy(keys);
                Ok(())
            }
        }
    }

    pub(crate) fn count(&mut self, key: &str) -> Result<u64, ConfigError> {
        let value = self.take(key).ok_or_else(|| self.lacks(self.full_name(key)))?;
        value.as_u64().ok_or_else(|| self.unsupported(key, "a whole number there"))
    }

    pub(crate) fn count_or(&mut self, key: &str, default: u64) -> Result<u64, ConfigError> {
        if self.unread.contains_key(key) { self.count(key) } else { Ok(default) }
    }

    /// Reads a list of whole numbers. An absent list is empty, since GGUF cannot store an empty one.
    pub(crate) fn counts(&mut self, key: &str) -> Result<Vec<u64>, ConfigError> {
        let counts =
            self.take(key).map_or(Some(Vec::new()), |list| list.as_array()?.iter().map(Value::as_u64).collect());
        counts.ok_or_else(|| self.unsupported(key, "a list of whole numbers there"))
    }

    /// Refuses a key that changes the maths, unless it is absent or has the one value that is implemented.
    pub(crate) fn only(&mut self, key: &str, implemented: impl Into<Value>) -> Result<(), ConfigError> {
        let implemented = implemented.into();
        match self.take(key) {
            Some(value) if !crate::keys::styles::same(value, &implemented) => {
                Err(self.unsupported(key, &format!("this architecture only with {implemented} there")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn unsupported(&self, key: &str, supported: &str) -> ConfigError {
        let (place, key) = (self.header.file.to_owned(), self.full_name(key));
        let found = shown(self.header.metadata.get(&key).unwrap_or(&Value::Null));
        ConfigError::Unsupported { place, key, found, supported: supported.to_owned() }
    }

    fn lacks(&self, what: String) -> ConfigError {
        ConfigError::NotInGguf { file: self.header.file.to_owned(), what }
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
