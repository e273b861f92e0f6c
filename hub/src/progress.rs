//! Progress on standard error: a bar on a terminal, and an occasional line in a log.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

const BAR: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// Downloads smaller than this are over before a report could be read.
const WORTH_REPORTING: u64 = 1_000_000;

/// One count of bytes over all the files of a download.
pub(crate) struct Progress {
    output: Output,
    total: u64,
    done: u64,
    file: String,
    /// How much of `done` belongs to the current file.
    done_of_file: u64,
}

enum Output {
    Silent,
    Bar(ProgressBar),
    Lines { due: Instant },
}

impl Progress {
    pub(crate) fn new(visible: bool, total: u64, done: u64) -> Progress {
        let output = if visible && total - done >= WORTH_REPORTING { Output::new(total, done) } else { Output::Silent };
        Progress { output, total, done, file: String::new(), done_of_file: 0 }
    }

    /// Moves on to a file of which `held` bytes are counted already.
    pub(crate) fn begin(&mut self, file: &str, held: u64) {
        file.clone_into(&mut self.file);
        self.done_of_file = held;
        if let Output::Bar(bar) = &self.output {
            bar.set_message(self.file.clone());
        }
    }

    /// The current file now has this many bytes, which may be fewer than before.
    pub(crate) fn reach(&mut self, bytes: u64) {
        self.done = self.done.saturating_sub(self.done_of_file).saturating_add(bytes);
        self.done_of_file = bytes;
        match &mut self.output {
            Output::Bar(bar) => bar.set_position(self.done),
            Output::Lines { due } if Instant::now() >= *due => {
                *due = Instant::now() + LINE_INTERVAL;
                note(&format!(
                    "downloading {}: {} of {}",
                    self.file,
                    DecimalBytes(self.done),
                    DecimalBytes(self.total)
                ));
            }
            Output::Lines { .. } | Output::Silent => {}
        }
    }

    pub(crate) fn announce_wait(&self) {
        let line = format!("waiting for another process that is downloading {}", self.file);
        match &self.output {
            Output::Bar(bar) => bar.println(line),
            Output::Lines { .. } => note(&line),
            Output::Silent => {}
        }
    }
}

impl Output {
    fn new(total: u64, done: u64) -> Output {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::new(total).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
        // Bytes from an earlier run must not count towards the speed.
        bar.reset_eta();
        if bar.is_hidden() { Output::Lines { due: Instant::now() } } else { Output::Bar(bar) }
    }
}

/// Unlike `eprintln!`, does not panic when standard error is closed.
pub(crate) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
