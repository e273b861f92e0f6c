//! Finds NVRTC, and has it compile translation units to cubins. That needs no GPU and no driver.
//!
//! Functions are looked up in the very file that was chosen. cudarc's own loader would prefer any `libnvrtc.so` on the
//! system's path, whatever its version, and it panics where a function is missing.

mod places;

use std::ffi::{CString, c_char, c_int};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, ptr, thread};

use cudarc::nvrtc::sys::nvrtcProgram;
use dsc_abi::executable::Chip;
use libloading::Library;

use self::places::{library_in, usual_folders};
use crate::Error;

/// The compute capabilities that code can be made for, in ascending order.
pub const CHIPS: [u16; 6] = [80, 86, 89, 90, 100, 120];

/// The oldest major version of NVRTC that is accepted. Older releases lack some of the chips, and none is tested.
const LEAST_MAJOR_VERSION: c_int = 13;

/// What the system's loader is asked for when no folder has the library.
const SYSTEM_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so"];

/// NVRTC's options. `-lineinfo` puts the PTX into the cubin. A register spill is an error, as it would make a kernel
/// slow with no other sign.
const OPTIONS: [&str; 4] = ["--std=c++17", "-lineinfo", "--ptxas-options=--warn-on-spills", "--ptxas-options=-Werror"];

/// The stack size of each compiling thread. NVRTC recurses, and expects the stack of a main thread.
const STACK_BYTES: usize = 64 << 20;

/// The newest of [`CHIPS`] whose code runs on a device. Code runs on later chips of its own generation only.
pub fn chip_for(sm: u16) -> Option<u16> {
    CHIPS.into_iter().rfind(|&chip| chip / 10 == sm / 10 && chip <= sm)
}

/// Why there is no NVRTC to compile with.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoNvrtc {
    #[error("compiling for CUDA needs NVRTC, which is in none of the usual toolkit, conda and pip places")]
    NotFound,
    #[error("DSC_NVRTC is {}, which is neither NVRTC nor a folder that holds libnvrtc.so", .0.display())]
    NotThere(PathBuf),
    #[error("cannot load {} as NVRTC: {cause}", path.display())]
    Unloadable { path: PathBuf, cause: String },
    #[error("{} is NVRTC {major}.{minor}, and dsc needs {LEAST_MAJOR_VERSION}.0 or later", path.display())]
    TooOld { path: PathBuf, major: c_int, minor: c_int },
}

/// NVIDIA's compiler library, loaded.
pub struct Nvrtc {
    path: PathBuf,
    version: (c_int, c_int),
    api: Api,
    /// The library and its built-in headers, which it opens by name and so finds only if they are loaded already.
    _libraries: Vec<Library>,
}

/// The result of an NVRTC call. Zero is success.
type Status = c_int;
type Strings = *const *const c_char;

struct Api {
    create: unsafe extern "C" fn(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut nvrtcProgram) -> Status,
    log: Product,
    ptx: Product,
    cubin: Product,
}

/// The pair of functions that fetch one result of a compilation.
#[derive(Clone, Copy)]
struct Product {
    size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
    copy: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> Status,
}

impl Nvrtc {
    /// Loads the NVRTC that `DSC_NVRTC` names, or else the first in the usual places that is new enough.
    pub fn find() -> Result<&'static Self, NoNvrtc> {
        static FOUND: OnceLock<Result<Nvrtc, NoNvrtc>> = OnceLock::new();
        let find = || match env::var_os("DSC_NVRTC").filter(|named| !named.is_empty()) {
            Some(named) => Self::named(named.as_ref()),
            None => Self::search(),
        };
        FOUND.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    /// Loads the library at `path`, or the one in that folder.
    fn named(path: &Path) -> Result<Self, NoNvrtc> {
        // The loader would search its own path for a bare name.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let file = if path.is_file() { Some(path.clone()) } else { library_in(&path) };
        Self::load(&file.ok_or(NoNvrtc::NotThere(path))?)
    }

    fn search() -> Result<Self, NoNvrtc> {
        let files = usual_folders().into_iter().filter_map(|folder| library_in(&folder));
        let mut problem = NoNvrtc::NotFound;
        for path in files.chain(SYSTEM_NAMES.map(PathBuf::from)) {
            match Self::load(&path) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(NoNvrtc::Unloadable { .. }) if path.is_relative() => {}
                Err(first) if matches!(problem, NoNvrtc::NotFound) => problem = first,
                Err(_) => {}
            }
        }
        Err(problem)
    }

    fn load(path: &Path) -> Result<Self, NoNvrtc> {
        let unloadable = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            NoNvrtc::Unloadable { path: path.to_owned(), cause }
        };
        // SAFETY: this is NVIDIA's library, or one that the user named as such. Its initialisers need nothing of us.
        let open = |path: &Path| unsafe { Library::new(path) }.map_err(unloadable);
        let library = open(path)?;
        macro_rules! function {
            ($name:expr) => {
                // SAFETY: each use has the type that `nvrtc.h` declares, and is kept no longer than the library.
                *unsafe { library.get($name) }.map_err(unloadable)?
            };
        }
        let version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status = function!("nvrtcVersion");
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to integers.
        unsafe { version(&raw mut major, &raw mut minor) };
        if major < LEAST_MAJOR_VERSION {
            return Err(NoNvrtc::TooOld { path: path.to_owned(), major, minor });
        }
        let api = Api {
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            log: Product { size: function!("nvrtcGetProgramLogSize"), copy: function!("nvrtcGetProgramLog") },
            ptx: Product { size: function!("nvrtcGetPTXSize"), copy: function!("nvrtcGetPTX") },
            cubin: Product { size: function!("nvrtcGetCUBINSize"), copy: function!("nvrtcGetCUBIN") },
        };
        let name = format!("libnvrtc-builtins.so.{major}.{minor}");
        let beside = path.canonicalize().map(|real| real.with_file_name(&name)).ok().filter(|file| file.is_file());
        let builtins = open(&beside.unwrap_or_else(|| name.into()))?;
        Ok(Self { path: path.to_owned(), version: (major, minor), api, _libraries: vec![library, builtins] })
    }

    /// The file, or the name by which the system's loader found it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The library's version, such as `13.0`.
    pub fn version(&self) -> String {
        format!("{}.{}", self.version.0, self.version.1)
    }

    /// A module for each of `units`, for each of `chips` in ascending order.
    pub fn cubins(&self, units: &[String], chips: &[u16]) -> Result<Vec<Chip>, Error> {
        self.compile_all(units, chips, self.api.cubin)
    }

    /// The PTX from which [`Self::cubins`] are made.
    pub fn ptx(&self, units: &[String], chips: &[u16]) -> Result<String, Error> {
        let chips = self.compile_all(units, chips, self.api.ptx)?;
        Ok(chips.iter().flat_map(|chip| &chip.modules).map(|module| text(module) + "\n").collect())
    }

    fn compile_all(&self, units: &[String], chips: &[u16], product: Product) -> Result<Vec<Chip>, Error> {
        if let Some(&sm) = chips.iter().find(|chip| !CHIPS.contains(chip)) {
            return Err(Error::UnknownChip(sm));
        }
        let chips: Vec<u16> = CHIPS.into_iter().filter(|chip| chips.contains(chip)).collect();
        let jobs: Vec<(u16, usize)> = chips.iter().flat_map(|&sm| (0..units.len()).map(move |at| (sm, at))).collect();
        let compiled = in_parallel(&jobs, |&(sm, module)| {
            self.compile(&units[module], module, sm, product).map_err(|log| Error::Nvrtc { sm, log })
        })?;
        let mut compiled = compiled.into_iter();
        Ok(chips.into_iter().map(|sm| Chip { sm, modules: compiled.by_ref().take(units.len()).collect() }).collect())
    }

    /// Compiles one translation unit for one chip. An error holds NVRTC's log.
    fn compile(&self, unit: &str, module: usize, sm: u16, product: Product) -> Result<Vec<u8>, String> {
        let c_string = |text: &str| CString::new(text).expect("generated text has no NUL");
        let (source, name) = (c_string(unit), c_string(&format!("module{module}.cu")));
        // Only this variant has wgmma. It runs on no later chip, and its generation has none.
        let chip = if sm == 90 { "-arch=sm_90a".to_owned() } else { format!("-arch=sm_{sm}") };
        let options: Vec<CString> = OPTIONS.into_iter().chain([&*chip]).map(c_string).collect();
        let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which this thread alone uses, from its creation to its destruction.
        unsafe {
            check((self.api.create)(&raw mut program, source.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null()))?;
            let outcome = match check((self.api.compile)(program, pointers.len() as c_int, pointers.as_ptr())) {
                Ok(()) => product.of(program),
                Err(status) => self.api.log.of(program).and_then(|log| Err(format!("{status}\n{}", text(&log)))),
            };
            (self.api.destroy)(&raw mut program);
            outcome
        }
    }
}

impl Product {
    /// # Safety
    /// `program` is alive, and comes from the library that these functions do.
    unsafe fn of(self, program: nvrtcProgram) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the caller vouches for the program.
        check(unsafe { (self.size)(program, &raw mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: as above, and there is room for the size that NVRTC gave.
        check(unsafe { (self.copy)(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

fn check(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("status {status}")) }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches(['\0', '\n']).to_owned()
}

/// Does each job on some core. The results, and which error is returned, do not depend on the timing.
fn in_parallel<Job: Sync, T: Send + Sync>(
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let results: Vec<OnceLock<Result<T, Error>>> = jobs.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let worker = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(job) = jobs.get(index) else { return };
            if results[index].get_or_init(|| work(job)).is_err() {
                next.store(jobs.len(), Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        let workers = thread::available_parallelism().map_or(1, NonZero::get).min(jobs.len());
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker).ok();
        if (0..workers).filter_map(spawn).count() == 0 {
            worker();
        }
    });
    // Jobs start in order, so only those after an error can be undone.
    results.into_iter().map_while(OnceLock::into_inner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_gets_the_newest_code_of_its_generation() {
        let expected = [None, Some(80), Some(86), Some(90), Some(100), None, Some(120)];
        assert_eq!([75, 80, 87, 90, 103, 110, 121].map(chip_for), expected);
    }
}
