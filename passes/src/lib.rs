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
mod tuning;

pub use fuse::operand_places;
pub use kernel::{Blocks, Kernel, KernelId, Place, Schedule, Work, is_anchor};
pub use memory::{Buffer, BufferId, Overlap};
pub use schedule::{Invocation, Location, Plan};
pub use target::{Limits, Target};
pub use tuning::{Form, Keys, Tuning};

use std::collections::BTreeMap;
use std::sync::Arc;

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
    /// Whether it was planned with [`Passes::invariant`], which leaves the same duty to the back end.
    pub invariant: bool,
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

/// What the passes are to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passes<'t> {
    /// Off, every operation but a view is a launch of its own.
    pub fuse: bool,
    /// Off, rows are computed even if nothing needs them.
    pub skip: bool,
    /// On, no plan takes a form whose bits another plan would not give.
    pub invariant: bool,
    /// Measured choices, which take the place of the cost model's.
    pub tuning: &'t Tuning,
}

impl Passes<'_> {
    pub const ALL: Self = Self::fusing(true);

    /// All others, and fusion if asked for.
    pub const fn fusing(fuse: bool) -> Self {
        Self { fuse, skip: true, invariant: false, tuning: Tuning::NONE }
    }
}

/// Plans `program`.
pub fn plan(program: &Program, target: &Target, limits: Limits, passes: Passes) -> Result<Planned, Error> {
    let mut fuser = Fuser::new(target, passes);
    let (mut kernels, mut plans) = (Vec::new(), Vec::new());
    for_each_workload(program, limits, passes, |program, workload| {
        let blocks = program.blocks.iter().map(|block| fuser.fuse(block, workload));
        let plan =
            schedule::schedule(program, &blocks.collect::<Result<Vec<_>, _>>()?, workload, passes.fuse, &mut kernels);
        memory::verify(&plan.buffers)?;
        plans.push(plan);
        Ok(())
    })?;
    Ok(Planned { kernels, plans, invariant: passes.invariant })
}

/// For each block of the plan for so many `rows`, by its key: the other forms that cost little more than the
/// one that the cost model picks.
pub fn close_forms(
    program: &Program,
    target: &Target,
    limits: Limits,
    passes: Passes,
    rows: usize,
) -> Result<BTreeMap<Arc<str>, Vec<Form>>, Error> {
    let (mut fuser, mut forms) = (Fuser::new(target, passes), BTreeMap::new());
    for_each_workload(program, limits, passes, |program, workload| {
        let mut blocks = program.blocks.iter().filter(|_| workload.rows == rows);
        blocks.try_for_each(|block| fuser.add_close_forms(block, workload, &mut forms))
    })?;
    Ok(forms)
}

/// Visits each size of step that gets a plan, with the program that it runs.
fn for_each_workload(
    program: &Program,
    limits: Limits,
    passes: Passes,
    mut visit: impl FnMut(&Program, &Workload) -> Result<(), Error>,
) -> Result<(), Error> {
    program.verify()?;
    let pruned = dead_rows::prune(program, limits.max_context);
    PLAN_ROWS.into_iter().filter(|&rows| rows < limits.max_rows).chain([limits.max_rows]).try_for_each(|rows| {
        let workload = Workload::new(rows, limits);
        // Where every row may be wanted, picking rows out early only costs launches.
        visit(if passes.skip && workload.wanted < rows { &pruned } else { program }, &workload)
    })
}

impl Planned {
    /// The size of the arena that serves every plan.
    pub fn arena_bytes(&self) -> usize {
        self.plans.iter().map(Plan::arena_bytes).max().unwrap_or(0)
    }
}
