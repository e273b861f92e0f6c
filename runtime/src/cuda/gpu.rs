//! A session's part on a GPU.
//!
//! Each plan is recorded as a graph once: its launches never change, because kernels read row counts and positions from
//! the tables. The graph that chooses tokens ends by writing them and the next positions into those tables. If the next
//! step feeds the tokens back, the device already holds what the host would send, so only the chosen ids cross.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::context::{Context, Graph, Span, Stream};
use super::driver::Driver;
use super::error::CudaError;
use super::launches::{self, Binder, Launch, Modules};
use super::memory::{Allocation, Pinned};
use super::mirror::Mirror;
use super::placement::Placement;
use super::stopwatch::Stopwatch;
use super::upload::{upload_tables, upload_weights};
use crate::abi::PAGE_POSITIONS;
use crate::error::Result;
use crate::executable::{Cache, CudaCode, Executable, Limits};
use crate::session::{Buffers, Choice, Ledger, Move, Options, Tables};
use crate::weights::Weights;

/// Every method that puts work on the stream waits for it, so the device is idle between them.
pub(crate) struct Gpu {
    name: String,
    plans: Vec<RecordedPlan>,
    stream: Stream,
    tables: Mirror,
    choice: Mirror,
    chosen: Pinned<u32>,
    logits: Pinned<f32>,
    arena: Span,
    pools: Vec<Span>,
    page_table: Span,
    // The plans point into these, and are dropped first.
    _weights: Arc<Allocation>,
    _allocations: [Allocation; 2],
    _modules: Modules,
}

struct RecordedPlan {
    launches: Vec<Launch>,
    logits: Span,
    whole: Graph,
    /// The launches, and then `choice`.
    choosing: Graph,
    /// Chooses tokens, and copies them to the host. It is for a step that is timed.
    choice: Graph,
    stopwatch: Option<Stopwatch>,
}

impl Gpu {
    /// The executable must be valid. Any change to the ledger's page table must go through [`Self::send_pages`].
    pub(crate) fn new(
        executable: &Executable,
        code: &CudaCode,
        weights: &Weights,
        options: &Options,
        ledger: &Ledger,
        tables: &Tables,
    ) -> Result<Self> {
        let limits = options.limits;
        let driver = Driver::load()?;
        let device = driver.device(0)?;
        let chip = launches::best_chip(&code.chips, &device)?;
        let context = Context::new(driver, &device)?;
        let stream = Stream::new(&context)?;
        let modules = Modules::load(&context, code, chip)?;
        let uploaded = weights.uploaded.get();
        let held = uploaded.as_ref().map_or(0, |allocation| allocation.span().bytes);
        check_fit(executable, options, &device.name, context.free_bytes()? + held)?;

        let placement = Placement::new(executable, code, limits, options.pools());
        let uploaded =
            uploaded.map_or_else(|| upload_weights(&stream, weights, &placement, options.show_progress), Ok)?;
        let allocations =
            [Allocation::new(&context, placement.fixed.bytes)?, Allocation::new(&context, placement.working.bytes)?];
        let [fixed, working] = allocations.each_ref().map(Allocation::span);
        let weights = uploaded.span();
        let binder =
            Binder { executable, limits, modules: &modules, tables, placement: &placement, weights, fixed, working };
        upload_tables(&stream, &binder, ledger.page_table())?;
        let places = &placement.working;
        let mut chosen = Pinned::new(&context, limits.max_wanted)?;
        let record = |plan| RecordedPlan::new(&stream, &binder, code, plan, &mut chosen);
        Ok(Self {
            name: device.name,
            plans: (0..executable.plans.len()).map(record).collect::<Result<_>>()?,
            stream,
            tables: Mirror::new(&context, binder.working(&places.tables))?,
            choice: Mirror::new(&context, binder.working(&places.choice))?,
            chosen,
            logits: Pinned::new(&context, limits.max_wanted.min(limits.max_rows) * executable.vocabulary)?,
            arena: binder.working(&places.arena),
            pools: places.pools.iter().map(|pool| binder.working(pool)).collect(),
            page_table: binder.fixed(&placement.fixed.pages),
            _weights: uploaded,
            _allocations: allocations,
            _modules: modules,
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Runs one of a plan's launches, or all of them.
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it, and any launches before the one
    /// that is named must have run since.
    pub(crate) unsafe fn run(&mut self, plan: usize, launch: Option<usize>, tables: &Tables) -> Result<()> {
        // SAFETY: the caller's promise, and `complete` waits.
        self.complete(|gpu| unsafe {
            gpu.tables.update(&gpu.stream, tables.entries(), tables.in_use(plan))?;
            let RecordedPlan { launches, whole, stopwatch, .. } = &mut gpu.plans[plan];
            match (launch, stopwatch) {
                (Some(launch), _) => launches[launch].enqueue(&gpu.stream),
                (None, Some(stopwatch)) => stopwatch.time(&gpu.stream),
                (None, None) => gpu.stream.replay(whole),
            }
        })
    }

    /// Runs a plan, and leaves a token for each of the `wanted` rows in [`Self::chosen`].
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it.
    pub(crate) unsafe fn run_choosing(
        &mut self,
        plan: usize,
        tables: &Tables,
        choice: &[i32; Choice::WORDS],
        wanted: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `complete` waits.
        self.complete(|gpu| unsafe {
            gpu.tables.update(&gpu.stream, tables.entries(), tables.in_use(plan))?;
            gpu.choice.update(&gpu.stream, choice, iter::once(0..Choice::WORDS))?;
            let RecordedPlan { choosing, choice, stopwatch, .. } = &mut gpu.plans[plan];
            match stopwatch {
                Some(stopwatch) => stopwatch.time(&gpu.stream).and_then(|()| gpu.stream.replay(choice)),
                None => gpu.stream.replay(choosing),
            }
        })?;
        tables.advance(plan, &self.chosen[..wanted], &mut self.tables.entries);
        Ok(())
    }

    /// Times whole steps from now on, and returns the seconds of each launch of each plan since the last lap.
    pub(crate) fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        self.stream.context().bind()?;
        let lap = |RecordedPlan { launches, stopwatch, .. }: &mut RecordedPlan| match stopwatch {
            Some(stopwatch) => Ok(stopwatch.lap()),
            None => Ok(stopwatch.insert(Stopwatch::new(&self.stream, launches)?).lap()),
        };
        self.plans.iter_mut().map(lap).collect()
    }

    /// An id outside the vocabulary stands for a row with a logit that is not finite.
    pub(crate) fn chosen(&self) -> &[u32] {
        &self.chosen
    }

    /// Copies the first `len` of a plan's logits to [`Self::logits`].
    pub(crate) fn fetch_logits(&mut self, plan: usize, len: usize) -> Result<()> {
        // SAFETY: `complete` waits.
        self.complete(|gpu| unsafe { gpu.stream.download(gpu.plans[plan].logits, &mut gpu.logits[..len]) })
    }

    pub(crate) fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// Brings these stretches of the device's page table up to date.
    pub(crate) fn send_pages(&mut self, table: &[u32], mut stale: impl Iterator<Item = Range<usize>>) -> Result<()> {
        self.complete(|gpu| {
            stale.try_for_each(|entries| {
                let (offset, source) = (entries.start * size_of::<u32>(), &table[entries]);
                // SAFETY: `complete` waits.
                unsafe { gpu.stream.upload(source, gpu.page_table.part(offset, size_of_val(source))) }
            })
        })
    }

    pub(crate) fn copy(&mut self, mut moves: impl Iterator<Item = Move>) -> Result<()> {
        self.complete(|gpu| {
            moves.try_for_each(|Move { cache, from, to }| {
                let [source, target] = [from.start, to].map(|offset| gpu.pools[cache].part(offset, from.len()));
                // SAFETY: `complete` waits.
                unsafe { gpu.stream.copy(source, target) }
            })
        })
    }

    /// Copies the arena, and the pages and rings that open sequences hold, to the same places in `copy`.
    pub(crate) fn fetch_memory(&mut self, executable: &Executable, ledger: &Ledger, copy: &mut Buffers) -> Result<()> {
        self.complete(|gpu| {
            // SAFETY: `complete` waits.
            let download = |source, target: &mut [u8]| unsafe { gpu.stream.download(source, target) };
            download(gpu.arena, &mut copy.arena)?;
            for ((pool, copy), &cache) in gpu.pools.iter().zip(&mut copy.pools).zip(&executable.caches) {
                let mut fetch = |number: usize, bytes: usize| {
                    download(pool.part(number * bytes, bytes), &mut copy[number * bytes..][..bytes])
                };
                match cache {
                    Cache::Paged { page_bytes } => {
                        ledger.held_pages().try_for_each(|page| fetch(page as usize, page_bytes))?
                    }
                    Cache::Ring { entry_bytes, positions, .. } => {
                        ledger.held_slots().try_for_each(|slot| fetch(slot, positions * entry_bytes))?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Waits for whatever `enqueue` puts on the stream, even if it then fails.
    fn complete(&mut self, enqueue: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.stream.context().bind()?;
        let outcome = enqueue(self).and(self.stream.wait());
        if outcome.is_err() {
            (self.tables.is_faithful, self.choice.is_faithful) = (false, false);
        }
        outcome
    }
}

impl RecordedPlan {
    fn new(stream: &Stream, binder: &Binder<'_>, code: &CudaCode, plan: usize, chosen: &mut [u32]) -> Result<Self> {
        let launches: Vec<Launch> = code.launches[plan].iter().map(|launch| binder.launch(plan, launch)).collect();
        // SAFETY: nothing runs during a capture.
        let enqueue = |launch: &Launch| unsafe { launch.enqueue(stream) };
        let run = || launches.iter().try_for_each(enqueue);
        let mut choose = || {
            enqueue(&binder.choice(plan))?;
            let source = binder.working(&binder.placement.working.chosen);
            // SAFETY: nothing runs during a capture.
            unsafe { stream.download(source, &mut chosen[..binder.most_wanted(plan)]) }
        };
        let (whole, choice) = (stream.capture(run)?, stream.capture(&mut choose)?);
        let choosing = stream.capture(|| run().and_then(|()| choose()))?;
        Ok(Self { launches, logits: binder.logits(plan), whole, choosing, choice, stopwatch: None })
    }
}

fn check_fit(executable: &Executable, options: &Options, device: &str, free: u64) -> Result<(), CudaError> {
    let limits = options.limits;
    let needed = executable.footprint_with(limits, options.pools(), 1);
    // The driver rounds allocations up and keeps graphs on the device, so it is left some room.
    let room = free - (free / 64).min(64 << 20);
    if needed.total() <= room {
        return Ok(());
    }
    let fits =
        |pages| executable.footprint(Limits { max_context: pages * PAGE_POSITIONS, ..limits }, 1).total() <= room;
    let (mut fitting, mut too_many) = (0, limits.pages_per_sequence());
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle) { fitting = middle } else { too_many = middle }
    }
    let fitting_context = (fitting > 0 && options.shared.is_none()).then_some(fitting * PAGE_POSITIONS);
    Err(CudaError::DoesNotFit { needed, device: device.to_owned(), free, fitting_context })
}
