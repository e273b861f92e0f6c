//! One rank's part of a session: a CPU, a GPU, or a GPU and its host.
//!
//! Launches on a GPU are only enqueued, so it goes on with them while the host runs the next ones of the plan.

use std::iter::repeat_n;
use std::sync::Arc;

use dsc_abi::executable::{Code, Executable, Filled, GraphSegment, Transfer};

use super::buffers::Buffers;
use super::executor::Executor;
use super::kv_manager::KvCacheManager;
use super::options::Options;
use super::program::{Operands, Program};
use super::sampling::Sampling;
use super::snapshots::Move;
use super::tables::Tables;
use crate::cuda::Gpu;
use crate::error::Result;
use crate::host;
use crate::ranks::{CollectiveCall, Communicators, Connection, LocalRank};
use crate::weights::Weights;

pub(crate) struct Device {
    pub(super) cpu: Option<Cpu>,
    pub(super) gpu: Option<Gpu>,
    /// The MPI communicators, through which a CPU runs collectives.
    communicators: Option<Communicators>,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    /// The graph segments of each plan.
    segments: Vec<Vec<GraphSegment>>,
    /// Whether the CPU's weights exceed its memory. Only then are experts read ahead, as asking for pages that are
    /// resident already would only cost time.
    is_paging: bool,
}

pub(super) struct Cpu {
    pub(super) buffers: Buffers,
    program: Program,
    executor: Executor,
}

/// How much of a plan to run.
#[derive(Clone, Copy)]
pub(crate) enum Portion<'a> {
    /// One launch, with the transfers that follow it.
    Launch(usize),
    Whole,
    /// The whole plan, and then sampling on the GPU with these settings.
    Sampling(&'a [i32; Sampling::WORDS]),
}

impl Device {
    /// Sets up a rank's device, which may be run for as long as `kv_manager` and `tables` live. If there are other
    /// ranks, it has to [connect](Self::connect) first.
    pub(crate) fn new(
        executable: &Arc<Executable>,
        weights: &Arc<Weights>,
        options: &Options,
        (kv_manager, tables): (&KvCacheManager, &Tables),
        local: LocalRank,
    ) -> Result<Self> {
        let gpu = match &executable.code {
            Code::Cpu(_) => None,
            Code::Cuda(code) => Some(Gpu::new(executable, code, weights, options, (kv_manager, tables), local)?),
        };
        let cpu = executable.cpu_code().map(|code| {
            // A table that is sent to a GPU whole gains from reading ahead.
            let homes = executable.homes();
            weights.advise_random_access_to_tables(|weight| gpu.is_none() || homes[weight].host);
            let buffers =
                if gpu.is_some() { Buffers::arena_only(executable)? } else { Buffers::new(executable, options)? };
            let operands = Operands { executable, weights, buffers: &buffers, kv_manager, tables };
            let program = Program::bind(code, operands, options.isa)?;
            let executor = Executor::new(executable, options.limits.max_batch, options.threads)?;
            Result::<_>::Ok(Cpu { buffers, program, executor })
        });
        let needed = executable.host_weights(local.local_ranks).mapped;
        Ok(Self {
            cpu: cpu.transpose()?,
            gpu,
            communicators: None,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
            segments: executable.plans.iter().map(|plan| plan.segments()).collect(),
            is_paging: host::available_memory().is_some_and(|available| available < needed),
        })
    }

    /// Creates the rank's communicators. Returns once the other ranks of its collectives have done the same.
    pub(crate) fn connect(&mut self, connection: Connection<'_>) -> Result<()> {
        let (layout, rank) = (self.executable.layout, self.weights.rank());
        match &mut self.gpu {
            Some(gpu) => gpu.connect(layout, rank, &connection),
            None => connection.link.communicators(layout).map(|communicators| self.communicators = Some(communicators)),
        }
    }

    /// Pages in the weights that the CPU reads, stopping early if `is_enough` returns true.
    pub(crate) fn touch_weights(&self, is_enough: impl Fn() -> bool) {
        let homes = self.executable.homes();
        let is_read = |&weight: &usize| self.gpu.is_none() || homes[weight].host && !self.is_paging;
        self.weights.touch((0..homes.len()).filter(is_read), is_enough);
    }

    /// See [`super::Session::lap`].
    pub(super) fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        let mut of_cpu = self.cpu.as_mut().map(|cpu| cpu.executor.lap(&cpu.program)).into_iter().flatten().flatten();
        let mut of_gpu = self.gpu.as_mut().map(Gpu::lap).transpose()?.into_iter().flatten();
        let mut laps = vec![Vec::new(); self.executable.plans.len()];
        for (plan, seconds) in self.executable.plans.iter().zip(&mut laps) {
            for (launch, calls) in plan.launches.iter().map(Vec::len).enumerate() {
                match self.executable.is_on_cpu(plan, launch) {
                    true => seconds.extend(of_cpu.by_ref().take(calls)),
                    false => seconds.extend(repeat_n(of_gpu.next().unwrap_or(0.0) / calls as f64, calls)),
                }
            }
        }
        Ok(laps)
    }

    pub(crate) fn copy(&mut self, moves: impl Iterator<Item = Move>) -> Result<()> {
        match (&mut self.gpu, &mut self.cpu) {
            (Some(gpu), _) => return gpu.copy(moves),
            (None, Some(cpu)) => {
                moves.for_each(|Move { cache, from, to }| cpu.buffers.pools[cache].copy_within(from, to))
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Sends a GPU the `stale` ranges of the KV cache manager's page table. A CPU reads the table itself.
    pub(crate) fn send_pages(
        &mut self,
        kv_manager: &KvCacheManager,
        stale: impl Iterator<Item = std::ops::Range<usize>>,
    ) -> Result<()> {
        let mut stale = stale.peekable();
        match &mut self.gpu {
            Some(gpu) if stale.peek().is_some() => gpu.send_pages(kv_manager.page_table(), stale),
            _ => Ok(()),
        }
    }

    /// Makes the first `rows` rows of a step's logits available through [`Self::logits`].
    pub(crate) fn fetch_logits(&mut self, plan: usize, rows: usize) -> Result<()> {
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.fetch_logits(plan, rows * self.executable.vocabulary))
    }

    pub(crate) fn logits(&self, plan: usize, rows: usize) -> &[f32] {
        let len = rows * self.executable.vocabulary;
        match (&self.gpu, &self.cpu) {
            (Some(gpu), _) => &gpu.logits()[..len],
            (None, cpu) => {
                cpu.as_ref().map_or(&[], |cpu| cpu.buffers.floats(self.executable.plans[plan].logits_offset(), len))
            }
        }
    }

    /// Runs a `portion` of a plan, and returns with the device idle.
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it and has its pages, and any
    /// launches before one that is named must have run since. What `new` was given must be alive.
    pub(crate) unsafe fn run(&mut self, plan: usize, portion: Portion<'_>, tables: &Tables) -> Result<()> {
        // SAFETY: the caller's promise, and a GPU is waited for whatever happens.
        let outcome = unsafe { self.start(plan, portion, tables) };
        let Some(gpu) = &mut self.gpu else { return outcome };
        gpu.finish(outcome)?;
        if let Portion::Sampling(_) = portion {
            gpu.advance(plan, tables);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`], and a GPU has to [finish](Gpu::finish) before anything else is done with it.
    unsafe fn start(&mut self, number: usize, portion: Portion<'_>, tables: &Tables) -> Result<()> {
        let executable = Arc::clone(&self.executable);
        let (plan, sampling) =
            (&executable.plans[number], if let Portion::Sampling(it) = portion { Some(it) } else { None });
        // SAFETY: the caller's promise. The plan's launches and transfers run in their order.
        unsafe {
            if let Some(gpu) = &mut self.gpu {
                gpu.begin(number, tables, sampling)?;
                if sampling.is_some() && gpu.enqueue_with_sampling(number)? {
                    return Ok(());
                }
            }
            for nth in 0..if let Portion::Launch(_) = portion { 1 } else { self.segments[number].len() } {
                let GraphSegment { launches, transfers } = match portion {
                    Portion::Launch(launch) => plan.segment_of(launch),
                    Portion::Whole | Portion::Sampling(_) => self.segments[number][nth].clone(),
                };
                match (&mut self.gpu, &mut self.cpu) {
                    (Some(gpu), _) if !plan.is_on_host(launches.start) => {
                        gpu.enqueue(number, plan.device_launch(launches.start), portion)?;
                    }
                    (_, Some(Cpu { program, executor, .. })) => {
                        executor.run(program, number, &program.plans[number][launches], tables);
                    }
                    (_, None) => unreachable!("validation found code for every launch"),
                }
                plan.transfers[transfers].iter().try_for_each(|(_, transfer)| self.transfer(transfer, tables))?;
            }
            self.gpu.as_mut().filter(|_| sampling.is_some()).map_or(Ok(()), |gpu| gpu.enqueue_sampling(number))
        }
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn transfer(&mut self, transfer: &Transfer, tables: &Tables) -> Result<()> {
        let bytes = |rows: Filled| rows.buffer..rows.buffer + tables.count(rows.dim) * rows.row_bytes;
        let arena = self.cpu.as_mut().map_or(&mut [][..], |cpu| &mut cpu.buffers.arena);
        match (transfer, &mut self.gpu) {
            (&Transfer::Collective { collective, from, to }, gpu) => {
                let calls =
                    CollectiveCall::calls(collective, from, to, self.executable.layout, self.weights.rank(), tables);
                match (gpu, &self.communicators) {
                    // SAFETY: the caller's promise.
                    (Some(gpu), _) => unsafe { gpu.enqueue_collectives(calls) },
                    (None, communicators) => {
                        calls.for_each(|call| {
                            communicators.as_ref().expect("ranks connect at their start").run(call, arena)
                        });
                        Ok(())
                    }
                }
            }
            (&Transfer::Fetch(rows), Some(gpu)) => gpu.fetch(rows.buffer, &mut arena[bytes(rows)]),
            (&Transfer::Send(rows), Some(gpu)) => gpu.send(rows.buffer, &arena[bytes(rows)]),
            (Transfer::Stream { dim, stacks }, Some(gpu)) if tables.count(*dim) > 0 => {
                gpu.stream_stacks(&self.executable, &self.weights, stacks)
            }
            (Transfer::ReadAhead { choices, stacks }, _) if self.is_paging => {
                let choices = arena[bytes(*choices)].as_chunks().0;
                for &stack in stacks {
                    let held = self.weights.held(&self.executable.stacks[stack]).zip(0_i32..);
                    let chosen = held.filter(|(_, place)| choices.contains(&place.to_le_bytes()));
                    chosen.for_each(|(weight, _)| self.weights.read_ahead(weight));
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
