//! SIGBUS in a program that uses the crate. A fault ends the process, so each case runs in a child of its own.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::{env, hint, mem, ptr};

use dsc_checkpoint::{Checkpoint, Dtype, Listing};
use memmap2::Mmap;

const TEST: &str = "only_a_fault_in_a_checkpoint_is_taken_from_the_programs_own_handler";
const BYTES: usize = 1 << 18;

extern "C" fn plain_handler(_: c_int) {
    // SAFETY: `_exit` is async-signal-safe.
    unsafe { libc::_exit(41) }
}

extern "C" fn informed_handler(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: `_exit` is async-signal-safe, and a handler is given a valid `info`.
    unsafe { libc::_exit(if (*info).si_code == libc::BUS_ADRERR { 42 } else { 43 }) }
}

/// Installs the program's `handler`, maps a checkpoint and a file of the program's own, and reads the one that is
/// `cut`.
fn fault(handler: &str, cut: &str) {
    // SAFETY: zeros are a valid `sigaction` and `rlimit`, and each handler has the signature that its flags call for.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &mem::zeroed());
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = match handler {
            "plain" => (plain_handler as *const () as libc::sighandler_t, 0),
            "informed" => (informed_handler as *const () as libc::sighandler_t, libc::SA_SIGINFO),
            "ignore" => (libc::SIG_IGN, 0),
            _ => (libc::SIG_DFL, 0),
        };
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
    let mut listing = Listing::default();
    listing.add("weight", &Dtype::U8, &[BYTES]);
    fs::write("model.safetensors", [listing.header(), vec![1; BYTES]].concat()).unwrap();
    fs::write("own", vec![1; BYTES]).unwrap();
    let checkpoint = Checkpoint::open(Path::new(".")).unwrap();
    // SAFETY: the one change to the file is the cut, whose fault is what is tested.
    let own = unsafe { Mmap::map(&File::open("own").unwrap()) }.unwrap();
    File::create(cut).unwrap();
    let bytes = if cut == "own" { &own[..] } else { checkpoint.require("weight").unwrap().data };
    hint::black_box(hint::black_box(bytes)[BYTES - 1]);
}

#[test]
fn only_a_fault_in_a_checkpoint_is_taken_from_the_programs_own_handler() {
    if let (Ok(handler), Ok(cut)) = (env::var("DSC_TEST_HANDLER"), env::var("DSC_TEST_CUT")) {
        return fault(&handler, &cut);
    }
    for (handler, cut, status, signal) in [
        ("none", "model.safetensors", Some(1), None),
        ("informed", "model.safetensors", Some(1), None),
        ("none", "own", None, Some(libc::SIGBUS)),
        ("ignore", "own", None, Some(libc::SIGBUS)),
        ("plain", "own", Some(41), None),
        ("informed", "own", Some(42), None),
    ] {
        let (dir, mut child) = (tempfile::tempdir().unwrap(), Command::new(env::current_exe().unwrap()));
        child.args([TEST, "--exact"]).current_dir(&dir).env("DSC_TEST_HANDLER", handler).env("DSC_TEST_CUT", cut);
        let done = child.output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        assert_eq!((done.status.code(), done.status.signal()), (status, signal), "{handler}, {cut}: {said}");
        assert_eq!(said.contains("model.safetensors can no longer be read"), cut != "own", "{handler}, {cut}: {said}");
    }
}
