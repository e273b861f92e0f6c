//! Reads the bodies of requests, within limits on their size, their pace and the memory that they take together.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_stream::StreamExt;

use crate::error::{ApiError, Result};

/// The memory for all bodies in flight, as a multiple of the largest body.
const LARGEST_BODIES: usize = 16;
/// The bytes of each body that do not count against that memory, so that large bodies cannot keep small ones out. The
/// limit on connections bounds their sum.
const UNCOUNTED_BYTES: usize = 16 << 10;
/// The slowest rate at which a body may arrive beyond the timeout, so that a client cannot dribble for ever.
const LEAST_BYTES_PER_SECOND: usize = 16 << 10;

/// The limits on request bodies, and the memory that those in flight share.
pub(crate) struct BodyReader {
    max_bytes: usize,
    timeout: Duration,
    /// The free memory, with a permit for each KiB.
    memory: Arc<Semaphore>,
}

/// A body, and its share of the memory.
#[derive(Default)]
pub(crate) struct Received {
    bytes: Vec<u8>,
    share: Vec<OwnedSemaphorePermit>,
}

impl BodyReader {
    pub(crate) fn new(max_bytes: usize, timeout: Duration) -> Self {
        let kib = (max_bytes.div_ceil(1024) * LARGEST_BODIES).min(Semaphore::MAX_PERMITS);
        Self { max_bytes, timeout, memory: Arc::new(Semaphore::new(kib)) }
    }

    /// Reads a whole body. It reads on for a while after one has proved too large, because a client that is cut off as
    /// it sends would not see the error.
    pub(crate) async fn read(&self, body: Body) -> Result<Received> {
        let (limit, start) = (self.max_bytes, Instant::now());
        let (mut pieces, mut received, mut length) = (body.into_data_stream(), Some(Received::default()), 0);
        while length / 8 <= limit {
            let earned = Duration::from_secs((length / LEAST_BYTES_PER_SECOND) as u64);
            let next = timeout_at(Instant::now().min(start + earned) + self.timeout, pieces.next()).await;
            let late = "the rest of the body did not arrive in time; --read-timeout sets how long it may take";
            let Some(piece) = next.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, late))? else { break };
            let piece = piece.map_err(|cause| ApiError::invalid(format!("the body could not be read: {cause}")))?;
            length += piece.len();
            received = received.filter(|_| length <= limit).and_then(|received| self.append(received, &piece));
        }
        if length > limit {
            let message = format!("the body is larger than the limit of {limit} bytes, which --max-body sets");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        received.ok_or_else(|| ApiError::busy("too many large bodies are arriving at once"))
    }

    /// Adds `piece` to a body, or drops the body if there is no memory for it.
    ///
    /// Memory is taken as bytes arrive, since announcing a length costs a client nothing. No body waits for memory,
    /// since bodies that waited for each other would deadlock.
    fn append(&self, mut received: Received, piece: &[u8]) -> Option<Received> {
        let Received { bytes, share } = &mut received;
        let needed = bytes.len() + piece.len();
        if needed > bytes.capacity() {
            let capacity = needed.next_power_of_two().min(self.max_bytes);
            let kib = |bytes: usize| bytes.saturating_sub(UNCOUNTED_BYTES).div_ceil(1024);
            let more = u32::try_from(kib(capacity) - kib(bytes.capacity())).ok()?;
            share.push(Arc::clone(&self.memory).try_acquire_many_owned(more).ok()?);
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(piece);
        Some(received)
    }
}

impl Received {
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn parse(mut self) -> Result<Value> {
        dsc_text::replace_lone_surrogates(&mut self.bytes);
        // Tools on Windows put a byte-order mark before UTF-8.
        let json = serde_json::from_slice(self.bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&self.bytes));
        json.map_err(|cause| ApiError::invalid(format!("the body is not valid JSON: {cause}")))
    }
}
