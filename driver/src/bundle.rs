//! Artifacts that carry their weights and their tokenizer, so that they need no checkpoint.
//!
//! The weights and tokenizer follow the code as one safetensors file, in which each text file is a tensor of bytes.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::{env, fs};

use dsc_abi::executable::Role;
use dsc_checkpoint::{Checkpoint, Dtype, Listing};
use dsc_runtime::{Bundled, Weights};
use tempfile::TempDir;

use crate::files::CONFIG_FILE;
use crate::quantize::ensure_room;
use crate::{Compiled, Error, Result};

const CACHE_LINE: usize = 64;

/// The tensors at the end of an artifact.
pub(crate) struct Bundle {
    pub(crate) path: PathBuf,
    pub(crate) tensors: Bundled,
}

/// A folder with a model's text files.
pub(crate) enum Folder {
    Lasting(PathBuf),
    Temporary(TempDir),
}

impl Deref for Folder {
    type Target = Path;

    fn deref(&self) -> &Path {
        match self {
            Self::Lasting(dir) => dir,
            Self::Temporary(dir) => dir.path(),
        }
    }
}

impl Bundle {
    pub(crate) fn open(&self) -> Result<Checkpoint> {
        Ok(Checkpoint::open_part(&self.path, self.tensors.start)?)
    }

    pub(crate) fn unpack_text(&self) -> Result<Folder> {
        let (tensors, failed) = (self.open()?, |cause| Error::Write { path: env::temp_dir(), cause });
        let dir = tempfile::tempdir().map_err(failed)?;
        for file in text_files().filter_map(|name| tensors.get(name)) {
            fs::write(dir.path().join(file.name), file.data).map_err(failed)?;
        }
        Ok(Folder::Temporary(dir))
    }
}

/// Where the bytes of a bundled tensor come from. A weight is repacked only as it is written.
enum Contents<'a> {
    Weight(usize),
    Text(&'a [u8]),
}

/// Writes `compiled` to `path`, with `weights` and the text files in `dir`.
pub(crate) fn save(path: &Path, compiled: &Compiled, weights: &Weights, dir: &Path) -> Result<()> {
    let mut texts = Vec::new();
    for name in text_files() {
        match fs::read(dir.join(name)) {
            Ok(bytes) => texts.push((name, bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(dsc_runtime::Error::Unreadable { path: dir.join(name), cause }.into()),
        }
    }
    // Many weights may be slices of one tensor, which is written once.
    let mut tensors = BTreeMap::new();
    for (index, weight) in compiled.executable.weights.iter().enumerate().filter(|(_, it)| it.role != Role::Supplied) {
        let shape = weight.tensor_shape(weights.packings().of(weight.format));
        tensors.insert(&*weight.name, (weight.dtypes().remove(0), shape, Contents::Weight(index)));
    }
    tensors.extend(texts.iter().map(|(name, bytes)| (*name, (Dtype::U8, vec![bytes.len()], Contents::Text(bytes)))));
    let mut tensors = Vec::from_iter(tensors);
    // The format allows no gaps, so tensors that would misalign the rest come last.
    tensors.sort_by_key(|(_, (dtype, shape, _))| {
        let bytes = shape.iter().product::<usize>() * dtype.bytes().expect("dsc writes known types");
        CACHE_LINE >> bytes.trailing_zeros().min(CACHE_LINE.ilog2())
    });

    let mut listing = Listing::default();
    for (name, (dtype, shape, _)) in &tensors {
        listing.add(name, dtype, shape);
    }
    ensure_room(path.parent().filter(|dir| dir.is_dir()).unwrap_or(Path::new(".")), listing.data_bytes())?;
    Ok(compiled.artifact().save_bundle(path, |file| {
        file.write_all(&listing.header())?;
        tensors.iter().try_for_each(|(_, (_, _, contents))| match *contents {
            Contents::Weight(index) => file.write_all(&weights.tensor(index)),
            Contents::Text(bytes) => file.write_all(bytes),
        })
    })?)
}

fn text_files() -> impl Iterator<Item = &'static str> {
    dsc_hub::TEXT_FILES.into_iter().chain([CONFIG_FILE])
}
