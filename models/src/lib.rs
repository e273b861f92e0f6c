//! Model definitions: how users and checkpoints describe a model, and its maths as tensor IR.
//!
//! A [`Manifest`] is a `model.toml`. Its `[architecture]` is laid over a checkpoint's `config.json` to give a
//! [`Config`], which holds the validated [`Architecture`]. [`build`] turns that into a program.
//!
//! Each of the [`families`] is a folder with its keys, tensor names, maths and checks, and is made from the shared
//! [`blocks`]. No code outside a family's folder names that family. This crate knows nothing of fusion or of any
//! device's code.
//!
//! Imports go one way. The keys, the architecture, the builder and the blocks lie below the families, and know none of
//! them. The manifest and the configuration lie above, and find a family through the registry.

mod architecture;
pub mod blocks;
mod builder;
pub mod config;
pub mod families;
mod family;
pub mod gguf;
mod keys;
pub mod manifest;
pub mod text_file;

pub use architecture::{Architecture, drafter, tensors, tower};
pub use builder::{Formats, StoredAs};
pub use config::Config;
pub use keys::ConfigError;
pub use manifest::{Manifest, ManifestError, Settings, Source, builtin};

use dsc_ir::Program;

/// Builds the program for one step of the model, and of any [drafter](Architecture::with_drafter) and
/// [vision tower](Architecture::with_tower) that it has been given.
///
/// `found` says how the checkpoint stores a tensor. Where it does not know, the configuration decides.
pub fn build(architecture: &Architecture, formats: Formats, found: &dyn Fn(&str) -> Option<StoredAs>) -> Program {
    architecture.network.build(builder::ModelBuilder::new(architecture, formats, found))
}
