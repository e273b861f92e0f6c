//! What fusion considered and what it chose, for each kind of block of each plan.

use std::sync::Arc;

use dsc_ir::{Function, GlobalId, Operand, Program};

use crate::fuse::key_of;
use crate::{Error, Fusers, Kernel, Limits, Passes, Target, Tuning, Work, workloads};

/// For each plan that [`crate::plan`] makes, its kinds of block in order of first use.
pub fn blocks(
    program: &Program,
    target: &Target,
    limits: Limits,
    passes: Passes<&Tuning>,
) -> Result<Vec<Vec<Block>>, Error> {
    let mut fusers = Fusers::new(target, passes);
    let mut plain = Fusers::new(target, Passes { fuse: false, tuning: Tuning::NONE, ..passes });
    let global = |operand: &Operand| if let Operand::Global(id) = *operand { Some(id) } else { None };
    let mut plans = Vec::new();
    for (placed, workload) in &workloads(program, target, limits, passes)? {
        let mut kinds: Vec<Block> = Vec::new();
        let forms: Vec<_> = placed.blocks().collect();
        let calls =
            placed.program.calls.iter().flat_map(|call| forms[call.block.0].iter().map(move |form| (call, form)));
        for (call, (function, side)) in calls {
            let (fuser, plain) = (fusers.at(*side), plain.at(*side));
            let key = key_of(function, workload);
            if let Some(known) = kinds.iter_mut().find(|kind| kind.key == key) {
                known.calls += 1;
                continue;
            }
            let mut ways = fuser.priced_ways(function, workload)?;
            for placed in ways.iter_mut().flat_map(|way| &mut way.kernels) {
                placed.kernel = placed.kernel.clone().on(*side);
            }
            kinds.push(Block {
                key,
                function: function.clone(),
                globals: call.operands.iter().map(global).collect(),
                calls: 1,
                saturation: fuser.saturation(function)?,
                ways,
                unfused: plain.cost(function, workload)?,
            });
        }
        plans.push(kinds);
    }
    Ok(plans)
}

/// A kind of block in one plan. Blocks that differ only in how far their rows reach are one kind.
#[derive(Clone, Debug)]
pub struct Block {
    /// The [`crate::Keys::block`] of its invocations.
    pub key: Arc<str>,
    /// The block's IR, as its first call has it.
    pub function: Function,
    /// For each parameter, the global that the first call passes, if it passes one.
    pub globals: Vec<Option<GlobalId>>,
    pub calls: usize,
    pub saturation: Saturation,
    /// The ways to cut the block into kernels that were priced. The one that the plan takes comes first.
    pub ways: Vec<Way>,
    /// The block's cost without fusion, with a launch for each operation.
    pub unfused: Cost,
}

/// What the rules made of a block.
#[derive(Clone, Debug)]
pub struct Saturation {
    /// Each rule that was tried, and how many times it added an equality.
    pub fired: Vec<(&'static str, usize)>,
    pub classes: usize,
    pub nodes: usize,
}

/// One way to cut a block into kernels.
#[derive(Clone, Debug)]
pub struct Way {
    pub origin: Origin,
    /// The kernels, in an order that they can run in.
    pub kernels: Vec<Placed>,
    pub results: Vec<Input>,
    pub cost: Cost,
}

/// Why a way was priced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The search ended on this way.
    Cheapest,
    /// The way is one move of the search away from the cheapest.
    Close,
    /// The way is the cheapest with split-KV attention in at most this many parts.
    Parts(usize),
    /// Tuning measured this way to be the fastest.
    Tuned,
}

/// A kernel within a way.
#[derive(Clone, Debug)]
pub struct Placed {
    pub kernel: Kernel,
    /// The source of each parameter of the kernel's body.
    pub inputs: Vec<Input>,
    /// The kernel's launch, counted from the block's first.
    pub launch: usize,
    pub work: Work,
}

/// Where a kernel's operand, or a block's result, comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// This parameter of the block.
    Param(usize),
    /// A result of this kernel of the way.
    Kernel(usize),
}

/// What the cost model expects of one call of a block, if that shares no launch with another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub kernels: usize,
    pub launches: usize,
    pub seconds: f64,
}
