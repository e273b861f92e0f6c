//! Finds the files that interrupted downloads have left in the cache. Only dsc's own files count, and not those of
//! other programs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::cache::UNFINISHED;

/// A file that an interrupted or running download has not finished.
#[derive(Clone, Debug)]
pub struct Unfinished {
    /// The file's path.
    pub path: PathBuf,
    /// The disk space that the file takes. The ranges that have not arrived take none.
    pub bytes: u64,
    /// The repository that it is from, as `OWNER/NAME`.
    pub repo: String,
    /// The file that a process locks while it downloads to this one.
    pub lock: PathBuf,
}

impl Unfinished {
    /// Lists the unfinished files in the cache at `root`, sorted by path. A folder that cannot be read is passed over.
    pub fn find_all(root: &Path) -> Vec<Self> {
        /// The unit in which the system counts a file's blocks.
        const BLOCK_BYTES: u64 = 512;
        let files_in = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let mut found = Vec::new();
        for folder in files_in(root) {
            let folder_name = folder.file_name();
            let Some(repo) = folder_name.to_str().and_then(|name| name.strip_prefix("models--")) else { continue };
            found.extend(files_in(&folder.path().join("blobs")).filter_map(|file| {
                let name = file.file_name();
                let etag = name.to_str()?.strip_suffix(UNFINISHED)?.split('.').next()?;
                let stats = file.metadata().ok().filter(fs::Metadata::is_file)?;
                Some(Self {
                    path: file.path(),
                    bytes: stats.len().min(stats.blocks() * BLOCK_BYTES),
                    repo: repo.replace("--", "/"),
                    lock: root.join(".locks").join(&folder_name).join(format!("{etag}.lock")),
                })
            }));
        }
        found.sort_by(|one, other| one.path.cmp(&other.path));
        found
    }
}
