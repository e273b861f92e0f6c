//! What a model is, as users and checkpoints describe it.
//!
//! A [`Manifest`] is a `model.toml`. Its `[architecture]` is laid over a checkpoint's `config.json` to give a
//! [`Config`], which holds the validated [`Architecture`]. This crate knows nothing of fusion or of any device's code.

pub mod builtin;
pub mod config;
pub mod manifest;
mod text_file;

pub use config::{Architecture, Config, ConfigError};
pub use manifest::{Manifest, ManifestError, Settings, Source};
