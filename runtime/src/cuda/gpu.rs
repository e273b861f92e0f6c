//! The part of a session that runs on a GPU.
//!
//! Kernels read a step's tokens and positions from tables on the device. The sampling graph ends by writing the sampled
//! tokens and the next positions into those tables. If the next step feeds the tokens back, the device already holds
//! what the host would send, so only the sampled ids cross the bus.

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::ParallelConfig;
use dsc_abi::executable::{Cache, CudaCode, Executable, Routing};

use super::context::{Context, DeviceRange, Stream};
use super::driver::Driver;
use super::expert_cache::ExpertCache;
use super::launches::{self, Binder, Modules};
use super::memory::{Allocation, Pinned};
use super::mirror::Mirror;
use super::nccl::Communicators;
use super::placement::{MemoryPlan, check_fit};
use super::recorded::{RecordedPlan, RecordedSegment};
use super::sampling::DeviceSampler;
use super::stopwatch::Stopwatch;
use super::upload::{upload_tables, upload_weights, uploaded};
use crate::backend::{Portion, Setup};
use crate::buffers::Buffers;
use crate::comm::{CollectiveCall, Connection};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::kv::{KvCacheManager, Move};
use crate::sampling::{Sample, Sampling};
use crate::tables::Tables;

/// One GPU of a rank, with its memory and recorded plans. The device is idle between method calls, except from
/// [`Gpu::begin`] to [`Gpu::finish`].
pub(super) struct Gpu {
    name: String,
    /// The NCCL communicators. They are dropped first, since freeing memory would wait for a collective that may never
    /// end.
    communicators: Option<Communicators>,
    plans: Vec<RecordedPlan>,
    stream: Stream,
    tables: Mirror,
    sampler: DeviceSampler,
    logits: Pinned<f32>,
    arena: DeviceRange,
    pools: Vec<DeviceRange>,
    page_table: DeviceRange,
    pub(super) expert_cache: Option<ExpertCache>,
    // The plans point into these, and are dropped first.
    _weights: Arc<Allocation>,
    _allocations: [Allocation; 2],
    _modules: Modules,
}

impl Gpu {
    /// Opens the rank's `nth` GPU, uploads the weights and records the plans. The executable must be valid. Any change
    /// to the KV cache manager's page table must go through [`Self::send_pages`].
    pub(super) fn new(setup: Setup<'_>, code: &CudaCode, nth: usize) -> Result<Self> {
        let Setup { executable, weights, options, kv_manager, tables, local } = setup;
        let limits = options.limits;
        let driver = Driver::load()?;
        let device = match executable.devices() {
            1 => driver.device_at(local)?,
            several => driver.device_of_split(nth, several)?,
        };
        super::ensure_driver_loads(executable)?;
        let chip = launches::best_chip(&code.chips, &device)?;
        let context = Context::new(driver, &device)?;
        let stream = Stream::new(&context)?;
        let modules = Modules::load(&context, code, chip)?;
        let placement = MemoryPlan::new(executable, code, limits, options.pools(), weights.rank(), nth);
        let uploaded = uploaded(weights, &placement);
        let held = uploaded.as_ref().map_or(0, |allocation| allocation.range().bytes);
        let cache_bytes = check_fit(executable, code, options, (nth, &device.name), context.free_bytes()? + held)?;

        let uploaded =
            uploaded.map_or_else(|| upload_weights(&stream, weights, &placement, options.show_progress), Ok)?;
        let allocations =
            [Allocation::new(&context, placement.fixed.bytes)?, Allocation::new(&context, placement.working.bytes)?];
        let [fixed, working] = allocations.each_ref().map(Allocation::range);
        let binder = Binder {
            executable,
            limits,
            modules: &modules,
            tables,
            placement: &placement,
            weights: uploaded.range(),
            fixed,
            working,
        };
        upload_tables(&stream, &binder, weights, kv_manager.page_table())?;
        let places = &placement.working;
        let buffers = places.sampling.map(|place| binder.working(&place));
        let mut sampler = DeviceSampler::new(&context, buffers, executable.vocabulary)?;
        let record = |plan| RecordedPlan::new(&stream, &binder, code, plan, &mut sampler.tokens);
        let borrow = || {
            // The graphs may have taken more than was left to them, and the driver allocates in steps of some megabytes.
            let free = context.free_bytes()?;
            let most = if options.expert_cache.is_some() { u64::MAX } else { free - (free / 64).min(16 << 20) };
            ExpertCache::new(&stream, &binder, weights, cache_bytes.min(most), options)
        };
        Ok(Self {
            name: device.name,
            communicators: None,
            plans: (0..executable.plans.len()).map(record).collect::<Result<_>>()?,
            expert_cache: (!executable.borrowed_experts(nth).is_empty()).then(borrow).transpose()?,
            stream,
            tables: Mirror::new(&context, binder.working(&places.tables))?,
            sampler,
            logits: Pinned::new(&context, limits.max_outputs.min(limits.max_rows) * executable.vocabulary)?,
            arena: binder.working(&places.arena),
            pools: places.pools.iter().map(|pool| binder.working(pool)).collect(),
            page_table: binder.fixed(&placement.fixed.pages),
            _weights: uploaded,
            _allocations: allocations,
            _modules: modules,
        })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Makes this the GPU that the thread's calls go to.
    pub(super) fn bind(&self) -> Result<()> {
        self.stream.context().bind()
    }

    /// Lets the cache of experts take in those that have been copied, and order more. No step may be under way.
    pub(super) fn exchange_experts(&mut self) -> Result<()> {
        let Some(expert_cache) = &mut self.expert_cache else { return Ok(()) };
        self.stream.context().bind().and_then(|()| expert_cache.exchange(&self.stream))
    }

    pub(super) fn connect(&mut self, layout: ParallelConfig, rank: usize, connection: &Connection<'_>) -> Result<()> {
        self.stream.context().bind()?;
        self.communicators = Communicators::join(layout, rank, connection)?;
        Ok(())
    }

    /// Begins a step by sending what has changed in the tables and in the sampling settings.
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it. What is enqueued next must be
    /// the plan's next launches and transfers, in order, and [`Self::finish`] must follow.
    pub(super) unsafe fn begin(&mut self, plan: usize, tables: &Tables, sampling: Option<&[Sampling]>) -> Result<()> {
        self.stream.context().bind()?;
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe {
            self.tables.update(&self.stream, tables.entries(), tables.in_use(plan))?;
            sampling.map_or(Ok(()), |rows| self.sampler.send(&self.stream, rows))
        }
    }

    /// Enqueues the device's launch `first`: alone if `portion` is one launch, and otherwise with the rest of its graph
    /// segment.
    ///
    /// # Safety
    /// The step must have been begun, and the conditions of [`Self::begin`] must hold.
    pub(super) unsafe fn enqueue(&mut self, plan: usize, first: usize, portion: Portion) -> Result<()> {
        let RecordedPlan { launches, segments, .. } = &mut self.plans[plan];
        let segment = segments.partition_point(|segment| segment.launches.end <= first);
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe {
            match (portion, &mut segments[segment]) {
                (Portion::Launch(_), _) => launches[first].enqueue(&self.stream),
                (_, RecordedSegment { stopwatch: Some(stopwatch), .. }) => {
                    wait(&self.stream, self.communicators.as_ref()).and_then(|()| stopwatch.time(&self.stream))
                }
                (_, RecordedSegment { graph, .. }) => self.stream.replay(graph),
            }
        }
    }

    /// Enqueues a whole plan and the sampling of tokens, if those are one graph. Returns whether they are.
    ///
    /// # Safety
    /// The step must have been begun, and the conditions of [`Self::begin`] must hold.
    pub(super) unsafe fn enqueue_with_sampling(&mut self, plan: usize) -> Result<bool> {
        let RecordedPlan { segments, with_sampling, .. } = &self.plans[plan];
        let untimed = with_sampling.as_ref().filter(|_| segments.iter().all(|segment| segment.stopwatch.is_none()));
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        untimed.map_or(Ok(false), |graph| unsafe { self.stream.replay(graph) }.map(|()| true))
    }

    /// Enqueues sampling, which leaves its results for [`Self::samples`].
    ///
    /// # Safety
    /// The step must have been begun, and the conditions of [`Self::begin`] must hold.
    pub(super) unsafe fn enqueue_sampling(&mut self, plan: usize) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe { self.stream.replay(self.plans[plan].sampling.as_ref().expect("the plan gives logits")) }
    }

    /// Enqueues the NCCL calls of one collective.
    ///
    /// # Safety
    /// The step must have been begun, and the conditions of [`Self::begin`] must hold.
    pub(super) unsafe fn enqueue_collectives(&mut self, calls: impl Iterator<Item = CollectiveCall>) -> Result<()> {
        let communicators = self.communicators.as_ref().expect("ranks connect at their start");
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe { communicators.enqueue(calls, self.arena, &self.stream) }
    }

    /// Copies from the device's arena to the host, once all that is enqueued has run.
    pub(super) fn fetch(&mut self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the stream is waited for at once, so the memory outlives the copy.
        unsafe { self.stream.download(self.arena.part(offset, target.len()), target) }.and(self.stream.wait())
    }

    /// Copies from the host to the device's arena, once all that is enqueued has run.
    pub(super) fn send(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        self.wait()?;
        // SAFETY: the stream is waited for at once, so the memory outlives the copy.
        unsafe { self.stream.upload(source, self.arena.part(offset, source.len())) }.and(self.stream.wait())
    }

    /// Uploads the chosen experts that the cache lacks, for [`dsc_abi::executable::Transfer::Stream`].
    pub(super) fn stream_experts(&mut self, routing: &Routing, choices: &[u8], host: Option<&mut Cpu>) -> Result<()> {
        self.wait()?;
        self.expert_cache
            .as_mut()
            .map_or(Ok(()), |expert_cache| expert_cache.stream(&self.stream, routing, choices, host))
    }

    /// Waits for whatever has been enqueued, even if the `outcome` of enqueuing it is a failure.
    pub(super) fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.and_then(|()| self.wait());
        if outcome.is_err() {
            // Dropping the communicators aborts the collectives that other ranks will never join.
            self.communicators = None;
            let _ = self.stream.wait();
            (self.tables.is_in_sync, self.sampler.settings.is_in_sync) = (false, false);
        }
        outcome
    }

    /// The samples of a step that has finished, unless a logit was not finite.
    pub(super) fn samples(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<Option<Vec<Sample>>> {
        // The host's mirror of the tables gets the changes that sampling has made on the device.
        tables.advance(plan, &self.sampler.tokens[..rows.len()], &mut self.tables.entries);
        self.sampler.samples(&self.stream, rows)
    }

    /// Turns timing on for whole steps, and returns the seconds of each launch of each plan since the last call.
    pub(super) fn lap(&mut self) -> Result<Vec<f64>> {
        self.stream.context().bind()?;
        let mut seconds = Vec::new();
        for RecordedPlan { launches: all, segments, .. } in &mut self.plans {
            for RecordedSegment { launches, stopwatch, .. } in segments {
                seconds.extend(match stopwatch {
                    Some(stopwatch) => stopwatch.lap(),
                    None => stopwatch.insert(Stopwatch::new(&self.stream, &all[launches.clone()])?).lap(),
                });
            }
        }
        Ok(seconds)
    }

    /// Copies the first `len` of a plan's logits to [`Self::logits`].
    pub(super) fn fetch_logits(&mut self, plan: usize, len: usize) -> Result<()> {
        // SAFETY: `complete` waits for the stream, so the memory outlives the copy.
        self.complete(|gpu| unsafe { gpu.stream.download(gpu.plans[plan].logits, &mut gpu.logits[..len]) })
    }

    pub(super) fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// Brings the `stale` ranges of the device's page table up to date.
    pub(super) fn send_pages(&mut self, table: &[u32], mut stale: impl Iterator<Item = Range<usize>>) -> Result<()> {
        self.complete(|gpu| {
            stale.try_for_each(|entries| {
                let (offset, source) = (entries.start * size_of::<u32>(), &table[entries]);
                // SAFETY: `complete` waits for the stream, so the memory outlives the copy.
                unsafe { gpu.stream.upload(source, gpu.page_table.part(offset, size_of_val(source))) }
            })
        })
    }

    pub(super) fn copy(&mut self, mut moves: impl Iterator<Item = Move>) -> Result<()> {
        self.complete(|gpu| {
            moves.try_for_each(|Move { from_cache, from, to_cache, to }| {
                let source = gpu.pools[from_cache].part(from.start, from.len());
                let target = gpu.pools[to_cache].part(to, from.len());
                // SAFETY: `complete` waits for the stream, so the memory outlives the copy.
                unsafe { gpu.stream.copy(source, target) }
            })
        })
    }

    pub(super) fn read(&mut self, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut copy = vec![0; bytes.len()];
        // SAFETY: `complete` waits for the stream, so the memory outlives the copy.
        self.complete(|gpu| unsafe {
            gpu.stream.download(gpu.pools[cache].part(bytes.start, bytes.len()), &mut copy)
        })?;
        Ok(copy)
    }

    /// Copies the arena, and the pages and rings that open sequences hold, to the same places in `copy`.
    pub(super) fn fetch_memory(
        &mut self,
        executable: &Executable,
        kv_manager: &KvCacheManager,
        copy: &mut Buffers,
    ) -> Result<()> {
        self.complete(|gpu| {
            // SAFETY: `complete` waits for the stream, so the memory outlives the copy.
            let download = |source, target: &mut [u8]| unsafe { gpu.stream.download(source, target) };
            download(gpu.arena, &mut copy.arena)?;
            let pools = gpu.pools.iter().zip(&mut copy.pools).zip(&executable.caches);
            for ((pool, copy), &cache) in pools.filter(|((pool, _), _)| pool.bytes > 0) {
                let mut fetch = |number: usize, bytes: usize| {
                    download(pool.part(number * bytes, bytes), &mut copy[number * bytes..][..bytes])
                };
                match cache {
                    Cache::Paged { page_bytes } => {
                        kv_manager.held_pages().try_for_each(|page| fetch(page as usize, page_bytes))?
                    }
                    Cache::Ring { entry_bytes, positions, .. } => {
                        kv_manager.held_slots().try_for_each(|slot| fetch(slot, positions * entry_bytes))?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Calls `enqueue`, and waits for whatever it has put on the stream, even if it failed.
    fn complete(&mut self, enqueue: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.stream.context().bind()?;
        let outcome = enqueue(self);
        self.finish(outcome)
    }

    fn wait(&self) -> Result<()> {
        wait(&self.stream, self.communicators.as_ref())
    }
}

fn wait(stream: &Stream, communicators: Option<&Communicators>) -> Result<()> {
    communicators.map_or_else(|| stream.wait(), |communicators| communicators.wait(stream))
}
