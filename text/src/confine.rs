//! Runs untrusted work in worker processes, under limits on its time and memory.
//!
//! Counting a template's steps is not enough: one step can double a string or walk a list of any length, and a failed
//! allocation or an overflowed stack ends the whole process that it happens in. Compiling a schema is as risky.
//!
//! A worker is started when no other is free, and then does one job after another until a job breaks a limit. A job and
//! its answer are each one line of JSON.

mod process;
mod worker;

use std::io::{self, BufRead, ErrorKind, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;

use self::process::Process;
pub use self::process::{become_worker, set_worker_command};
pub(crate) use self::worker::Job;
use self::worker::{Answer, MEMORY_MIB};

/// Why the confined work gave no result.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Stopped {
    #[error("it did not finish within {0:?}")]
    Time(Duration),
    #[error("it needs more than {MEMORY_MIB} MiB of memory, or nests values too deeply")]
    Memory,
    #[error("it asks for something that its engine cannot do")]
    Panic,
    #[error("no process could be started for it: {0}")]
    System(#[from] io::Error),
}

/// A worker that one thread has to itself. Dropping it ends its process.
pub(crate) struct Worker {
    process: Process,
    /// The id of the vocabulary that the worker has been sent, and compiles schemas for.
    pub(crate) vocabulary: Option<u64>,
    /// Whether the worker has grown so much that it should be replaced.
    is_spent: bool,
}

fn idle_workers() -> MutexGuard<'static, Vec<Worker>> {
    static IDLE: Mutex<Vec<Worker>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lends a worker to `work`, and keeps it for the next caller unless it has failed.
pub(crate) fn with_worker<T>(work: impl FnOnce(&mut Worker) -> Result<T, Stopped>) -> Result<T, Stopped> {
    let idle = std::iter::from_fn(|| idle_workers().pop()).find(|worker| worker.process.is_running());
    let mut worker = idle.map_or_else(|| Process::start().map(Worker::new), Ok)?;
    let result = work(&mut worker)?;
    if !worker.is_spent {
        idle_workers().push(worker);
    }
    Ok(result)
}

impl Worker {
    fn new(process: Process) -> Self {
        Self { process, vocabulary: None, is_spent: false }
    }

    /// Runs `job`, and returns its result. `T` must be the type that this kind of job gives.
    pub(crate) fn run<T: DeserializeOwned>(&mut self, job: &Job) -> Result<T, Stopped> {
        self.run_within(job.time(), job)
    }

    fn run_within<T: DeserializeOwned>(&mut self, time: Duration, job: &Job) -> Result<T, Stopped> {
        let mut line = serde_json::to_vec(job).map_err(io::Error::from)?;
        line.push(b'\n');
        let socket = &mut self.process.socket;
        socket.get_ref().set_write_timeout(Some(time))?;
        socket.get_ref().set_read_timeout(Some(time))?;
        let sent = socket.get_mut().write_all(&line);
        line.clear();
        sent.and_then(|()| socket.read_until(b'\n', &mut line)).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Stopped::Time(time),
            _ => Stopped::Memory,
        })?;
        let answer: Answer<T> = serde_json::from_slice(&line).map_err(|_| Stopped::Memory)?;
        self.is_spent |= answer.is_spent;
        answer.result.ok_or(Stopped::Panic)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::jinja::Rendering;

    const PATIENCE: Duration = Duration::from_secs(300);

    fn render(worker: &mut Worker, time: Duration, source: &str) -> Result<Value, Stopped> {
        worker.run_within(time, &Job::Render(Rendering::new(source, json!({"text": "é\n"}))))
    }

    fn both_kinds() -> [Worker; 2] {
        [Process::execute(), Process::fork()].map(|process| Worker::new(process.unwrap()))
    }

    #[test]
    fn one_worker_does_many_jobs_and_each_result_comes_back_whole() {
        for mut worker in both_kinds() {
            for count in [1, 1 << 18, 2] {
                let result = render(&mut worker, PATIENCE, &format!("{{{{ text * {count} }}}}")).unwrap();
                assert_eq!(result["Ok"], "é\n".repeat(count));
            }
            assert!(worker.process.is_running() && !worker.is_spent);
        }
    }

    #[test]
    fn each_way_to_fail_is_told_apart() {
        for mut worker in both_kinds() {
            let slow = "{% for i in range(99999) %}{% set s = (text * (999999 + i)) | upper %}{% endfor %}";
            assert!(matches!(render(&mut worker, Duration::from_millis(20), slow), Err(Stopped::Time(_))));
        }
        for mut worker in both_kinds() {
            assert!(matches!(render(&mut worker, PATIENCE, "{{ 'a\nb' | indent(10**12) }}"), Err(Stopped::Memory)));
        }
        for mut worker in both_kinds() {
            let without_vocabulary = Job::Schema(String::new());
            assert!(matches!(worker.run_within::<Value>(PATIENCE, &without_vocabulary), Err(Stopped::Panic)));
        }
    }
}
