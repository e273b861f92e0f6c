//! Finds the files of a checkpoint folder, or names what is there instead when they are absent.

use std::fs;
use std::path::{Path, PathBuf};

use crate::convention::{INDEX_FILE, SINGLE_FILE};
use crate::{CheckpointError, gguf};

/// The two ways in which a folder can hold a safetensors checkpoint.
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
