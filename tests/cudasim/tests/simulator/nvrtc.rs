//! Compiles CUDA C++ to a cubin.

use std::ffi::{CString, c_char, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;

type Program = *mut c_void;

static LIBRARIES: LazyLock<[Library; 2]> = LazyLock::new(|| {
    let installed = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/nvrtc/nvidia/cu13/lib");
    let named = std::env::var_os("DSC_NVRTC").map_or(installed.into(), PathBuf::from);
    let folder = if named.is_file() { named.parent().unwrap() } else { &named };
    ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"].map(|name| {
        // SAFETY: NVRTC's initialisers have no preconditions.
        unsafe { Library::new(folder.join(name)) }.expect("NVRTC is needed; scripts/test installs it")
    })
});

pub(crate) fn compile(source: &str, options: &[&str]) -> Vec<u8> {
    type Create = unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, i32, *const u8, *const u8) -> i32;
    type Compile = unsafe extern "C" fn(Program, i32, *const *const c_char) -> i32;
    let (nvrtc, source) = (&LIBRARIES[1], CString::new(source).unwrap());
    let options: Vec<_> = options.iter().map(|&option| CString::new(option).unwrap()).collect();
    let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = null_mut();
    // SAFETY: these are the signatures of nvrtc.h, and each buffer has the size that NVRTC asked for.
    unsafe {
        let create = nvrtc.get::<Create>("nvrtcCreateProgram").unwrap();
        assert_eq!(create(&mut program, source.as_ptr(), c"test.cu".as_ptr(), 0, null(), null()), 0);
        let status =
            nvrtc.get::<Compile>("nvrtcCompileProgram").unwrap()(program, pointers.len() as i32, pointers.as_ptr());
        let [log, cubin] = ["nvrtcGetProgramLog", "nvrtcGetCUBIN"].map(|getter| {
            let mut size = 0;
            nvrtc.get::<unsafe extern "C" fn(Program, &mut usize) -> i32>(&format!("{getter}Size")).unwrap()(
                program, &mut size,
            );
            let mut bytes = vec![0; size];
            nvrtc.get::<unsafe extern "C" fn(Program, *mut u8) -> i32>(getter).unwrap()(program, bytes.as_mut_ptr());
            bytes
        });
        nvrtc.get::<unsafe extern "C" fn(&mut Program) -> i32>("nvrtcDestroyProgram").unwrap()(&mut program);
        assert_eq!(status, 0, "{}", String::from_utf8_lossy(&log));
        cubin
    }
}
