//! Keeps an artifact from taking the place of a file that cannot be made again.

use std::path::Path;

use dsc_runtime::Artifact;

use crate::{Error, Result};

/// The files that saving an artifact may replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    /// An empty file, an artifact that has no weights, or a bundle whose weights the new file has too.
    IfNothingIsLost,
    /// Any regular file.
    Always,
}

impl Overwrite {
    /// Refuses to write an artifact that has no weights to `path`, if something would be lost.
    pub fn allow_artifact(self, path: &Path) -> Result<()> {
        match self.protects_bundle(path)? {
            true => Err(Error::WouldLoseWeights { path: path.to_owned() }),
            false => Ok(()),
        }
    }

    /// Whether `path` is a bundle whose weights have to be kept. Fails if it is some other program's file.
    pub(crate) fn protects_bundle(self, path: &Path) -> Result<bool> {
        let has_contents = path.metadata().is_ok_and(|existing| existing.is_file() && existing.len() > 0);
        if self == Self::Always || !has_contents {
            return Ok(false);
        }
        match Artifact::is_bundle(path) {
            Err(dsc_runtime::Error::NotAnArtifact { .. }) => Err(Error::WouldReplace { path: path.to_owned() }),
            other => Ok(other?),
        }
    }
}
