//! Safetensors and GGUF checkpoints, mapped read-only.
//!
//! Opening a checkpoint reads its index and its files' headers; the weights are paged in when they are first used.
//! A checkpoint is untrusted, so all of it is checked on opening: every [`Tensor`] lies inside its file, shares no
//! byte with another, and has the size that its shape and type call for.
//!
//! ```no_run
//! let checkpoint = dsc_checkpoint::Checkpoint::open("SmolLM2-135M-Instruct".as_ref())?;
//! let norm = checkpoint.require("model.norm.weight")?;
//! println!("{} bytes of {}", norm.data.len(), norm.dtype);
//! # Ok::<(), dsc_checkpoint::CheckpointError>(())
//! ```

mod convention;
mod direct;
mod error;
mod folder;
mod foreign;
pub mod gguf;
mod header;
mod index;
mod lost_file;
mod mapped;
mod write;

use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use dsc_abi::Dtype;
use memmap2::Advice;

pub use crate::convention::{INDEX_FILE, SINGLE_FILE};
pub use crate::direct::{DIRECT_ALIGNMENT, DirectReader, Extent};
pub use crate::error::CheckpointError;
use crate::folder::Layout;
pub use crate::foreign::{MARKER_FILES, refuse_marker_files};
use crate::header::Entry;
pub use crate::index::shard_names;
pub use crate::lost_file::before_exit_on_lost_file;
use crate::mapped::Mapped;
use crate::write::CHECKSUM_KEY;
pub use crate::write::Listing;

/// The tensors of one model, in one file or in shards.
pub struct Checkpoint {
    dir: PathBuf,
    /// The file that says which tensors exist: the index, or the only shard.
    listing: PathBuf,
    shards: Vec<Shard>,
    /// Each tensor with its position in `shards`, sorted by name.
    entries: Vec<(Entry, usize)>,
    /// The tensors that a shard holds although the index does not put them there.
    unlisted: Vec<String>,
    /// A file whose metadata says that MLX saved it. MLX keeps some models' tensors as they are, and renames others.
    saved_by_mlx: Option<PathBuf>,
    checksum: Option<String>,
    is_gguf: bool,
}

/// One tensor, borrowed from its [`Checkpoint`].
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    /// The name in the checkpoint, such as `model.norm.weight`.
    pub name: &'a str,
    /// The type of the elements.
    pub dtype: &'a Dtype,
    /// The dimensions, outermost first.
    pub shape: &'a [usize],
    /// The elements, little-endian and row-major. The format promises no alignment.
    pub data: &'a [u8],
    /// The file that holds the tensor.
    pub file: &'a Path,
}

/// The index of a tensor in one [`Checkpoint`]. It means nothing to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(usize);

struct Shard {
    path: PathBuf,
    bytes: Mapped,
}

impl Checkpoint {
    /// Opens `model.safetensors` in `dir` or, failing that, the shards that `model.safetensors.index.json` names.
    /// `dir` may also be a GGUF file, or any part of a split one.
    ///
    /// A checkpoint that another tool has quantised or adapted is refused. The files must not be rewritten in place
    /// while the checkpoint is open.
    pub fn open(dir: &Path) -> Result<Checkpoint, CheckpointError> {
        if gguf::is_gguf(dir) {
            return Self::open_gguf(dir);
        }
        refuse_marker_files(dir)?;
        let layout = Layout::of(dir).ok_or_else(|| folder::explain_absence(dir))?;
        let mut checkpoint = Checkpoint::empty(dir, dir.join(layout.file_name()));
        match layout {
            Layout::Single => {
                checkpoint.add_shard(checkpoint.listing.clone(), 0, None)?;
                foreign::refuse_names(&checkpoint.listing, checkpoint.tensors().map(|tensor| tensor.name))?;
            }
            Layout::Sharded => {
                let shards = index::read(&checkpoint.listing)?;
                // The names in the index give a foreign checkpoint away even before its shards have been fetched.
                foreign::refuse_names(&checkpoint.listing, shards.values().flatten().map(String::as_str))?;
                for (shard, names) in shards {
                    checkpoint.add_shard(dir.join(shard), 0, Some(&names))?;
                }
            }
        }
        checkpoint.entries.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        Ok(checkpoint)
    }

    fn open_gguf(file: &Path) -> Result<Checkpoint, CheckpointError> {
        let (header, files) = gguf::map(file, gguf::Reading::WithoutVocabulary)?;
        let mut checkpoint = Checkpoint { is_gguf: true, ..Checkpoint::empty(&header.file, header.file.clone()) };
        for (shard, entries) in header.parts.into_iter().enumerate() {
            checkpoint.entries.extend(entries.into_iter().map(|entry| (entry, shard)));
        }
        checkpoint.entries.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        checkpoint.shards.extend(files.into_iter().map(|(path, bytes)| Shard { path, bytes }));
        Ok(checkpoint)
    }

    /// Whether it was opened from GGUF files, whose tensors have names of their own.
    pub fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    /// Opens the safetensors file that makes up `file` from the byte `start` on.
    pub fn open_part(file: &Path, start: u64) -> Result<Checkpoint, CheckpointError> {
        let mut checkpoint = Checkpoint::empty(file, file.to_owned());
        checkpoint.add_shard(file.to_owned(), start.try_into().unwrap_or(usize::MAX), None)?;
        Ok(checkpoint)
    }

    /// Adds the tensors of `other`, whose names must be new.
    pub fn extend(&mut self, other: Checkpoint) {
        self.entries.extend(other.entries.into_iter().map(|(entry, shard)| (entry, self.shards.len() + shard)));
        self.shards.extend(other.shards);
        self.entries.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
    }

    /// Feeds `sink` a description of the files as they were when opened, without reading them whole. Other files give
    /// another description, and so do these once they are written to, copied or moved.
    pub fn describe_state(&self, sink: &mut dyn FnMut(&[u8])) {
        const SAMPLE_BYTES: usize = 256;
        for Shard { path, bytes } in &self.shards {
            // The path stands in for the device's number, which may change with each mount.
            sink(path.canonicalize().as_ref().unwrap_or(path).as_os_str().as_bytes());
            sink(format!("\0{:?}", bytes.stamp).as_bytes());
        }
        // Two read-only disk images that are mounted at one place in turn may agree in path and stamp, so a sample of
        // each tensor is added for those.
        for entry in self.entries.iter().filter(|(_, shard)| self.shards[*shard].bytes.stamp.is_coarse()) {
            let data = self.view(entry).data;
            sink(data[data.len() / 2..].chunks(SAMPLE_BYTES).next().unwrap_or_default());
        }
    }

    /// Whether the files are old enough that any write from now on will show in [`Self::describe_state`].
    pub fn is_settled(&self) -> bool {
        self.shards.iter().all(|shard| shard.bytes.stamp.is_settled())
    }

    /// Fails if a mapped file has been written to. Removing a file, or renaming another over it, does no harm, since
    /// the mapping keeps the old bytes.
    pub fn ensure_unchanged(&self) -> Result<(), CheckpointError> {
        let has_changed = |shard: &&Shard| shard.path.metadata().is_ok_and(|now| shard.bytes.stamp.is_rewritten(&now));
        let changed = self.shards.iter().find(has_changed);
        changed.map_or(Ok(()), |shard| Err(CheckpointError::Changed { file: shard.path.clone() }))
    }

    /// The checksum that the header states, if it was made by [`Listing::header_with_checksum`].
    pub fn checksum(&self) -> Option<&str> {
        self.checksum.as_deref()
    }

    /// Whether `dir` has an index or a `model.safetensors`, whether or not that is valid.
    pub fn is_present(dir: &Path) -> bool {
        Layout::of(dir).is_some()
    }

    /// Refuses a safetensors file in `dir` that the checkpoint there would not read. Other faults are left to
    /// [`Self::open`].
    pub fn ensure_shard(dir: &Path, file: &Path) -> Result<(), CheckpointError> {
        let Some(layout) = Layout::of(dir) else { return Ok(()) };
        let shards = match layout {
            Layout::Single => Some(vec![SINGLE_FILE.to_owned()]),
            Layout::Sharded => shard_names(&dir.join(INDEX_FILE)).ok(),
        };
        match shards.is_none_or(|shards| shards.iter().any(|shard| file.ends_with(shard))) {
            true => Ok(()),
            false => Err(CheckpointError::StrayFile { file: file.to_owned(), listing: layout.file_name() }),
        }
    }

    /// The folder that was opened, or the first file of a GGUF model.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The tensor called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<Tensor<'_>> {
        self.find(name).map(|id| self.tensor(id))
    }

    /// Looks a name up, for a caller that will come back to the tensor.
    pub fn find(&self, name: &str) -> Option<TensorId> {
        self.entries.binary_search_by(|(entry, _)| entry.name.as_str().cmp(name)).ok().map(TensorId)
    }

    /// The tensor that [`Self::find`] found.
    pub fn tensor(&self, id: TensorId) -> Tensor<'_> {
        self.view(&self.entries[id.0])
    }

    /// Tells the system that a tensor is read in small scattered pieces, so that it reads no pages ahead of them.
    pub fn advise_random_access(&self, id: TensorId) {
        let (Entry { span, .. }, shard) = &self.entries[id.0];
        // This is only a hint, so a failure changes nothing but speed.
        let _ = self.shards[*shard].bytes.advise_range(Advice::Random, span.start, span.len());
    }

    /// Asks the system to start reading a tensor, or a `part` of its bytes, into the page cache, and returns at once.
    pub fn read_ahead(&self, id: TensorId, part: Option<Range<usize>>) {
        /// The size of one read-ahead request. Linux cuts a request down to the device's read-ahead window, which may
        /// be as small as this.
        const REQUEST_BYTES: usize = 128 << 10;
        let (Entry { span, .. }, shard) = &self.entries[id.0];
        let span = part.map_or(span.clone(), |part| span.start + part.start..span.start + part.end);
        for start in span.clone().step_by(REQUEST_BYTES) {
            // This is only a hint, so a failure changes nothing but speed.
            let _ =
                self.shards[*shard].bytes.advise_range(Advice::WillNeed, start, REQUEST_BYTES.min(span.end - start));
        }
    }

    /// The tensor called `name`, which must exist.
    pub fn require(&self, name: &str) -> Result<Tensor<'_>, CheckpointError> {
        self.get(name).ok_or_else(|| match self.saved_by_mlx.clone() {
            Some(file) => {
                let sign = format!("was saved by MLX and `{name}` is missing");
                CheckpointError::ForeignScheme { file, sign, scheme: "MLX".to_owned() }
            }
            None => CheckpointError::MissingTensor { file: self.listing.clone(), name: name.to_owned() },
        })
    }

    /// Every tensor, in name order.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.entries.iter().map(|entry| self.view(entry))
    }

    /// The names of the tensors that lie in a shard but cannot be read, because the index leaves them out.
    pub fn unlisted(&self) -> impl Iterator<Item = &str> {
        self.unlisted.iter().map(String::as_str).filter(|name| self.find(name).is_none())
    }

    fn empty(dir: &Path, listing: PathBuf) -> Checkpoint {
        let (shards, entries, unlisted, saved_by_mlx, checksum) = Default::default();
        Checkpoint { dir: dir.to_owned(), listing, shards, entries, unlisted, saved_by_mlx, checksum, is_gguf: false }
    }

    /// Maps a file and takes the tensors that the index `listed` for it (sorted), or all of them without an index.
    fn add_shard(&mut self, path: PathBuf, start: usize, listed: Option<&[String]>) -> Result<(), CheckpointError> {
        let bytes = mapped::map(&path)?;
        let (mut entries, metadata) = header::parse(&path, bytes.get(start..).unwrap_or_default())?;
        foreign::refuse_metadata(&path, &metadata)?;
        if metadata["format"] == "mlx" {
            self.saved_by_mlx = Some(path.clone());
        }
        self.checksum = metadata[CHECKSUM_KEY].as_str().map(str::to_owned);
        entries.iter_mut().for_each(|entry| entry.span = start + entry.span.start..start + entry.span.end);
        if let Some(listed) = listed {
            let is_held = |name: &String| entries.binary_search_by(|entry| entry.name.cmp(name)).is_ok();
            if let Some(name) = listed.iter().find(|name| !is_held(name)) {
                return Err(CheckpointError::NotInShard { file: path, name: name.clone() });
            }
            let unlisted = entries.extract_if(.., |entry| listed.binary_search(&entry.name).is_err());
            self.unlisted.extend(unlisted.map(|entry| entry.name));
        }
        let shard = self.shards.len();
        self.entries.extend(entries.into_iter().map(|entry| (entry, shard)));
        self.shards.push(Shard { path, bytes });
        Ok(())
    }

    fn view<'a>(&'a self, (entry, shard): &'a (Entry, usize)) -> Tensor<'a> {
        let Shard { path, bytes } = &self.shards[*shard];
        let Entry { name, dtype, shape, span } = entry;
        Tensor { name, dtype, shape, data: &bytes[span.clone()], file: path }
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tensors in {}", self.entries.len(), self.dir.display())
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {:?} in {}", self.name, self.dtype, self.shape, self.file.display())
    }
}
