//! Runs untrusted work in a forked process, under limits on its time and memory.
//!
//! Counting a template's steps is not enough: one step can double a string or walk a list of any length, and a failed
//! allocation or an overflowed stack ends the whole process that it happens in. Compiling a schema is as risky.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) time: Duration,
    /// The memory that the child may map beyond what the process has already.
    pub(crate) memory_mib: u64,
}

/// Why the confined work gave no result.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Stopped {
    #[error("it did not finish within {0:?}")]
    Time(Duration),
    #[error("it needs more than {0} MiB of memory, or nests values too deeply")]
    Memory(u64),
    #[error("it asks for something that its engine cannot do")]
    Panic,
    #[error("no process could be started for it: {0}")]
    System(#[from] io::Error),
}

/// Held while a child's end of its socket is open here, so that no other child inherits it and keeps it open.
static FORKING: Mutex<()> = Mutex::new(());

/// Runs `work` in a forked child, and returns its result. It may allocate but must take no other lock: the child has
/// none of the other threads.
pub(crate) fn run<T: Serialize + DeserializeOwned>(limits: Limits, work: impl FnOnce() -> T) -> Result<T, Stopped> {
    let address_space = mapped_bytes()? + (limits.memory_mib << 20);
    let forking = FORKING.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(limits.time))?;
    // SAFETY: the child never returns into the caller's code. It uses only the allocator, which the C library keeps
    // usable across a fork, and system calls. Were it to wait for a lock of another thread, it would time out.
    let child = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error().into()),
        0 => serve(theirs, address_space, limits.time, work),
        child => child,
    };
    drop((theirs, forking));

    let mut answer = Vec::new();
    let read = ours.read_to_end(&mut answer);
    // SAFETY: these calls take no memory of ours. A child that has not closed its socket is alive, so the id is its
    // own.
    unsafe {
        if read.is_err() {
            libc::kill(child, libc::SIGKILL);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    read.map_err(|_| Stopped::Time(limits.time))?;
    let result: Option<T> = serde_json::from_slice(&answer).map_err(|_| Stopped::Memory(limits.memory_mib))?;
    result.ok_or(Stopped::Panic)
}

/// The whole life of the child.
fn serve<T: Serialize>(socket: UnixStream, address_space: u64, time: Duration, work: impl FnOnce() -> T) -> ! {
    // The parent keeps the time. The limit here ends a child that outlives it.
    for (resource, most) in [(libc::RLIMIT_AS, address_space), (libc::RLIMIT_CPU, time.as_secs() + 2)] {
        let mut limit = libc::rlimit { rlim_cur: most, rlim_max: most };
        // SAFETY: `limit` is valid for both calls.
        unsafe {
            libc::getrlimit(resource, &mut limit);
            limit.rlim_cur = limit.rlim_cur.min(most);
            libc::setrlimit(resource, &limit);
        }
    }
    // SAFETY: these calls take no memory of ours. Without them a failed allocation would print, and dump core.
    unsafe {
        libc::close(libc::STDERR_FILENO);
        libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
    }
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    let mut socket = io::BufWriter::new(socket);
    // The parent sees a failure here as an answer that is cut short.
    let _ = serde_json::to_writer(&mut socket, &result).map(|()| socket.flush());
    // SAFETY: this ends the process without running the exit handlers, which are the parent's.
    unsafe { libc::_exit(0) }
}

fn mapped_bytes() -> io::Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB"));
    let kib = size.and_then(|size| size.trim().parse::<u64>().ok());
    kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other("/proc/self/status has no VmSize"))
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const LIMITS: Limits = Limits { time: Duration::from_secs(60), memory_mib: 64 };

    #[test]
    fn a_result_comes_back_whole() {
        assert_eq!(run(LIMITS, || "é\n".repeat(1 << 18)).unwrap(), "é\n".repeat(1 << 18));
    }

    #[test]
    fn each_way_to_fail_is_told_apart() {
        let endless = || while black_box(true) {};
        let hurried = Limits { time: Duration::from_millis(50), ..LIMITS };
        assert!(matches!(run(hurried, endless), Err(Stopped::Time(_))));
        assert!(matches!(run(LIMITS, || black_box(vec![0u8; 1 << 30]).len()), Err(Stopped::Memory(64))));
        assert!(matches!(run::<u8>(LIMITS, || std::panic::resume_unwind(Box::new(()))), Err(Stopped::Panic)));
    }
}
