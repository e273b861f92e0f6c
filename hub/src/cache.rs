//! One repository's part of the hub's standard cache.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock      held while that blob is written and linked
//! models--OWNER--NAME/
//!     blobs/ETAG                            whole contents
//!     blobs/*.dsc.incomplete                a file that dsc has not finished writing
//!     blobs/ETAG.changed-N                  a blob that no longer matched its checksum, and was fetched again
//!     refs/REVISION                         the commit that a branch or tag stood for
//!     snapshots/COMMIT/FILE                 a relative link to a blob, or the file itself where there are no links
//!     .no_exist/COMMIT/FILE                 empty: the commit has no such file
//! ```

use std::ffi::CString;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::checksum::verify_weights;
use crate::names::{Commit, Etag, is_inner_path};
use crate::{HubError, RepoId, progress};

/// The suffix of each file that dsc has not finished writing. `huggingface_hub` also treats files that end in
/// `.incomplete` as leftovers.
pub(crate) const UNFINISHED: &str = ".dsc.incomplete";

/// The time without a write after which an unfinished file is taken to be abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The folders of one repository in the cache.
pub(crate) struct Cache {
    dir: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, repo: &RepoId) -> Cache {
        Cache { dir: root.join(repo.folder_name()), locks: root.join(".locks").join(repo.folder_name()) }
    }

    pub(crate) fn read_ref(&self, revision: &str) -> Option<Commit> {
        Commit::parse(fs::read_to_string(self.dir.join("refs").join(revision)).ok()?.trim())
    }

    /// Records the commit of a branch or tag. The file is replaced in one step, as other processes read it without a
    /// lock.
    pub(crate) fn write_ref(&self, revision: &str, commit: &Commit) -> Result<(), HubError> {
        let path = self.dir.join("refs").join(revision);
        self.write_whole(&path, |file| file.write_all(commit.as_str().as_bytes())).map_err(HubError::disk(&path))
    }

    /// The commit and the file that a GGUF `choice`, such as `Q4_K_M`, was resolved to while its branch was at
    /// `branch`.
    pub(crate) fn read_choice(&self, branch: &Commit, choice: &str) -> Option<(Commit, String)> {
        let record = fs::read_to_string(self.choice_record(branch, choice)).ok()?;
        let (commit, file) = record.split_once('/').filter(|(_, file)| is_inner_path(file))?;
        Some((Commit::parse(commit)?, file.to_owned()))
    }

    /// Records what a GGUF `choice` was resolved to. The record only saves a request, so a failure to write it is
    /// ignored.
    pub(crate) fn write_choice(&self, branch: &Commit, choice: &str, commit: &Commit, file: &str) {
        let _ = self
            .write_whole(&self.choice_record(branch, choice), |record| write!(record, "{}/{file}", commit.as_str()));
    }

    fn choice_record(&self, branch: &Commit, choice: &str) -> PathBuf {
        let name = utf8_percent_encode(&choice.to_lowercase(), NON_ALPHANUMERIC).to_string();
        self.dir.join(".gguf_choices").join(branch.as_str()).join(name)
    }

    pub(crate) fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.dir.join("snapshots").join(commit.as_str())
    }

    /// Whether the snapshot has `file`. A link whose blob was deleted does not count.
    pub(crate) fn has(&self, commit: &Commit, file: &str) -> bool {
        self.snapshot(commit).join(file).is_file()
    }

    /// Verifies a snapshot's weights if they were written to after their link was made. Every client of the hub
    /// verifies a blob before it links it, so a blob that is older than its link needs no check.
    ///
    /// Weights that fail are removed from the snapshot if the caller `can_fetch` them again, and are otherwise refused.
    pub(crate) fn verify_if_newer(
        &self,
        commit: &Commit,
        file: &str,
        can_fetch: impl FnOnce() -> bool,
    ) -> Result<(), HubError> {
        let path = self.snapshot(commit).join(file);
        let [linked, written] =
            [path.symlink_metadata(), path.metadata()].map(|it| it.and_then(|it| it.modified()).ok());
        let etag = path.read_link().ok().and_then(|target| Etag::parse(target.file_name()?.to_str()?));
        let Some(etag) = etag.filter(|_| written > linked) else { return Ok(()) };
        // Without the lock, this could set aside what another process has just fetched. A read-only cache cannot be
        // locked, so a failure is ignored.
        let _lock = self.lock(&etag, || progress::note(&format!("waiting for another process that has {file}")));
        if !self.has(commit, file) {
            return Ok(());
        }
        match verify_weights(&path, &etag) {
            Err(HubError::Damaged { blob }) if can_fetch() => {
                set_aside(blob)?;
                fs::remove_file(&path).map_err(HubError::disk(&path))
            }
            verdict => verdict.map(|()| touch_link(&path)),
        }
    }

    pub(crate) fn is_known_absent(&self, commit: &Commit, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    /// Records that the commit has no such `file`. The marker only saves a request, so a failure to write it is
    /// ignored.
    pub(crate) fn mark_absent(&self, commit: &Commit, file: &str) {
        let marker = self.absence_marker(commit, file);
        let _ = create_parent(&marker).and_then(|()| File::create(&marker));
    }

    pub(crate) fn blob(&self, etag: &Etag) -> PathBuf {
        self.dir.join("blobs").join(etag.as_str())
    }

    /// Takes a blob's lock, calling `on_wait` first if another process has it. The lock is released when the returned
    /// file is closed or the process dies.
    ///
    /// The lock only spares a second download, so on a file system that has no locks this goes on without one.
    pub(crate) fn lock(&self, etag: &Etag, on_wait: impl FnOnce()) -> Result<File, HubError> {
        let path = self.locks.join(etag.as_str()).with_extension("lock");
        create_parent(&path).map_err(HubError::disk(&path))?;
        // Another user's lock may be read-only, which is enough to take it.
        let file = File::options().append(true).create(true).open(&path);
        let file = file.or_else(|error| File::open(&path).map_err(|_| error)).map_err(HubError::disk(&path))?;
        // This is the mode that `huggingface_hub` gives its locks for a shared cache. Only the owner can set it.
        let _ = file.set_permissions(Permissions::from_mode(0o664));
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            on_wait();
            while file.lock().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
        }
        Ok(file)
    }

    /// Adds a whole blob to a snapshot. `is_new` says that it has just been downloaded, so no other snapshot uses it.
    pub(crate) fn link(&self, commit: &Commit, file: &str, etag: &Etag, is_new: bool) -> Result<(), HubError> {
        if self.has(commit, file) {
            return Ok(());
        }
        let path = self.snapshot(commit).join(file);
        let target = format!("{}blobs/{}", "../".repeat(2 + file.matches('/').count()), etag.as_str());
        let link = || {
            create_parent(&path)?;
            if path.is_symlink() {
                fs::remove_file(&path)?;
            }
            symlink(target, &path).or_else(|error| self.place_without_link(error, &self.blob(etag), &path, is_new))
        };
        // A process that the lock did not keep out may have got there first.
        link().or_else(|error| if self.has(commit, file) { Ok(()) } else { Err(HubError::disk(&path)(error)) })
    }

    /// Deletes the unfinished files that no download will resume: those of a blob that is whole, and old ones of a blob
    /// that is not `wanted`. A cache that cannot be tidied still works, so failures are ignored.
    pub(crate) fn clear_leftovers(&self, wanted: &[&Etag]) {
        let blobs = self.dir.join("blobs");
        for entry in fs::read_dir(&blobs).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(UNFINISHED)) else { continue };
            let etag = stem.split('.').next().unwrap_or_default();
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            let is_useless = blobs.join(etag).is_file() || age.is_some_and(|age| age > ABANDONED_AFTER);
            if is_useless && !wanted.iter().any(|it| it.as_str() == etag) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Creates the blobs' folder, and fails unless its disk has room for `needed` more bytes.
    pub(crate) fn make_room(&self, needed: u64) -> Result<(), HubError> {
        let dir = self.dir.join("blobs");
        fs::create_dir_all(&dir).map_err(HubError::disk(&dir))?;
        match free_bytes(&dir) {
            Some(free) if free < needed => Err(HubError::NoSpace { dir, needed, free }),
            _ => Ok(()),
        }
    }

    /// Puts `blob` at `path` after making a link has failed with `error`. On file systems without links, such as exFAT
    /// and CIFS, a new blob is moved, so that the model takes its room only once.
    fn place_without_link(&self, error: io::Error, blob: &Path, path: &Path, is_new: bool) -> io::Result<()> {
        if !error.raw_os_error().is_some_and(|code| [libc::EPERM, libc::EOPNOTSUPP, libc::ENOSYS].contains(&code)) {
            Err(error)
        } else if is_new {
            fs::rename(blob, path)
        } else {
            self.write_whole(path, |file| io::copy(&mut File::open(blob)?, file).and_then(|_| file.sync_all()))
        }
    }

    /// Writes a file that appears at `path` only once it is whole. The temporary file lies among the blobs, since
    /// anything in a snapshot would be taken for a part of the model.
    fn write_whole(&self, path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        create_parent(path)?;
        fs::create_dir_all(self.dir.join("blobs"))?;
        // Temporary files are private by default, and a cache may be shared.
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .suffix(UNFINISHED)
            .tempfile_in(self.dir.join("blobs"))?;
        write(file.as_file_mut())?;
        file.persist(path)?;
        Ok(())
    }

    fn absence_marker(&self, commit: &Commit, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit.as_str()).join(file)
    }
}

/// Renames a damaged blob so that it can be fetched again. It is not deleted, since someone may have changed it on
/// purpose.
pub(crate) fn set_aside(blob: PathBuf) -> Result<(), HubError> {
    let mut names = (1..).map(|number| blob.with_added_extension(format!("changed-{number}")));
    let aside = names.find(|name| name.symlink_metadata().is_err()).expect("there is no end of numbers");
    if fs::rename(&blob, &aside).is_err() {
        return Err(HubError::Damaged { blob });
    }
    let (blob, aside) = (blob.display(), aside.display());
    progress::note(&format!(
        "warning: fetching {blob} again, as it no longer matches the hub's checksum; it is now {aside}"
    ));
    Ok(())
}

pub(crate) fn length(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.len())
}

/// Sets a link's own time of modification to now. In a read-only cache this fails, which costs only time.
fn touch_link(path: &Path) {
    if let Ok(path) = CString::new(path.as_os_str().as_bytes()) {
        // SAFETY: `path` ends in a NUL, and null times stand for the present.
        unsafe { libc::utimensat(libc::AT_FDCWD, path.as_ptr(), std::ptr::null(), libc::AT_SYMLINK_NOFOLLOW) };
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The room that is left for files in `dir`. `None` if the file system does not say, as some network ones do not.
#[allow(clippy::useless_conversion, reason = "the fields' widths differ between platforms")]
pub fn free_bytes(dir: &Path) -> Option<u64> {
    let dir = CString::new(dir.as_os_str().as_bytes()).ok()?;
    let mut stats = MaybeUninit::uninit();
    // SAFETY: `dir` ends in a NUL, `stats` has room for the result, and it is read only once the call has filled it.
    let stats = unsafe { (libc::statvfs(dir.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init()) }?;
    (stats.f_blocks > 0).then(|| u64::from(stats.f_bavail).saturating_mul(stats.f_frsize.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_links_an_old_blob_is_copied_and_a_new_one_moved() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path(), &RepoId::parse("a/b").unwrap());
        cache.make_room(0).unwrap();
        let blob = cache.blob(&Etag::parse("tag").unwrap());
        fs::write(&blob, "contents").unwrap();
        let place = |code, name, is_new| {
            let path = root.path().join(name);
            cache.place_without_link(io::Error::from_raw_os_error(code), &blob, &path, is_new)?;
            fs::read_to_string(path)
        };
        assert_eq!(place(libc::EIO, "failed", true).unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!((place(libc::EOPNOTSUPP, "copied", false).unwrap().as_str(), blob.exists()), ("contents", true));
        assert_eq!((place(libc::EPERM, "moved", true).unwrap().as_str(), blob.exists()), ("contents", false));
    }
}
