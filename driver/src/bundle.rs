//! Artifacts that carry their weights and their tokenizer, so that they need no checkpoint.
//!
//! The weights and tokenizer follow the code as one safetensors file, in which each text file is a tensor of bytes.
//! From format version 2 on, its header has a checksum of them all.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blake3::Hash;
use dsc_abi::executable::Role;
use dsc_checkpoint::{Checkpoint, Dtype, Listing};
use dsc_runtime::{Artifact, Bundled, Weights, partial};
use dsc_text::TextFiles;

use crate::digest::{self, Digest};
use crate::files::CONFIG_FILE;
use crate::quantize::ensure_room;
use crate::{Compiled, Error, Notify, Options, Result};

const CACHE_LINE: usize = 64;

/// The weights and tokenizer files that follow the code in a `.dsc` file.
pub(crate) struct Bundle {
    pub(crate) path: PathBuf,
    pub(crate) tensors: Bundled,
    notify: Notify,
    /// The result of verifying the checksum. It is kept so that a run reads the file at most once, even if there is no
    /// cache to record it in.
    is_intact: OnceLock<bool>,
}

impl Bundle {
    pub(crate) fn new(path: PathBuf, tensors: Bundled, options: &Options) -> Self {
        Self { path, tensors, notify: options.notify.clone(), is_intact: OnceLock::new() }
    }

    /// Maps the tensors, and verifies them unless that has been done since the file last changed.
    pub(crate) fn open(&self) -> Result<Checkpoint> {
        let file = Checkpoint::open_part(&self.path, self.tensors.start)?;
        let predates_checksums = self.tensors.version == 1 && file.checksum().is_none();
        match predates_checksums || *self.is_intact.get_or_init(|| digest::is_intact(&file, &self.notify)) {
            true => Ok(file),
            false => Err(Error::DamagedBundle { bundle: self.path.clone() }),
        }
    }

    /// Whether `path` leads to this very file.
    pub(crate) fn is_at(&self, path: &Path) -> bool {
        self.path.canonicalize().is_ok_and(|own| path.canonicalize().is_ok_and(|other| own == other))
    }

    pub(crate) fn text_files(&self) -> Result<TextFiles> {
        let tensors = self.open()?;
        let files = text_names().filter_map(|name| Some((name, tensors.get(name)?.data.to_vec()))).collect();
        Ok(TextFiles::Held { origin: self.path.clone(), files })
    }
}

/// Where the bytes of a bundled tensor come from. A weight is repacked only as it is written.
enum Contents<'a> {
    Weight(usize),
    Text(&'a [u8]),
}

impl<'a> Contents<'a> {
    fn bytes(&self, weights: &'a Weights) -> Cow<'a, [u8]> {
        match *self {
            Self::Weight(index) => weights.tensor(index),
            Self::Text(bytes) => bytes.into(),
        }
    }
}

/// Writes `compiled` to `path`, with `weights` and `texts`. With `must_match`, `path` is a bundle that
/// may be replaced only by one with the same tensors.
pub(crate) fn save(
    path: &Path,
    compiled: &Compiled,
    weights: &Weights,
    texts: &TextFiles,
    must_match: bool,
) -> Result<()> {
    let texts = match texts {
        TextFiles::Folder(dir) => &read_texts(dir)?,
        TextFiles::Held { files, .. } => files,
    };
    // Many weights may be slices of one tensor, which is written once.
    let mut tensors = BTreeMap::new();
    for (index, weight) in compiled.executable.weights.iter().enumerate().filter(|(_, it)| it.role != Role::Supplied) {
        let shape = weight.tensor_shape(weights.packings().of(weight.format));
        tensors.insert(&*weight.name, (weight.dtypes().remove(0), shape, Contents::Weight(index)));
    }
    tensors.extend(texts.iter().map(|(name, bytes)| (*name, (Dtype::U8, vec![bytes.len()], Contents::Text(bytes)))));
    let mut tensors = Vec::from_iter(tensors);
    // The safetensors format allows no padding, so tensors whose sizes would misalign the rest come last.
    tensors.sort_by_key(|(_, (dtype, shape, _))| {
        let bytes = shape.iter().product::<usize>() * dtype.bytes().expect("dsc writes known types");
        CACHE_LINE >> bytes.trailing_zeros().min(CACHE_LINE.ilog2())
    });

    let mut listing = Listing::default();
    for (name, (dtype, shape, _)) in &tensors {
        listing.add(name, dtype, shape);
    }
    let checksum_while = |write: &mut dyn FnMut(&[u8]) -> io::Result<()>| -> io::Result<Hash> {
        let mut digest = Digest::default();
        for (name, (dtype, shape, contents)) in &tensors {
            let bytes = contents.bytes(weights);
            digest.add(name, dtype, shape, &bytes);
            write(&bytes)?;
        }
        Ok(digest.finish())
    };
    if must_match {
        let held = tensors_in(path).as_ref().and_then(digest::stated);
        if held.is_none() || held != checksum_while(&mut |_| Ok(())).ok() {
            return Err(Error::WouldReplaceBundle { path: path.to_owned() });
        }
    }

    let folder = path.parent().filter(|dir| dir.is_dir()).unwrap_or(Path::new("."));
    // The partial file of a killed attempt may be what fills the disk, so it goes before the room is checked.
    partial::clear_leftovers(folder);
    ensure_room(folder, listing.data_bytes())?;
    let mut checksum = None;
    compiled.artifact().save_bundle(path, |file| {
        let start = file.stream_position()?;
        file.write_all(&digest::header(&listing, None))?;
        checksum = Some(checksum_while(&mut |bytes| file.write_all(bytes))?);
        file.seek(SeekFrom::Start(start))?;
        file.write_all(&digest::header(&listing, checksum))
    })?;
    if let Some((file, checksum)) = tensors_in(path).zip(checksum) {
        digest::remember_written(&file, checksum);
    }
    Ok(())
}

fn read_texts(dir: &Path) -> Result<BTreeMap<&'static str, Vec<u8>>> {
    let mut texts = BTreeMap::new();
    for name in text_names() {
        match fs::read(dir.join(name)) {
            Ok(bytes) => drop(texts.insert(name, bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(dsc_runtime::Error::Unreadable { path: dir.join(name), cause }.into()),
        }
    }
    Ok(texts)
}

/// The tensors of the bundle at `path`, unverified.
fn tensors_in(path: &Path) -> Option<Checkpoint> {
    Checkpoint::open_part(path, Artifact::load_any_version(path).ok()?.1?.start).ok()
}

fn text_names() -> impl Iterator<Item = &'static str> {
    dsc_hub::TEXT_FILES.into_iter().chain([CONFIG_FILE]).chain(dsc_text::FORMAT_FILES.map(|(_, name)| name))
}
