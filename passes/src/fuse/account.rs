//! The fuser's account of the ways that it priced, which [`crate::explain`] reports.

use std::sync::Arc;

use dsc_ir::Function;

use super::reach::Reaches;
use super::{FusedBlock, Fuser, Slot, block_key, saturated_graph, splitting};
use crate::target::Workload;
use crate::{Error, Kernel, Work};

/// Statistics of a block's e-graph after equality saturation.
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

/// The estimated cost of one call of a block, if that shares no launch with another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub kernels: usize,
    pub launches: usize,
    pub seconds: f64,
}

/// The tuning key of `block` in the plan for `workload`. Blocks with the same key are fused once.
pub(crate) fn key_of(block: &Function, workload: &Workload) -> Arc<str> {
    block_key(&Reaches::abstracted(block).0, workload)
}

impl Fuser<'_> {
    pub(crate) fn saturation(&self, block: &Function) -> Result<Saturation, Error> {
        let target = splitting(&self.target, self.passes, None);
        let (graph, _) = saturated_graph(&Reaches::abstracted(block).0, &target, self.passes)?;
        let (classes, nodes) = (graph.egraph.number_of_classes(), graph.egraph.total_number_of_nodes());
        Ok(Saturation { fired: graph.fired, classes, nodes })
    }

    /// The way that [`Self::fuse`] gives, and then the others that tuning would try.
    pub(crate) fn priced_ways(&mut self, block: &Function, workload: &Workload) -> Result<Vec<Way>, Error> {
        let (abstracted, reaches) = Reaches::abstracted(block);
        let close = self.close_ways(&abstracted, workload)?;
        // Without a measured form, `fuse` would only repeat the search.
        let is_measured = self.passes.tuning.forms.contains_key(&*block_key(&abstracted, workload));
        let tuned = is_measured.then(|| self.fuse(block, workload)).transpose()?;
        let tuned = tuned.filter(|tuned| tuned.fingerprint() != close[0].0.kernels);
        let taken = tuned.as_ref().map(FusedBlock::fingerprint);

        let others = close.into_iter().enumerate().filter(|(_, (form, _))| Some(&form.kernels) != taken.as_ref());
        let others = others.map(|(rank, (form, fused))| {
            let origin = form.parts.map_or(if rank == 0 { Origin::Cheapest } else { Origin::Close }, Origin::Parts);
            self.way(reaches.restore(fused, workload), origin)
        });
        Ok(tuned.map(|tuned| self.way(tuned, Origin::Tuned)).into_iter().chain(others).collect())
    }

    /// The cost of what [`Self::fuse`] gives.
    pub(crate) fn cost(&mut self, block: &Function, workload: &Workload) -> Result<Cost, Error> {
        let fused = self.fuse(block, workload)?;
        Ok(self.price(&self.place(fused)))
    }

    fn way(&self, fused: FusedBlock, origin: Origin) -> Way {
        let results = fused.results.iter().map(input).collect();
        let kernels = self.place(fused);
        Way { origin, cost: self.price(&kernels), kernels, results }
    }

    /// Gives each kernel the earliest launch that it can have, as the cost model does.
    fn place(&self, fused: FusedBlock) -> Vec<Placed> {
        let mut placed: Vec<Placed> = Vec::new();
        for fused in fused.kernels {
            let inputs: Vec<Input> = fused.inputs.iter().map(input).collect();
            let ready = |input: &Input| if let Input::Kernel(by) = *input { placed[by].launch + 1 } else { 0 };
            let launch = if self.passes.fuse { inputs.iter().map(ready).max().unwrap_or(0) } else { placed.len() };
            placed.push(Placed { kernel: fused.kernel, inputs, launch, work: fused.work });
        }
        placed
    }

    fn price(&self, kernels: &[Placed]) -> Cost {
        let launches = kernels.iter().map(|placed| placed.launch + 1).max().unwrap_or(0);
        let work = |launch| kernels.iter().filter(move |placed| placed.launch == launch).map(|placed| placed.work);
        let seconds = (0..launches).map(|launch| self.target.seconds(work(launch))).sum();
        Cost { kernels: kernels.len(), launches, seconds }
    }
}

fn input(slot: &Slot) -> Input {
    match *slot {
        Slot::Param(index) => Input::Param(index),
        Slot::Result { kernel, .. } => Input::Kernel(kernel),
    }
}
