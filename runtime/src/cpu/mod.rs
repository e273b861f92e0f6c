//! Runs machine code on the CPU: all of a model, or the launches that a GPU leaves to its host.

mod backend;
mod blocks;
mod code;
mod executor;
mod program;

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{Code, CpuCode, Executable, Filled};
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
use crate::topology::{Placement, Topology};
use crate::weights::{HugePages, Weights, distribute};

/// CPU code that is bound to its memory, and the threads that run it.
pub(crate) struct Cpu {
    pub(crate) buffers: Buffers,
    /// Whether the CPU's weights exceed its memory. Only then are experts read ahead, as asking for pages that are
    /// resident already would only cost time.
    is_paging: bool,
    huge_pages: HugePages,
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
        let is_paging = host::available_memory().is_some_and(|available| available < needed);
        let (topology, program) = (Topology::detect(), Program::bind(code, operands, options.isa)?);
        let placement = Placement::choose(&topology, options.threads, local.sharing);
        let executor = Executor::new(executable, options.limits.max_batch, &placement)?;

        // Weights that come and go would lose their place, and a huge page would evict more than it brings.
        let staying = read_whole(executable, weights).filter(|_| !is_paging);
        let staying: Vec<_> = staying.map(|weight| weights.bytes(weight)).collect();
        let huge_pages = topology.huge_page_bytes().map(|bytes| HugePages::new(&staying, &placement, bytes));
        let huge_pages = huge_pages.unwrap_or_default();
        huge_pages.advise();
        distribute(&staying, &placement, &mut executor.team.lock().expect("a job that panics aborts"));
        Ok(Self {
            is_paging,
            huge_pages,
            program,
            executor,
            buffers,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
        })
    }

    /// Pages in the weights that the CPU reads whole, stopping early if `is_enough` returns true. Weights that exceed the
    /// memory are left alone, as the last would evict the first.
    pub(crate) fn touch_weights(&self, is_enough: &dyn Fn() -> bool) {
        if self.is_paging {
            return;
        }
        self.weights.touch(read_whole(&self.executable, &self.weights), is_enough);
        self.huge_pages.collapse(is_enough);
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

/// The weights of which the CPU reads all, and not a few rows.
fn read_whole(executable: &Executable, weights: &Weights) -> impl Iterator<Item = usize> {
    let (homes, is_alone) = (executable.homes(), matches!(executable.code, Code::Cpu(_)));
    (0..homes.len()).filter(move |&weight| (is_alone || homes[weight].host) && weights.is_read_whole(weight))
}

pub(crate) fn footprint(executable: &Executable, limits: Limits, pools: Pools, threads: usize) -> Footprint {
    let thread_bytes = sum([
        bytes_per_thread(executable).saturating_mul(threads),
        table_bytes(executable, limits),
        limits.pages().saturating_mul(size_of::<u32>()),
    ]);
    Footprint { thread_bytes, ..Footprint::of_tensors(executable, limits, pools) }
}
