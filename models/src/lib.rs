//! Model definitions: how users and checkpoints describe a model, and its maths as tensor IR.
//!
//! A [`Manifest`] is a `model.toml`. Its `[architecture]` is laid over a checkpoint's `config.json` to give a
//! [`Config`], which holds the validated [`Architecture`]. [`build`] turns that into a program.
//!
//! Each of the [`families`] is a folder with its keys, tensor names, maths and checks, and is made from the shared
//! [`blocks`]. No code outside a family's folder names that family. This crate knows nothing of fusion or of any
//! device's code.

pub mod blocks;
mod builder;
pub mod builtin;
pub mod config;
pub mod drafter;
pub mod families;
mod family;
pub mod gguf;
pub mod manifest;
pub mod tensors;
pub mod text_file;
pub mod tower;

pub use blocks::{Formats, Found};
pub use config::{Architecture, Config, ConfigError};
pub use manifest::{Manifest, ManifestError, Settings, Source};

use dsc_ir::Program;

/// Builds the program for one step of the model, and of any [drafter](Architecture::with_drafter) and
/// [vision tower](Architecture::with_tower) that it has been given.
///
/// `found` says how the checkpoint stores a tensor. Where it does not know, the configuration decides.
pub fn build(architecture: &Architecture, formats: Formats, found: &dyn Fn(&str) -> Option<Found>) -> Program {
    architecture.network.build(builder::ModelBuilder::new(architecture, formats, found))
}
