//! The file of `--logits-out`. It can be larger than memory, so rows are written as they come.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use dsc::{Error, Result};
use serde_json::json;
use tempfile::NamedTempFile;

use super::interrupt;

/// A safetensors file with one F32 tensor, `logits`. It has a temporary name until it is finished.
pub(super) struct LogitsFile {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
}

impl LogitsFile {
    pub(super) fn create(path: &Path, rows: usize, vocabulary: usize) -> Result<Self> {
        super::replace::only_logits(path)?;
        let create = || {
            // The rename would replace a device such as `/dev/null`, and not write to it.
            if path.metadata().is_ok_and(|existing| !existing.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let file = tempfile::Builder::new()
                .suffix(".partial")
                // A temporary file is private by default. The umask narrows this as for any other.
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
            interrupt::remove_on_interrupt(file.path());
            let mut file = BufWriter::new(file);
            file.write_all(&header(rows, vocabulary))?;
            Ok(file)
        };
        Ok(Self { path: path.to_owned(), file: create().map_err(failure(path))? })
    }

    pub(super) fn append(&mut self, logits: &[f32]) -> Result<()> {
        logits.iter().try_for_each(|logit| self.file.write_all(&logit.to_le_bytes())).map_err(failure(&self.path))
    }

    pub(super) fn finish(self) -> Result<()> {
        let finish = || {
            self.file.into_inner()?.persist(&self.path)?;
            Ok(())
        };
        finish().map_err(failure(&self.path))
    }
}

fn header(rows: usize, vocabulary: usize) -> Vec<u8> {
    let bytes = rows * vocabulary * size_of::<f32>();
    let listing = json!({"logits": {"dtype": "F32", "shape": [rows, vocabulary], "data_offsets": [0, bytes]}});
    let mut listing = listing.to_string().into_bytes();
    // Readers that map the file want the data aligned.
    listing.resize(listing.len().next_multiple_of(8), b' ');
    [&(listing.len() as u64).to_le_bytes()[..], &listing].concat()
}

fn failure(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Write { path: path.to_owned(), cause }
}
