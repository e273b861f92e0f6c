//! Keeps a mistake in an output's name from destroying something else, such as the model's own files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use dsc_runtime::partial;
use serde::de::IgnoredAny;
use tempfile::NamedTempFile;

use super::interrupt;

/// Why a file is not written over.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub(super) enum Refusal {
    #[error("{} exists and is not {kind}", path.display())]
    #[diagnostic(help("name another file, or remove this one first"))]
    WouldReplace { path: PathBuf, kind: &'static str },
    #[error("{} exists, and has other contents", path.display())]
    #[diagnostic(help("name another folder, or pass --force to replace it"))]
    Differs { path: PathBuf },
}

/// Refuses to write over anything but a safetensors file all of whose tensors have names of this `kind`.
pub(super) fn only_tensors(path: &Path, kind: &'static str, is_of_kind: fn(&str) -> bool) -> Result<(), Refusal> {
    only(path, kind, || tensor_names(path).is_some_and(|names| names.iter().all(|name| is_of_kind(name))))
}

/// Refuses to write over anything but a text that starts with `heading`.
pub(super) fn only_text_that_starts(path: &Path, kind: &'static str, heading: &str) -> Result<(), Refusal> {
    let mut start = vec![0; heading.len()];
    only(path, kind, || {
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == heading.as_bytes()
    })
}

/// Refuses to write over anything but these very `bytes`.
pub(super) fn only_the_same(path: &Path, bytes: &[u8]) -> Result<(), Refusal> {
    only(path, "", || std::fs::read(path).is_ok_and(|found| found == bytes))
        .map_err(|_| Refusal::Differs { path: path.to_owned() })
}

/// Whether renaming a file to one path would replace a file that was renamed to the other.
pub(super) fn is_same_place(one: &Path, other: &Path) -> bool {
    let folder = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    one.file_name() == other.file_name() && folder(one).is_some_and(|found| Some(found) == folder(other))
}

fn tensor_names(path: &Path) -> Option<Vec<String>> {
    let (mut file, mut length) = (File::open(path).ok()?, [0; size_of::<u64>()]);
    file.read_exact(&mut length).ok()?;
    let listing = BufReader::new(file.take(u64::from_le_bytes(length)));
    Some(serde_json::from_reader::<_, BTreeMap<String, IgnoredAny>>(listing).ok()?.into_keys().collect())
}

fn only(path: &Path, kind: &'static str, is_of_kind: impl FnOnce() -> bool) -> Result<(), Refusal> {
    let has_contents = path.metadata().is_ok_and(|existing| existing.is_file() && existing.len() > 0);
    if has_contents && !is_of_kind() { Err(Refusal::WouldReplace { path: path.to_owned(), kind }) } else { Ok(()) }
}

/// Creates a temporary file, which the caller renames to `path` once it is whole. Ctrl-C removes it.
pub(super) fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let file = partial::beside(path)?;
    interrupt::remove_on_interrupt(file.path());
    Ok(file)
}
