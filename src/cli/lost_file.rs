//! Ends the process with a message if a mapped file of weights is cut short or unplugged.
//!
//! The system reports that as SIGBUS in the middle of a kernel, from where there is no way back.

use std::ffi::{c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{mem, ptr};

use super::interrupt;

const PROBLEM: &str = " can no longer be read, as it was cut short or its disk has gone\n  \
                       help: put the file back and run again; to change it during a run, rename a new file over it\n";

pub(super) fn report_on_fault() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = report as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn report(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid `info`, which has an address if its code is that of a fault.
    let address = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr().addr()) };
    if let Some(address) = address {
        // Other threads that fault wait in this call, so the message appears once.
        dsc_checkpoint::with_file_at(address, |file| {
            for part in [b"error: ", file.as_os_str().as_bytes(), PROBLEM.as_bytes()] {
                // SAFETY: `write` is async-signal-safe, and reads only the bytes of `part`.
                unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
            }
            interrupt::remove_unfinished();
            // SAFETY: `_exit` is async-signal-safe.
            unsafe { libc::_exit(1) }
        });
    }
    interrupt::remove_and_die(signal);
}
