//! Finding and mapping the files of a checkpoint folder, and naming what is there instead when they are absent.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::mapped::Mapped;
use crate::{CheckpointError, gguf};

/// The name of a checkpoint that is one file.
pub const SINGLE_FILE: &str = "model.safetensors";

/// The name of the file that lists a sharded checkpoint's tensors.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The most bytes in a header or an index. The safetensors format sets this limit for headers.
pub(crate) const JSON_LIMIT: u64 = 100_000_000;

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Single,
    Sharded,
}

impl Layout {
    /// Detects the layout of the checkpoint in `dir`. The single file wins over an index, as it does in transformers. A
    /// broken link counts as present, so that it is reported as what it is.
    pub(crate) fn of(dir: &Path) -> Option<Layout> {
        [Layout::Single, Layout::Sharded].into_iter().find(|it| dir.join(it.file_name()).symlink_metadata().is_ok())
    }

    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Layout::Single => SINGLE_FILE,
            Layout::Sharded => INDEX_FILE,
        }
    }
}

/// Maps a file without reading it, refusing the stand-ins that a failed download or clone leaves.
pub(crate) fn map(path: &Path) -> Result<Mapped, CheckpointError> {
    let file = || path.to_owned();
    let failed = |cause: io::Error| match (cause.kind(), path.read_link()) {
        (io::ErrorKind::NotFound, Ok(target)) => CheckpointError::BrokenLink { file: file(), target },
        (io::ErrorKind::NotFound, Err(_)) => CheckpointError::MissingFile { file: file() },
        _ => CheckpointError::Unreadable { path: file(), cause },
    };

    // This is checked before opening, which would block on a named pipe.
    let metadata = path.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(failed(io::Error::other("it is not a regular file")));
    }
    if metadata.len() == 0 {
        return Err(CheckpointError::Empty { file: file() });
    }
    let bytes = Mapped::open(path).map_err(failed)?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(CheckpointError::LfsPointer { file: file() });
    }
    Ok(bytes)
}

/// The error for a folder that has no [`Layout`].
pub(crate) fn explain_absence(dir: &Path) -> CheckpointError {
    let listing = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = match listing {
        Ok(files) => files,
        Err(cause) => return CheckpointError::Unreadable { path: dir.to_owned(), cause },
    };
    files.sort();
    let with_extension = |extensions: &[&str]| {
        files.iter().find(|file| file.extension().is_some_and(|found| extensions.iter().any(|it| found == *it)))
    };

    if let models @ [_, ..] = &gguf::models_in(dir)[..] {
        let names = models.iter().filter_map(|file| file.file_name()).map(|name| name.display().to_string());
        CheckpointError::WhichGguf { dir: dir.to_owned(), files: names.collect() }
    } else if let Some(name) = with_extension(&["safetensors"]).and_then(|file| file.file_name()) {
        CheckpointError::NoIndex { dir: dir.to_owned(), found: name.display().to_string() }
    } else if let Some(file) = with_extension(&["bin", "pt", "pth", "ckpt", "pkl"]) {
        CheckpointError::ForeignFormat { file: file.clone(), format: "PyTorch pickle" }
    } else {
        CheckpointError::NoWeights { dir: dir.to_owned() }
    }
}
