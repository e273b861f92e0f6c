//! Progress on standard error: a bar on a terminal, and an occasional line in a log.

use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::workers::lock;

const BAR: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// Downloads smaller than this are over before a report could be read.
const WORTH_REPORTING: u64 = 1_000_000;

/// One count of bytes over all the files of a download.
pub(crate) struct Progress {
    subject: String,
    total: u64,
    state: Mutex<State>,
}

struct State {
    output: Output,
    done: u64,
    /// How much of `done` belongs to each file.
    held: Vec<u64>,
}

enum Output {
    Silent,
    Bar(ProgressBar),
    Lines { due: Instant },
}

impl Progress {
    /// Of the `total` bytes, `cached` are in files that are not fetched, and `held` in each of those that are.
    pub(crate) fn new(visible: bool, subject: String, total: u64, cached: u64, held: Vec<u64>) -> Progress {
        let done = held.iter().copied().fold(cached, u64::saturating_add);
        let is_shown = visible && total.saturating_sub(done) >= WORTH_REPORTING;
        let output = if is_shown { Output::new(&subject, total, done) } else { Output::Silent };
        Progress { subject, total, state: Mutex::new(State { output, done, held }) }
    }

    /// A file now has this many bytes, which may be fewer than before.
    pub(crate) fn reach(&self, file: usize, bytes: u64) {
        let State { output, done, held } = &mut *lock(&self.state);
        *done = done.saturating_sub(held[file]).saturating_add(bytes);
        held[file] = bytes;
        match output {
            Output::Bar(bar) => bar.set_position(*done),
            Output::Lines { due } if Instant::now() >= *due => {
                *due = Instant::now() + LINE_INTERVAL;
                note(&format!("downloading {}: {} of {}", self.subject, DecimalBytes(*done), DecimalBytes(self.total)));
            }
            Output::Lines { .. } | Output::Silent => {}
        }
    }

    pub(crate) fn announce_wait(&self, file: &str) {
        let line = format!("waiting for another process that is downloading {file}");
        match &lock(&self.state).output {
            Output::Bar(bar) => bar.println(line),
            Output::Lines { .. } => note(&line),
            Output::Silent => {}
        }
    }
}

impl Output {
    fn new(subject: &str, total: u64, done: u64) -> Output {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::new(total).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
        bar.set_message(subject.to_owned());
        // Bytes from an earlier run must not count towards the speed.
        bar.reset_eta();
        if bar.is_hidden() { Output::Lines { due: Instant::now() } } else { Output::Bar(bar) }
    }
}

/// Unlike `eprintln!`, does not panic when standard error is closed.
pub(crate) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
