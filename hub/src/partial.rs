//! A blob while it is being written. It is hashed as it grows, so checking it takes no second pass.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

use crate::HubError;

pub(crate) struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
    digest: Context,
}

impl Partial {
    /// Takes up what an earlier download left at `path`, unless that is more than the whole file's `size`.
    pub(crate) fn open(path: PathBuf, size: u64) -> Result<Partial, HubError> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(HubError::disk(&path))?;
        let mut partial = Partial { path, file, len: 0, digest: Context::new(&SHA256) };
        partial.hash_contents().map_err(HubError::disk(&partial.path))?;
        if partial.len > size {
            partial.clear()?;
        }
        Ok(partial)
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<(), HubError> {
        self.file.write_all(bytes).map_err(HubError::disk(&self.path))?;
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub(crate) fn clear(&mut self) -> Result<(), HubError> {
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(HubError::disk(&self.path))?;
        self.digest = Context::new(&SHA256);
        self.len = 0;
        Ok(())
    }

    pub(crate) fn has_sha256(&self, expected: &str) -> bool {
        let found: String = self.digest.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        found.eq_ignore_ascii_case(expected)
    }

    /// Gives the blob its final name, once its bytes are on the disk: not even a power cut then leaves a false one.
    pub(crate) fn publish(self, blob: &Path) -> Result<(), HubError> {
        self.file.sync_all().and_then(|()| fs::rename(&self.path, blob)).map_err(HubError::disk(&self.path))
    }

    fn hash_contents(&mut self) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(1 << 20, &self.file);
        while let chunk @ [_, ..] = reader.fill_buf()? {
            let count = chunk.len();
            self.digest.update(chunk);
            self.len += count as u64;
            reader.consume(count);
        }
        Ok(())
    }
}
