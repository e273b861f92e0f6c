//! Compiles a definition through the compile cache, which holds artifacts that are each named by a hash of all that
//! determines them.
//!
//! An entry is written under a temporary name and renamed, and compiling is deterministic, so any number of processes
//! may fill the cache at once without a lock. Trouble with the cache costs only time, so it is never an error.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use dsc_abi::executable::Executable;
use dsc_kernels::Isa;
use dsc_runtime::cuda::ensure_driver_loads;
use dsc_runtime::{Artifact, cpu_name};

use super::Compiled;
use crate::compile::{self, generate_with_slowdowns, plan};
use crate::{Definition, Notice, Notify, Result, Target, cache};

impl Definition {
    /// Compiles the program, unless the compile cache has it.
    pub fn compile(self, notify: &Notify) -> Result<Compiled> {
        self.check_split()?;
        let executable = get_or_compile(&self, notify)?;
        Ok(Compiled::new(self, executable))
    }

    /// Compiles everything but the cubins. That is quick, so the compile cache is not used.
    pub fn outline(self) -> Result<Compiled> {
        self.check_split()?;
        let (program, options) = (self.program(), self.compile_options());
        let executable = compile::outline(&program, &plan(&program, options)?, options)?;
        Ok(Compiled::new(self, executable))
    }
}

/// The code for `definition`, from the cache if it is there. Otherwise it is compiled and stored.
pub(super) fn get_or_compile(definition: &Definition, notify: &Notify) -> Result<Executable> {
    cache::clear_leftovers();
    let recipe = definition.recipe_json();
    let entry = entry_path(&recipe, definition.target());
    if let Some(path) = entry.as_ref().ok().filter(|path| path.exists()) {
        match read(path, &recipe) {
            // This driver cannot load the cached cubins, but the user may since have installed an NVRTC that suits it.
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

fn entry_path(recipe: &str, target: Target) -> Result<PathBuf, String> {
    // The version alone would not tell two builds of a checkout apart, and hashing the program takes too long.
    let program =
        own_file().and_then(fs::metadata).map_err(|cause| format!("cannot identify the running program: {cause}"))?;
    let build = (env!("CARGO_PKG_VERSION"), program.size(), program.mtime(), program.mtime_nsec());
    // Machines may share a home folder. The recipe names a GPU's chip, but not the CPU.
    let machine = (target == Target::Cpu).then(|| (cpu_name(), Isa::detect()));
    let key = blake3::hash(format!("{build:?}\n{machine:?}\n{recipe}").as_bytes());
    Ok(cache::root()?.join("artifacts").join(format!("{}.dsc", &key.to_hex()[..32])))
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
