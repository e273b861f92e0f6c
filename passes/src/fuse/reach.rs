//! Lets blocks that differ only in how far their rows reach be fused as one.
//!
//! Each layer of a model may have a reach of its own, but no choice of kernels depends on more than their order.

use dsc_ir::{Function, Op, Own, Space};

use super::FusedBlock;
use crate::target::Workload;

/// The reaches that a block names, in ascending order.
pub(super) struct Reaches(Vec<usize>);

impl Reaches {
    /// `block` with each reach replaced by its rank.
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

    /// Puts the reaches back into the kernels of such a block.
    pub(super) fn restore(&self, mut block: FusedBlock, workload: &Workload) -> FusedBlock {
        for fused in &mut block.kernels {
            fused.kernel.body = with_reaches(&fused.kernel.body, |rank| self.0[rank]);
            if let Space::Reach(reach) | Space::Pooled(Own::Reach(reach)) = &mut fused.kernel.rows.space {
                *reach = self.0[*reach];
                fused.work.cache_multiply_adds *= workload.share_within(*reach);
                fused.work.multiply_adds *= workload.share_within(*reach);
            }
        }
        block
    }
}

/// `change` must keep the order of reaches.
fn with_reaches(function: &Function, mut change: impl FnMut(usize) -> usize) -> Function {
    let mut changed = Function::new(&function.name);
    for (_, inst) in function.insts() {
        let op: Op = inst.op.with_spaces(|mut space| {
            if let Space::Reach(reach) | Space::Pooled(Own::Reach(reach)) = &mut space {
                *reach = change(*reach);
            }
            space
        });
        changed.push(op, &inst.operands).expect("the spaces still contain each other");
    }
    changed.results.clone_from(&function.results);
    changed
}
