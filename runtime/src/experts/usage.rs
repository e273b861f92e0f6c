//! Keeps the counts of experts' uses from one run to the next.
//!
//! The file has a hash and then an f32 for each expert. Counts affect only speed, so a file that cannot be read or written
//! is no error.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, iter};

use super::Directory;
use crate::artifact::partial;

/// The time between saves. A server may never end in a way that lets it save.
const INTERVAL: Duration = Duration::from_secs(60);

/// The file that holds the counts of one pool.
pub(super) struct UsageFile {
    path: PathBuf,
    /// A hash of what is counted. It keys the file's own hash, so the counts of another model look damaged.
    key: [u8; 32],
    saved: Instant,
}

impl UsageFile {
    pub(super) fn new(folder: &Path, key: blake3::Hash) -> Self {
        Self { path: folder.join(format!("{}.uses", &key.to_hex()[..32])), key: key.into(), saved: Instant::now() }
    }

    pub(super) fn load(&self, directory: &mut Directory) -> Option<()> {
        let (mut bytes, len) = (Vec::new(), blake3::OUT_LEN + size_of::<f32>() * directory.uses().count());
        fs::metadata(&self.path).ok().filter(|file| file.is_file() && file.len() == len as u64)?;
        fs::File::open(&self.path).ok()?.read_to_end(&mut bytes).ok()?;
        let (hash, counts) = bytes.split_first_chunk()?;
        (blake3::keyed_hash(&self.key, counts) == *hash as [u8; 32]).then_some(())?;
        iter::zip(directory.uses(), counts.as_chunks().0).for_each(|(uses, &count)| *uses = f32::from_le_bytes(count));
        Some(())
    }

    pub(super) fn is_due(&self) -> bool {
        self.saved.elapsed() >= INTERVAL
    }

    pub(super) fn save(&mut self, directory: &mut Directory) -> io::Result<()> {
        self.saved = Instant::now();
        let counts: Vec<u8> = directory.uses().flat_map(|count| count.to_le_bytes()).collect();
        fs::create_dir_all(self.path.parent().expect("it is in a folder"))?;
        let hash = blake3::keyed_hash(&self.key, &counts);
        partial::replace(&self.path, |file| file.write_all(&[hash.as_bytes(), &counts[..]].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experts::LayerShape;

    #[test]
    fn a_start_is_warm_unless_the_counts_are_damaged_or_foreign() {
        let (folder, shapes) = (tempfile::tempdir().unwrap(), [LayerShape { experts: 4, bytes: 1 }]);
        let [mut own, other] = [b"own", b"not"].map(|key| UsageFile::new(folder.path(), blake3::hash(key)));
        let first_choice = |file: &UsageFile| {
            let mut directory = Directory::new(&shapes, 1);
            file.load(&mut directory);
            directory.fill()[0].expert
        };
        let mut used = Directory::new(&shapes, 1);
        used.record(0, [2].into_iter());
        own.save(&mut used).unwrap();
        assert_eq!(first_choice(&own), 2);

        let mut bytes = fs::read(&own.path).unwrap();
        fs::write(&other.path, &bytes).unwrap();
        assert_eq!(first_choice(&other), 0);
        bytes[47] ^= 0x7f;
        for damaged in [&bytes[..], &bytes[..40], &[]] {
            fs::write(&own.path, damaged).unwrap();
            assert_eq!(first_choice(&own), 0);
        }
    }
}
