//! Lets blocks that differ only in the reach (the receptive field) of their rows be fused as one.
//!
//! Each layer of a model may have a reach of its own, but the choice of kernels depends only on the order of a block's
//! reaches.

use dsc_ir::{Function, LocalDim, Op, TokenDim};

use super::FusedBlock;
use crate::target::Workload;

/// The reaches that a block names, in ascending order.
pub(super) struct Reaches(Vec<usize>);

impl Reaches {
    /// Replaces each reach in `block` by its index in ascending order, and returns the reaches beside the new block.
    pub(super) fn abstracted(block: &Function) -> (Function, Self) {
        let mut reaches = Vec::new();
        with_reaches(block, |reach| {
            reaches.push(reach);
            reach
        });
        reaches.sort_unstable();
        reaches.dedup();
        (with_reaches(block, |reach| reaches.partition_point(|&other| other < reach)), Self(reaches))
    }

    /// Puts the real reaches back into the kernels that were fused from an abstracted block.
    pub(super) fn restore(&self, mut block: FusedBlock, workload: &Workload) -> FusedBlock {
        for fused in &mut block.kernels {
            fused.kernel.body = with_reaches(&fused.kernel.body, |rank| self.0[rank]);
            if let TokenDim::Reach(reach) | TokenDim::Pooled(LocalDim::Reach(reach)) = &mut fused.kernel.rows.dim {
                *reach = self.0[*reach];
                fused.work.cache_multiply_adds *= workload.share_within(*reach);
                fused.work.multiply_adds *= workload.share_within(*reach);
            }
        }
        block
    }
}

/// `function` with `change` applied to each reach that it names. `change` must keep the order of reaches.
fn with_reaches(function: &Function, mut change: impl FnMut(usize) -> usize) -> Function {
    let mut changed = Function::new(&function.name);
    for (_, inst) in function.insts() {
        let op: Op = inst.op.with_dims(|mut dim| {
            if let TokenDim::Reach(reach) | TokenDim::Pooled(LocalDim::Reach(reach)) = &mut dim {
                *reach = change(*reach);
            }
            dim
        });
        changed.push(op, &inst.operands).expect("the token dimensions still contain each other");
    }
    changed.results.clone_from(&function.results);
    changed
}
