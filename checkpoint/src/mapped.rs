//! Read-only mappings of files, and the stamps that show whether a file has changed since.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use memmap2::Mmap;

use crate::{CheckpointError, lost_file};

/// Maps a file without reading it. It refuses the empty files and Git LFS pointers that a failed download or clone
/// leaves.
pub(crate) fn map(path: &Path) -> Result<Mapped, CheckpointError> {
    let file = || path.to_owned();
    let failed = |cause: io::Error| match (cause.kind(), path.read_link()) {
        (io::ErrorKind::NotFound, Ok(target)) => CheckpointError::BrokenLink { file: file(), target },
        (io::ErrorKind::NotFound, Err(_)) => CheckpointError::MissingFile { file: file() },
        _ => CheckpointError::Unreadable { path: file(), cause },
    };

    // This is checked before opening, which would block on a named pipe.
    let metadata = path.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(failed(io::Error::other("it is not a regular file")));
    }
    if metadata.len() == 0 {
        return Err(CheckpointError::Empty { file: file() });
    }
    let bytes = Mapped::open(path).map_err(failed)?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(CheckpointError::LfsPointer { file: file() });
    }
    Ok(bytes)
}

/// A file that is mapped read-only.
pub(crate) struct Mapped {
    bytes: Mmap,
    /// The file's state just before it was mapped.
    pub(crate) stamp: Stamp,
}

impl Mapped {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let stamp = Stamp::of(&file.metadata()?);
        // SAFETY: the mapping is read-only, and sound while no process rewrites the file in place. That cannot be
        // enforced, so `Checkpoint::open` asks it of the user; the hub's cache only ever replaces files by renaming.
        let bytes = unsafe { Mmap::map(&file) }?;
        lost_file::watch(&bytes, path);
        Ok(Self { bytes, stamp })
    }
}

impl Deref for Mapped {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.bytes
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        lost_file::forget(&self.bytes);
    }
}

/// The metadata that identifies one state of a file. Any write moves the time of change, which no tool can set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    /// The time of modification, in seconds and nanoseconds. `changed` has the same form.
    modified: [i64; 2],
    changed: [i64; 2],
}

impl Stamp {
    pub(crate) fn of(file: &Metadata) -> Self {
        let (modified, changed) = ([file.mtime(), file.mtime_nsec()], [file.ctime(), file.ctime_nsec()]);
        Self { inode: file.ino(), size: file.size(), modified, changed }
    }

    /// Whether `now` describes the same file, with other contents.
    pub(crate) fn is_rewritten(self, now: &Metadata) -> bool {
        let now = Self::of(now);
        now.inode == self.inode && (now.size, now.modified) != (self.size, self.modified)
    }

    /// Whether `now` describes the same file, with the same contents.
    pub(crate) fn is_unchanged(self, now: &Metadata) -> bool {
        now.ino() == self.inode && !self.is_rewritten(now)
    }

    /// Whether the time of change is in whole seconds, as it is in read-only disk images, whose times are arbitrary.
    pub(crate) fn is_coarse(self) -> bool {
        self.changed[1] == 0
    }

    /// Whether the file system's clock has ticked since the last change, so that a further write would give a new
    /// stamp.
    pub(crate) fn is_settled(self) -> bool {
        // FAT counts in steps of two seconds, and Linux otherwise in steps of at most 10 ms.
        let tick = if self.is_coarse() { Duration::from_secs(2) } else { Duration::from_millis(20) };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.abs_diff(Duration::new(self.changed[0].max(0) as u64, self.changed[1] as u32)) > tick
    }
}
