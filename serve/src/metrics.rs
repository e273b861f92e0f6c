//! The Prometheus metrics that `/metrics` shows.

use std::sync::atomic::Ordering;
use std::time::Duration;

use dsc_engine::Load;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

/// The media type of [`Metrics::encode`]'s text.
pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 11] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0];

/// A metric that mirrors one of the engine's figures: its name, its help text, and how to read it.
type LoadMetric<T> = (&'static str, &'static str, fn(&Load) -> T);

const LOAD_GAUGES: [LoadMetric<usize>; 5] = [
    ("requests_running", "Replies that hold a slot", |load| load.running),
    ("requests_waiting", "Replies in the queue", |load| load.waiting),
    ("cache_pages", "KV cache pages of 64 tokens", |load| load.pages),
    ("cache_pages_free", "Pages that no request holds", |load| load.free_pages),
    ("cache_pages_reusable", "Free pages that hold a prefix", |load| load.cached_pages),
];

/// The engine's running totals. The library adds `_total` to the name of every counter.
const LOAD_COUNTERS: [LoadMetric<u64>; 5] = [
    ("steps", "Steps of the model", |load| load.steps),
    ("preemptions", "Replies that went back to the queue for want of pages", |load| load.preemptions),
    ("draft_tokens_proposed", "Draft tokens that were verified", |load| load.proposed_guesses),
    ("draft_tokens_accepted", "Draft tokens that were accepted", |load| load.accepted_guesses),
    ("images_encoded", "Images that the vision tower has run on", |load| load.encoded_images),
];

/// How a reply has ended.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Finished,
    /// The client left before the end.
    Abandoned,
    Failed,
}

/// A server's metrics, which any thread may update.
pub(crate) struct Metrics {
    registry: Registry,
    load_gauges: [Gauge; LOAD_GAUGES.len()],
    load_counters: [Counter; LOAD_COUNTERS.len()],
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    responses: Family<[(&'static str, u16); 1], Counter>,
    /// The replies that have ended, in the order of [`Outcome`].
    replies: [Counter; 3],
    first_token_seconds: Histogram,
    reply_seconds: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut registry = Registry::with_prefix("dsc");
        let load_gauges = LOAD_GAUGES.map(|(name, help, _)| register(&mut registry, name, help, Gauge::default()));
        let mut counter = |name, help| register::<Counter>(&mut registry, name, help, Counter::default());
        let load_counters = LOAD_COUNTERS.map(|(name, help, _)| counter(name, help));
        let prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not");
        let cached_tokens = counter("cached_tokens", "Tokens of prompts that the prefix cache had");
        let generated_tokens = counter("generated_tokens", "Tokens of replies");
        let responses = register(&mut registry, "http_responses", "Responses by status", Family::default());
        let outcomes: Family<_, Counter> =
            register(&mut registry, "replies", "Replies by how they ended", Family::default());
        let replies =
            ["finished", "abandoned", "failed"].map(|name| outcomes.get_or_create_owned(&[("outcome", name)]));
        let mut histogram = |name, help| register(&mut registry, name, help, Histogram::new(BUCKETS));
        let first_token_seconds = histogram("first_token_seconds", "From a request's arrival to its first token");
        let reply_seconds = histogram("reply_seconds", "From a request's arrival to the end of its reply");
        Self {
            registry,
            load_gauges,
            load_counters,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            responses,
            replies,
            first_token_seconds,
            reply_seconds,
        }
    }

    pub(crate) fn encode(&self) -> String {
        let mut encoded = String::new();
        text::encode(&mut encoded, &self.registry).expect("a string takes any text");
        encoded
    }

    pub(crate) fn set_load(&self, load: Load) {
        for (gauge, (.., read)) in self.load_gauges.iter().zip(LOAD_GAUGES) {
            gauge.set(read(&load) as i64);
        }
        for (counter, (.., read)) in self.load_counters.iter().zip(LOAD_COUNTERS) {
            counter.inner().store(read(&load), Ordering::Relaxed);
        }
    }

    pub(crate) fn count_status(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    pub(crate) fn count_prompt(&self, tokens: usize, cached: usize) {
        self.prompt_tokens.inc_by(tokens as u64);
        self.cached_tokens.inc_by(cached as u64);
    }

    /// Counts generated tokens. The first update of a reply also gives its time to first token.
    pub(crate) fn count_tokens(&self, tokens: usize, wait_for_first: Option<Duration>) {
        self.generated_tokens.inc_by(tokens as u64);
        if let Some(wait) = wait_for_first {
            self.first_token_seconds.observe(wait.as_secs_f64());
        }
    }

    pub(crate) fn count_reply(&self, outcome: Outcome, duration: Duration) {
        self.replies[outcome as usize].inc();
        self.reply_seconds.observe(duration.as_secs_f64());
    }
}

/// Adds `metric` to the registry, and returns a handle that updates it.
fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}
