//! The part of a session that depends on where its code runs.

use std::iter::{repeat_n, zip};

use super::buffers::Buffers;
use super::executor::Executor;
use super::ledger::Ledger;
use super::options::Options;
use super::program::{Operands, Program};
use super::snapshots::Move;
use super::tables::Tables;
use crate::cuda::Gpu;
use crate::error::Result;
use crate::executable::{Call, Code, Executable, Plan};
use crate::weights::Weights;

pub(super) enum Device {
    Cpu(Box<Cpu>),
    Cuda(Box<Gpu>),
}

pub(super) struct Cpu {
    pub(super) buffers: Buffers,
    program: Program,
    executor: Executor,
}

impl Device {
    /// It may be run for as long as these arguments live.
    pub(super) fn new(
        executable: &Executable,
        weights: &Weights,
        options: &Options,
        ledger: &Ledger,
        tables: &Tables,
    ) -> Result<Self> {
        Ok(match &executable.code {
            Code::Cpu(code) => {
                // A GPU is sent its tables whole, and gains from reading ahead.
                weights.advise_random_access_to_tables();
                let buffers = Buffers::new(executable, options)?;
                let operands = Operands { executable, weights, buffers: &buffers, ledger, tables };
                let program = Program::bind(code, operands, options.isa)?;
                let executor = Executor::new(executable, options.limits.max_batch, options.threads)?;
                Self::Cpu(Box::new(Cpu { buffers, program, executor }))
            }
            Code::Cuda(code) => Self::Cuda(Box::new(Gpu::new(executable, code, weights, options, ledger, tables)?)),
        })
    }

    /// See [`super::Session::lap`].
    pub(super) fn lap(&mut self, executable: &Executable) -> Result<Vec<Vec<f64>>> {
        match self {
            Self::Cpu(cpu) => Ok(cpu.executor.lap(&cpu.program)),
            Self::Cuda(gpu) => {
                let shares = |(calls, seconds): (&Vec<Call>, f64)| repeat_n(seconds / calls.len() as f64, calls.len());
                let of_plan = |(plan, seconds): (&Plan, _)| zip(&plan.launches, seconds).flat_map(shares).collect();
                Ok(zip(&executable.plans, gpu.lap()?).map(of_plan).collect())
            }
        }
    }

    pub(super) fn copy(&mut self, moves: impl Iterator<Item = Move>) -> Result<()> {
        match self {
            Self::Cpu(cpu) => {
                moves.for_each(|Move { cache, from, to }| cpu.buffers.pools[cache].copy_within(from, to));
                Ok(())
            }
            Self::Cuda(gpu) => gpu.copy(moves),
        }
    }

    /// Gives a GPU the page numbers that `ledger` has settled since the last time.
    pub(super) fn send_pages(&mut self, ledger: &mut Ledger) -> Result<()> {
        if let Self::Cuda(gpu) = self
            && ledger.unsent_pages().next().is_some()
        {
            gpu.send_pages(ledger.page_table(), ledger.unsent_pages())?;
            ledger.record_sent();
        }
        Ok(())
    }

    /// Runs one of a plan's launches, or all of them, and returns with the device idle.
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it and has its pages, and any
    /// launches before the one that is named must have run since. What `new` was given must be alive.
    pub(super) unsafe fn run(&mut self, plan: usize, launch: Option<usize>, tables: &Tables) -> Result<()> {
        match self {
            Self::Cpu(cpu) => {
                let all = &cpu.program.plans[plan][..];
                let launches = launch.map_or(all, |launch| &all[launch..=launch]);
                // SAFETY: the caller's promise, and the buffers are borrowed exclusively.
                unsafe { cpu.executor.run(&cpu.program, plan, launches, tables) };
                Ok(())
            }
            // SAFETY: the caller's promise.
            Self::Cuda(gpu) => unsafe { gpu.run(plan, launch, tables) },
        }
    }
}
