//! Checks a file's contents against the hash that its ETag is.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::remote::RemoteFile;

/// The hash of the start of a file, and what that of the whole must be.
pub(crate) struct Checksum {
    digest: Context,
    expected: String,
}

impl Checksum {
    /// Files in Git LFS are tagged with their SHA-256, and others with their Git object id. `None` for a mirror's own
    /// kind of tag.
    pub(crate) fn of(file: &RemoteFile) -> Option<Checksum> {
        let digest = if file.etag.is_hash(64) {
            Context::new(&SHA256)
        } else if file.etag.is_hash(40) && !file.name.ends_with(".safetensors") {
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
