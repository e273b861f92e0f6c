//! Runs machine code on the CPU: all of a model, or the launches that a GPU leaves to its host.

mod backend;
mod blocks;
mod code;
mod executor;
mod program;
mod resident;

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{Code, CpuCode, Executable, Filled, Routing};
use dsc_abi::{Limits, Pools, Side};

pub(crate) use self::backend::CpuBackend;
use self::executor::{Executor, bytes_per_thread};
use self::program::{Operands, Program};
use self::resident::Resident;
pub use self::resident::least_resident_bytes;
use crate::backend::Setup;
use crate::buffers::Buffers;
use crate::error::Result;
use crate::experts::{PoolStatistics, ids};
use crate::footprint::{Footprint, sum};
use crate::host;
use crate::tables::{Tables, table_bytes};
use crate::threads::SharedTeam;
use crate::topology::{Placement, Topology};
use crate::weights::{HugePages, Weights, distribute};

/// CPU code that is bound to its memory, and the threads that run it.
pub(crate) struct Cpu {
    pub(crate) buffers: Buffers,
    pager: Pager,
    huge_pages: HugePages,
    program: Program,
    executor: Executor,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
}

/// The means by which the experts that a router has chosen are brought into memory.
struct Pager {
    /// Whether the mapped weights that the CPU reads exceed its memory. Only then are experts read ahead, since asking
    /// for pages that are already in memory would only cost time.
    is_paging: bool,
    resident: Option<Resident>,
    executable: Arc<Executable>,
    weights: Arc<Weights>,
}

impl Pager {
    fn load(&mut self, routing: &Routing, choices: &[u8], program: &Program) -> Result<()> {
        if let Some(resident) = &mut self.resident {
            return resident.load(routing, choices, program, &self.weights);
        }
        for &stack in routing.stacks.iter().filter(|_| self.is_paging) {
            let held = self.weights.held(&self.executable.stacks[stack]).enumerate();
            let chosen = held.filter(|&(expert, _)| ids(choices).any(|id| id == expert));
            chosen.for_each(|(_, weight)| self.weights.read_ahead(weight));
        }
        Ok(())
    }
}

impl Cpu {
    pub(crate) fn new(setup: Setup<'_>, code: &CpuCode, buffers: Buffers) -> Result<Self> {
        let Setup { executable, weights, options, kv_manager, tables, local } = setup;
        let operands = Operands { executable, weights, buffers: &buffers, kv_manager, tables };
        let needed = executable.host_weights(local.local_ranks).mapped;
        let budget = options.resident_experts.filter(|_| !executable.loaded_experts().is_empty());
        let resident = budget.map(|budget| Resident::new(executable, weights, budget)).transpose()?;
        let is_paging = resident.is_none() && host::available_memory().is_some_and(|available| available < needed);
        let (topology, program) = (Topology::detect(), Program::bind(code, operands, options.isa)?);
        let placement = Placement::choose(&topology, options.threads, local.sharing);
        let executor = Executor::new(executable, options.limits.max_batch, &placement)?;

        // Weights that are paged in and out would lose their NUMA placement, and a huge page would evict more than it
        // brings.
        let staying = read_whole(executable, weights, resident.as_ref()).filter(|_| !is_paging);
        let staying: Vec<_> = staying.map(|weight| weights.bytes(weight)).collect();
        let huge_pages = topology.huge_page_bytes().map(|bytes| HugePages::new(&staying, &placement, bytes));
        let huge_pages = huge_pages.unwrap_or_default();
        huge_pages.advise();
        distribute(&staying, &placement, &mut executor.team.lock().expect("a job that panics aborts"));
        Ok(Self {
            pager: Pager { is_paging, resident, executable: Arc::clone(executable), weights: Arc::clone(weights) },
            huge_pages,
            program,
            executor,
            buffers,
            executable: Arc::clone(executable),
            weights: Arc::clone(weights),
        })
    }

    /// Pages in the weights that the CPU reads whole, and its small tables, stopping early if `is_enough` returns true.
    /// Weights that exceed the memory are left alone, as the last would evict the first.
    pub(crate) fn touch_weights(&self, is_enough: &dyn Fn() -> bool) {
        if self.pager.is_paging {
            return;
        }
        self.weights.touch(read_whole(&self.executable, &self.weights, self.pager.resident.as_ref()), is_enough);
        self.weights.touch(small_tables(&self.executable, &self.weights), is_enough);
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

    /// Brings the experts that a router has chosen into memory, as [`dsc_abi::executable::Transfer::Load`] asks.
    pub(crate) fn load(&mut self, routing: &Routing, tables: &Tables) -> Result<()> {
        let Self { buffers, pager, program, .. } = self;
        let Filled { buffer, dim, row_bytes } = routing.choices;
        pager.load(routing, &buffers.arena[buffer..][..tables.count(dim) * row_bytes], program)
    }

    /// Like [`Self::load`], for top-k ids that are not in the arena.
    pub(crate) fn load_chosen(&mut self, routing: &Routing, choices: &[u8]) -> Result<()> {
        self.pager.load(routing, choices, &self.program)
    }

    /// The bytes of an expert's `weight`, if it is in the pool of resident experts.
    pub(crate) fn resident(&self, weight: usize) -> Option<&[u8]> {
        self.pager.resident.as_ref()?.bytes(weight)
    }

    pub(crate) fn resident_statistics(&self) -> Option<PoolStatistics> {
        self.pager.resident.as_ref().map(Resident::statistics)
    }

    /// The seconds of each of the CPU's calls in each plan, since this was last called.
    pub(crate) fn lap(&mut self) -> Vec<Vec<f64>> {
        self.executor.lap(&self.program)
    }
}

/// The mapped weights that the CPU reads whole, as opposed to those of which it looks up a few rows.
fn read_whole(executable: &Executable, weights: &Weights, resident: Option<&Resident>) -> impl Iterator<Item = usize> {
    let (homes, is_alone) = (executable.homes().weights, matches!(executable.code, Code::Cpu(_)));
    let is_mapped = move |&weight: &usize| resident.is_none_or(|resident| !resident.manages(weight));
    (0..homes.len())
        .filter(is_mapped)
        .filter(move |&it| (is_alone || homes[it].has(Side::Host)) && weights.is_read_whole(it))
}

/// The CPU's lookup tables that are small enough to keep wholly in memory. Each new token would otherwise wait for the
/// disk.
fn small_tables(executable: &Executable, weights: &Weights) -> impl Iterator<Item = usize> {
    let is_alone = matches!(executable.code, Code::Cpu(_));
    (0..executable.weights.len()).filter(move |&weight| is_alone && weights.is_small_table(weight))
}

pub(crate) fn footprint(executable: &Executable, limits: Limits, pools: Pools, threads: usize) -> Footprint {
    let thread_bytes = sum([
        bytes_per_thread(executable).saturating_mul(threads),
        table_bytes(executable, limits),
        limits.pages().saturating_mul(size_of::<u32>()),
    ]);
    Footprint { thread_bytes, ..Footprint::of_tensors(executable, limits, pools, 0) }
}
