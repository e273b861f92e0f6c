//! A model's validated architecture: what every family shares, and the family's own part behind [`Network`].
//!
//! The submodules add what it says of a checkpoint's tensors, its drafter and its vision tower.

pub mod drafter;
pub mod tensors;
pub mod tower;

use std::any::Any;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use dsc_ir::Program;
use serde_json::Value;

use crate::builder::ModelBuilder;
use crate::gguf::Dialect;
use crate::keys::{ConfigError, Keys, Quantization};
use drafter::{DraftKeys, Drafter, Offer};
use tensors::{Convention, ExpertTable, FoldedTokens, TensorLayout};
use tower::{Tower, TowerKeys, TowerOffer};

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
}

/// A family's validated configuration. Building a model from it cannot fail.
pub(crate) trait Network: Any + Debug + RefUnwindSafe + Send + Sync {
    /// Writes the model's maths as tensor IR, with those of the drafter and the vision tower if its architecture has
    /// them.
    fn build(&self, builder: ModelBuilder) -> Program;

    /// The drafters that a checkpoint with `layers` layers may have. DSpark comes before MTP.
    fn drafters(&self, _layers: usize) -> Vec<Offer> {
        Vec::new()
    }

    /// The vision tower that its checkpoints may have.
    fn tower(&self) -> Option<TowerOffer> {
        None
    }

    /// Removes from `unread` the tensors that its releases are known to hold for other uses, such as draft layers.
    fn drop_spare(&self, _unread: &mut Vec<&str>) {}

    /// The checkpoint's tensors whose elements are expert ids.
    fn expert_tables(&self) -> Vec<ExpertTable> {
        Vec::new()
    }

    /// The tensor that the model needs from the tokenizer, if any.
    fn folded_tokens(&self) -> Option<FoldedTokens> {
        None
    }
}

/// Refuses a sliding window that would hide any position, for a family whose layers see the whole context.
pub(crate) fn refuse_sliding_window(keys: &Keys, max_positions: usize) -> Result<(), ConfigError> {
    let is_off = keys.peek("use_sliding_window").is_some_and(|used| used == false);
    if is_off || keys.is_at_least("sliding_window", max_positions) {
        return Ok(());
    }
    keys.only("sliding_window", Value::Null)
}
