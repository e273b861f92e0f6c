//! Reads the requests in a batch's input file, and appends to the file of their results.
//!
//! A result starts with an id that hashes the model, the request and its place among the requests. So an output file
//! shows by itself whether it is this batch's, and how far the batch has come.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use miette::Diagnostic;
use serde_json::Value;

/// Why a batch could not start, or could not go on.
#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum BatchError {
    #[error("cannot read {}: {cause}", path.display())]
    #[diagnostic(help("name a file with a request in JSON on each line"))]
    Read { path: PathBuf, cause: io::Error },

    #[error("cannot write {}: {cause}", path.display())]
    #[diagnostic(help("name a file in a folder that exists, has room, and that you may write to"))]
    Write { path: PathBuf, cause: io::Error },

    #[error("line {line} of {} is not a result of these requests and this model", path.display())]
    #[diagnostic(help("name another output; or, if you have changed that line's request, remove the line"))]
    Foreign { path: PathBuf, line: usize },

    #[error("another program is writing {}", path.display())]
    #[diagnostic(help("wait for it to end, or name another output"))]
    Busy { path: PathBuf },

    #[error(transparent)]
    #[diagnostic(transparent)]
    Engine(#[from] dsc_engine::Error),
}

/// A line of the input that is not blank.
pub(super) struct Line {
    /// The line's number in the file, from 1.
    pub(super) number: usize,
    /// The line's number among those that are not blank, from 1.
    pub(super) ordinal: usize,
    /// The id of the line's result.
    pub(super) id: String,
    /// The text, unless its bytes are not text.
    pub(super) text: Option<String>,
}

/// Reads the requests in `path`. `model` is a fingerprint of the model, which goes into each result's id.
pub(super) fn read_requests(path: &Path, model: &str) -> Result<Vec<Line>, BatchError> {
    let bytes = fs::read(path).map_err(|cause| BatchError::Read { path: path.into(), cause })?;
    let (text, _, is_damaged) = UTF_8.decode(&bytes);
    // Files that were joined with `cat` have a byte-order mark wherever one began.
    let lines = text
        .lines()
        .map(|line| line.trim_start_matches('\u{FEFF}').trim())
        .zip(1..)
        .filter(|(text, _)| !text.is_empty());
    let line = |((text, number), ordinal): ((&str, usize), usize)| {
        let hash = blake3::hash(format!("{model}\n{ordinal}\n{text}").as_bytes());
        let is_text = !(is_damaged && text.contains(char::REPLACEMENT_CHARACTER));
        Line { number, ordinal, id: format!("batch_req_{}", &hash.to_hex()[..32]), text: is_text.then(|| text.into()) }
    };
    Ok(lines.zip(1..).map(line).collect())
}

/// An output file, which is locked so that no other batch can write to it.
pub(super) struct Results {
    file: File,
    path: PathBuf,
}

impl Results {
    /// Opens or makes the file at `path`, and removes from `lines` those whose results it has.
    pub(super) fn open(path: &Path, lines: &mut Vec<Line>) -> Result<Self, BatchError> {
        let failed = |cause| BatchError::Write { path: path.into(), cause };
        // A pipe or a terminal has no earlier results, and reading one would wait.
        let is_file = fs::metadata(path).ok().is_none_or(|found| found.is_file());
        let mut file = File::options().read(is_file).append(true).create(true).open(path).map_err(failed)?;
        if is_file {
            // A file system that has no locks is no reason to refuse.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Err(BatchError::Busy { path: path.into() });
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map_err(failed)?;
            let (done, whole) =
                finished(&bytes, lines).map_err(|line| BatchError::Foreign { path: path.into(), line })?;
            lines.retain(|line| !done.contains(&line.id));
            if whole < bytes.len() {
                file.set_len(whole as u64).map_err(failed)?;
            } else if bytes.last().is_some_and(|&last| last != b'\n') {
                file.write_all(b"\n").map_err(failed)?;
            }
        }
        Ok(Self { file, path: path.into() })
    }

    /// Appends a result, whose first key is its `id`.
    pub(super) fn add(&mut self, result: &Value) -> Result<(), BatchError> {
        let written = self.file.write_all(format!("{result}\n").as_bytes());
        written.map_err(|cause| BatchError::Write { path: self.path.clone(), cause })
    }
}

/// Returns the ids of the results in `output`, and its length without a last line that was cut off. The error is the
/// number of a line that is neither a result of `lines` nor the start of one.
fn finished(output: &[u8], lines: &[Line]) -> Result<(HashSet<String>, usize), usize> {
    let ids: BTreeSet<&str> = lines.iter().map(|line| &*line.id).collect();
    let (mut done, mut length) = (HashSet::new(), 0);
    for (line, number) in output.split_inclusive(|&byte| byte == b'\n').zip(1..) {
        let (text, ..) = UTF_8.decode_with_bom_removal(line);
        let result = serde_json::from_str::<Value>(&text).ok();
        let is_begun = |id: &&str| {
            let opening = format!("{{\"id\":\"{id}\"");
            opening.starts_with(&*text) || text.starts_with(&opening)
        };
        match result.as_ref().and_then(|result| result["id"].as_str()) {
            Some(id) if ids.contains(id) => drop(done.insert(id.to_owned())),
            None if text.trim().is_empty() => {}
            None if !line.ends_with(b"\n") && ids.iter().any(is_begun) => break,
            _ => return Err(number),
        }
        length += line.len();
    }
    Ok((done, length))
}
