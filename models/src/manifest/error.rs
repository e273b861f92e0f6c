//! Why a `model.toml` was refused.

use miette::Diagnostic;
use thiserror::Error;

use crate::keys::ConfigError;

/// A `model.toml` that cannot be used. `place` is `file:line`.
#[derive(Debug, Diagnostic, Error)]
#[non_exhaustive]
pub enum ManifestError {
    #[error("cannot read {file}: {cause}")]
    #[diagnostic(help("give the path of a model.toml"))]
    Unreadable { file: String, cause: std::io::Error },

    #[error("{place}: not valid TOML: {cause}")]
    #[diagnostic(help("{advice}"))]
    Syntax { place: String, cause: String, advice: &'static str },

    #[error("{place}: unknown {what}")]
    #[diagnostic(help("{advice}"))]
    Unknown { place: String, what: String, advice: String },

    #[error("{place}: `{key}` is {found}, but must be {expected}")]
    #[diagnostic(help("correct the value, or remove the key"))]
    Invalid { place: String, key: String, found: String, expected: String },

    #[error("{file} has neither a `source` nor an [architecture]")]
    #[diagnostic(help("under [model], set `source` to a hub id or a checkpoint folder"))]
    NoModel { file: String },

    #[error(transparent)]
    #[diagnostic(transparent)]
    Architecture(#[from] ConfigError),
}
