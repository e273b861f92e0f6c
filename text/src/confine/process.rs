//! Starts and ends a worker's process.
//!
//! A worker is the running program, started again under another name. A constructor that runs before `main` sees that
//! name and never returns, so a program that links this crate has nothing to set up. If the crate is in a shared
//! library, the program has no such constructor. The worker is then the command that [`set_worker_command`] was given,
//! or else a fork.

use std::ffi::{OsString, c_void};
use std::io::{self, BufReader, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, panic, ptr};

use super::worker;

/// The first argument of a worker, which `ps` shows.
const NAME: &str = "dsc-text-worker";
const START_TIME: Duration = Duration::from_secs(30);

// SAFETY: the C library calls each entry of this section as a C function, which may ignore its arguments.
#[unsafe(link_section = ".init_array")]
#[used]
static CONSTRUCTOR: extern "C" fn() = before_main;

/// Whether the constructor has run here and could read the arguments. Otherwise a new process would run `main`.
static HAS_CONSTRUCTOR: AtomicBool = AtomicBool::new(false);

static WORKER_COMMAND: OnceLock<(OsString, Vec<OsString>)> = OnceLock::new();

/// Names a command that loads this shared library and calls [`become_worker`]. A fork would instead keep all of its
/// parent's memory alive. Only the first call has an effect.
pub fn set_worker_command(program: OsString, arguments: Vec<OsString>) {
    WORKER_COMMAND.get_or_init(|| (program, arguments));
}

extern "C" fn before_main() {
    match env::args_os().next() {
        Some(name) if name == NAME => become_worker(),
        name => HAS_CONSTRUCTOR.store(name.is_some(), Ordering::Relaxed),
    }
}

/// A child process that waits for jobs. It ends when this is dropped, or when its parent ends.
pub(super) struct Process {
    id: libc::pid_t,
    pub(super) socket: BufReader<UnixStream>,
}

impl Process {
    pub(super) fn start() -> io::Result<Self> {
        Self::execute().or_else(|_| Self::fork())
    }

    /// Starts a worker as a new program, which shares no memory and no lock with this process.
    pub(super) fn execute() -> io::Result<Self> {
        let mut command;
        if let Some((program, arguments)) = WORKER_COMMAND.get() {
            command = Command::new(program);
            command.args(arguments);
        } else if HAS_CONSTRUCTOR.load(Ordering::Relaxed) && is_in_main_program() {
            // This path names the running file even if that has been replaced.
            command = Command::new("/proc/self/exe");
            command.arg0(NAME);
        } else {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (ours, theirs) = UnixStream::pair()?;
        // The worker has a process group of its own, so that Ctrl-C does not reach it.
        let id = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?
            .id();
        // The command holds the worker's end of the socket, which would hide a worker that has failed to start.
        drop(command);
        Self::greeted(id.cast_signed(), ours)
    }

    /// Starts a worker as a copy of this process, for a program that cannot be started again as one.
    pub(super) fn fork() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: the child never returns into the caller's code, so no owner of the descriptors that it closes is used
        // again. The C library keeps its allocator and threads usable across a fork. Were the child to wait for a lock
        // of another thread, it would time out.
        let id = unsafe {
            let id = libc::fork();
            if id == 0 {
                libc::setpgid(0, 0);
                libc::dup2(theirs.as_raw_fd(), libc::STDIN_FILENO);
                // A pipe or a connection of the parent's would otherwise stay open for as long as the worker lives.
                if libc::syscall(libc::SYS_close_range, 1, libc::c_uint::MAX, 0) != 0 {
                    (1..libc::sysconf(libc::_SC_OPEN_MAX) as libc::c_int).for_each(|other| _ = libc::close(other));
                }
                become_worker();
            }
            id
        };
        if id == -1 {
            return Err(io::Error::last_os_error());
        }
        drop(theirs);
        Self::greeted(id, ours)
    }

    /// Waits for the byte by which a worker says that it is ready.
    fn greeted(id: libc::pid_t, socket: UnixStream) -> io::Result<Self> {
        let mut process = Self { id, socket: BufReader::new(socket) };
        process.socket.get_ref().set_read_timeout(Some(START_TIME))?;
        process.socket.read_exact(&mut [0])?;
        Ok(process)
    }

    /// Whether the worker is alive. This is also false in a fork of the process that started it, which must not use it.
    pub(super) fn is_running(&self) -> bool {
        // SAFETY: `waitpid` accepts a null pointer for the status.
        unsafe { libc::waitpid(self.id, ptr::null_mut(), libc::WNOHANG) == 0 }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            // SAFETY: the only pointer is a null one, which `waitpid` accepts. The child has not been waited for, so
            // the id is still its own.
            unsafe {
                libc::kill(self.id, libc::SIGKILL);
                libc::waitpid(self.id, ptr::null_mut(), 0);
            }
        }
    }
}

/// Does the jobs that come on standard input, which has to be the socket of a worker, and then ends the process.
pub fn become_worker() -> ! {
    // SAFETY: standard input is the socket, and nothing else in this process uses it.
    let socket = unsafe { UnixStream::from_raw_fd(libc::STDIN_FILENO) };
    // The parent sees any failure as an answer that is cut short.
    let _ = panic::catch_unwind(|| worker::serve(&socket));
    // SAFETY: this ends the process without running the exit handlers, which are the program's.
    unsafe { libc::_exit(0) }
}

/// Whether this code is in the same file as the program's entry point.
fn is_in_main_program() -> bool {
    let file_of = |address: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` does not read through the address, and it has filled `info` unless it returns 0.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
    };
    // SAFETY: `getauxval` takes no pointer.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) };
    file_of(entry as *const c_void).is_some_and(|program| file_of(before_main as *const c_void) == Some(program))
}
