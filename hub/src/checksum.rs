//! Checks a file's contents against its ETag, which on the hub is a hash of those contents.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::names::Etag;
use crate::remote::RemoteFile;
use crate::{HubError, progress};

/// Reads all of a cached file of weights, and refuses it unless it matches its `etag`, if that is a SHA-256.
pub(crate) fn verify_weights(path: &Path, etag: &Etag) -> Result<(), HubError> {
    if !etag.is_hash(64) {
        return Ok(());
    }
    progress::note(&format!("verifying {}", path.display()));
    let mut checksum = Checksum { digest: Context::new(&SHA256), expected: etag.as_str().to_ascii_lowercase() };
    File::open(path).and_then(|mut file| io::copy(&mut file, &mut checksum)).map_err(HubError::disk(path))?;
    let blob = path.canonicalize().map_err(HubError::disk(path))?;
    if checksum.matches() { Ok(()) } else { Err(HubError::Damaged { blob }) }
}

/// A running hash of a file's contents, with the value that it must have at the end of the file.
pub(crate) struct Checksum {
    digest: Context,
    expected: String,
}

impl Checksum {
    /// Starts the checksum of `file`. Files in Git LFS are tagged with their SHA-256, and others with their Git object
    /// id. Returns `None` if the ETag is neither, as a mirror's may be.
    pub(crate) fn of(file: &RemoteFile) -> Option<Checksum> {
        let digest = if file.etag.is_hash(64) {
            Context::new(&SHA256)
        } else if file.etag.is_hash(40) && !file.holds_weights() {
            // Weights are always in LFS, so an object id of theirs would be that of the pointer file.
            let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            digest.update(format!("blob {}\0", file.size).as_bytes());
            digest
        } else {
            return None;
        };
        Some(Checksum { digest, expected: file.etag.as_str().to_ascii_lowercase() })
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    pub(crate) fn matches(&self) -> bool {
        self.digest.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
            == self.expected
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
