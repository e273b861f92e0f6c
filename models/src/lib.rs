//! What a model is: as users and checkpoints describe it, and as tensor IR.
//!
//! A [`Manifest`] is a `model.toml`. Its `[architecture]` is laid over a checkpoint's `config.json` to give a
//! [`Config`], which holds the validated [`Architecture`]. [`build`] turns that into a program, from one file for each
//! generation and the shared [`blocks`]. This crate knows nothing of fusion or of any device's code.

pub mod blocks;
pub mod builtin;
pub mod config;
mod deepseek_v2;
mod deepseek_v41;
mod draft;
mod llama;
pub mod manifest;
mod stack;
mod streams;
mod text_file;

pub use blocks::Numerics;
pub use config::{Architecture, Config, ConfigError};
pub use manifest::{Manifest, ManifestError, Settings, Source};

use config::Family;
use dsc_ir::{Format, Program};
use stack::Stack;

/// One step of the model. `format_of` says how a checkpoint stores a tensor; where it does not know, the
/// configuration's word is taken.
pub fn build(architecture: &Architecture, numerics: Numerics, format_of: &dyn Fn(&str) -> Option<Format>) -> Program {
    let draft = draft::Draft::new(architecture, numerics, format_of);
    match &architecture.family {
        Family::Llama(config) => llama::build(Stack(draft), config),
        Family::DeepseekV2(config) => deepseek_v2::build(Stack(draft), config),
        Family::DeepseekV41(config) => deepseek_v41::build(draft, config),
    }
}
