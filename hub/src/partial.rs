//! An unfinished blob, which several connections write at once and a later download can resume.
//!
//! The blob is cut into ranges, each of which fills from its start. A second file, the ledger, holds the number of
//! bytes that each range has, as little-endian `u64`s. Bytes are written before they are counted, so a kill loses
//! nothing that was counted, and the checksum finds what a power cut has lost.
//!
//! Where locks do not work, two processes may share these files. Both write the same bytes to the same places, and
//! neither ever shortens the blob, so this costs only time.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::HubError;
use crate::cache::{UNFINISHED, length};
use crate::checksum::Checksum;
use crate::remote::RemoteFile;
use crate::workers::lock;

// These define the ledger's format. Each range costs a request that counts towards the hub's rate limit, so there
// are just enough for one file to use every connection.
const RANGES: u64 = 16;
const SHORTEST_RANGE: u64 = 1 << 20;
const LONGEST_RANGE: u64 = 256 << 20;
/// The most ranges of a blob. The size comes from the server, so it must not decide how much memory is allocated.
const MOST_RANGES: u64 = 4096;

/// The open files of an unfinished blob.
pub(crate) struct Partial {
    layout: BlobLayout,
    data: File,
    ledger: File,
    /// The bytes that each range has.
    held: Vec<AtomicU64>,
    /// The checksum, and the number of leading ranges that it covers.
    hashed: Option<Mutex<(Checksum, usize)>>,
}

impl Partial {
    /// Opens the unfinished download of `file`, which is to become `blob`, keeping whatever earlier attempts have
    /// stored.
    pub(crate) fn open(blob: &Path, file: &RemoteFile) -> Result<Partial, HubError> {
        let layout = BlobLayout::new(blob, file.size);
        let open = |path: &Path| {
            File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(HubError::disk(path))
        };
        if length(&layout.data).is_some_and(|length| length > file.size) {
            layout.remove();
        }
        let ledger = open(&layout.ledger)?;
        let settle_ledger = || {
            let held = layout.read_ledger();
            let entries: Vec<u8> = held.iter().flat_map(|bytes| bytes.to_le_bytes()).collect();
            ledger.write_all_at(&entries, 0).map(|()| held).map_err(HubError::disk(&layout.ledger))
        };
        if layout.prefix_length().is_some() {
            settle_ledger()?;
            fs::rename(&layout.prefix, &layout.data).map_err(HubError::disk(&layout.prefix))?;
        }
        // The data is opened first, since a process that shares it may publish it at any moment.
        let data = open(&layout.data)?;
        let held = settle_ledger()?;
        Ok(Partial {
            data,
            ledger,
            held: held.into_iter().map(AtomicU64::new).collect(),
            hashed: Checksum::of(file).map(|checksum| Mutex::new((checksum, 0))),
            layout,
        })
    }

    /// The bytes that [`Partial::open`] would find. This changes nothing on the disk.
    pub(crate) fn bytes_left_behind(blob: &Path, size: u64) -> u64 {
        BlobLayout::new(blob, size).read_ledger().iter().sum()
    }

    pub(crate) fn range_count(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn bytes_held(&self) -> u64 {
        self.held.iter().map(|held| held.load(Ordering::Acquire)).sum()
    }

    /// The part of a range that has yet to arrive.
    pub(crate) fn missing(&self, index: usize) -> Range<u64> {
        let range = self.layout.range(index);
        range.start + self.held[index].load(Ordering::Acquire)..range.end
    }

    /// Stores the part of `bytes` that is new, and returns its length. A write must leave no gap in a range, and only
    /// one thread may write to a range at a time.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<u64, HubError> {
        let (end, step) = (offset + bytes.len() as u64, self.layout.range_bytes);
        let mut stored = 0;
        for index in (offset / step) as usize..end.div_ceil(step) as usize {
            let missing = self.missing(index);
            let new = missing.start..missing.end.min(end);
            if new.is_empty() {
                continue;
            }
            let part = &bytes[(new.start - offset) as usize..(new.end - offset) as usize];
            self.data.write_all_at(part, new.start).map_err(HubError::disk(&self.layout.data))?;
            let held = new.end - self.layout.range(index).start;
            let entry = (index * size_of::<u64>()) as u64;
            self.ledger.write_all_at(&held.to_le_bytes(), entry).map_err(HubError::disk(&self.layout.ledger))?;
            self.held[index].store(held, Ordering::Release);
            stored += part.len() as u64;
        }
        Ok(stored)
    }

    /// Hashes the leading ranges that are whole, while they are still in memory, unless another thread is doing so.
    pub(crate) fn hash_ahead(&self) -> Result<(), HubError> {
        let hashed = self.hashed.as_ref().and_then(|hashed| hashed.try_lock().ok());
        hashed.map_or(Ok(()), |mut hashed| self.hash(&mut hashed))
    }

    /// Whether the finished file has the checksum that the hub lists, if it lists one.
    pub(crate) fn is_sound(&self) -> Result<bool, HubError> {
        let Some(hashed) = &self.hashed else { return Ok(true) };
        let mut hashed = lock(hashed);
        self.hash(&mut hashed)?;
        Ok(hashed.0.matches())
    }

    /// Renames the finished file to its blob. Its bytes are flushed to the disk first, so that not even a power cut
    /// leaves a damaged blob.
    pub(crate) fn publish(self) -> Result<(), HubError> {
        let BlobLayout { data, blob, size, .. } = &self.layout;
        let publish = || {
            self.data.sync_all()?;
            if self.is_at(data) { fs::rename(data, blob) } else { Err(io::Error::other("another process removed it")) }
        };
        match publish() {
            // A process that the lock did not keep out may have published it first.
            Err(cause) if self.is_at(data) || length(blob) != Some(*size) => return Err(HubError::disk(data)(cause)),
            _ => self.layout.remove(),
        }
        Ok(())
    }

    /// Deletes the file, even if a process that shared it has published it meanwhile.
    pub(crate) fn discard(&self) {
        if self.is_at(&self.layout.blob) {
            let _ = fs::remove_file(&self.layout.blob);
        }
        self.layout.remove();
    }

    fn is_at(&self, path: &Path) -> bool {
        matches!((self.data.metadata(), path.metadata()), (Ok(ours), Ok(found)) if ours.ino() == found.ino())
    }

    fn hash(&self, (checksum, next): &mut (Checksum, usize)) -> Result<(), HubError> {
        let mut buffer = vec![0; self.layout.size.min(SHORTEST_RANGE) as usize];
        while *next < self.range_count() && self.missing(*next).is_empty() {
            let range = self.layout.range(*next);
            for offset in range.clone().step_by(SHORTEST_RANGE as usize) {
                let chunk = &mut buffer[..(range.end - offset).min(SHORTEST_RANGE) as usize];
                self.data.read_exact_at(chunk, offset).map_err(HubError::disk(&self.layout.data))?;
                checksum.update(chunk);
            }
            *next += 1;
        }
        Ok(())
    }
}

/// Where the files of an unfinished blob are, and where its ranges lie.
struct BlobLayout {
    blob: PathBuf,
    data: PathBuf,
    ledger: PathBuf,
    /// The unfinished file that a downloader with one connection, such as `huggingface_hub`, leaves. Such a program
    /// resumes from the file's length, so a file with holes must not have this name.
    prefix: PathBuf,
    size: u64,
    range_bytes: u64,
}

impl BlobLayout {
    fn new(blob: &Path, size: u64) -> BlobLayout {
        BlobLayout {
            blob: blob.to_owned(),
            data: blob.with_extension(format!("data{UNFINISHED}")),
            ledger: blob.with_extension(format!("ledger{UNFINISHED}")),
            prefix: blob.with_extension("incomplete"),
            size,
            range_bytes: size.div_ceil(RANGES).clamp(SHORTEST_RANGE, LONGEST_RANGE).max(size.div_ceil(MOST_RANGES)),
        }
    }

    fn range(&self, index: usize) -> Range<u64> {
        let start = index as u64 * self.range_bytes;
        start..self.size.min(start.saturating_add(self.range_bytes))
    }

    /// The length of the prefix file, if it is the one to resume from.
    fn prefix_length(&self) -> Option<u64> {
        length(&self.prefix).filter(|&length| length <= self.size && !self.data.exists())
    }

    /// The bytes that each range has. No entry counts beyond the end of the data, which a user may have deleted.
    fn read_ledger(&self) -> Vec<u64> {
        let prefix = self.prefix_length();
        let end = prefix.or_else(|| length(&self.data)).unwrap_or(0);
        let ledger = fs::read(&self.ledger).unwrap_or_default();
        let entries = ledger.as_chunks().0;
        let held = |index: usize| {
            let range = self.range(index);
            let counted = prefix.or_else(|| entries.get(index).copied().map(u64::from_le_bytes));
            counted.unwrap_or(0).min(range.end.min(end).saturating_sub(range.start))
        };
        (0..self.size.div_ceil(self.range_bytes) as usize).map(held).collect()
    }

    /// Deletes the unfinished files. One that cannot be removed does no harm, since whatever is resumed from it is
    /// verified.
    fn remove(&self) {
        for path in [&self.ledger, &self.data] {
            let _ = fs::remove_file(path);
        }
    }
}
