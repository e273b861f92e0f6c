//! Ends the process with a message if a mapped file is cut short or unplugged.
//!
//! The system reports that as SIGBUS in the middle of a kernel, from where there is no way back. The handler is
//! installed when the first file is mapped. Any other SIGBUS goes where it would have gone before that.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::{mem, ptr};

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const PROBLEM: &str = " can no longer be read, as it was cut short or its disk has gone\n  \
                       help: put the file back and run again; to change it during a run, rename a new file over it\n";

/// The addresses of each file that is mapped. No mapped byte is read while this is locked, so a thread that faults
/// does not hold it.
static MAPPINGS: Mutex<Vec<(Range<usize>, PathBuf)>> = Mutex::new(Vec::new());

/// The action for SIGBUS that was in place before our handler was installed.
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

static BEFORE_EXIT: OnceLock<fn()> = OnceLock::new();

/// Registers `tidy` to be called before a lost file ends the process. It runs in a signal handler. Only the first call
/// has an effect.
pub fn before_exit_on_lost_file(tidy: fn()) {
    BEFORE_EXIT.get_or_init(|| tidy);
}

/// Registers a mapping, so that a fault within `bytes` is reported as the loss of the file at `path`.
pub(crate) fn watch(bytes: &[u8], path: &Path) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(install);
    let Range { start, end } = bytes.as_ptr_range();
    mappings().push((start.addr()..end.addr(), path.to_owned()));
}

/// Undoes [`watch`], before the bytes are unmapped.
pub(crate) fn forget(bytes: &[u8]) {
    mappings().retain(|(addresses, _)| addresses.start != bytes.as_ptr().addr());
}

fn mappings() -> MutexGuard<'static, Vec<(Range<usize>, PathBuf)>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        EARLIER.get_or_init(|| action);
        // The earlier handler is called within ours, so it keeps its mask. It may also need the thread's spare stack.
        action.sa_sigaction = handle as Handler as libc::sighandler_t;
        action.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `info`, which has an address if its code is that of a fault.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    // Other threads that fault wait for the lock, so the message appears once.
    if code == libc::BUS_ADRERR
        && let Some((_, file)) = mappings().iter().find(|(addresses, _)| addresses.contains(&address))
    {
        report_and_exit(file);
    }
    let Some(earlier) = EARLIER.get() else { return };
    // SAFETY: `signal` and `raise` are async-signal-safe, and the flags say which signature the earlier handler has.
    unsafe {
        match earlier.sa_sigaction {
            // Only a signal that a process has sent can be ignored, and those have no positive code.
            libc::SIG_IGN if code <= 0 => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            handler => {
                if earlier.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                match earlier.sa_flags & libc::SA_SIGINFO {
                    0 => mem::transmute::<libc::sighandler_t, extern "C" fn(c_int)>(handler)(signal),
                    _ => mem::transmute::<libc::sighandler_t, Handler>(handler)(signal, info, context),
                }
            }
        }
    }
}

fn report_and_exit(file: &Path) -> ! {
    for part in [b"error: ", file.as_os_str().as_bytes(), PROBLEM.as_bytes()] {
        // SAFETY: `write` is async-signal-safe, and reads only the bytes of `part`.
        unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
    }
    if let Some(tidy) = BEFORE_EXIT.get() {
        tidy();
    }
    // SAFETY: `_exit` is async-signal-safe.
    unsafe { libc::_exit(1) }
}
