//! Direct I/O, which reads parts of a checkpoint's files past the page cache, for a caller that keeps them in memory of
//! its own.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::{Checkpoint, CheckpointError, Shard};

/// The alignment that the offset, the length and the target's address of a direct read must have.
pub const DIRECT_ALIGNMENT: usize = 4096;

#[cfg(target_os = "linux")]
const DIRECT: i32 = libc::O_DIRECT;
#[cfg(not(target_os = "linux"))]
const DIRECT: i32 = 0;

/// A range of bytes in one of a checkpoint's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    shard: usize,
    bytes: Range<usize>,
}

impl Extent {
    /// The offset at which the extent's first byte lands in the target of a read, which starts on an aligned boundary.
    pub fn lead(&self) -> usize {
        self.bytes.start % DIRECT_ALIGNMENT
    }
}

/// A checkpoint's files, opened for direct I/O.
#[derive(Debug)]
pub struct DirectReader {
    files: Vec<(File, PathBuf)>,
}

impl Checkpoint {
    /// Finds where in the files `data` lies, if it is part of one of the tensors.
    pub fn extent_of(&self, data: &[u8]) -> Option<Extent> {
        let shard = self.shards.iter().position(|shard| shard.bytes.as_ptr_range().contains(&data.as_ptr()))?;
        let start = data.as_ptr().addr() - self.shards[shard].bytes.as_ptr().addr();
        Some(Extent { shard, bytes: start..start + data.len() })
    }

    /// Opens the files again, for direct I/O. It fails unless they are still the ones that are mapped.
    pub fn direct_reader(&self) -> Result<DirectReader, CheckpointError> {
        let open = |Shard { path, bytes }: &Shard| {
            let opened = open_direct(path).and_then(|file| Ok((file.metadata()?, file)));
            match opened.map_err(|cause| CheckpointError::Unreadable { path: path.clone(), cause })? {
                (now, file) if bytes.stamp.is_unchanged(&now) => Ok((file, path.clone())),
                _ => Err(CheckpointError::Changed { file: path.clone() }),
            }
        };
        Ok(DirectReader { files: self.shards.iter().map(open).collect::<Result<_, _>>()? })
    }
}

/// Opens `path` for direct I/O, or for ordinary reads on a file system that has none, such as tmpfs.
fn open_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(DIRECT).open(path).or_else(|_| File::open(path))
}

impl DirectReader {
    /// Reads the aligned blocks that cover `extent` to the start of `target`, which must be aligned and have room.
    pub fn read(&self, extent: &Extent, target: &mut [u8]) -> Result<(), CheckpointError> {
        let ((file, path), needed) = (&self.files[extent.shard], extent.lead() + extent.bytes.len());
        let (target, mut filled) = (&mut target[..needed.next_multiple_of(DIRECT_ALIGNMENT)], 0);
        let failed = |cause| CheckpointError::Unreadable { path: path.clone(), cause };
        // The file may end within the last block, so that need not be filled.
        while filled < needed {
            match file.read_at(&mut target[filled..], (extent.bytes.start - extent.lead() + filled) as u64) {
                Ok(0) => return Err(failed(io::Error::other("it ends within a tensor"))),
                Ok(count) => filled += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use memmap2::MmapMut;

    use super::*;

    #[test]
    fn a_tensor_is_read_up_to_the_end_of_its_file_and_a_failure_names_the_file() {
        let header = br#"{"w":{"dtype":"U8","shape":[9000],"data_offsets":[0,9000]}}"#;
        let (data, mut file) =
            (Vec::from_iter((0..9000).map(|nth| (nth % 251) as u8)), tempfile::NamedTempFile::new().unwrap());
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..], &data].concat()).unwrap();
        let checkpoint = Checkpoint::open_part(file.path(), 0).unwrap();
        let extent = checkpoint.extent_of(&checkpoint.get("w").unwrap().data[5000..]).unwrap();
        assert_eq!(checkpoint.extent_of(&data), None);

        let (reader, mut target) =
            (checkpoint.direct_reader().unwrap(), MmapMut::map_anon(2 * DIRECT_ALIGNMENT).unwrap());
        reader.read(&extent, &mut target).unwrap();
        assert_eq!(target[extent.lead()..][..4000], data[5000..]);
        file.as_file().set_len(6000).unwrap();
        let error = reader.read(&extent, &mut target).unwrap_err().to_string();
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }
}
