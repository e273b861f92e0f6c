//! Writes a file safely: under a temporary name beside its destination, which it is renamed to once it is whole.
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

/// The age up to which an empty partial file is left alone, since a writer takes its lock only just after making the
/// file.
const TIME_TO_LOCK: Duration = Duration::from_secs(60);

/// Replaces the file at `path` with what `write` writes, so that other processes see either all of it or the old file.
///
/// Nothing is flushed to the disk. For a file that has to survive a power cut, `write` ends with [`File::sync_data`].
pub fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = beside(path)?;
    write(file.as_file_mut())?;
    file.persist(path)?;
    Ok(())
}

/// Makes a temporary file that the caller renames to `path` once it is whole. Dropping it removes it. [`replace`] does
/// both steps.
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
        // Unlike `tempfile_in`, this leaves permissions to the umask, and keeps the temporary name out of errors.
        .make_in(dir, |partial| File::create_new(partial))?;
    // Where the file system has no locks, no other process can take one either, so the file is left alone.
    let _ = file.as_file().lock();
    Ok(file)
}

/// Whether `name` is that of a temporary file from [`beside`].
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
