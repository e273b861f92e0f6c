//! Keeps a slip in an output's name from destroying something else, such as the model's own files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use dsc::{Error, Result};
use dsc_runtime::Artifact;

/// Refuses to write an artifact over a file that is not one.
pub(super) fn only_an_artifact(path: &Path) -> Result<()> {
    let is_artifact = || path.extension().is_some_and(|end| end == "dsc") || Artifact::load_definition(path).is_ok();
    only(path, "an artifact", is_artifact)
}

/// Refuses to write logits over a file that holds anything else.
pub(super) fn only_logits(path: &Path) -> Result<()> {
    const LISTING: &[u8] = br#"{"logits":"#;
    let mut start = [0; size_of::<u64>() + LISTING.len()];
    let is_logits =
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start.ends_with(LISTING);
    only(path, "a file of logits", is_logits)
}

fn only(path: &Path, kind: &'static str, is_of_kind: impl FnOnce() -> bool) -> Result<()> {
    let has_contents = path.metadata().is_ok_and(|existing| existing.is_file() && existing.len() > 0);
    if has_contents && !is_of_kind() { Err(Error::WouldReplace { path: path.to_owned(), kind }) } else { Ok(()) }
}
