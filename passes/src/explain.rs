//! Reports what fusion considered and what it chose, for each kind of block of each plan.

use std::sync::Arc;

use dsc_ir::{Function, GlobalId, Operand, Program};

use crate::fuse::key_of;
pub use crate::fuse::{Cost, Input, Origin, Placed, Saturation, Way};
use crate::{Error, Fusers, Limits, Passes, Target, Tuning, workloads};

/// The kinds of block in each plan that [`crate::plan`] makes, in order of first use.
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
    /// The global that the first call passes for each parameter, if it passes one.
    pub globals: Vec<Option<GlobalId>>,
    pub calls: usize,
    pub saturation: Saturation,
    /// The ways to cut the block into kernels that were priced. The one that the plan takes comes first.
    pub ways: Vec<Way>,
    /// The block's cost without fusion, with a launch for each operation.
    pub unfused: Cost,
}
