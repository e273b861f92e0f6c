//! The driver's state: one context for each device, and within it memory, modules, streams and graphs.

mod modules;
mod streams;
mod work;

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rand::SeedableRng;
use rand_pcg::Pcg32;

use self::modules::{Function, Module};
pub(crate) use self::streams::CaptureMode;
use self::streams::{Event, Stream};
pub(crate) use self::work::{Kernel, Place, Work};
use crate::config::Config;
use crate::error::{Error, Result, Status};
use crate::machine::counts::Counts;
use crate::memory::Memory;

/// An opaque pointer of the C interface.
pub type Handle = usize;

/// The primary context of one device, with all that has been created in it.
pub(crate) struct Context {
    pub config: Config,
    /// The number of times that the context is retained. It cannot be used at 0.
    pub references: usize,
    pub memory: Memory,
    /// The fault after which every call fails.
    pub fault: Option<Error>,
    /// The counts of the last kernel that ran, if it was sampled.
    pub counts: Option<Counts>,
    modules: Table<Module>,
    pub functions: Table<Function>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub graphs: Table<Arc<[Work]>>,
    pub executable_graphs: Table<Arc<[Work]>>,
    /// The work of all streams that nothing has waited for yet, in the order of its submission.
    pending: VecDeque<Work>,
    finished: u64,
    /// The generator that orders blocks. Each context has its own, so that no other thread changes that order.
    random: Pcg32,
}

impl Context {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            references: 0,
            memory: Memory::new(config.memory_bytes),
            fault: None,
            counts: None,
            modules: Table::new("module"),
            functions: Table::new("function"),
            streams: Table::new("stream"),
            events: Table::new("event"),
            graphs: Table::new("graph"),
            executable_graphs: Table::new("executable graph"),
            pending: VecDeque::new(),
            finished: 0,
            random: Pcg32::seed_from_u64(config.seed),
        }
    }

    pub(crate) fn allocate(&mut self, bytes: usize, pinned: bool) -> Result<u64> {
        self.forbid_during_capture("allocating")?;
        let bytes =
            NonZeroUsize::new(bytes).ok_or_else(|| Status::InvalidValue.because("0 bytes were asked for"))?.get();
        let extent =
            if pinned { self.memory.allocate_pinned(bytes as u64) } else { self.memory.allocate(bytes as u64) }?;
        if pinned { Counter::HostAllocations } else { Counter::DeviceAllocations }.add(1);
        Ok(extent.start)
    }

    pub(crate) fn free(&mut self, address: u64, pinned: bool) -> Result<()> {
        self.forbid_during_capture("freeing")?;
        if pinned == Memory::is_device_address(address) {
            return Err(Status::InvalidValue.because(format!("{address:#x} is not that kind of memory")));
        }
        self.finish_all()?;
        self.memory.free(address)
    }
}

/// The objects of one kind, by handle. No handle is used twice.
pub(crate) struct Table<T> {
    kind: &'static str,
    objects: HashMap<Handle, T>,
}

impl<T> Table<T> {
    fn new(kind: &'static str) -> Self {
        Self { kind, objects: HashMap::new() }
    }

    pub(crate) fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.objects.insert(handle, object);
        handle
    }

    pub(crate) fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.objects.get_mut(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Result<T> {
        self.objects.remove(&handle).ok_or_else(|| unknown(self.kind, handle))
    }
}

fn unknown(kind: &str, handle: Handle) -> Error {
    Status::InvalidHandle.because(format!("{handle:#x} is no {kind} of this context"))
}

/// The running totals that the process keeps. The first six are in the order in which `dscsimCounters` reports them.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    KernelLaunches,
    GraphLaunches,
    DeviceAllocations,
    HostAllocations,
    BytesToDevice,
    BytesFromDevice,
    KernelExecutions,
}

static COUNTERS: [AtomicU64; 7] = [const { AtomicU64::new(0) }; 7];

impl Counter {
    /// Adds `amount`, and returns the new total.
    fn add(self, amount: usize) -> u64 {
        COUNTERS[self as usize].fetch_add(amount as u64, Ordering::Relaxed) + amount as u64
    }

    pub(crate) fn report() -> [u64; 8] {
        std::array::from_fn(|index| {
            if index < Self::KernelExecutions as usize { COUNTERS[index].load(Ordering::Relaxed) } else { 0 }
        })
    }
}
