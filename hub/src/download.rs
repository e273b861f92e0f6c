//! Moving files from the hub into the cache.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::HubError;
use crate::cache::Cache;
use crate::partial::Partial;
use crate::progress::Progress;
use crate::remote::{Remote, RemoteFile};

const BUFFER_BYTES: usize = 256 * 1024;

/// Files that a snapshot lacks, measured but not yet fetched.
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
    /// The bytes still to transfer. What an interrupted download left is not counted.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size - self.bytes_held(file)).fold(0, u64::saturating_add)
    }

    /// The size of all the weights, cached or not.
    pub fn total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).fold(self.cached_bytes, u64::saturating_add)
    }

    /// Checks that the disk has room, fetches the files, and returns the snapshot folder.
    pub fn run(self) -> Result<PathBuf, HubError> {
        if self.files.is_empty() {
            return Ok(self.snapshot);
        }
        let (needed, total) = (self.bytes(), self.total_bytes());
        self.cache.make_room(needed)?;
        let mut progress = Progress::new(self.remote.client.config.show_progress, total, total - needed);
        for file in &self.files {
            progress.begin(&file.name, self.bytes_held(file));
            let _lock = self.cache.lock(&file.etag, || progress.announce_wait())?;
            if !self.has_blob(file) {
                self.fetch_blob(file, &mut progress)?;
            }
            self.cache.link(&file.commit, &file.name, &file.etag)?;
            progress.reach(file.size);
        }
        Ok(self.snapshot)
    }

    fn has_blob(&self, file: &RemoteFile) -> bool {
        length(&self.cache.blob(&file.etag)) == Some(file.size)
    }

    fn bytes_held(&self, file: &RemoteFile) -> u64 {
        if self.has_blob(file) {
            return file.size;
        }
        length(&self.cache.partial_blob(&file.etag)).filter(|&held| held <= file.size).unwrap_or(0)
    }

    fn fetch_blob(&self, file: &RemoteFile, progress: &mut Progress) -> Result<(), HubError> {
        let mut partial = Partial::open(self.cache.partial_blob(&file.etag), file.size)?;
        let is_sound = |partial: &Partial| file.etag.sha256().is_none_or(|sum| partial.has_sha256(sum));

        let was_resumed = partial.len() > 0;
        self.fill(file, &mut partial, progress)?;
        if was_resumed && !is_sound(&partial) {
            // A power cut can leave wrong bytes at the end of the part that was kept.
            partial.clear()?;
            self.fill(file, &mut partial, progress)?;
        }
        if !is_sound(&partial) {
            partial.clear()?;
            return Err(HubError::Corrupt { url: self.remote.url_of(file) });
        }
        partial.publish(&self.cache.blob(&file.etag))
    }

    /// Reconnects until the file is whole. Only attempts that get no further than before use up retries.
    fn fill(&self, file: &RemoteFile, partial: &mut Partial, progress: &mut Progress) -> Result<(), HubError> {
        let mut retries = self.remote.client.retries();
        let mut furthest = partial.len();
        while partial.len() < file.size {
            let Err(error) = self.receive(file, partial, progress) else { break };
            if partial.len() > furthest {
                furthest = partial.len();
                retries = self.remote.client.retries();
            }
            retries.absorb(error)?;
        }
        Ok(())
    }

    /// Takes the rest of the file from one connection.
    fn receive(&self, file: &RemoteFile, partial: &mut Partial, progress: &mut Progress) -> Result<(), HubError> {
        let url = || self.remote.url_of(file);
        let (start, mut body) = self.remote.open(file, partial.len())?;
        if start == 0 {
            partial.clear()?;
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let wanted = file.size - partial.len();
            match body.read(&mut buffer) {
                Ok(0) if wanted == 0 => return Ok(()),
                Ok(0) => return Err(HubError::Network { url: url(), cause: format!("it ended {wanted} bytes early") }),
                Ok(count) if count as u64 > wanted => {
                    partial.clear()?;
                    let problem = format!("it has more than the {} bytes announced", file.size);
                    return Err(HubError::BadResponse { url: url(), problem });
                }
                Ok(count) => partial.append(&buffer[..count])?,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(HubError::Network { url: url(), cause: error.to_string() }),
            }
            progress.reach(partial.len());
        }
    }
}

fn length(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.len())
}
