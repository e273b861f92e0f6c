//! The compiler's passes, which take a program to fused kernels, launch lists and a memory plan.
//!
//! [`round_activations`] applies a target's numerics, and [`shard()`] gives the program of each of several ranks.
//! [`plan`] runs the other passes for several sizes of step: dead rows are removed, blocks are cut at collectives and
//! around the host's work, each kind of block is fused in an e-graph, the kernels are scheduled into launches, and each
//! buffer gets its place in one arena. This crate knows no model, and of a device only what a [`Target`] says.

mod activations;
mod dead_rows;
mod debug_info;
mod experts;
pub mod explain;
mod fuse;
mod kernel;
mod memory;
pub mod names;
mod plans;
mod report;
mod schedule;
mod shard;
mod sites;
mod split;
mod switches;
mod target;
mod tuning;

pub use activations::{InputRounding, round_activations};
pub use debug_info::{BadDebugInfo, DebugInfo};
pub use fuse::operand_places;
pub use kernel::{Kernel, KernelId, Place, Schedule, Work, is_hero};
pub use memory::Overlap;
pub use plans::{Invocation, Location, Plan, Planned, Transfer};
pub use shard::{shard, undivided};
pub use split::{LayerUse, layer_uses, layers_of_calls};
pub use switches::{Switch, Switches, UnknownSwitch};
pub use target::{Gpu, Host, Latents, ProductCosts, Target};
pub use tuning::{Form, Keys, Tuning};

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dsc_abi::{Limits, Side, Split};
use dsc_ir::{Entry, Function, Program, VerifyError, Vision};
use rayon::iter::{IndexedParallelIterator, IntoParallelRefIterator, ParallelIterator};
use rayon::{ThreadBuilder, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

use fuse::Fuser;
use sites::{PlacedProgram, Placer};
use switches::Scope;
use target::Workload;

/// The sizes of step that get a plan of their own, below the largest.
const PLAN_ROWS: [usize; 3] = [1, 16, 128];
/// A further size of step for a GPU, whose tiles for a much longer chunk would stay mostly empty at this size.
const GPU_PLAN_ROWS: usize = 512;
/// A further size of step for a CPU: that of a small batch, or of a token and its guesses.
const CPU_PLAN_ROWS: usize = 8;

/// Why a program has no plan.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] VerifyError),
    #[error("no kernel can compute the block `{0}`: it computes a weight, a table or a result that has no rows")]
    NoKernel(String),
    #[error("the program computes nothing: each of its results is one of its inputs")]
    NoWork,
    #[error("the rewrites of the block `{0}` do not settle")]
    Unsaturated(String),
    #[error(transparent)]
    Overlap(#[from] Overlap),
    #[error("cannot start the threads that fuse the plans: {0}")]
    ThreadsRefused(String),
}

/// The options of the passes. Artifacts store them under these names.
///
/// `T` is a [`Tuning`] where this is stored, and a reference to one where it is passed around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passes<T> {
    /// Where routed experts are kept.
    pub experts: Experts,
    /// How the layers are split between the host and several GPUs, unless one device has them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<Split>,
    /// Whether to fuse. If not, every operation but a view is a launch of its own.
    pub fuse: bool,
    /// Whether to skip dead rows. If not, rows are computed even if nothing needs them.
    pub skip: bool,
    /// Whether plans are batch-invariant, so that all of them give the same bits.
    pub invariant: bool,
    /// The optimisations for GPUs that are turned off.
    #[serde(default, skip_serializing_if = "Switches::is_empty")]
    pub without: Switches,
    /// Measured choices, which take the place of the cost model's.
    pub tuning: T,
}

/// Where routed experts are kept. Artifacts store it under these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Experts {
    /// Experts are on the device that runs the rest of the model, which may be a CPU.
    Device,
    /// Experts are on a CPU whose memory holds only some. The others are read from disk once the router has chosen
    /// them.
    Disk,
    /// Experts are on a GPU's host, which computes those that the GPU has not cached. A step with enough tokens copies
    /// them to the GPU instead.
    Host {
        /// Whether the host rounds their inputs to int8, if the weights take that.
        #[serde(rename = "byte_inputs")]
        int8_inputs: bool,
    },
}

impl<T> Passes<T> {
    /// A copy of the options, with another `tuning`.
    pub fn tuned<'t>(&self, tuning: &'t Tuning) -> Passes<&'t Tuning> {
        let &Self { experts, split, fuse, skip, invariant, without, .. } = self;
        Passes { experts, split, fuse, skip, invariant, without, tuning }
    }
}

impl Passes<&Tuning> {
    /// Every pass, with no tuning and all experts on the device.
    pub const ALL: Self = Self::fusing(true);

    /// Like [`Self::ALL`], but with fusion only if `fuse` is set.
    pub const fn fusing(fuse: bool) -> Self {
        Self {
            fuse,
            skip: true,
            invariant: false,
            without: Switches::NONE,
            tuning: Tuning::NONE,
            experts: Experts::Device,
            split: None,
        }
    }
}

/// Verifies `program`, and gives its kernels and a plan for each of a few sizes of step within `limits`.
pub fn plan(program: &Program, target: &Target, limits: Limits, passes: Passes<&Tuning>) -> Result<Planned, Error> {
    let fuse = |(placed, workload): &(PlacedProgram, Workload)| {
        let mut fusers = Fusers::new(target, passes);
        let mut fuse = |(block, side): (Function, Side)| fusers.at(side).fuse(&block, workload);
        placed.blocks().map(|forms| forms.into_iter().map(&mut fuse).collect()).collect::<Result<Vec<Vec<_>>, _>>()
    };
    let steps = workloads(program, target, limits, passes)?;
    // Extraction takes most of a compilation, and that of one plan does not depend on another's.
    let fused = in_parallel(&steps, fuse)?;
    let (mut kernels, mut plans) = (Vec::new(), Vec::new());
    for ((placed, workload), blocks) in steps.iter().zip(fused) {
        let mut plan = schedule::schedule(placed, &blocks?, workload, passes.fuse, &mut kernels);
        if plan.entry == Entry::Vision {
            plan.move_buffers_past(plans.iter().map(Plan::arena_bytes).max().unwrap_or(0));
        }
        if plan.launches.is_empty() {
            return Err(Error::NoWork);
        }
        memory::verify(&plan.buffers)?;
        let measured = passes.tuning.steps.get(&*plan.key()).copied().unwrap_or_default();
        plans.push(Plan { without: passes.without.union(measured.within(Scope::Step)), ..plan });
    }
    let mut planned = Planned { kernels, plans, invariant: passes.invariant };
    names::assign(program, &mut planned);
    Ok(planned)
}

/// The result of `work` for each of `jobs`, in their order.
///
/// A caller that runs in a thread pool lends that pool. Otherwise each job gets a thread, which has left its job
/// when this returns, so that none competes with a step.
fn in_parallel<Job: Sync, T: Send>(jobs: &[Job], work: impl Fn(&Job) -> T + Sync) -> Result<Vec<T>, Error> {
    let gather = || jobs.par_iter().with_max_len(1).map(&work).collect();
    // While it waited for a second pool, the caller's thread would start ever more of its own pool's work.
    if rayon::current_thread_index().is_some() {
        return Ok(gather());
    }
    (ThreadPoolBuilder::new().num_threads(jobs.len()))
        .build_scoped(ThreadBuilder::run, |pool| pool.install(gather))
        .map_err(|cause| Error::ThreadsRefused(cause.to_string()))
}

/// The alternatives for tuning to try, by the key of each block in the plan for `rows` tokens. They are the forms that
/// cost little more than the one that the cost model picks.
pub fn close_forms(
    program: &Program,
    target: &Target,
    limits: Limits,
    passes: Passes<&Tuning>,
    rows: usize,
) -> Result<BTreeMap<Arc<str>, Vec<Form>>, Error> {
    let (mut fusers, mut forms) = (Fusers::new(target, passes), BTreeMap::new());
    for (placed, workload) in workloads(program, target, limits, passes)? {
        for (block, side) in placed.blocks().filter(|_| workload.rows == rows).flatten() {
            fusers.at(side).add_close_forms(&block, &workload, &mut forms)?;
        }
    }
    Ok(forms)
}

/// The fusers of the device and of its host, if it has one.
struct Fusers<'t> {
    device: Fuser<'t>,
    host: Option<Fuser<'t>>,
}

impl<'t> Fusers<'t> {
    fn new(target: &Target, passes: Passes<&'t Tuning>) -> Self {
        Self {
            device: Fuser::new(target, passes),
            host: target.host.as_ref().map(|host| Fuser::new(&host.target, passes)),
        }
    }

    fn at(&mut self, side: Side) -> &mut Fuser<'t> {
        match side {
            Side::Device(_) => &mut self.device,
            Side::Host => self.host.as_mut().expect("only a target with a host leaves work to one"),
        }
    }
}

/// Each entry point and size of step that gets a plan, with the program that it runs.
fn workloads(
    program: &Program,
    target: &Target,
    limits: Limits,
    passes: Passes<&Tuning>,
) -> Result<Vec<(PlacedProgram, Workload)>, Error> {
    program.verify()?;
    let placer = Placer {
        host: target.host.as_deref(),
        experts: passes.experts,
        split: passes.split,
        invariant: passes.invariant,
    };
    // A bare block runs whole on one device, and all its rows count.
    let placer = if program.is_block() {
        Placer { host: None, experts: Experts::Device, split: None, ..placer }
    } else {
        placer
    };
    let mut steps = Vec::new();
    for (entry, alone) in program.separated() {
        if let Some(Vision { tower, .. }) = program.vision.filter(|_| entry == Entry::Vision) {
            let workload = Workload { entry, ..Workload::new(tower.limits().max_rows, tower.limits()) };
            steps.push((placer.place(&alone, &workload), workload));
            continue;
        }
        let pruned = if program.is_block() { alone.clone() } else { dead_rows::prune(&alone, limits.max_context) };
        let sizes: BTreeSet<usize> = match program.drafter.as_ref().and_then(|drafter| drafter.kind.tokens_in(entry)) {
            Some(each) => [each, each * limits.max_batch.min(limits.max_outputs / each).max(1)].into(),
            None => {
                // Without a plan for the longest step whose experts stay on the host, the short end of a prompt would
                // pay for copying every expert.
                let on_host = placer.most_host_rows(&alone).filter(|rows| PLAN_ROWS.iter().all(|usual| usual < rows));
                let own = match target.gpu {
                    Some(_) => (2 * GPU_PLAN_ROWS < limits.max_rows).then_some(GPU_PLAN_ROWS),
                    None => Some(CPU_PLAN_ROWS),
                };
                let smaller = PLAN_ROWS.into_iter().chain(on_host).chain(own).filter(|&rows| rows < limits.max_rows);
                smaller.chain([limits.max_rows]).collect()
            }
        };
        steps.extend(sizes.into_iter().map(|rows| {
            let workload = Workload { entry, replicas: program.layout.dp, ..Workload::new(rows, limits) };
            // Where every row may be an output, picking rows out early only costs launches.
            let program = if passes.skip && workload.outputs < rows { &pruned } else { &alone };
            (placer.place(program, &workload), workload)
        }));
    }
    Ok(steps)
}
