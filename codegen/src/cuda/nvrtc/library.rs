//! Loads NVRTC's functions, and compiles one translation unit with them.
//!
//! Functions are looked up in the very file that was chosen. cudarc's own loader would prefer any `libnvrtc.so` on the
//! system's path, whatever its version, and it panics where a function is missing.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr;

use cudarc::nvrtc::sys::nvrtcProgram;
use dsc_abi::cuda::Version;
use libloading::Library;

use super::find::{NoNvrtc, OLDEST};

/// NVRTC's options. `-lineinfo` puts the PTX into the cubin, and only a verbose assembler tells of slow code.
const OPTIONS: [&str; 2] = ["--std=c++17", "-lineinfo"];
const VERBOSE: &str = "--ptxas-options=--verbose";

/// The options that generated code is compiled with for the chip `sm`.
pub fn nvrtc_options(sm: u16) -> Vec<String> {
    // Only this variant has wgmma. It runs on no later chip, and its generation has none.
    let chip = if sm == 90 { "-arch=sm_90a".to_owned() } else { format!("-arch=sm_{sm}") };
    OPTIONS.map(str::to_owned).into_iter().chain([chip]).collect()
}

/// NVIDIA's compiler library, loaded.
pub struct Nvrtc {
    path: PathBuf,
    version: Version,
    api: Api,
    /// The library and its built-in headers, which it opens by name and so finds only if they are loaded already.
    _libraries: Vec<Library>,
}

/// The kind of code that a compilation produces.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Ptx,
    Cubin,
}

/// The result of an NVRTC call. Zero is success.
type Status = c_int;
type Strings = *const *const c_char;

/// The functions of `nvrtc.h` that dsc calls.
struct Api {
    create: unsafe extern "C" fn(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(nvrtcProgram, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut nvrtcProgram) -> Status,
    log: Getters,
    ptx: Getters,
    cubin: Getters,
}

/// The pair of functions that fetch one result of a compilation.
#[derive(Clone, Copy)]
struct Getters {
    size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
    copy: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> Status,
}

impl Nvrtc {
    pub(super) fn load(path: &Path) -> Result<Self, NoNvrtc> {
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
        let ask: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status = function!("nvrtcVersion");
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers, which the function only writes.
        unsafe { ask(&raw mut major, &raw mut minor) };
        let version = Version::new(major.unsigned_abs(), minor.unsigned_abs());
        if version < OLDEST {
            return Err(NoNvrtc::TooOld { path: path.to_owned(), version });
        }
        let api = Api {
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            log: Getters { size: function!("nvrtcGetProgramLogSize"), copy: function!("nvrtcGetProgramLog") },
            ptx: Getters { size: function!("nvrtcGetPTXSize"), copy: function!("nvrtcGetPTX") },
            cubin: Getters { size: function!("nvrtcGetCUBINSize"), copy: function!("nvrtcGetCUBIN") },
        };
        let name = format!("libnvrtc-builtins.so.{version}");
        let beside = path.canonicalize().map(|real| real.with_file_name(&name)).ok().filter(|file| file.is_file());
        let builtins = open(&beside.unwrap_or_else(|| name.into()))?;
        Ok(Self { path: path.to_owned(), version, api, _libraries: vec![library, builtins] })
    }

    /// The file, or the name by which the system's loader found it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Compiles one translation unit for one chip, and gives the output and the log. An error holds the log too.
    pub(super) fn compile(
        &self,
        unit: &str,
        module: usize,
        sm: u16,
        output: Output,
    ) -> Result<(Vec<u8>, String), String> {
        let c_string = |text: &str| CString::new(text).expect("generated text has no NUL");
        let (source, name) = (c_string(unit), c_string(&format!("module{module}.cu")));
        let common = nvrtc_options(sm);
        // This leaves out built-in headers that the prelude has no use for, and saves a tenth of the time.
        let minimal = (self.version.major >= 13).then_some("--minimal");
        let options: Vec<CString> =
            common.iter().map(String::as_str).chain(minimal).chain([VERBOSE]).map(c_string).collect();
        let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let getters = match output {
            Output::Ptx => self.api.ptx,
            Output::Cubin => self.api.cubin,
        };
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which this thread alone uses, from its creation to its destruction.
        unsafe {
            check((self.api.create)(&raw mut program, source.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null()))?;
            let compiled = check((self.api.compile)(program, pointers.len() as c_int, pointers.as_ptr()));
            let outcome = self.api.log.of(program).and_then(|log| match compiled {
                Ok(()) => Ok((getters.of(program)?, text(&log))),
                Err(status) => Err(format!("{status}\n{}", text(&log))),
            });
            (self.api.destroy)(&raw mut program);
            outcome
        }
    }
}

impl Getters {
    /// Copies this result out of `program`.
    ///
    /// # Safety
    /// `program` is alive, and comes from the library that these functions do.
    unsafe fn of(self, program: nvrtcProgram) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the caller vouches for the program.
        check(unsafe { (self.size)(program, &raw mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: the caller vouches for the program, and `bytes` has the size that NVRTC gave.
        check(unsafe { (self.copy)(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

fn check(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("status {status}")) }
}

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches(['\0', '\n']).to_owned()
}
