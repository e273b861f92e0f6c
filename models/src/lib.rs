//! What a model is: as users and checkpoints describe it, and as tensor IR.
//!
//! A [`Manifest`] is a `model.toml`. Its `[architecture]` is laid over a checkpoint's `config.json` to give a
//! [`Config`], which holds the validated [`Architecture`]. [`build`] turns that into a program, from one file for each
//! generation and the shared [`blocks`]. This crate knows nothing of fusion or of any device's code.

pub mod blocks;
pub mod builtin;
pub mod config;
mod deepseek_v4;
mod deepseek_v41;
mod draft;
mod latent;
mod llama;
pub mod manifest;
mod stack;
mod streams;
mod text_file;

pub use blocks::{Found, Numerics};
pub use config::{Architecture, Config, ConfigError};
pub use manifest::{Manifest, ManifestError, Settings, Source};

use config::Family;
use dsc_ir::Program;
use stack::Stack;

/// One step of the model. `found` says how a checkpoint stores a tensor; where it does not know, the configuration's
/// word is taken.
pub fn build(architecture: &Architecture, numerics: Numerics, found: &dyn Fn(&str) -> Option<Found>) -> Program {
    let draft = draft::Draft::new(architecture, numerics, found);
    match &architecture.family {
        Family::Llama(config) => llama::build(Stack { draft }, config),
        Family::Latent(config) => latent::build(Stack { draft }, config),
        Family::DeepseekV4(config) => deepseek_v4::build(draft, config),
        Family::DeepseekV41(config) => deepseek_v41::build(draft, config),
    }
}
