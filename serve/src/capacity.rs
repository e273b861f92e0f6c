//! Admission control: bounds the number and the memory of the replies that the server has taken on.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

/// The limits on the replies that are being prepared, are waiting or are running, by their number and by their memory.
pub(crate) struct Capacity {
    /// The free places, with a permit for each reply.
    places: Arc<Semaphore>,
    /// The free memory, with a permit for each KiB.
    memory: Arc<Semaphore>,
    most_replies: usize,
    most_kib: usize,
}

/// A share of the [`Capacity`], which is given back when this is dropped.
pub(crate) struct Reservation {
    places: OwnedSemaphorePermit,
    memory: Option<Arc<OwnedSemaphorePermit>>,
}

impl Capacity {
    pub(crate) fn new(most_replies: usize, most_bytes: usize) -> Self {
        let most_kib = most_bytes.div_ceil(1024).min(u32::MAX as usize);
        let [places, memory] = [most_replies, most_kib].map(|permits| Arc::new(Semaphore::new(permits)));
        Self { places, memory, most_replies, most_kib }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.available_permits() == self.most_replies
    }

    /// Reserves the one place that every request needs, before its body is parsed.
    pub(crate) fn enter(&self) -> Result<Reservation> {
        Ok(Reservation { places: take(&self.places, 1)?, memory: None })
    }

    /// Grows a request's `reservation` to a place for each of its `replies`.
    pub(crate) fn take_places(&self, reservation: &mut Reservation, replies: usize) -> Result<()> {
        let most = self.most_replies;
        if replies > most {
            let message = format!("n and prompt ask for {replies} replies; this server takes {most} at a time");
            return Err(ApiError::invalid(message).about("n"));
        }
        take(&self.places, replies - 1).map(|more| reservation.places.merge(more))
    }

    /// Adds this many `bytes` to a request's `reservation`, until the last of its replies has ended. The request must
    /// also fit with the `writing_bytes` of its response, which are needed too briefly to keep others out.
    pub(crate) fn take_memory(&self, reservation: &mut Reservation, bytes: usize, writing_bytes: usize) -> Result<()> {
        let (kib, most) = (bytes.saturating_add(writing_bytes).div_ceil(1024), self.most_kib);
        if kib > most {
            let message = format!("the request needs {kib} KiB in the queue, and --queue-memory allows {most} KiB");
            return Err(ApiError::invalid(message));
        }
        take(&self.memory, bytes.div_ceil(1024)).map(|memory| reservation.memory = Some(Arc::new(memory)))
    }
}

impl Reservation {
    /// Splits off the share of one reply.
    pub(crate) fn split(&mut self) -> Self {
        Self { places: self.places.split(1).expect("each reply has a place"), memory: self.memory.clone() }
    }
}

fn take(permits: &Arc<Semaphore>, count: usize) -> Result<OwnedSemaphorePermit> {
    let taken = u32::try_from(count).ok().and_then(|count| Arc::clone(permits).try_acquire_many_owned(count).ok());
    taken.ok_or_else(|| ApiError::busy("the queue is full"))
}
