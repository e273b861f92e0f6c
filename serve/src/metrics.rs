//! What `/metrics` shows, in Prometheus's text form.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dsc_engine::Load;

/// In seconds.
const BUCKETS: [f64; 12] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, f64::INFINITY];

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Finished,
    Abandoned,
    Failed,
}

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Figures>);

#[derive(Default)]
struct Figures {
    load: Load,
    statuses: BTreeMap<u16, u64>,
    /// In the order of [`Outcome`].
    replies: [u64; 3],
    prompt_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
    first_token: Histogram,
    duration: Histogram,
}

#[derive(Default)]
struct Histogram {
    counts: [u64; BUCKETS.len()],
    sum: f64,
}

impl Metrics {
    pub(crate) fn set_load(&self, load: Load) {
        self.figures().load = load;
    }

    pub(crate) fn count_status(&self, status: u16) {
        *self.figures().statuses.entry(status).or_default() += 1;
    }

    pub(crate) fn count_prompt(&self, tokens: usize, cached: usize) {
        let mut figures = self.figures();
        figures.prompt_tokens += tokens;
        figures.cached_tokens += cached;
    }

    pub(crate) fn count_tokens(&self, tokens: usize, wait_for_first: Option<Duration>) {
        let mut figures = self.figures();
        figures.generated_tokens += tokens;
        wait_for_first.into_iter().for_each(|wait| figures.first_token.add(wait));
    }

    pub(crate) fn count_reply(&self, outcome: Outcome, duration: Duration) {
        let mut figures = self.figures();
        figures.replies[outcome as usize] += 1;
        figures.duration.add(duration);
    }

    fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.counts.iter_mut().zip(BUCKETS).filter(|&(_, bound)| seconds <= bound).for_each(|(count, _)| *count += 1);
        self.sum += seconds;
    }
}

impl Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = self.figures();
        let Load { waiting, running, pages, free_pages, cached_pages, steps, preemptions, .. } = figures.load;
        let head = |f: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str| {
            writeln!(f, "# HELP dsc_{name} {help}\n# TYPE dsc_{name} {kind}")
        };
        let plain: [(&str, &dyn Display, &str); 13] = [
            ("requests_running", &running, "Replies that hold a slot."),
            ("requests_waiting", &waiting, "Replies in the queue."),
            ("cache_pages", &pages, "Cache pages of 64 tokens."),
            ("cache_pages_free", &free_pages, "Pages that no request holds."),
            ("cache_pages_reusable", &cached_pages, "Free pages that hold a prefix."),
            ("steps_total", &steps, "Steps of the model."),
            ("preemptions_total", &preemptions, "Replies that went back to the queue for want of pages."),
            ("prompt_tokens_total", &figures.prompt_tokens, "Tokens of prompts, cached or not."),
            ("cached_tokens_total", &figures.cached_tokens, "Tokens of prompts that the prefix cache had."),
            ("generated_tokens_total", &figures.generated_tokens, "Tokens of replies."),
            ("draft_tokens_proposed_total", &figures.load.proposed_guesses, "Guessed tokens that were verified."),
            ("draft_tokens_accepted_total", &figures.load.accepted_guesses, "Guessed tokens that stood."),
            ("images_encoded_total", &figures.load.encoded_images, "Images that the vision tower has run on."),
        ];
        for (name, value, help) in plain {
            head(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            writeln!(f, "dsc_{name} {value}")?;
        }
        head(f, "http_responses_total", "counter", "Responses by status.")?;
        for (status, count) in &figures.statuses {
            writeln!(f, "dsc_http_responses_total{{status=\"{status}\"}} {count}")?;
        }
        head(f, "replies_total", "counter", "Replies by how they ended.")?;
        for (outcome, count) in ["finished", "abandoned", "failed"].into_iter().zip(figures.replies) {
            writeln!(f, "dsc_replies_total{{outcome=\"{outcome}\"}} {count}")?;
        }
        for (name, Histogram { counts, sum }, help) in [
            ("first_token_seconds", &figures.first_token, "From a request's arrival to its first token."),
            ("reply_seconds", &figures.duration, "From a request's arrival to the end of its reply."),
        ] {
            head(f, name, "histogram", help)?;
            for (bound, count) in BUCKETS.into_iter().zip(counts) {
                let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
                writeln!(f, "dsc_{name}_bucket{{le=\"{bound}\"}} {count}")?;
            }
            writeln!(f, "dsc_{name}_sum {sum}\ndsc_{name}_count {}", counts[BUCKETS.len() - 1])?;
        }
        Ok(())
    }
}
