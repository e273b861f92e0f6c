//! Reads and updates the tuning store, a JSON file that keeps tuning results for any number of devices and models.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use dsc_passes::Tuning;
use dsc_runtime::{cpu_name, cuda, partial};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Notice, Notify, Options, Result, Target, TuningStore, is_simulator};

const FORMAT: &str = "dsc-tuning";
const VERSION: u32 = 1;
/// The most bytes of a store that are read. No real one comes near, and a shard named by mistake is not read whole.
const MOST_BYTES: u64 = 256 << 20;

/// The JSON of a store.
#[derive(Default, Deserialize, Serialize)]
struct Contents {
    format: String,
    version: u32,
    /// A hash of `devices`. The first release neither writes nor reads it, so adding it did not change the version.
    #[serde(default)]
    checksum: Option<String>,
    devices: BTreeMap<String, Results>,
}

/// The tuning results for one device.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Results {
    /// The choices that beat the cost model's.
    pub winners: Tuning,
    /// The candidates that were timed, by the key of their block or kernel.
    pub tried: BTreeMap<String, BTreeSet<String>>,
}

/// The name of a device, under which its results are kept.
pub fn device_name(target: Target, options: &Options) -> String {
    match target {
        Target::Cpu => {
            format!("{}, {}, {} threads", cpu_name(), options.chosen_isa(), options.thread_count())
        }
        Target::Cuda(_) if cuda::device_name().is_ok_and(|name| is_simulator(&name)) => format!("{target}, simulated"),
        // Results are kept by chip, so that code can be compiled where there is no GPU.
        Target::Cuda(_) => target.to_string(),
    }
}

/// Reads the results for `device`. A file that is not a store gives a warning and no results. One in the cache is
/// moved away, so it warns only once.
pub fn read(store: &TuningStore, device: &str, notify: &Notify) -> Results {
    let Some(path) = store.path() else { return Results::default() };
    let mut contents = load(&path).unwrap_or_else(|problem| {
        let moved_to = (*store == TuningStore::Usual).then(|| set_aside(&path).ok()).flatten();
        notify.send(Notice::UnusableTuning { path, problem, moved_to });
        Contents::default()
    });
    contents.devices.remove(device).unwrap_or_default()
}

/// Changes the results for `device`, and keeps what other processes have stored meanwhile.
///
/// Returns false, and writes nothing, if the user has named a file that is not a store.
pub fn update(store: &TuningStore, device: &str, notify: &Notify, change: impl FnOnce(&mut Results)) -> Result<bool> {
    let Some(path) = store.path() else { return Ok(true) };
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || {
        if *store == TuningStore::Usual {
            fs::create_dir_all(dir)?;
        }
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        // The file itself is replaced, so the lock is on its folder. Some file systems have no locks.
        let folder = File::open(dir)?;
        let _ = folder.lock();
        let mut contents = match load(&path) {
            Ok(contents) => contents,
            Err(_) if *store != TuningStore::Usual && !looks_like_a_store(&path) => return Ok(false),
            Err(problem) => {
                notify.send(Notice::UnusableTuning { path: path.clone(), problem, moved_to: Some(set_aside(&path)?) });
                Contents::default()
            }
        };
        change(contents.devices.entry(device.to_owned()).or_default());
        let checksum = Some(checksum(&serde_json::to_value(&contents.devices)?));
        let contents = Contents { format: FORMAT.to_owned(), version: VERSION, checksum, ..contents };
        partial::replace(&path, |file| file.write_all(&serde_json::to_vec_pretty(&contents)?))?;
        Ok(true)
    };
    attempt().map_err(|cause| Error::Write { path: path.clone(), cause })
}

/// Reads a store. An absent or empty file is an empty store.
fn load(path: &Path) -> Result<Contents, String> {
    let text = match path.metadata() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Contents::default()),
        Ok(file) if !file.is_file() => return Err("it is not a regular file".to_owned()),
        Ok(file) if file.len() == 0 => return Ok(Contents::default()),
        _ => read_start(path, MOST_BYTES).map_err(|cause| cause.to_string())?,
    };
    let value: Value = serde_json::from_str(&text).map_err(|cause| format!("it is not JSON ({cause})"))?;
    if value["format"] != FORMAT {
        return Err("it does not hold tuning results of dsc".to_owned());
    }
    if value["version"] != VERSION {
        return Err(format!("its version is {}, and this release reads version {VERSION}", value["version"]));
    }
    if value.get("checksum").is_some_and(|stated| *stated != checksum(&value["devices"])) {
        return Err("it does not match its checksum".to_owned());
    }
    serde_json::from_value(value).map_err(|cause| format!("it is damaged ({cause})"))
}

/// Reads up to `bytes` of a file as text, without the byte-order mark that editors on Windows add.
fn read_start(path: &Path, bytes: u64) -> io::Result<String> {
    let mut start = Vec::new();
    File::open(path)?.take(bytes).read_to_end(&mut start)?;
    Ok(encoding_rs::UTF_8.decode(&start).0.into_owned())
}

/// A hash of what `devices` says, however an editor has laid it out or ordered its keys.
fn checksum(devices: &Value) -> String {
    let mut devices = devices.clone();
    devices.sort_all_objects();
    blake3::hash(devices.to_string().as_bytes()).to_string()
}

/// Whether the file starts like a store, even a damaged one. A mistyped path must not cause some other file to be set
/// aside.
fn looks_like_a_store(path: &Path) -> bool {
    read_start(path, 100).is_ok_and(|start| start.contains(FORMAT))
}

/// Renames a file to the first free name that ends in `.aside-N`, and returns that.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let mut names = (1..).map(|number| path.with_added_extension(format!("aside-{number}")));
    let aside = names.find(|name| name.symlink_metadata().is_err()).expect("there is no end of numbers");
    fs::rename(path, &aside).map(|()| aside)
}
