//! The back end for CUDA code. It drives one GPU, or several that the layers are split over, and their host if that has
//! work too.
//!
//! Launches on a GPU are only enqueued, so the GPU goes on with them while the host runs the plan's next ones.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{CudaCode, Executable, Filled, GraphSegment, Home, Routing, Transfer};
use dsc_abi::{Entry, Side};

use super::gpu::Gpu;
use crate::backend::{Backend, Portion, Setup};
use crate::buffers::Buffers;
use crate::comm::{CollectiveCall, Connection};
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::experts::ExpertStatistics;
use crate::kv::{KvCacheManager, Move};
use crate::options::SessionOptions;
use crate::region::{Paging, Region};
use crate::sampling::{Samples, Sampling, check_finite};
use crate::tables::Tables;
use crate::threads::SharedTeam;
use crate::weights::Weights;

const HAS_HOST_CODE: &str = "validation found code for every launch";

/// The GPUs of one rank, and their host.
pub(crate) struct CudaBackend {
    /// The GPUs in order of their layers. The last has the logits.
    gpus: Vec<Gpu>,
    host: Option<Cpu>,
    /// The arena of a host that has no code, through which values pass between GPUs.
    relay: Region<u8>,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: SessionOptions,
    cache_homes: Vec<Home>,
    /// A buffer for the ranges of the page table that every GPU is to be sent, kept so that a step need not allocate.
    stale_pages: Vec<Range<usize>>,
    /// The graph segments of each plan.
    segments: Vec<Vec<GraphSegment>>,
    /// The copy of the device's memory that an observer is shown. It is allocated when the first observer needs it.
    downloaded: Option<Buffers>,
}

impl CudaBackend {
    pub(crate) fn new(setup: Setup<'_>, code: &CudaCode) -> Result<Self> {
        let Setup { executable, weights, options, .. } = setup;
        // The last GPU is opened first, so that a machine with too few is refused before any weights are uploaded.
        let gpus = (0..executable.devices()).rev().map(|nth| Gpu::new(setup, code, nth));
        let (mut gpus, homes) = (gpus.collect::<Result<Vec<_>>>()?, executable.homes());
        gpus.reverse();
        let host = code.host.as_ref().map(|code| {
            // Read-ahead is turned off only for tables that stay on the host, since one that is uploaded whole gains
            // from it.
            weights.advise_random_access_to_tables(|weight| homes.weights[weight].has(Side::Host));
            Cpu::new(setup, code, Buffers::of_host(executable, options)?)
        });
        Ok(Self {
            gpus,
            relay: Region::new(if host.is_none() { executable.arena_bytes } else { 0 }, Paging::Small, "the arena")?,
            host: host.transpose()?,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
            options: *options,
            cache_homes: homes.caches,
            stale_pages: Vec::with_capacity(options.limits.max_batch),
            segments: executable.plans.iter().map(|plan| plan.segments()).collect(),
            downloaded: None,
        })
    }

    fn gpu(&mut self, device: usize) -> Result<&mut Gpu> {
        bound(&mut self.gpus, device)
    }

    fn last_gpu(&mut self) -> Result<&mut Gpu> {
        self.gpu(self.gpus.len() - 1)
    }

    fn host(&mut self) -> &mut Cpu {
        self.host.as_mut().expect(HAS_HOST_CODE)
    }

    fn side_of_cache(&self, cache: usize) -> Side {
        (0..self.gpus.len()).map(Side::Device).find(|&side| self.cache_homes[cache].has(side)).unwrap_or(Side::Host)
    }

    /// Has every GPU [begin](Gpu::begin) a step, or go on with one that is being run launch by launch.
    ///
    /// # Safety
    /// The caller must meet the conditions of [`Backend::run`], and then call [`Self::finish`] to wait for the GPUs.
    unsafe fn begin(
        &mut self,
        plan: usize,
        portion: Portion,
        tables: &Tables,
        rows: Option<&[Sampling]>,
    ) -> Result<()> {
        let last = self.gpus.len() - 1;
        self.gpus.iter_mut().enumerate().try_for_each(|(nth, gpu)| {
            if let Portion::Whole | Portion::Launch(0) = portion {
                gpu.exchange_experts()?;
            }
            // SAFETY: the caller meets this function's conditions, which cover those of the calls.
            unsafe { gpu.begin(plan, tables, rows.filter(|_| nth == last)) }
        })
    }

    fn finish(&mut self, mut outcome: Result<()>) -> Result<()> {
        for device in 0..self.gpus.len() {
            outcome = outcome.and(self.gpu(device).map(drop));
            outcome = self.gpus[device].finish(outcome);
        }
        outcome
    }

    /// Starts a `portion` of plan `number`, which the GPUs may still be running when this returns.
    ///
    /// # Safety
    /// The caller must meet the conditions of [`Backend::run`], and have called [`Self::begin`] for this step.
    unsafe fn enqueue(&mut self, number: usize, portion: Portion, tables: &Tables) -> Result<()> {
        let executable = Arc::clone(&self.executable);
        let plan = &executable.plans[number];
        for nth in 0..if let Portion::Launch(_) = portion { 1 } else { self.segments[number].len() } {
            let GraphSegment { launches, transfers } = match portion {
                Portion::Launch(launch) => plan.segment_of(launch),
                Portion::Whole => self.segments[number][nth].clone(),
            };
            // SAFETY: the caller meets this function's conditions, and the launches and transfers run in order.
            unsafe {
                match plan.side_of(launches.start) {
                    Side::Host => self.host().run(number, launches, tables),
                    Side::Device(nth) => self.gpu(nth)?.enqueue(number, plan.device_launch(launches.start), portion)?,
                }
                plan.transfers[transfers].iter().try_for_each(|(_, transfer)| self.transfer(transfer, tables))?;
            }
        }
        Ok(())
    }

    /// Carries out a transfer that follows a launch.
    ///
    /// # Safety
    /// The conditions of [`Self::enqueue`] must hold.
    unsafe fn transfer(&mut self, transfer: &Transfer, tables: &Tables) -> Result<()> {
        let Self { gpus, host, relay, executable, weights, .. } = self;
        let arena = &mut host.as_mut().map_or(relay, |host| &mut host.buffers.arena)[..];
        match *transfer {
            Transfer::Collective { collective, from, to } => {
                let calls = CollectiveCall::calls(collective, from, to, executable.layout, weights.rank(), tables);
                // SAFETY: the caller meets this function's conditions, which cover those of the calls.
                unsafe { gpus[0].enqueue_collectives(calls) }
            }
            Transfer::Fetch { device, rows } => bound(gpus, device)?.fetch(rows.buffer, filled(arena, rows, tables)),
            Transfer::Send { device, rows } => bound(gpus, device)?.send(rows.buffer, filled(arena, rows, tables)),
            Transfer::Load(ref routing) => self.host().load(routing, tables),
            Transfer::Divide { device, ref routing, for_device, for_host, absent, .. } => {
                divide(&mut gpus[device], arena, routing, [for_device, for_host], absent, tables);
                Ok(())
            }
            Transfer::Stream { device, ref routing } => {
                let choices = filled(arena, routing.choices, tables).to_vec();
                if choices.is_empty() {
                    Ok(())
                } else {
                    bound(gpus, device)?.stream_experts(routing, &choices, host.as_mut())
                }
            }
        }
    }

    /// Starts a whole step, and the sampling of its output rows.
    ///
    /// # Safety
    /// The caller must meet the conditions of [`Backend::run_sampling`], and then call [`Self::finish`].
    unsafe fn enqueue_with_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe {
            self.begin(plan, Portion::Whole, tables, Some(rows))?;
            if self.last_gpu()?.enqueue_with_sampling(plan)? {
                return Ok(());
            }
            self.enqueue(plan, Portion::Whole, tables)?;
            self.last_gpu()?.enqueue_sampling(plan)
        }
    }
}

/// Binds the thread to the context of `gpus[device]`, and returns that GPU. A sole GPU was bound when the step began.
fn bound(gpus: &mut [Gpu], device: usize) -> Result<&mut Gpu> {
    if gpus.len() > 1 {
        gpus[device].bind()?;
    }
    Ok(&mut gpus[device])
}

/// The bytes of the host's arena that hold this step's `rows`.
fn filled<'a>(arena: &'a mut [u8], rows: Filled, tables: &Tables) -> &'a mut [u8] {
    &mut arena[rows.buffer..][..tables.count(rows.dim) * rows.row_bytes]
}

/// Divides a step's top-k ids between a GPU, which gets the experts in its cache, and the host. `copies` are the
/// offsets of the GPU's and the host's lists. See [`Transfer::Divide`].
fn divide(gpu: &mut Gpu, arena: &mut [u8], routing: &Routing, copies: [usize; 2], absent: usize, tables: &Tables) {
    let (expert_cache, choices) =
        (gpu.expert_cache.as_mut().expect("the plan names it"), filled(arena, routing.choices, tables));
    let (is_cached, bytes) = (expert_cache.consult(routing, choices), choices.len());
    for at in (0..bytes).step_by(size_of::<u32>()) {
        let id = *arena[routing.choices.buffer + at..].first_chunk().expect("it is within the choices");
        let (absent, [taker, other]) = (
            (absent as u32).to_le_bytes(),
            if is_cached(u32::from_le_bytes(id) as usize) { copies } else { [copies[1], copies[0]] },
        );
        arena[taker + at..][..id.len()].copy_from_slice(&id);
        arena[other + at..][..id.len()].copy_from_slice(&absent);
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> String {
        self.gpus.iter().map(Gpu::name).collect::<Vec<_>>().join(" and ")
    }

    fn connect(&mut self, connection: Connection<'_>) -> Result<()> {
        self.gpus[0].connect(self.executable.layout, self.weights.rank(), &connection)
    }

    fn expert_statistics(&self) -> ExpertStatistics {
        let mut caches = self.gpus.iter().filter_map(|gpu| Some(gpu.expert_cache.as_ref()?.statistics())).peekable();
        let resident = self.host.as_ref().and_then(Cpu::resident_statistics);
        ExpertStatistics { cached: caches.peek().is_some().then(|| caches.sum()), resident }
    }

    fn touch_weights(&self, is_enough: &dyn Fn() -> bool) {
        if let Some(host) = &self.host {
            host.touch_weights(is_enough);
        }
    }

    /// Does nothing, since device memory is resident from the start.
    fn touch_caches(&mut self) {}

    fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        let mut of_host = self.host.as_mut().map(Cpu::lap).into_iter().flatten().flatten();
        let mut of_gpus = self.gpus.iter_mut().map(|gpu| Ok(gpu.lap()?.into_iter())).collect::<Result<Vec<_>>>()?;
        let mut laps = vec![Vec::new(); self.executable.plans.len()];
        for (plan, seconds) in self.executable.plans.iter().zip(&mut laps) {
            for (launch, calls) in plan.launches.iter().map(Vec::len).enumerate() {
                match plan.side_of(launch) {
                    Side::Host => seconds.extend(of_host.by_ref().take(calls)),
                    Side::Device(nth) => {
                        seconds.extend(repeat_n(of_gpus[nth].next().unwrap_or(0.0) / calls as f64, calls))
                    }
                }
            }
        }
        Ok(laps)
    }

    fn copy(&mut self, moves: &mut dyn Iterator<Item = Move>) -> Result<()> {
        let moves: Vec<(Side, Move)> = moves.map(|part| (self.side_of_cache(part.from_cache), part)).collect();
        let on = |side| moves.iter().filter(move |(own, _)| *own == side).map(|(_, part)| part.clone());
        on(Side::Host).for_each(|part| self.host().buffers.copy(part));
        self.gpus.iter_mut().zip(0..).try_for_each(|(gpu, nth)| gpu.copy(on(Side::Device(nth))))
    }

    fn read(&mut self, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>> {
        match self.side_of_cache(cache) {
            Side::Host => Ok(self.host().buffers.pools[cache][bytes].to_vec()),
            Side::Device(nth) => self.gpus[nth].read(cache, bytes),
        }
    }

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        if let Some(host) = &mut self.host {
            host.buffers.arena[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        self.gpus.iter_mut().try_for_each(|gpu| gpu.bind().and_then(|()| gpu.send(offset, bytes)))
    }

    fn read_arena(&mut self, bytes: Range<usize>) -> Result<Vec<u8>> {
        let (gpu, mut copy) = (self.last_gpu()?, vec![0; bytes.len()]);
        gpu.bind().and_then(|()| gpu.fetch(bytes.start, &mut copy)).map(|()| copy)
    }

    fn team(&mut self) -> Option<&mut SharedTeam> {
        self.host.as_mut().map(Cpu::team)
    }

    fn send_pages(&mut self, table: &[u32], stale: &mut dyn Iterator<Item = Range<usize>>) -> Result<()> {
        let Self { gpus, stale_pages, .. } = self;
        stale_pages.clear();
        stale_pages.extend(stale);
        gpus.iter_mut()
            .filter(|_| !stale_pages.is_empty())
            .try_for_each(|gpu| gpu.send_pages(table, stale_pages.iter().cloned()))
    }

    unsafe fn run(&mut self, plan: usize, portion: Portion, tables: &Tables) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, and the GPUs are waited for whatever happens.
        let outcome =
            unsafe { self.begin(plan, portion, tables, None).and_then(|()| self.enqueue(plan, portion, tables)) };
        self.finish(outcome)
    }

    unsafe fn run_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<Samples> {
        // SAFETY: the caller meets this function's conditions, and the GPUs are waited for whatever happens.
        let outcome = unsafe { self.enqueue_with_sampling(plan, tables, rows) };
        self.finish(outcome)?;
        if let Some(samples) = self.last_gpu()?.samples(plan, tables, rows)? {
            return Ok(Ok(samples));
        }
        // The logits are copied to the host only now, so that the error can name the one that is not finite.
        self.fetch_logits(plan, rows.len())?;
        match check_finite(self.logits(plan, rows.len()), self.executable.vocabulary) {
            Ok(()) => Err(Error::Inconsistent { problem: "no token was sampled from finite logits".to_owned() }),
            Err(logit) => Ok(Err(logit)),
        }
    }

    fn fetch_logits(&mut self, plan: usize, rows: usize) -> Result<()> {
        let len = rows * self.executable.output_width(Entry::Main);
        self.last_gpu()?.fetch_logits(plan, len)
    }

    fn logits(&self, _: usize, rows: usize) -> &[f32] {
        &self.gpus[self.gpus.len() - 1].logits()[..rows * self.executable.output_width(Entry::Main)]
    }

    fn buffers(&mut self, plan: usize, launch: usize, kv_manager: &KvCacheManager) -> Result<&mut Buffers> {
        let Side::Device(nth) = self.executable.plans[plan].side_of(launch) else {
            return Ok(&mut self.host().buffers);
        };
        let copy = match &mut self.downloaded {
            Some(copy) => copy,
            none => none.insert(Buffers::new(&self.executable, &self.options)?),
        };
        self.gpus[nth].fetch_memory(&self.executable, kv_manager, copy)?;
        Ok(copy)
    }
}
