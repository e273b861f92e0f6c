//! The back end for CUDA code: a GPU and, if experts or tables stay there, its host.
//!
//! Launches on the GPU are only enqueued, so it goes on with them while the host runs the next ones of the plan.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{CudaCode, Executable, GraphSegment, Transfer};

use super::gpu::Gpu;
use crate::backend::{Backend, Portion, Setup};
use crate::buffers::Buffers;
use crate::comm::{CollectiveCall, Connection};
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::kv::{KvCacheManager, Move};
use crate::options::Options;
use crate::sampling::{Samples, Sampling, check_finite};
use crate::tables::Tables;
use crate::threads::SharedTeam;
use crate::weights::Weights;

const HAS_HOST_CODE: &str = "validation found code for every launch";

pub(crate) struct CudaBackend {
    gpu: Gpu,
    host: Option<Cpu>,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: Options,
    /// The graph segments of each plan.
    segments: Vec<Vec<GraphSegment>>,
    /// The copy of the device's memory that an observer is shown, once there has been one.
    downloaded: Option<Buffers>,
}

impl CudaBackend {
    pub(crate) fn new(setup: Setup<'_>, code: &CudaCode) -> Result<Self> {
        let Setup { executable, weights, options, .. } = setup;
        let gpu = Gpu::new(setup, code)?;
        let host = code.host.as_ref().map(|code| {
            // A table that is sent to the GPU whole gains from reading ahead.
            let homes = executable.homes();
            weights.advise_random_access_to_tables(|weight| homes[weight].host);
            Cpu::new(setup, code, Buffers::arena_only(executable)?)
        });
        Ok(Self {
            gpu,
            host: host.transpose()?,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
            options: *options,
            segments: executable.plans.iter().map(|plan| plan.segments()).collect(),
            downloaded: None,
        })
    }

    /// # Safety
    /// As for [`Backend::run`], and the GPU must have [begun](Gpu::begin) the step.
    unsafe fn enqueue(&mut self, number: usize, portion: Portion, tables: &Tables) -> Result<()> {
        let executable = Arc::clone(&self.executable);
        let plan = &executable.plans[number];
        for nth in 0..if let Portion::Launch(_) = portion { 1 } else { self.segments[number].len() } {
            let GraphSegment { launches, transfers } = match portion {
                Portion::Launch(launch) => plan.segment_of(launch),
                Portion::Whole => self.segments[number][nth].clone(),
            };
            // SAFETY: the caller's promise. The plan's launches and transfers run in their order.
            unsafe {
                match plan.is_on_host(launches.start) {
                    true => self.host.as_mut().expect(HAS_HOST_CODE).run(number, launches, tables),
                    false => self.gpu.enqueue(number, plan.device_launch(launches.start), portion)?,
                }
                plan.transfers[transfers].iter().try_for_each(|(_, transfer)| self.transfer(transfer, tables))?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn transfer(&mut self, transfer: &Transfer, tables: &Tables) -> Result<()> {
        let Self { gpu, host, executable, weights, .. } = self;
        match *transfer {
            Transfer::Collective { collective, from, to } => {
                let calls = CollectiveCall::calls(collective, from, to, executable.layout, weights.rank(), tables);
                // SAFETY: the caller's promise.
                unsafe { gpu.enqueue_collectives(calls) }
            }
            Transfer::Fetch(rows) => gpu.fetch(rows.buffer, host.as_mut().expect(HAS_HOST_CODE).filled(rows, tables)),
            Transfer::Send(rows) => gpu.send(rows.buffer, host.as_mut().expect(HAS_HOST_CODE).filled(rows, tables)),
            Transfer::Stream { dim, .. } if tables.count(dim) == 0 => Ok(()),
            Transfer::Stream { ref stacks, .. } => gpu.stream_stacks(executable, weights, stacks),
            Transfer::ReadAhead { choices, ref stacks } => {
                host.as_ref().expect(HAS_HOST_CODE).read_ahead(choices, stacks, tables);
                Ok(())
            }
        }
    }

    /// # Safety
    /// As for [`Backend::run_sampling`], and the GPU has to [finish](Gpu::finish) before anything else is done with it.
    unsafe fn enqueue_with_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.gpu.begin(plan, tables, Some(rows))?;
            if self.gpu.enqueue_with_sampling(plan)? {
                return Ok(());
            }
            self.enqueue(plan, Portion::Whole, tables)?;
            self.gpu.enqueue_sampling(plan)
        }
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> String {
        self.gpu.name().to_owned()
    }

    fn connect(&mut self, connection: Connection<'_>) -> Result<()> {
        self.gpu.connect(self.executable.layout, self.weights.rank(), &connection)
    }

    fn touch_weights(&self, is_enough: &dyn Fn() -> bool) {
        if let Some(host) = &self.host {
            host.touch_weights(is_enough);
        }
    }

    /// Device memory is resident from the start.
    fn touch_caches(&mut self) {}

    fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        let mut of_host = self.host.as_mut().map(Cpu::lap).into_iter().flatten().flatten();
        let mut of_gpu = self.gpu.lap()?.into_iter();
        let mut laps = vec![Vec::new(); self.executable.plans.len()];
        for (plan, seconds) in self.executable.plans.iter().zip(&mut laps) {
            for (launch, calls) in plan.launches.iter().map(Vec::len).enumerate() {
                match plan.is_on_host(launch) {
                    true => seconds.extend(of_host.by_ref().take(calls)),
                    false => seconds.extend(repeat_n(of_gpu.next().unwrap_or(0.0) / calls as f64, calls)),
                }
            }
        }
        Ok(laps)
    }

    fn copy(&mut self, moves: &mut dyn Iterator<Item = Move>) -> Result<()> {
        self.gpu.copy(moves)
    }

    fn read(&mut self, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>> {
        self.gpu.read(cache, bytes)
    }

    fn team(&mut self) -> Option<&mut SharedTeam> {
        self.host.as_mut().map(Cpu::team)
    }

    fn send_pages(&mut self, table: &[u32], stale: &mut dyn Iterator<Item = Range<usize>>) -> Result<()> {
        let mut stale = stale.peekable();
        if stale.peek().is_some() { self.gpu.send_pages(table, stale) } else { Ok(()) }
    }

    unsafe fn run(&mut self, plan: usize, portion: Portion, tables: &Tables) -> Result<()> {
        // SAFETY: the caller's promise, and the GPU is waited for whatever happens.
        let outcome = unsafe { self.gpu.begin(plan, tables, None).and_then(|()| self.enqueue(plan, portion, tables)) };
        self.gpu.finish(outcome)
    }

    unsafe fn run_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<Samples> {
        // SAFETY: the caller's promise, and the GPU is waited for whatever happens.
        let outcome = unsafe { self.enqueue_with_sampling(plan, tables, rows) };
        self.gpu.finish(outcome)?;
        if let Some(samples) = self.gpu.samples(plan, tables, rows)? {
            return Ok(Ok(samples));
        }
        // Only now do the logits come to the host, to name the one at fault.
        self.fetch_logits(plan, rows.len())?;
        match check_finite(self.logits(plan, rows.len()), self.executable.vocabulary) {
            Ok(()) => Err(Error::Inconsistent { problem: "no token was sampled from finite logits".to_owned() }),
            Err(logit) => Ok(Err(logit)),
        }
    }

    fn fetch_logits(&mut self, plan: usize, rows: usize) -> Result<()> {
        self.gpu.fetch_logits(plan, rows * self.executable.vocabulary)
    }

    fn logits(&self, _: usize, rows: usize) -> &[f32] {
        &self.gpu.logits()[..rows * self.executable.vocabulary]
    }

    fn buffers(&mut self, plan: usize, launch: usize, kv_manager: &KvCacheManager) -> Result<&mut Buffers> {
        if self.executable.plans[plan].is_on_host(launch) {
            return Ok(&mut self.host.as_mut().expect(HAS_HOST_CODE).buffers);
        }
        let copy = match &mut self.downloaded {
            Some(copy) => copy,
            none => none.insert(Buffers::new(&self.executable, &self.options)?),
        };
        self.gpu.fetch_memory(&self.executable, kv_manager, copy)?;
        Ok(copy)
    }
}
