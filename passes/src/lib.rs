//! From a program to kernels, launch lists and a memory plan.
//!
//! [`plan`] runs the passes for several sizes of step: dead rows go, each kind of block is fused in an e-graph, the
//! kernels are scheduled into launches, and each buffer gets its place in one arena. This crate knows no model, and of
//! a device only what a [`Target`] says.

mod dead_rows;
mod fuse;
mod kernel;
mod memory;
mod report;
mod schedule;
mod target;

pub use fuse::operand_places;
pub use kernel::{Blocks, Kernel, KernelId, Place, Schedule, Work, is_anchor};
pub use memory::{Buffer, BufferId, Overlap};
pub use schedule::{Invocation, Location, Plan};
pub use target::{Limits, Target};

use dsc_ir::{Program, VerifyError};
use fuse::Fuser;
use target::Workload;

/// The sizes of step that get a plan of their own, below the largest.
const PLAN_ROWS: [usize; 3] = [1, 16, 128];

/// A program, ready for a code generator.
#[derive(Clone, Debug)]
pub struct Planned {
    pub kernels: Vec<Kernel>,
    /// In order of size.
    pub plans: Vec<Plan>,
}

/// Why a program has no plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] VerifyError),
    #[error("no kernel can compute the block `{0}`: it computes a weight, a table or a result that has no rows")]
    NoKernel(String),
    #[error("the rewrites of the block `{0}` do not settle")]
    Unsaturated(String),
    #[error(transparent)]
    Overlap(#[from] Overlap),
}

/// The passes that can be turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passes {
    /// Off, every operation but a view is a launch of its own.
    pub fuse: bool,
    /// Off, rows are computed even if nothing needs them.
    pub skip: bool,
}

impl Passes {
    pub const ALL: Self = Self::fusing(true);

    /// All others, and fusion if asked for.
    pub const fn fusing(fuse: bool) -> Self {
        Self { fuse, skip: true }
    }
}

/// Plans `program`.
pub fn plan(program: &Program, target: &Target, limits: Limits, passes: Passes) -> Result<Planned, Error> {
    let Passes { fuse, skip } = passes;
    program.verify()?;
    let pruned = dead_rows::prune(program, limits.max_context);
    let mut fuser = Fuser::new(target, fuse);
    let (mut kernels, mut plans) = (Vec::new(), Vec::new());
    for rows in PLAN_ROWS.into_iter().filter(|&rows| rows < limits.max_rows).chain([limits.max_rows]) {
        let workload = Workload::new(rows, limits);
        // Where every row may be wanted, picking rows out early only costs launches.
        let program = if skip && workload.wanted < rows { &pruned } else { program };
        let blocks = program.blocks.iter().map(|block| fuser.fuse(block, &workload)).collect::<Result<Vec<_>, _>>()?;
        let plan = schedule::schedule(program, &blocks, &workload, fuse, &mut kernels);
        memory::verify(&plan.buffers)?;
        plans.push(plan);
    }
    Ok(Planned { kernels, plans })
}

impl Planned {
    /// The size of the arena that serves every plan.
    pub fn arena_bytes(&self) -> usize {
        self.plans.iter().map(Plan::arena_bytes).max().unwrap_or(0)
    }
}
