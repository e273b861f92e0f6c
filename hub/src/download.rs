//! Downloads files from the hub into the cache, several at a time.

use std::path::PathBuf;

use crate::HubError;
use crate::cache::{Cache, length, set_aside};
use crate::checksum::verify_weights;
use crate::partial::Partial;
use crate::progress::Progress;
use crate::remote::{Remote, RemoteFile};
use crate::transfer::{Connections, Transfer};
use crate::workers::for_each;

/// How many files are open at once. They share the connections, so one is checked while the others arrive.
const PARALLEL_FILES: usize = 8;

/// A download that has not started: the files that a snapshot lacks, with their sizes.
#[must_use = "nothing is fetched until `run` is called"]
pub struct Download<'a> {
    pub(crate) remote: &'a Remote,
    pub(crate) cache: &'a Cache,
    pub(crate) snapshot: PathBuf,
    pub(crate) files: Vec<RemoteFile>,
    /// The size of the wanted files that the snapshot has already.
    pub(crate) cached_bytes: u64,
}

impl Download<'_> {
    /// The bytes still to transfer, beyond those that an interrupted download has left.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size - self.bytes_held(file)).fold(0, u64::saturating_add)
    }

    /// The size of all the weights, cached or not.
    pub fn total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).fold(self.cached_bytes, u64::saturating_add)
    }

    /// Checks that the disk has room, fetches the files, and returns the snapshot folder, or the first file of a
    /// GGUF model.
    pub fn run(self) -> Result<PathBuf, HubError> {
        if self.files.is_empty() {
            return Ok(self.snapshot);
        }
        self.cache.make_room(self.bytes())?;
        let held = self.files.iter().map(|file| self.bytes_held(file)).collect();
        let subject = if let [file] = &self.files[..] { file.name.clone() } else { self.remote.repo.to_string() };
        let visible = self.remote.client.config.show_progress;
        let progress = Progress::new(visible, subject, self.total_bytes(), self.cached_bytes, held);
        let connections = Connections::new();
        for_each(self.files.len(), PARALLEL_FILES, |index| {
            connections.attempt(|| self.fetch(index, &connections, &progress));
        });
        connections.finish()?;
        Ok(self.snapshot)
    }

    fn fetch(&self, index: usize, connections: &Connections, progress: &Progress) -> Result<(), HubError> {
        let file = &self.files[index];
        let _lock = self.cache.lock(&file.etag, || progress.announce_wait(&file.name))?;
        if file.holds_weights() && self.has_blob(file) && !self.cache.has(&file.commit, &file.name) {
            // A blob that is older than its link is trusted without a check, so another snapshot's blob is verified
            // before it is linked here.
            match verify_weights(&self.cache.blob(&file.etag), &file.etag) {
                Err(HubError::Damaged { blob }) => set_aside(blob).and_then(|()| self.cache.make_room(file.size))?,
                verdict => verdict?,
            }
        }
        let is_new = !self.has_blob(file) && !self.cache.has(&file.commit, &file.name);
        if is_new {
            let report = &|bytes| progress.reach(index, bytes);
            let outcome = Transfer { remote: self.remote, file, connections, report }.run(&self.cache.blob(&file.etag));
            // With neither locks nor links, another process may have moved the blob into the snapshot.
            if !self.cache.has(&file.commit, &file.name) {
                outcome?;
            }
        }
        if !connections.has_failed() {
            self.cache.link(&file.commit, &file.name, &file.etag, is_new)?;
            progress.reach(index, file.size);
        }
        Ok(())
    }

    fn has_blob(&self, file: &RemoteFile) -> bool {
        length(&self.cache.blob(&file.etag)) == Some(file.size)
    }

    fn bytes_held(&self, file: &RemoteFile) -> u64 {
        if self.has_blob(file) {
            return file.size;
        }
        Partial::bytes_left_behind(&self.cache.blob(&file.etag), file.size)
    }
}
