//! The back end for a model that runs wholly on the CPU.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use dsc_abi::Entry;
use dsc_abi::executable::{CpuCode, GraphSegment, Transfer};

use super::Cpu;
use crate::backend::{Backend, Portion, Setup};
use crate::buffers::Buffers;
use crate::comm::{CollectiveCall, Communicators, Connection};
use crate::error::Result;
use crate::experts::ExpertStatistics;
use crate::host;
use crate::kv::{KvCacheManager, Move};
use crate::region::Region;
use crate::sampling::{Sampler, Samples, Sampling};
use crate::tables::Tables;
use crate::threads::SharedTeam;

pub(crate) struct CpuBackend {
    cpu: Cpu,
    communicators: Option<Communicators>,
    /// The graph segments of each plan.
    segments: Vec<Vec<GraphSegment>>,
    /// Each thread's sampler, and the samples of its share of a step's rows.
    samplers: Vec<Mutex<(Sampler, Samples)>>,
}

impl CpuBackend {
    pub(crate) fn new(setup: Setup<'_>, code: &CpuCode) -> Result<Self> {
        let Setup { executable, weights, options, .. } = setup;
        weights.advise_random_access_to_tables(|_| true);
        Ok(Self {
            cpu: Cpu::new(setup, code, Buffers::new(executable, options)?)?,
            communicators: None,
            segments: executable.plans.iter().map(|plan| plan.segments()).collect(),
            samplers: (0..options.threads).map(|_| Mutex::new((Sampler::default(), Ok(Vec::new())))).collect(),
        })
    }

    /// # Safety
    /// As for [`Cpu::run`].
    unsafe fn run_segment(
        &mut self,
        plan: usize,
        GraphSegment { launches, transfers }: GraphSegment,
        tables: &Tables,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.cpu.run(plan, launches, tables) };
        for nth in transfers {
            let (executable, rank) = (Arc::clone(&self.cpu.executable), self.cpu.weights.rank());
            match executable.plans[plan].transfers[nth].1 {
                Transfer::Collective { collective, from, to } => {
                    let communicators = self.communicators.as_ref().expect("ranks connect at their start");
                    CollectiveCall::calls(collective, from, to, executable.layout, rank, tables)
                        .for_each(|call| communicators.run(call, &mut self.cpu.buffers.arena));
                }
                Transfer::Load(ref routing) => self.cpu.load(routing, tables)?,
                Transfer::Fetch { .. } | Transfer::Send { .. } | Transfer::Divide { .. } | Transfer::Stream { .. } => {}
            }
        }
        Ok(())
    }
}

impl Backend for CpuBackend {
    fn name(&self) -> String {
        host::cpu_name()
    }

    fn connect(&mut self, connection: Connection<'_>) -> Result<()> {
        self.communicators = Some((connection.communicators)()?);
        Ok(())
    }

    fn touch_weights(&self, is_enough: &dyn Fn() -> bool) {
        self.cpu.touch_weights(is_enough);
    }

    fn touch_caches(&mut self) {
        self.cpu.buffers.pools.iter_mut().for_each(Region::touch);
    }

    fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        Ok(self.cpu.lap())
    }

    fn expert_statistics(&self) -> ExpertStatistics {
        ExpertStatistics { cached: None, resident: self.cpu.resident_statistics() }
    }

    fn copy(&mut self, moves: &mut dyn Iterator<Item = Move>) -> Result<()> {
        moves.for_each(|part| self.cpu.buffers.copy(part));
        Ok(())
    }

    fn read(&mut self, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>> {
        Ok(self.cpu.buffers.pools[cache][bytes].to_vec())
    }

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.cpu.buffers.arena[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read_arena(&mut self, bytes: Range<usize>) -> Result<Vec<u8>> {
        Ok(self.cpu.buffers.arena[bytes].to_vec())
    }

    fn team(&mut self) -> Option<&mut SharedTeam> {
        Some(self.cpu.team())
    }

    /// Does nothing, since kernels read the host's page table in place.
    fn send_pages(&mut self, _: &[u32], _: &mut dyn Iterator<Item = Range<usize>>) -> Result<()> {
        Ok(())
    }

    unsafe fn run(&mut self, plan: usize, portion: Portion, tables: &Tables) -> Result<()> {
        // SAFETY: the caller's promise, and the plan's launches and transfers run in their order.
        unsafe {
            match portion {
                Portion::Launch(launch) => {
                    self.run_segment(plan, self.cpu.executable.plans[plan].segment_of(launch), tables)
                }
                Portion::Whole => (0..self.segments[plan].len())
                    .try_for_each(|nth| self.run_segment(plan, self.segments[plan][nth].clone(), tables)),
            }
        }
    }

    unsafe fn run_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<Samples> {
        // SAFETY: the caller's promise.
        unsafe { self.run(plan, Portion::Whole, tables)? };
        let Self { cpu: Cpu { buffers, executor, executable, .. }, samplers, .. } = self;
        let (vocabulary, share) = (executable.vocabulary, rows.len().div_ceil(samplers.len()));
        let logits = buffers.floats(executable.plans[plan].logits_offset(), rows.len() * vocabulary);
        executor.on_each_thread(|thread| {
            let (sampler, samples) = &mut *samplers[thread].lock().expect("a job that panics aborts");
            let all = logits.chunks(vocabulary).zip(rows).zip(tables.output_positions());
            let own = all.skip(thread * share).take(share);
            *samples = own.map(|((logits, row), position)| sampler.sample(logits, row, position)).collect();
        });
        let take = |thread: &mut Mutex<(Sampler, Samples)>| {
            mem::replace(&mut thread.get_mut().expect("a job that panics aborts").1, Ok(Vec::new()))
        };
        let shares: Result<Vec<_>, _> = samplers.iter_mut().map(take).collect();
        Ok(shares.map(|shares| shares.into_iter().flatten().collect()))
    }

    /// Does nothing, since the logits are read from the arena.
    fn fetch_logits(&mut self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn logits(&self, plan: usize, rows: usize) -> &[f32] {
        let Cpu { buffers, executable, .. } = &self.cpu;
        buffers.floats(executable.plans[plan].logits_offset(), rows * executable.output_width(Entry::Main))
    }

    fn buffers(&mut self, _: usize, _: usize, _: &KvCacheManager) -> Result<&mut Buffers> {
        Ok(&mut self.cpu.buffers)
    }
}
