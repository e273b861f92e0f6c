//! What a stream or a graph does, and the doing of it. Work runs as late as it may: when something waits for it.

use std::sync::Arc;
use std::time::Instant;

use super::{Context, Counter, Event, Handle};
use crate::error::{Result, Status};
use crate::machine::Launch;
use crate::memory::{Extent, Memory};
use crate::nccl::{Collective, Communicator, PATIENCE};

pub(crate) enum Work {
    /// The function, which must stay loaded, and its launch.
    Kernel(Handle, Launch),
    /// Between allocations, on the device or pinned.
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        pattern: [u8; 4],
        bytes: usize,
    },
    Graph(Arc<[Work]>),
    /// Gives this event the time.
    Stamp(Handle),
    /// One call of NCCL, or a group of them. Never in a graph.
    Collectives(Vec<Collective>),
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Device(u64),
    Host(*const u8),
}

impl Work {
    pub(super) fn count(&self, in_graph: bool) {
        match self {
            Self::Kernel(..) if !in_graph => drop(Counter::KernelLaunches.add(1)),
            Self::Kernel(..) | Self::Fill { .. } | Self::Stamp(_) | Self::Collectives(_) => {}
            Self::Copy { to, from, bytes } => count_copy(*to, *from, *bytes),
            Self::Graph(nodes) => {
                Counter::GraphLaunches.add(1);
                nodes.iter().for_each(|node| node.count(true));
            }
        }
    }
}

fn count_copy(to: u64, from: u64, bytes: usize) {
    match (Memory::is_device_address(to), Memory::is_device_address(from)) {
        (true, false) => drop(Counter::BytesToDevice.add(bytes)),
        (false, true) => drop(Counter::BytesFromDevice.add(bytes)),
        _ => {}
    }
}

impl Context {
    /// Copies on a stream. With pageable memory the copy is over when this returns, as with a real driver.
    ///
    /// # Safety
    /// A host place has that many bytes.
    pub(crate) unsafe fn copy(&mut self, to: Place, from: Place, bytes: usize, stream: Handle) -> Result<()> {
        let locate = |place| match place {
            Place::Host(host) if self.memory.allocation_at(host as u64).is_none() => {
                Ok((Extent::pageable(host, bytes), true))
            }
            Place::Host(host) => self.memory.exactly(host as u64, bytes).map(|extent| (extent, false)),
            Place::Device(address) => self.memory.exactly(address, bytes).map(|extent| (extent, false)),
        };
        let ((to, to_pageable), (from, from_pageable)) = (locate(to)?, locate(from)?);
        if !to_pageable && !from_pageable {
            return self.submit(stream, Work::Copy { to: to.start, from: from.start, bytes });
        }
        self.forbid_in_captured_stream(stream, "copying pageable memory")?;
        self.finish_all()?;
        count_copy(to.start, from.start, bytes);
        // SAFETY: the caller's promise, and running work frees nothing.
        unsafe { to.copy_from(from) };
        Ok(())
    }

    /// How much work has ever been submitted.
    pub(super) fn submitted(&self) -> u64 {
        self.finished + self.pending.len() as u64
    }

    pub(crate) fn finish_all(&mut self) -> Result<()> {
        self.finish(self.submitted())
    }

    /// Runs work until `count` pieces have ever been run.
    pub(super) fn finish(&mut self, count: u64) -> Result<()> {
        while !self.advance(count)? {
            std::thread::sleep(PATIENCE);
        }
        Ok(())
    }

    /// Runs work up to the communicator's last collective, unless a fault has stopped all work.
    pub(crate) fn finish_collectives(&mut self, communicator: &Arc<Communicator>) -> Result<()> {
        let is_its = |one: &Collective| Arc::ptr_eq(&one.communicator, communicator);
        match self.pending.iter().rposition(|work| matches!(work, Work::Collectives(all) if all.iter().any(is_its))) {
            Some(last) if self.fault.is_none() => self.finish(self.finished + last as u64 + 1),
            _ => Ok(()),
        }
    }

    /// As [`Self::finish`], but returns `false` where that would wait for a peer.
    pub(super) fn advance(&mut self, count: u64) -> Result<bool> {
        while self.finished < count {
            // A failed collective is no fault of the context, which works again once the communicator is aborted.
            if let Some(Work::Collectives(group)) = self.pending.front_mut()
                && !Collective::advance_all(group, &self.memory)
                    .map_err(|failure| Status::LaunchFailed.because(failure.cause))?
            {
                return Ok(false);
            }
            let Some(work) = self.pending.pop_front() else { break };
            self.finished += 1;
            self.run(&work).inspect_err(|fault| self.fault = Some(fault.clone()))?;
        }
        Ok(true)
    }

    fn run(&mut self, work: &Work) -> Result<()> {
        match *work {
            Work::Kernel(function, ref launch) => {
                let fail = |cause| Err(Status::LaunchFailed.because(format!("{}: {cause}", launch.program.name)));
                let execution = Counter::KernelExecutions.add(1);
                if self.config.fail_at == Some(execution) {
                    return fail("DSC_CUDASIM_FAIL_AT made this execution fail");
                }
                if self.functions.get(function).is_err() {
                    return fail("its module has been unloaded");
                }
                // No kernel may count on an order of its blocks. This one does not repeat with any length of step.
                self.counts = launch.run(&self.memory, execution.count_ones().is_multiple_of(2))?;
            }
            Work::Copy { to, from, bytes } => {
                // SAFETY: both were just found in live allocations.
                unsafe { self.memory.exactly(to, bytes)?.copy_from(self.memory.exactly(from, bytes)?) };
            }
            Work::Fill { bytes: 0, .. } | Work::Collectives(_) => {}
            Work::Fill { to, pattern, bytes } => {
                let extent = self.memory.exactly(to, bytes)?;
                // SAFETY: it was just found in a live allocation.
                let stored = unsafe { std::slice::from_raw_parts_mut(extent.host, bytes) };
                let pattern = pattern.map(|byte| byte ^ extent.flip);
                let (words, tail) = stored.as_chunks_mut();
                words.fill(pattern);
                tail.copy_from_slice(&pattern[..tail.len()]);
            }
            Work::Stamp(event) => *self.events.get(event)? = Event::At(Instant::now()),
            Work::Graph(ref nodes) => nodes.iter().try_for_each(|node| self.run(node))?,
        }
        Ok(())
    }
}
