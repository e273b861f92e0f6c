//! `model.toml`: where a model comes from, what to change in it, and how to compile it.

pub mod builtin;
mod document;
mod error;
mod overrides;
mod settings;
mod source;
mod values;

use std::path::Path;

pub use error::ManifestError;
pub use settings::Settings;
pub use source::Source;
pub use values::{
    Activations, CacheFormat, Count, CudaChip, Device, Draft, DraftTokens, ExpertPlacement, ValueError, WeightFormat,
};

use crate::keys::Overrides;
use crate::text_file;
use document::Document;

/// The sections, each with its keys. Those of `[architecture]` belong to `config`.
const SECTIONS: [(&str, &[&str]); 9] = [
    ("model", &["source", "revision"]),
    ("architecture", &[]),
    ("target", &["device"]),
    ("numerics", &["weights", "activations", "cache", "invariant"]),
    ("limits", &["max_context", "max_batch", "prefill_chunk"]),
    ("parallel", &["tp", "dp", "ep"]),
    ("placement", &["experts", "expert_cache", "resident_experts", "split"]),
    ("drafting", &["draft", "draft_tokens"]),
    ("images", &["vision"]),
];

/// A `model.toml`. It has a source, some overrides, or both.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// The checkpoint that `[model]` names.
    pub source: Option<Source>,
    /// The keys of `[architecture]`. They are known ones, and their values are checked when a `Config` is made.
    pub overrides: Overrides,
    /// The settings in the other sections.
    pub settings: Settings,
}

impl Manifest {
    /// Reads a file. A folder that it names is relative to the file.
    pub fn load(path: &Path) -> Result<Self, ManifestError> {
        let file = path.display().to_string();
        let unreadable = |cause| ManifestError::Unreadable { file: file.clone(), cause };
        let text = text_file::read(path).map_err(unreadable)?;
        let absolute = std::path::absolute(path).map_err(unreadable)?;
        Self::parse(&text, &file, absolute.parent())
    }

    /// Parses text that messages call `file`. With no `folder`, nothing on disk can stand in for a hub id.
    pub(crate) fn parse(text: &str, file: &str, folder: Option<&Path>) -> Result<Self, ManifestError> {
        let document = Document::parse(text, file)?;
        let manifest = Self {
            source: Source::read(&document, folder)?,
            overrides: overrides::read(&document)?,
            settings: Settings::read(&document)?,
        };
        if manifest.source.is_none() && manifest.overrides.is_empty() {
            return Err(ManifestError::NoModel { file: file.to_owned() });
        }
        Ok(manifest)
    }
}

/// A manifest that names a source and nothing else.
impl From<Source> for Manifest {
    fn from(source: Source) -> Self {
        Self { source: Some(source), overrides: Overrides::default(), settings: Settings::default() }
    }
}
