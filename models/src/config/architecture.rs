//! Reads the keys that every family shares, and hands the rest to the family that `model_type` names.

use serde_json::Value;

use crate::architecture::{Architecture, StoredType};
use crate::drafter::DraftKeys;
use crate::families;
use crate::family::{Dimensions, Family, ModelType};
use crate::keys::kinds::{Flag, HIDDEN, LAYERS, POSITIONS, Real, VOCAB};
use crate::keys::{ConfigError, Keys, Quantization};
use crate::tensors::TensorLayout;
use crate::tower::TowerKeys;

/// The values of `dtype`. The last two say nothing of the unquantised tensors, and the checkpoint's headers decide in
/// any case.
const STORED_TYPES: [(&str, StoredType); 5] = [
    ("bfloat16", StoredType::Bf16),
    ("float16", StoredType::F16),
    ("float32", StoredType::F32),
    ("auto", StoredType::Bf16),
    ("float8_e4m3fn", StoredType::Bf16),
];

impl Architecture {
    /// Refuses a definition that leaves out a basic size. A family's default sizes describe one large model. A
    /// `config.json` may rely on them, since transformers can leave them out when it saves, but a definition written by
    /// hand may not.
    pub(super) fn require_sizes(keys: &mut Keys) -> Result<(), ConfigError> {
        let (family, _) = read_model_type(keys)?;
        keys.require_all(&["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", family.width_key])
    }

    pub(super) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        let (family, model_type) = read_model_type(keys)?;
        let defaults = model_type.defaults;
        let hidden = keys.assume("hidden_size", HIDDEN, defaults.hidden)?;
        let layers = keys.assume("num_hidden_layers", LAYERS, defaults.layers)?;
        let max_positions = keys.assume("max_position_embeddings", POSITIONS, defaults.max_positions)?;
        let quantization = Quantization::read(keys, family.convention.has_microscaling)?;
        refuse_other_maths(keys)?;
        let vocab = keys.assume("vocab_size", VOCAB, defaults.vocab)?;
        Ok(Self {
            vocab,
            hidden,
            layers,
            norm_eps: keys.assume("rms_norm_eps", Real(1e-30..=1.0), defaults.norm_eps)?,
            tied_head: keys.assume("tie_word_embeddings", Flag, false)?,
            max_positions,
            stored: keys.choice("dtype", &STORED_TYPES, Some("bfloat16"))?,
            quantization,
            chat_format: model_type.chat_format,
            layout: TensorLayout::default(),
            drafter: None,
            draft_keys: DraftKeys::within(keys.unchecked()),
            tower: None,
            tower_keys: TowerKeys::within(keys.unchecked()),
            convention: family.convention,
            dialect: family.gguf,
            network: (model_type.read)(keys, Dimensions { vocab, hidden, layers, max_positions, quantization })?,
        })
    }
}

/// Reads `model_type`. From then on, the keys of its family can be read too.
fn read_model_type(keys: &mut Keys) -> Result<(&'static Family, &'static ModelType), ConfigError> {
    let choices: Vec<_> = families::model_types().map(|found| (found.1.names[0], found)).collect();
    let (family, model_type) = keys.choice("model_type", &choices, None)?;
    keys.admit(family.keys);
    Ok((family, model_type))
}

/// Refuses the keys that would change the result of any family if they were ignored.
fn refuse_other_maths(keys: &Keys) -> Result<(), ConfigError> {
    if keys.peek("hidden_act").is_none_or(|name| name != "swish") {
        keys.only("hidden_act", "silu")?;
    }
    keys.only("is_causal", true)?;
    keys.only("attn_logit_softcapping", Value::Null)?;
    keys.only("final_logit_softcapping", Value::Null)
}
