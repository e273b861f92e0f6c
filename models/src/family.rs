//! What a family of models declares about itself. It is all that the rest of dsc knows of a family.

use std::any::Any;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use dsc_ir::Program;

use crate::builder::ModelBuilder;
use crate::builtin::Builtin;
use crate::config::{ConfigError, Keys, Map, Quantization};
use crate::drafter::Offer;
use crate::gguf::Dialect;
use crate::tensors::{Convention, ExpertTable, FoldedTokens};
use crate::tower::TowerOffer;

/// Models that share their maths and the names of their tensors.
#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) model_types: &'static [ModelType],
    /// The keys that the family reads or knows to have no effect, besides those of every family. Each item is a list of
    /// keys with spaces between.
    pub(crate) keys: &'static [&'static str],
    /// The key for the feed-forward width, which a definition without a checkpoint has to state.
    pub(crate) width_key: &'static str,
    pub(crate) convention: Convention,
    pub(crate) gguf: &'static Dialect,
    pub(crate) builtins: &'static [Builtin],
}

/// One value of `model_type` in `config.json`.
#[derive(Debug)]
pub(crate) struct ModelType {
    /// The value itself, followed by any other spellings of it.
    pub(crate) names: &'static [&'static str],
    pub(crate) defaults: Defaults,
    /// The chat format that is built into dsc for it. Without one, the checkpoint's chat template is used.
    pub(crate) chat_format: Option<&'static str>,
    /// Rewrites the keys that transformers 5 saves as those of the releases. The `&str` names the file, for messages.
    pub(crate) translate: fn(&mut Map, &str) -> Result<(), ConfigError>,
    /// Reads and checks the family's own keys.
    pub(crate) read: fn(&mut Keys, Dimensions) -> ReadResult,
}

pub(crate) type ReadResult = Result<Arc<dyn Network>, ConfigError>;

/// The values that the keys of every family take when a configuration leaves them out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Defaults {
    pub(crate) vocab: usize,
    pub(crate) hidden: usize,
    pub(crate) layers: usize,
    pub(crate) max_positions: usize,
    pub(crate) norm_eps: f64,
}

/// The sizes that have been read already when a family reads its own keys.
#[derive(Clone, Copy)]
pub(crate) struct Dimensions {
    pub(crate) vocab: usize,
    pub(crate) hidden: usize,
    pub(crate) layers: usize,
    pub(crate) max_positions: usize,
    pub(crate) quantization: Option<Quantization>,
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
