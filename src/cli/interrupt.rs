//! Handles Ctrl-C. Usually the handler removes large temporary files, and ends the process at once and in silence. In
//! `dsc chat` it only sets a flag, which stops the current reply.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// The files to remove if a signal ends the process. There is a slot for each that a command can write at once.
static UNFINISHED_FILES: [OnceLock<CString>; 2] = [const { OnceLock::new() }; 2];

/// Has `path` removed if a signal ends the process. Only the first two calls have an effect.
pub(super) fn remove_on_interrupt(path: &Path) {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return };
    if !UNFINISHED_FILES.iter().any(|slot| slot.set(path.clone()).is_ok()) {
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

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A guard during whose life the first Ctrl-C only sets a flag. A second ends the process, in case a step is long.
pub(super) struct Interruption {
    earlier_handler: libc::sighandler_t,
}

impl Interruption {
    pub(super) fn catch() -> Self {
        IS_INTERRUPTED.store(false, Ordering::Relaxed);
        // SAFETY: the handler has the signature that `signal` expects, and is safe to run at any moment.
        let earlier_handler = unsafe { libc::signal(libc::SIGINT, note as extern "C" fn(c_int) as libc::sighandler_t) };
        Self { earlier_handler }
    }

    pub(super) fn has_come(&self) -> bool {
        IS_INTERRUPTED.load(Ordering::Relaxed)
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        // SAFETY: this puts back what `signal` returned.
        unsafe { libc::signal(libc::SIGINT, self.earlier_handler) };
    }
}

extern "C" fn note(signal: c_int) {
    if IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
        remove_and_die(signal);
    }
}

/// Removes the files that were given to [`remove_on_interrupt`]. A signal handler may call it.
pub(super) fn remove_unfinished() {
    for path in UNFINISHED_FILES.iter().filter_map(OnceLock::get) {
        // SAFETY: `unlink` is async-signal-safe, `get` never blocks, and each path ends in a NUL.
        unsafe { libc::unlink(path.as_ptr()) };
    }
}

extern "C" fn remove_and_die(signal: c_int) {
    remove_unfinished();
    // SAFETY: both functions are async-signal-safe.
    unsafe {
        // Dying of the signal, and not by `exit`, tells the shell to stop the script that ran this.
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
