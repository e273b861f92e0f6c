//! The settings that a server is started with: the model that it serves, and its limits.

use std::time::Duration;

use dsc_engine::InputProcessor;
use tokio::sync::Semaphore;

use crate::access::Access;

/// The model that a server or a batch answers with.
pub struct Model {
    pub name: String,
    /// Whether a request that names a model must name this one.
    pub requires_name: bool,
    /// The model's input processor, which must have a tokenizer.
    pub input: InputProcessor,
}

/// A server's access rules and limits.
pub struct Settings {
    pub access: Access,
    /// How many replies run at once.
    pub max_batch: usize,
    /// How many more replies may wait.
    pub max_queue: usize,
    /// The approximate memory that the replies which wait or run may take, beside the KV cache.
    pub queue_bytes: usize,
    pub max_body_bytes: usize,
    /// How long a client may take to send a request's head, and how long its body may pause.
    pub read_timeout: Duration,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
}

impl Settings {
    pub(crate) fn max_replies(&self) -> usize {
        self.max_batch.saturating_add(self.max_queue).min(Semaphore::MAX_PERMITS)
    }
}
