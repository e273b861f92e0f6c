//! The files of `--logits-out` and `--layers-out`. They can be larger than memory, so rows are written as they come.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dsc::{Error, Result};
use dsc_checkpoint::{Dtype, Listing};
use tempfile::NamedTempFile;

use super::{Outcome, replace};

const LOGITS: &str = "logits";
const LAYER: &str = "layer.";

const NUMBERS_AT_ONCE: usize = 1 << 16;

/// A safetensors file of F32 tensors with a row for each token. It has a temporary name until it is finished.
pub(super) struct TensorFile {
    path: PathBuf,
    file: NamedTempFile,
    /// Where each tensor's next row goes.
    ends: Vec<u64>,
}

impl TensorFile {
    pub(super) fn logits(path: &Path, rows: usize, vocabulary: usize) -> Outcome<Self> {
        replace::only_tensors(path, "a file of logits", |name| name == LOGITS)?;
        Ok(Self::create(path, rows, [(LOGITS.to_owned(), vec![vocabulary])]).map_err(failure(path))?)
    }

    pub(super) fn layers(path: &Path, rows: usize, shapes: Vec<Vec<usize>>) -> Outcome<Self> {
        let is_layer = |name: &str| name.strip_prefix(LAYER).is_some_and(|number| number.parse::<usize>().is_ok());
        replace::only_tensors(path, "a file of layers", is_layer)?;
        let tensors = shapes.into_iter().enumerate().map(|(layer, shape)| (format!("{LAYER}{layer}"), shape));
        Ok(Self::create(path, rows, tensors).map_err(failure(path))?)
    }

    /// Creates the file and writes its header. `tensors` are names, each with the shape of one row.
    fn create(path: &Path, rows: usize, tensors: impl IntoIterator<Item = (String, Vec<usize>)>) -> io::Result<Self> {
        let file = replace::temporary_beside(path)?;
        let mut listing = Listing::default();
        let add = |(name, row): (String, Vec<usize>)| listing.add(&name, &Dtype::F32, &[vec![rows], row].concat());
        let starts: Vec<u64> = tensors.into_iter().map(add).collect();
        let header = listing.header();
        file.as_file().write_all_at(&header, 0)?;
        Ok(Self { path: path.to_owned(), file, ends: starts.iter().map(|start| header.len() as u64 + start).collect() })
    }

    /// Adds whole rows to the tensor with this number.
    pub(super) fn append(&mut self, tensor: usize, numbers: &[f32]) -> Result<()> {
        for numbers in numbers.chunks(NUMBERS_AT_ONCE) {
            let bytes: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
            self.file.as_file().write_all_at(&bytes, self.ends[tensor]).map_err(failure(&self.path))?;
            self.ends[tensor] += bytes.len() as u64;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.file.persist(&self.path).map(drop).map_err(|refusal| failure(&self.path)(refusal.error))
    }
}

fn failure(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Write { path: path.to_owned(), cause }
}
