//! Times each launch of a plan with the device's events.
//!
//! The events are nodes of a graph. Between single launches they would time the host, which enqueues more slowly than a
//! decode kernel runs.

use std::{mem, ptr};

use cudarc::driver::sys::{self, CUevent_flags, CUevent_record_flags};

use super::context::{Graph, Owned, Stream};
use super::driver::call;
use super::launches::BoundLaunch;
use crate::error::Result;

/// A graph that runs a segment's launches between events, and the times that it has measured.
pub(super) struct Stopwatch {
    /// The launches, with an event before each and after the last.
    graph: Graph,
    events: Vec<Owned<sys::CUevent>>,
    /// The time spent in each launch since [`Self::lap`] was last called.
    seconds: Vec<f64>,
}

impl Stopwatch {
    pub(super) fn new(stream: &Stream, launches: &[BoundLaunch]) -> Result<Self> {
        let event = |_| {
            let mut raw = ptr::null_mut();
            // SAFETY: the pointer is to a local, which then holds a new event.
            unsafe {
                call!(cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DEFAULT as u32))?;
                Ok(Owned::new(stream.context(), raw, sys::cuEventDestroy_v2))
            }
        };
        let events = (0..=launches.len()).map(event).collect::<Result<Vec<_>>>()?;
        // Only an external event can be read afterwards. Any other would merely order the graph's nodes.
        let external = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        let graph = stream.capture(|| {
            // SAFETY: the events and the stream are alive, and nothing runs during a capture.
            events.iter().enumerate().try_for_each(|(nth, event)| unsafe {
                call!(cuEventRecordWithFlags(event.raw, stream.raw(), external))?;
                launches.get(nth).map_or(Ok(()), |launch| launch.enqueue(stream))
            })
        })?;
        Ok(Self { graph, events, seconds: vec![0.0; launches.len()] })
    }

    /// Runs the launches, waits for them, and adds their times.
    ///
    /// # Safety
    /// It must be safe to enqueue them.
    pub(super) unsafe fn time(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe { stream.replay(&self.graph)? };
        stream.wait()?;
        for (seconds, pair) in self.seconds.iter_mut().zip(self.events.windows(2)) {
            // SAFETY: both events are alive.
            *seconds += unsafe { stream.context().driver.seconds_between(pair[0].raw, pair[1].raw)? };
        }
        Ok(())
    }

    pub(super) fn lap(&mut self) -> Vec<f64> {
        self.seconds.iter_mut().map(mem::take).collect()
    }
}
