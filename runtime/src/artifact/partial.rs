//! Files that are being written, under a temporary name beside their destination.
//!
//! A writer holds a lock on its file, which the system releases however the process ends. A partial file that is not
//! locked is therefore a leftover, and the next writer in that folder removes it.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

const PREFIX: &str = ".dsc-";
const RANDOM_LETTERS: usize = 6;
const SUFFIX: &str = ".partial";

/// A file is locked just after it is made, so an empty one is given this long.
const TIME_TO_LOCK: Duration = Duration::from_secs(60);

/// Makes a file to rename to `path` once it is whole. Dropping it removes it.
pub fn beside(path: &Path) -> io::Result<NamedTempFile> {
    // A rename would take the place of a device or a pipe.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    clear_leftovers(dir);
    let file = tempfile::Builder::new()
        .prefix(PREFIX)
        .rand_bytes(RANDOM_LETTERS)
        .suffix(SUFFIX)
        // Unlike the crate's own way, this leaves permissions to the umask, and the temporary name out of errors.
        .make_in(dir, |partial| File::create_new(partial))?;
    // Where the file system has no locks, no other process can take one either, so the file is left alone.
    let _ = file.as_file().lock();
    Ok(file)
}

/// Whether [`beside`] gives names like this.
pub fn is_partial(name: &str) -> bool {
    let letters = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX));
    letters.is_some_and(|it| it.len() == RANDOM_LETTERS && it.bytes().all(|letter| letter.is_ascii_alphanumeric()))
}

/// Removes the partial files in `dir` whose writers have died. One that cannot be removed only takes up room.
pub fn clear_leftovers(dir: &Path) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_str().is_some_and(is_partial)) {
        let Ok(found) = entry.metadata() else { continue };
        let is_old = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > TIME_TO_LOCK));
        // NFS locks only a file that is open for writing.
        let is_unlocked = || File::options().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok());
        if found.is_file() && (found.len() > 0 || is_old) && is_unlocked() {
            let _ = fs::remove_file(entry.path());
        }
    }
}
