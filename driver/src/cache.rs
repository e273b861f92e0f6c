//! The compile cache: artifacts under `DSC_CACHE_DIR`, each named by a hash of all that determines it.
//!
//! An entry is written under a temporary name and renamed, and compiling is deterministic, so any number of processes
//! may fill the cache at once without a lock. Trouble with the cache costs only time, so it is never an error.
//!
//! `entries` lists the artifacts, and the quantised weights and tuning results that lie beside them.

mod entries;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use dsc_abi::executable::Executable;
use dsc_kernels::Isa;
use dsc_runtime::cuda::ensure_driver_loads;
use dsc_runtime::{Artifact, cpu_name};

pub(crate) use self::entries::clear_leftovers;
pub use self::entries::{CacheError, Entry, Kind, entries, folder};
use crate::compile::{generate_with_slowdowns, plan};
use crate::{Definition, Notice, Notify, Result, Target};

/// The folder of the cache that has the counts of experts' uses.
pub(crate) const USAGE_FOLDER: &str = "usage";

pub(crate) fn get_or_compile(definition: &Definition, notify: &Notify) -> Result<Executable> {
    clear_leftovers();
    let recipe = definition.recipe_json();
    let entry = entry_path(&recipe, definition.target());
    if let Some(path) = entry.as_ref().ok().filter(|path| path.exists()) {
        match read(path, &recipe) {
            // The user may have installed an NVRTC that suits the driver since.
            Ok(executable) if ensure_driver_loads(&executable).is_err() => {}
            Ok(executable) => return Ok(executable),
            Err(problem) => notify.send(Notice::DamagedCacheEntry(problem)),
        }
    }
    let (program, options) = (definition.program(), definition.compile_options());
    let (executable, slowdowns) = generate_with_slowdowns(&program, &plan(&program, options)?, options)?;
    if !slowdowns.is_empty() {
        notify.send(Notice::SlowKernels(slowdowns.iter().map(ToString::to_string).collect()));
    }
    let artifact = Artifact { definition: recipe, executable };
    if let Err(problem) = entry.and_then(|path| write(&path, &artifact)) {
        notify.send(Notice::CacheNotWritten(problem));
    }
    Ok(artifact.executable)
}

/// The root folder of dsc's cache.
pub(crate) fn root() -> Result<PathBuf, String> {
    match env::var_os("DSC_CACHE_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => Ok(PathBuf::from(dir)),
        None => Ok(dirs::cache_dir().ok_or("there is no home folder")?.join("dsc")),
    }
}

fn entry_path(recipe: &str, target: Target) -> Result<PathBuf, String> {
    // The version alone would not tell two builds of a checkout apart, and hashing the program takes too long.
    let program =
        own_file().and_then(fs::metadata).map_err(|cause| format!("cannot identify the running program: {cause}"))?;
    let build = (env!("CARGO_PKG_VERSION"), program.size(), program.mtime(), program.mtime_nsec());
    // Machines may share a home folder. The recipe names a GPU's chip, but not the CPU.
    let machine = (target == Target::Cpu).then(|| (cpu_name(), Isa::detect()));
    let key = blake3::hash(format!("{build:?}\n{machine:?}\n{recipe}").as_bytes());
    Ok(root()?.join("artifacts").join(format!("{}.dsc", &key.to_hex()[..32])))
}

/// The file that this code was loaded from. In a shared library, such as the Python module, that is not the executable.
fn own_file() -> io::Result<PathBuf> {
    let (mappings, address) = (fs::read("/proc/self/maps")?, (own_file as *const ()).addr());
    let file_if_own = |line: &[u8]| {
        let mut bounds = line.split(|byte| b"- ".contains(byte));
        let mut bound = || usize::from_str_radix(str::from_utf8(bounds.next()?).ok()?, 16).ok();
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        (bound()?..bound()?).contains(&address).then(|| OsStr::from_bytes(path).into())
    };
    mappings.split(|&byte| byte == b'\n').find_map(file_if_own).ok_or(io::ErrorKind::NotFound.into())
}

fn read(path: &Path, recipe: &str) -> Result<Executable, String> {
    let artifact = Artifact::load(path).map_err(|error| error.to_string())?;
    if artifact.definition != recipe {
        return Err(format!("{} holds another model", path.display()));
    }
    Ok(artifact.executable)
}

fn write(path: &Path, artifact: &Artifact) -> Result<(), String> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir).map_err(|cause| format!("cannot create {}: {cause}", dir.display()))?;
    }
    artifact.save(path).map_err(|error| error.to_string())
}
