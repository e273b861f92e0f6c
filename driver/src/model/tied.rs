//! Decides whether a tied head that a checkpoint stores a second time really is a copy of the embedding.
//!
//! Only reading both in whole can show that, and they may take gigabytes. So a large pair that was found equal leaves
//! an empty file in the cache, and later starts look for that. A pair that differs needs no such file, because the
//! comparison stops at the first difference.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use dsc_checkpoint::Tensor;

use crate::cache;

/// The size from which the result of a comparison is cached. Smaller tensors are compared within a few milliseconds.
const REMEMBERED_BYTES: usize = 8 << 20;

pub(super) fn are_equal(embedding: Tensor, head: Tensor) -> bool {
    if embedding.dtype != head.dtype || embedding.shape != head.shape {
        return false;
    }
    let record = (head.data.len() >= REMEMBERED_BYTES).then(|| record_path([embedding, head])).flatten();
    if record.as_ref().is_some_and(|record| record.exists()) {
        return true;
    }
    let are_equal = embedding.data == head.data;
    if let Some(record) = record.filter(|_| are_equal) {
        // A cache that cannot be written costs only time.
        let _ = record.parent().map(fs::create_dir_all);
        let _ = fs::write(record, []);
    }
    are_equal
}

/// The path of the file that records two tensors as equal. Its name depends on each file's inode and time of change.
/// Unlike the time of modification, no tool can set those.
fn record_path(tensors: [Tensor; 2]) -> Option<PathBuf> {
    let mut key = blake3::Hasher::new();
    for tensor in tensors {
        let file = tensor.file.metadata().ok()?;
        let identity = (tensor.name, file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        key.update(format!("{identity:?}").as_bytes());
    }
    Some(cache::root().ok()?.join("weights").join(format!("{}.tied", &key.finalize().to_hex()[..32])))
}
