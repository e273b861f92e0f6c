//! Runs machine code on the CPU: all of a model, or the launches that a GPU leaves to its host.

mod backend;
mod blocks;
mod code;
mod executor;
mod program;

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{CpuCode, Executable, Filled};
use dsc_abi::{Limits, Pools};

pub(crate) use self::backend::CpuBackend;
use self::executor::{Executor, bytes_per_thread};
use self::program::{Operands, Program};
use crate::backend::Setup;
use crate::buffers::Buffers;
use crate::error::Result;
use crate::footprint::{Footprint, sum};
use crate::host;
use crate::tables::{Tables, table_bytes};
use crate::threads::SharedTeam;
use crate::weights::Weights;

/// CPU code that is bound to its memory, and the threads that run it.
pub(crate) struct Cpu {
    pub(crate) buffers: Buffers,
    /// Whether the CPU's weights exceed its memory. Only then are experts read ahead, as asking for pages that are
    /// resident already would only cost time.
    pub(crate) is_paging: bool,
    program: Program,
    executor: Executor,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
}

impl Cpu {
    pub(crate) fn new(setup: Setup<'_>, code: &CpuCode, buffers: Buffers) -> Result<Self> {
        let Setup { executable, weights, options, kv_manager, tables, local } = setup;
        let operands = Operands { executable, weights, buffers: &buffers, kv_manager, tables };
        let needed = executable.host_weights(local.local_ranks).mapped;
        Ok(Self {
            is_paging: host::available_memory().is_some_and(|available| available < needed),
            program: Program::bind(code, operands, options.isa)?,
            executor: Executor::new(executable, options.limits.max_batch, options.threads)?,
            buffers,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
        })
    }

    /// # Safety
    /// As for [`crate::backend::Backend::run`], and these must be the plan's next launches.
    pub(crate) unsafe fn run(&mut self, plan: usize, launches: Range<usize>, tables: &Tables) {
        // SAFETY: the caller's promise.
        unsafe { self.executor.run(&self.program, plan, &self.program.plans[plan][launches], tables) }
    }

    pub(crate) fn team(&mut self) -> &mut SharedTeam {
        &mut self.executor.team
    }

    /// The bytes of the arena that hold this step's `rows`.
    pub(crate) fn filled(&mut self, rows: Filled, tables: &Tables) -> &mut [u8] {
        &mut self.buffers.arena[rows.buffer..][..tables.count(rows.dim) * rows.row_bytes]
    }

    /// See [`dsc_abi::executable::Transfer::ReadAhead`].
    pub(crate) fn read_ahead(&self, choices: Filled, stacks: &[usize], tables: &Tables) {
        let choices =
            self.buffers.arena[choices.buffer..][..tables.count(choices.dim) * choices.row_bytes].as_chunks().0;
        for &stack in stacks.iter().filter(|_| self.is_paging) {
            let held = self.weights.held(&self.executable.stacks[stack]).zip(0_i32..);
            let chosen = held.filter(|(_, place)| choices.contains(&place.to_le_bytes()));
            chosen.for_each(|(weight, _)| self.weights.read_ahead(weight));
        }
    }

    /// The seconds of each of the CPU's calls in each plan, since this was last called.
    pub(crate) fn lap(&mut self) -> Vec<Vec<f64>> {
        self.executor.lap(&self.program)
    }
}

pub(crate) fn footprint(executable: &Executable, limits: Limits, pools: Pools, threads: usize) -> Footprint {
    let thread_bytes = sum([
        bytes_per_thread(executable).saturating_mul(threads),
        table_bytes(executable, limits),
        limits.pages().saturating_mul(size_of::<u32>()),
    ]);
    Footprint { thread_bytes, ..Footprint::of_tensors(executable, limits, pools) }
}
