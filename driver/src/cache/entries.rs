//! Finds what dsc has written to its cache, and removes it.
//!
//! `DSC_CACHE_DIR` may name a folder that holds other things. A file counts only if it is a regular one with a place
//! and a name that dsc gives, and, unless it is unfinished, with contents of dsc's. No folder is ever removed.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use dsc_checkpoint::Checkpoint;
use dsc_hub::{HubConfig, Unfinished};
use dsc_runtime::{Artifact, partial};
use serde::Serialize;
use serde_json::Value;

/// The number of hexadecimal digits in the file name of an artifact, of weights or of a digest.
const KEY_DIGITS: usize = 32;
const UNFINISHED: &str = "unfinished";
const DAMAGED: &str = "damaged";

/// A function that is given a file's name and path, and describes the file if dsc has written it.
type Describe = fn(&str, &Path) -> Option<String>;

/// A file that dsc has written to its cache.
#[derive(Clone, Debug)]
pub struct Entry {
    kind: Kind,
    path: PathBuf,
    bytes: u64,
    description: String,
    /// The file that a process locks while it writes this one, if there is such a file.
    lock: Option<PathBuf>,
}

/// What an [`Entry`] holds.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Compiled code, which is made again when it is needed.
    #[value(help = "Compiled models")]
    Artifacts,
    /// Quantised weights, which are made again from their checkpoint.
    #[value(help = "Quantised weights")]
    Weights,
    /// A hash of some weights, which spares them from being read again until they may have changed.
    #[value(help = "Hashes of weights, which are then read and verified again")]
    Digests,
    /// Counts of how often each expert of a model was chosen, which decide the experts that a run starts with in
    /// memory.
    #[value(help = "Counts of the uses of experts")]
    Usage,
    /// The measurements of `dsc tune`, which only another sweep brings back.
    #[value(help = "What `dsc tune` has measured")]
    Tuning,
    /// An unfinished download, from which the next attempt resumes. It lies in the hub's cache.
    #[value(help = "Unfinished downloads, which then start again from nothing")]
    Downloads,
}

/// Why the cache could not be listed or cleared.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[non_exhaustive]
pub enum CacheError {
    /// The cache's location is unknown, for the given reason.
    #[error("there is no cache, as {0}")]
    #[diagnostic(help("set DSC_CACHE_DIR"))]
    Nowhere(String),

    /// This folder of the cache could not be read.
    #[error("cannot read {}: {}", .0.display(), .1)]
    #[diagnostic(help("DSC_CACHE_DIR has to name a folder that you may read"))]
    Unreadable(PathBuf, io::Error),

    /// This entry could not be removed.
    #[error("cannot remove {}: {}", .0.display(), .1)]
    #[diagnostic(help("check that you may write to its folder"))]
    Unremovable(PathBuf, io::Error),

    /// Another process is writing this entry.
    #[error("{} is being written by another process", .0.display())]
    #[diagnostic(help("clear the cache again once that has finished"))]
    Busy(PathBuf),
}

/// Where the cache is: `DSC_CACHE_DIR`, or else `dsc` in the user's cache folder. It need not exist.
pub fn folder() -> Result<PathBuf, CacheError> {
    super::root().map_err(CacheError::Nowhere)
}

/// Lists all that dsc has written to the cache in `folder`, by kind and then by name, followed by its unfinished
/// downloads.
pub fn entries(folder: &Path) -> Result<Vec<Entry>, CacheError> {
    let mut entries = Vec::new();
    let places: [(_, _, Describe); 5] = [
        (Kind::Artifacts, folder.join("artifacts"), artifact),
        (Kind::Weights, folder.join("weights"), weights),
        (Kind::Digests, folder.join("digests"), digest),
        (Kind::Usage, folder.join(super::USAGE_FOLDER), usage),
        (Kind::Tuning, folder.to_owned(), tuning),
    ];
    for (kind, dir, describe) in places {
        let mut paths = match fs::read_dir(&dir) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) if cause.kind() == ErrorKind::NotADirectory && kind != Kind::Tuning => continue,
            files => files.and_then(|files| files.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()),
        }
        .map_err(|cause| CacheError::Unreadable(dir, cause))?;
        paths.sort();
        entries.extend(paths.into_iter().filter_map(|path| {
            let bytes = regular_size(&path)?;
            let description = describe(path.file_name()?.to_str()?, &path)?;
            let lock = match kind {
                Kind::Weights => Some(lock_of(&path)),
                _ => (description == UNFINISHED).then(|| path.clone()),
            };
            Some(Entry { kind, path, bytes, description, lock })
        }));
    }
    let downloads = HubConfig::cache_dir_from_env().into_iter().flat_map(|root| Unfinished::find_all(&root));
    entries.extend(downloads.map(|Unfinished { path, bytes, repo, lock }| Entry {
        kind: Kind::Downloads,
        path,
        bytes,
        description: format!("{UNFINISHED}, of {repo}"),
        lock: Some(lock),
    }));
    Ok(entries)
}

/// Removes the partial files that killed processes have left in the cache. One that stays only takes up room.
pub(crate) fn clear_leftovers() {
    let Ok(folder) = folder() else { return };
    partial::clear_leftovers(&folder);
    partial::clear_leftovers(&folder.join("artifacts"));
    for path in fs::read_dir(folder.join("weights")).into_iter().flatten().flatten().map(|file| file.path()) {
        let end = path.file_name().and_then(|name| after_key(name.to_str()?));
        if end == Some(".partial")
            && regular_size(&lock_of(&path)) == Some(0)
            && let Ok(lock) = File::options().write(true).open(lock_of(&path))
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_file(&path);
        }
    }
}

impl Entry {
    /// What the file holds.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// A few words for people, such as an artifact's model type and target.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// Removes the file. A process that is using it is not disturbed.
    pub fn remove(&self) -> Result<(), CacheError> {
        // The empty lock file stays. Two processes could otherwise lock different files, and then write the same one.
        let lock = self.lock.as_ref().and_then(|lock| File::open(lock).ok());
        if matches!(lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock))) {
            return Err(CacheError::Busy(self.path.clone()));
        }
        match fs::remove_file(&self.path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(CacheError::Unremovable(self.path.clone(), cause)),
            _ => Ok(()),
        }
    }
}

fn artifact(name: &str, path: &Path) -> Option<String> {
    if partial::is_partial(name) {
        return Some(UNFINISHED.to_owned());
    }
    after_key(name).filter(|&end| end == ".dsc")?;
    let definition = match Artifact::load_definition(path) {
        Ok(definition) => definition,
        Err(dsc_runtime::Error::NotAnArtifact { .. } | dsc_runtime::Error::Unreadable { .. }) => return None,
        Err(_) => return Some(DAMAGED.to_owned()),
    };
    // The definition is read loosely, as another release may have written it.
    let definition: Value = serde_json::from_str(&definition).unwrap_or_default();
    let text = |key| definition.pointer(&format!("/recipe/{key}"))?.as_str().map(str::to_lowercase);
    Some(["config/model_type", "target", "weights"].into_iter().filter_map(text).collect::<Vec<_>>().join(", "))
}

fn weights(name: &str, path: &Path) -> Option<String> {
    let has_lock = regular_size(&lock_of(path)) == Some(0);
    match after_key(name)? {
        ".partial" => has_lock.then(|| UNFINISHED.to_owned()),
        ".safetensors" => {
            let Ok(file) = Checkpoint::open_part(path, 0) else { return has_lock.then(|| DAMAGED.to_owned()) };
            let format = |name: &str| {
                let end = name.trim_end_matches("_scales").rsplit_once('.')?.1;
                ["q4", "q8"].into_iter().find(|&format| format == end)
            };
            let formats: Option<Vec<_>> = file.tensors().map(|tensor| format(tensor.name)).collect();
            // Some matrices of a q4 model may be q8.
            formats?.into_iter().min().map(str::to_owned)
        }
        _ => None,
    }
}

fn digest(name: &str, path: &Path) -> Option<String> {
    const DIGITS: u64 = 2 * blake3::OUT_LEN as u64;
    after_key(name).filter(|end| end.is_empty() && regular_size(path) == Some(DIGITS))?;
    blake3::Hash::from_hex(fs::read(path).ok()?).ok().map(|_| "hash of weights".to_owned())
}

fn usage(name: &str, _: &Path) -> Option<String> {
    match partial::is_partial(name) {
        true => Some(UNFINISHED.to_owned()),
        false => (after_key(name)? == ".uses").then(|| "uses of experts".to_owned()),
    }
}

fn tuning(name: &str, path: &Path) -> Option<String> {
    if partial::is_partial(name) {
        return Some(UNFINISHED.to_owned());
    }
    let description = match name.strip_prefix("tuning.json")? {
        "" => "measured schedules",
        ".partial" => UNFINISHED,
        end => end.strip_prefix(".aside-")?.parse::<u32>().ok().map(|_| "set aside")?,
    };
    // Someone else's `tuning.json` is set aside too, so the name is not enough.
    let mut start = Vec::new();
    File::open(path).ok()?.take(100).read_to_end(&mut start).ok()?;
    let start: String = String::from_utf8_lossy(&start).split_whitespace().collect();
    start.contains(r#""format":"dsc-tuning""#).then(|| description.to_owned())
}

fn after_key(name: &str) -> Option<&str> {
    let (key, end) = name.split_at_checked(KEY_DIGITS)?;
    key.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')).then_some(end)
}

fn lock_of(weights: &Path) -> PathBuf {
    weights.with_extension("lock")
}

fn regular_size(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len())
}
