//! Mapped files, and what tells that one has changed.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use memmap2::Mmap;

use crate::lost_file;

/// A file that is mapped read-only.
pub(crate) struct Mapped {
    bytes: Mmap,
    /// The file's state just before it was mapped.
    pub(crate) stamp: Stamp,
}

impl Mapped {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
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

/// What the file system says of one state of a file. Any write moves the time of change, which no tool can set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    /// Seconds and nanoseconds, as is `changed`.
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

    /// Whether the time of change is in whole seconds. It is so in read-only images, which also make their times up.
    pub(crate) fn is_coarse(self) -> bool {
        self.changed[1] == 0
    }

    /// Whether the file system's clock has ticked since the last change, so that another would give another stamp.
    pub(crate) fn is_settled(self) -> bool {
        // FAT counts in steps of two seconds, and Linux otherwise in steps of at most 10 ms.
        let tick = if self.is_coarse() { Duration::from_secs(2) } else { Duration::from_millis(20) };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.abs_diff(Duration::new(self.changed[0].max(0) as u64, self.changed[1] as u32)) > tick
    }
}
