//! One repository's part of the hub's standard cache.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock      held while that blob is written and linked
//! models--OWNER--NAME/
//!     blobs/ETAG                            whole contents; ETAG.incomplete until then
//!     refs/REVISION                         the commit that a branch or tag stood for
//!     snapshots/COMMIT/FILE                 a relative link to a blob
//!     .no_exist/COMMIT/FILE                 empty: the commit has no such file
//! ```

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::names::{Commit, Etag};
use crate::{HubError, RepoId};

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

    /// Replaces the file in one step, as other processes read it without a lock.
    pub(crate) fn write_ref(&self, revision: &str, commit: &Commit) -> Result<(), HubError> {
        let path = self.dir.join("refs").join(revision);
        let write = || {
            create_parent(&path)?;
            // Temporary files are private by default, and a cache may be shared.
            let mut file =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.dir)?;
            file.write_all(commit.as_str().as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(HubError::disk(&path))
    }

    pub(crate) fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.dir.join("snapshots").join(commit.as_str())
    }

    /// False for a link whose blob was deleted.
    pub(crate) fn has(&self, commit: &Commit, file: &str) -> bool {
        self.snapshot(commit).join(file).is_file()
    }

    pub(crate) fn is_known_absent(&self, commit: &Commit, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    /// The marker only saves a request, so a read-only cache goes without.
    pub(crate) fn mark_absent(&self, commit: &Commit, file: &str) {
        let marker = self.absence_marker(commit, file);
        let _ = create_parent(&marker).and_then(|()| File::create(&marker));
    }

    pub(crate) fn blob(&self, etag: &Etag) -> PathBuf {
        self.dir.join("blobs").join(etag.as_str())
    }

    pub(crate) fn partial_blob(&self, etag: &Etag) -> PathBuf {
        self.blob(etag).with_extension("incomplete")
    }

    /// Takes a blob's lock, calling `on_wait` first if another process has it. Closing the file, or dying, frees it.
    pub(crate) fn lock(&self, etag: &Etag, on_wait: impl FnOnce()) -> Result<File, HubError> {
        let path = self.locks.join(etag.as_str()).with_extension("lock");
        let lock = || {
            create_parent(&path)?;
            let file = File::options().append(true).create(true).open(&path)?;
            if file.try_lock().is_err() {
                on_wait();
                file.lock()?;
            }
            Ok(file)
        };
        lock().map_err(HubError::disk(&path))
    }

    /// Puts a whole blob into a snapshot. The caller holds the blob's lock.
    pub(crate) fn link(&self, commit: &Commit, file: &str, etag: &Etag) -> Result<(), HubError> {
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
            symlink(target, &path)
        };
        link().map_err(HubError::disk(&path))
    }

    /// Readies the blobs' folder for `needed` more bytes.
    pub(crate) fn make_room(&self, needed: u64) -> Result<(), HubError> {
        let dir = self.dir.join("blobs");
        fs::create_dir_all(&dir).map_err(HubError::disk(&dir))?;
        match free_bytes(&dir) {
            Some(free) if free < needed => Err(HubError::NoSpace { dir, needed, free }),
            _ => Ok(()),
        }
    }

    fn absence_marker(&self, commit: &Commit, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit.as_str()).join(file)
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
