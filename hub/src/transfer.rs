//! Fetches one blob over several connections, and reconnects until it is whole.

use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::HubError;
use crate::client::CONNECTIONS;
use crate::partial::Partial;
use crate::remote::{Remote, RemoteFile};
use crate::retry::Retries;
use crate::workers::{Semaphore, for_each};

const BUFFER_BYTES: usize = 256 * 1024;

/// The state that all transfers of one download share.
pub(crate) struct Connections {
    permits: Semaphore,
    /// The number of new bytes that all transfers have stored.
    received: AtomicU64,
    /// The first failure, which stops all transfers.
    failure: OnceLock<HubError>,
}

impl Connections {
    pub(crate) fn new() -> Connections {
        Connections { permits: Semaphore::new(CONNECTIONS), received: AtomicU64::new(0), failure: OnceLock::new() }
    }

    /// Does `work` unless the download has failed, and records its failure.
    pub(crate) fn attempt(&self, work: impl FnOnce() -> Result<(), HubError>) {
        if !self.has_failed()
            && let Err(error) = work()
        {
            let _ = self.failure.set(error);
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub(crate) fn finish(self) -> Result<(), HubError> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }
}

/// The transfer of one file.
pub(crate) struct Transfer<'a> {
    pub(crate) remote: &'a Remote,
    pub(crate) file: &'a RemoteFile,
    pub(crate) connections: &'a Connections,
    /// A callback that is told how many bytes of the file have been stored.
    pub(crate) report: &'a (dyn Fn(u64) + Sync),
}

impl Transfer<'_> {
    /// Fetches the file into `blob`. If the download fails meanwhile, this stops early and `connections` has the cause.
    pub(crate) fn run(&self, blob: &Path) -> Result<(), HubError> {
        // A power cut can leave wrong bytes in what was kept, so a resumed file gets a second chance.
        let was_resumed = Partial::bytes_left_behind(blob, self.file.size) > 0;
        for _ in 0..=u8::from(was_resumed) {
            let partial = Partial::open(blob, self.file)?;
            self.fill(&partial);
            if partial.bytes_held() < self.file.size {
                return Ok(());
            }
            if partial.is_sound()? {
                return partial.publish();
            }
            partial.discard();
        }
        Err(HubError::Corrupt { url: self.remote.url_of(self.file) })
    }

    fn fill(&self, partial: &Partial) {
        let has_ranges = AtomicBool::new(true);
        for_each(partial.range_count(), CONNECTIONS, |index| {
            self.persist(|| {
                let missing = partial.missing(index);
                if !missing.is_empty() && has_ranges.load(Ordering::Relaxed) {
                    match self.remote.open(self.file, missing.clone())? {
                        Some(body) => self.receive(body, missing, partial)?,
                        None => has_ranges.store(false, Ordering::Relaxed),
                    }
                }
                Ok(())
            });
            self.connections.attempt(|| partial.hash_ahead());
        });
        if !has_ranges.into_inner() {
            self.persist(|| self.receive(self.remote.open_whole(self.file)?, 0..self.file.size, partial));
        }
    }

    /// Repeats `request` on one of the connections until it succeeds or the download fails.
    ///
    /// Retries are used up only while no connection gets anything new, since a server may turn away all but a few.
    fn persist(&self, request: impl Fn() -> Result<(), HubError>) {
        let _permit = self.connections.permits.acquire();
        self.connections.attempt(|| {
            let received = || self.connections.received.load(Ordering::Relaxed);
            let (mut retries, mut seen) = (Retries::new(&self.remote.client), received());
            while !self.connections.has_failed() {
                let Err(error) = request() else { break };
                if received() > seen {
                    (retries, seen) = (Retries::new(&self.remote.client), received());
                }
                retries.absorb(error)?;
            }
            Ok(())
        });
    }

    /// Stores `body`, which has the bytes of `range`.
    fn receive(&self, mut body: impl Read, mut range: Range<u64>, partial: &Partial) -> Result<(), HubError> {
        let url = || self.remote.url_of(self.file);
        let mut buffer = vec![0; BUFFER_BYTES];
        while !self.connections.has_failed() {
            let wanted = range.end - range.start;
            // Reading on to the end of the body lets the connection be used again.
            let count = match body.read(&mut buffer) {
                Ok(0) | Err(_) if wanted == 0 => break,
                Ok(0) => return Err(HubError::Network { url: url(), cause: format!("it ended {wanted} bytes early") }),
                Ok(count) => count as u64,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(HubError::Network { url: url(), cause: error.to_string() }),
            };
            if count > self.file.size - range.start {
                partial.discard();
                let problem = format!("it has more than the {} bytes announced", self.file.size);
                return Err(HubError::BadResponse { url: url(), problem });
            }
            let stored = partial.write(range.start, &buffer[..count.min(wanted) as usize])?;
            self.connections.received.fetch_add(stored, Ordering::Relaxed);
            (self.report)(partial.bytes_held());
            if count > wanted {
                // The server is sending on into a range that another connection has.
                break;
            }
            range.start += count;
        }
        Ok(())
    }
}
