//! The work in streams and graphs, and its execution. Work runs as late as it may, when something waits for it, so that
//! a missing wait shows.

use std::sync::Arc;
use std::time::Instant;

use super::{Context, Counter, Event, Handle};
use crate::error::{Result, Status};
use crate::machine::{Launch, run_chain};
use crate::memory::{Extent, Memory};
use crate::nccl::{Collective, Communicator, POLL_INTERVAL};

/// One item of a stream, or one node of a graph.
pub(crate) enum Work {
    Kernel(Kernel),
    /// A copy between allocations, each on the device or pinned.
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        value: u8,
        bytes: usize,
    },
    Graph(Arc<[Work]>),
    /// A node of a graph that records the time in this event.
    RecordEvent(Handle),
    /// One call of NCCL, or a group of them. A graph never has one.
    Collectives(Vec<Collective>),
}

pub(crate) struct Kernel {
    /// The kernel's function, whose module must stay loaded until it has run.
    pub function: Handle,
    pub launch: Launch,
    pub stream: Handle,
    /// Whether the kernel is a programmatic dependent of the one before it in its stream.
    pub may_overlap: bool,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Device(u64),
    Host(*const u8),
}

impl Work {
    /// Whether this may begin before the work that was submitted just before it is over.
    fn overlaps(&self, before: &Self) -> bool {
        let (Self::Kernel(kernel), Self::Kernel(before)) = (self, before) else { return false };
        let is_whole = kernel.launch.sample.is_none() && before.launch.sample.is_none();
        kernel.may_overlap && kernel.stream == before.stream && is_whole
    }

    pub(super) fn count(&self, in_graph: bool) {
        match self {
            Self::Kernel(..) if !in_graph => drop(Counter::KernelLaunches.add(1)),
            Self::Kernel(..) | Self::Fill { .. } | Self::RecordEvent(_) | Self::Collectives(_) => {}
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
        // SAFETY: the caller vouches for a pageable place. Any other was found in a live allocation, and running work
        // frees nothing.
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
            std::thread::sleep(POLL_INTERVAL);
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

    /// Runs work as [`Self::finish`] does, but returns `false` where that would wait for a peer.
    pub(super) fn advance(&mut self, count: u64) -> Result<bool> {
        while self.finished < count {
            // A failed collective is no fault of the context, which works again once the communicator is aborted.
            if let Some(Work::Collectives(group)) = self.pending.front_mut()
                && !Collective::advance_all(group, &self.memory)
                    .map_err(|failure| Status::LaunchFailed.because(failure.cause))?
            {
                return Ok(false);
            }
            let Some(first) = self.pending.pop_front() else { break };
            let mut chain = vec![first];
            while self.pending.front().is_some_and(|next| next.overlaps(&chain[chain.len() - 1])) {
                chain.extend(self.pending.pop_front());
            }
            self.finished += chain.len() as u64;
            self.run(&chain).inspect_err(|fault| self.fault = Some(fault.clone()))?;
        }
        Ok(true)
    }

    fn run_kernels(&mut self, chain: &[Work]) -> Result<()> {
        let mut launches = Vec::new();
        for work in chain {
            let Work::Kernel(Kernel { function, launch, .. }) = work else { unreachable!("only kernels overlap") };
            let fail = |cause| Err(Status::LaunchFailed.because(format!("{}: {cause}", launch.program.name)));
            if self.config.fail_at == Some(Counter::KernelExecutions.add(1)) {
                return fail("DSC_CUDASIM_FAIL_AT made this execution fail");
            }
            if self.functions.get(*function).is_err() {
                return fail("its module has been unloaded");
            }
            launches.push(launch);
        }
        self.counts = match &launches[0].sample {
            Some(sample) => Some(sample.run(launches[0], &self.memory)?),
            None => run_chain(&launches, &self.memory, &mut self.random).map(|()| None)?,
        };
        Ok(())
    }

    /// Runs one piece of work, or kernels of which each overlaps the one before.
    fn run(&mut self, chain: &[Work]) -> Result<()> {
        match chain[0] {
            Work::Kernel(_) => self.run_kernels(chain)?,
            Work::Copy { to, from, bytes } => {
                // SAFETY: both were just found in live allocations.
                unsafe { self.memory.exactly(to, bytes)?.copy_from(self.memory.exactly(from, bytes)?) };
            }
            Work::Fill { bytes: 0, .. } | Work::Collectives(_) => {}
            Work::Fill { to, value, bytes } => {
                let extent = self.memory.exactly(to, bytes)?;
                // SAFETY: it was just found in a live allocation.
                let stored = unsafe { std::slice::from_raw_parts_mut(extent.host, bytes) };
                stored.fill(value ^ extent.flip);
            }
            Work::RecordEvent(event) => *self.events.get(event)? = Event::At(Instant::now()),
            Work::Graph(ref nodes) => {
                nodes.chunk_by(|before, node| node.overlaps(before)).try_for_each(|chain| self.run(chain))?;
            }
        }
        Ok(())
    }
}
