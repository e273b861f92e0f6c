//! The main loop of a worker process, which reads jobs and runs each under the limits.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use llguidance::ParserFactory;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::jinja::Rendering;
use crate::matcher;

/// The memory that a job may map beyond what its worker has already.
pub(super) const MEMORY_MIB: u64 = 512;
/// The growth after which a worker is replaced. A template can leak values that refer to themselves.
const MAX_GROWTH_MIB: u64 = 256;

/// A piece of untrusted work.
#[derive(Deserialize, Serialize)]
pub(crate) enum Job {
    /// Renders a template. It gives the result of [`Rendering::run`].
    Render(Rendering),
    /// Keeps the bytes of each token for the schemas that follow. It gives a `Result<(), String>`.
    Vocabulary(Vec<Vec<u8>>),
    /// Compiles a grammar in Lark's notation, and drops it. It gives a `Result<(), String>`.
    Schema(String),
}

/// A worker's reply to a job.
#[derive(Deserialize, Serialize)]
pub(super) struct Answer<T> {
    /// The job's result, unless it panicked.
    pub(super) result: Option<T>,
    /// Whether the worker should be given no more jobs.
    pub(super) is_spent: bool,
}

impl Job {
    pub(super) fn time(&self) -> Duration {
        Duration::from_secs(match self {
            // Unit tests tell the other limits apart, and on a busy machine this one would come first.
            _ if cfg!(test) => 300,
            Self::Render(_) | Self::Schema(_) => 5,
            Self::Vocabulary(_) => 60,
        })
    }

    fn stack_bytes(&self) -> usize {
        match self {
            Self::Render(_) | Self::Vocabulary(_) => 8 << 20,
            // The caller compiles a schema again once it has passed here, and a thread has 2 MiB by default.
            Self::Schema(_) => 3 << 19,
        }
    }

    fn run(self, parsers: &mut Option<ParserFactory>) -> Value {
        match self {
            Self::Render(rendering) => json!(rendering.run()),
            Self::Vocabulary(words) => json!(matcher::factory(&words).map(|factory| *parsers = Some(factory))),
            Self::Schema(lark) => {
                json!(matcher::compile(parsers.as_ref().expect("a vocabulary comes first"), lark).map(drop))
            }
        }
    }
}

/// Answers jobs until the socket is closed.
pub(super) fn serve(mut socket: &UnixStream) -> io::Result<()> {
    let mut inherited = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `inherited` is valid, and the other calls take no pointers.
    unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut inherited);
        // A failed allocation would otherwise dump core.
        libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
    }
    let set_limits = |address_space: u64, seconds: u64| {
        let limit = libc::rlimit { rlim_cur: address_space.min(inherited.rlim_cur), ..inherited };
        // SAFETY: `limit` is valid, and `alarm` takes no pointer.
        unsafe {
            libc::setrlimit(libc::RLIMIT_AS, &limit);
            libc::alarm(seconds as libc::c_uint);
        }
    };
    let (mut parsers, resident_at_start) = (None, own_bytes("VmRSS:")?);
    socket.write_all(b"\n")?;
    for line in BufReader::new(socket).lines() {
        let job: Job = serde_json::from_str(&line?)?;
        // The parent keeps the time. The alarm ends a worker that outlives it.
        set_limits(own_bytes("VmSize:")? + (MEMORY_MIB << 20), 2 * job.time().as_secs());
        let result = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(job.stack_bytes());
            builder.spawn_scoped(scope, || job.run(&mut parsers)).map(|running| running.join().ok())
        })?;
        set_limits(libc::RLIM_INFINITY, 0);
        let is_spent = own_bytes("VmRSS:")? > resident_at_start + (MAX_GROWTH_MIB << 20);
        let mut answer = serde_json::to_vec(&Answer { result, is_spent })?;
        answer.push(b'\n');
        socket.write_all(&answer)?;
    }
    Ok(())
}

/// One of the sizes that the kernel reports for this process.
fn own_bytes(label: &str) -> io::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
    let kib = size.and_then(|size| size.trim().parse::<u64>().ok());
    kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other(format!("/proc/self/status has no {label}")))
}
