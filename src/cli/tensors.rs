//! The files of `--logits-out` and its like. They can be larger than memory, so rows are written as they come.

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

/// A safetensors file whose tensors are written row by row. It has a temporary name until it is finished.
pub(super) struct TensorFile {
    path: PathBuf,
    file: NamedTempFile,
    /// Where each tensor's next row goes.
    ends: Vec<u64>,
}

impl TensorFile {
    pub(super) fn logits(path: &Path, rows: usize, vocabulary: usize) -> Outcome<Self> {
        let mut file = Self::create(path, "a file of logits", |name| name == LOGITS)?;
        file.list([(LOGITS.to_owned(), Dtype::F32, vec![rows, vocabulary])])?;
        Ok(file)
    }

    pub(super) fn layers(path: &Path, rows: usize, shapes: Vec<Vec<usize>>) -> Outcome<Self> {
        let is_layer = |name: &str| name.strip_prefix(LAYER).is_some_and(|number| number.parse::<usize>().is_ok());
        let mut file = Self::create(path, "a file of layers", is_layer)?;
        let tensor = |(layer, row)| (format!("{LAYER}{layer}"), Dtype::F32, [vec![rows], row].concat());
        file.list(shapes.into_iter().enumerate().map(tensor))?;
        Ok(file)
    }

    /// Makes an empty file, unless `path` holds anything but tensors of this `kind`.
    pub(super) fn create(path: &Path, kind: &'static str, is_of_kind: fn(&str) -> bool) -> Outcome<Self> {
        replace::only_tensors(path, kind, is_of_kind)?;
        let file = replace::temporary_beside(path).map_err(failure(path))?;
        Ok(Self { path: path.to_owned(), file, ends: Vec::new() })
    }

    /// Writes the header for `tensors`, each of which is a name, a type and a shape.
    pub(super) fn list(&mut self, tensors: impl IntoIterator<Item = (String, Dtype, Vec<usize>)>) -> Result<()> {
        let mut listing = Listing::default();
        let starts = Vec::from_iter(tensors.into_iter().map(|(name, dtype, shape)| listing.add(&name, &dtype, &shape)));
        let header = listing.header();
        self.ends = starts.iter().map(|start| header.len() as u64 + start).collect();
        self.file.as_file().write_all_at(&header, 0).map_err(failure(&self.path))
    }

    /// Adds whole rows to the F32 tensor with this number.
    pub(super) fn append(&mut self, tensor: usize, numbers: &[f32]) -> Result<()> {
        numbers.chunks(NUMBERS_AT_ONCE).try_for_each(|numbers| {
            self.append_bytes(tensor, &Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes())))
        })
    }

    pub(super) fn append_bytes(&mut self, tensor: usize, bytes: &[u8]) -> Result<()> {
        self.file.as_file().write_all_at(bytes, self.ends[tensor]).map_err(failure(&self.path))?;
        self.ends[tensor] += bytes.len() as u64;
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.file.persist(&self.path).map(drop).map_err(|refusal| failure(&self.path)(refusal.error))
    }
}

fn failure(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Write { path: path.to_owned(), cause }
}
