//! What a family of models declares about itself. It is all that the rest of dsc knows of a family.

use std::sync::Arc;

use crate::architecture::Network;
use crate::gguf::Dialect;
use crate::keys::styles::Translate;
use crate::keys::{ConfigError, Keys, Quantization};
use crate::tensors::Convention;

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
    /// Rewrites the keys that transformers 5 saves as those of the releases.
    pub(crate) translate: Translate,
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

/// A named `model.toml` inside the program.
#[derive(Debug)]
pub struct Builtin {
    /// The name that users give as MODEL.
    pub name: &'static str,
    /// One line for listings. It ends with the size of the weights that are used, which leaves out any draft layers.
    pub description: &'static str,
    /// The `model.toml` itself.
    pub text: &'static str,
}

/// The definition in `NAME.toml`, beside the source file that calls this.
macro_rules! builtin {
    ($name:literal, $description:literal) => {
        $crate::family::Builtin { name: $name, description: $description, text: include_str!(concat!($name, ".toml")) }
    };
}
pub(crate) use builtin;
