//! Reports a download's progress on standard error: as a bar on a terminal, and as an occasional line in a log.

use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::workers::lock;

const BAR: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// The size of the smallest download that is reported. A smaller one is over before a report could be read.
const WORTH_REPORTING: u64 = 1_000_000;

/// The progress of a download, as one count of bytes over all its files.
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
    /// Starts a report on `total` bytes. Of those, `cached` are in files that need no fetching, and `held` says how
    /// much each of the other files has already.
    pub(crate) fn new(visible: bool, subject: String, total: u64, cached: u64, held: Vec<u64>) -> Progress {
        let done = held.iter().copied().fold(cached, u64::saturating_add);
        let is_shown = visible && total.saturating_sub(done) >= WORTH_REPORTING;
        let output = if is_shown { Output::new(&subject, total, done) } else { Output::Silent };
        Progress { subject, total, state: Mutex::new(State { output, done, held }) }
    }

    /// Records that `file` now has this many `bytes`, which may be fewer than before.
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

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic when that is closed.
pub(crate) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
