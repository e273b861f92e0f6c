//! Removes large temporary files on Ctrl-C, which otherwise ends the process at once and in silence, as it should.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

/// One for each file that a command can write at once.
static DOOMED: [OnceLock<CString>; 2] = [const { OnceLock::new() }; 2];

/// Has `path` removed if a signal ends the process. Only the first two calls have an effect.
pub(super) fn remove_on_interrupt(path: &Path) {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return };
    if !DOOMED.iter().any(|slot| slot.set(path.clone()).is_ok()) {
        return;
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler has the signature that `signal` expects, and is safe to run at any moment.
        unsafe {
            // Under `nohup`, or in the background of a script, a signal is ignored and has to stay so.
            if libc::signal(signal, remove_and_die as extern "C" fn(c_int) as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

extern "C" fn remove_and_die(signal: c_int) {
    // SAFETY: these three functions are async-signal-safe, `get` never blocks, and each path ends in a NUL.
    unsafe {
        for path in DOOMED.iter().filter_map(OnceLock::get) {
            libc::unlink(path.as_ptr());
        }
        // Dying of the signal, and not by `exit`, tells the shell to stop the script that ran this.
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
