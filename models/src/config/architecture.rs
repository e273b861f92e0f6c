//! What every family of models shares: a stack of layers between an embedding and a head.

use std::any::Any;
use std::sync::Arc;

use serde_json::Value;

use super::kinds::{Flag, HIDDEN, LAYERS, POSITIONS, Real, VOCAB};
use super::{ConfigError, Keys, Quantization};
use crate::drafter::{DraftKeys, Drafter};
use crate::family::{Dimensions, Network};
use crate::gguf::Dialect;
use crate::tensors::{Convention, TensorLayout};
use crate::tower::{Tower, TowerKeys};

/// The keys that are read here, for every family.
pub(super) const KEYS: &str = "
    model_type dtype torch_dtype text_config vocab_size hidden_size num_hidden_layers num_attention_heads
    max_position_embeddings rms_norm_eps tie_word_embeddings hidden_act
    is_causal attn_logit_softcapping final_logit_softcapping sliding_window use_sliding_window";

/// A model's sizes and constants: positive, within limits and consistent with each other.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    pub layers: usize,
    pub norm_eps: f64,
    /// Whether the configuration says that the embedding matrix also serves as the head.
    pub tied_head: bool,
    pub max_positions: usize,
    pub stored: StoredType,
    /// The checkpoint's quantisation, or `None` if no weight is quantised.
    pub quantization: Option<Quantization>,
    /// The name of the chat format that is built into dsc for this model, if there is one.
    pub chat_format: Option<&'static str>,
    /// The arrangement of the tensors. No key states it, so it is the default until [`Self::with_layout`] sets it.
    pub(crate) layout: TensorLayout,
    /// The drafter that is built with the model, which is `None` until [`Self::with_drafter`] sets it.
    pub(crate) drafter: Option<Drafter>,
    pub(crate) draft_keys: DraftKeys,
    /// The vision tower that is built with the model, which is `None` until [`Self::with_tower`] sets it.
    pub(crate) tower: Option<Tower>,
    pub(crate) tower_keys: TowerKeys,
    pub(crate) convention: Convention,
    pub(crate) dialect: &'static Dialect,
    pub(crate) network: Arc<dyn Network>,
}

/// The element type that the configuration claims. It is a guess for when there are no weights to look at.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum StoredType {
    Bf16,
    F16,
    F32,
}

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
    /// A copy of the architecture, for a checkpoint that arranges its tensors as `layout` says.
    #[must_use]
    pub fn with_layout(&self, layout: TensorLayout) -> Self {
        Self { layout, ..self.clone() }
    }

    /// The family's own configuration, if it is a `T`.
    pub fn family<T: Any>(&self) -> Option<&T> {
        (&*self.network as &dyn Any).downcast_ref()
    }

    /// Refuses a definition that leaves out a basic size. A family's default sizes describe one large model. A
    /// `config.json` may rely on them, since transformers can leave them out when it saves, but a definition written by
    /// hand may not.
    pub(super) fn require_sizes(keys: &mut Keys) -> Result<(), ConfigError> {
        let (family, _) = keys.model_type()?;
        keys.require_all(&["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", family.width_key])
    }

    pub(super) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        let (family, model_type) = keys.model_type()?;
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
            draft_keys: keys.of_drafter(),
            tower: None,
            tower_keys: keys.of_tower(),
            convention: family.convention,
            dialect: family.gguf,
            network: (model_type.read)(keys, Dimensions { vocab, hidden, layers, max_positions, quantization })?,
        })
    }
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

/// Refuses a sliding window that would hide any position, for a family whose layers see the whole context.
pub(crate) fn refuse_sliding_window(keys: &Keys, max_positions: usize) -> Result<(), ConfigError> {
    let is_off = keys.peek("use_sliding_window").is_some_and(|used| used == false);
    if is_off || keys.is_at_least("sliding_window", max_positions) {
        return Ok(());
    }
    keys.only("sliding_window", Value::Null)
}
