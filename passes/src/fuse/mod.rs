//! Fusion: egg lists the ways to compute a block, and extraction picks the cheapest for each size of step.
//!
//! 1. [`algebra`] adds equal forms of values: absorbed attention, experts sorted into groups, and so on.
//! 2. [`placement`] adds, for each value, the ways to store it and the ways to use it: loaded, or computed in line.
//! 3. [`choices`] freezes the e-graph, [`search`] picks a choice for each class, and [`cost`] prices the kernels that
//!    such a selection implies. Work that is shared within a kernel, or through a buffer, is paid for once.
//! 4. [`assemble`] writes the chosen kernels out.

mod algebra;
mod assemble;
mod choices;
mod cost;
mod graph;
mod locality;
mod placement;
mod search;
mod survey;
#[cfg(test)]
mod tests;

pub(crate) use assemble::{FusedBlock, Slot};
pub use locality::operand_places;

use dsc_ir::Function;

use crate::target::Workload;
use crate::{Error, Target};
use choices::Choices;
use cost::CostModel;
use graph::Graph;

/// Fuses blocks, saturating each one once however many plans use it.
pub(crate) struct Fuser<'t> {
    target: &'t Target,
    enabled: bool,
    saturated: Vec<(Function, Choices)>,
}

impl<'t> Fuser<'t> {
    pub(crate) fn new(target: &'t Target, enabled: bool) -> Self {
        Self { target, enabled, saturated: Vec::new() }
    }

    pub(crate) fn fuse(&mut self, block: &Function, workload: &Workload) -> Result<FusedBlock, Error> {
        if !self.saturated.iter().any(|(known, _)| known == block) {
            self.saturated.push((block.clone(), saturate(block, self.target, self.enabled)?));
        }
        let (_, choices) = self.saturated.iter().find(|(known, _)| known == block).expect("just added");
        let mut model = CostModel::new(choices, self.target, workload, self.enabled);
        let selection = search::cheapest(&mut model);
        let partition = model.partition(&selection).ok_or_else(|| Error::NoKernel(block.name.clone()))?;
        Ok(assemble::assemble(&block.name, choices, &selection, &partition))
    }
}

fn saturate(block: &Function, target: &Target, enabled: bool) -> Result<Choices, Error> {
    let unsaturated = || Error::Unsaturated(block.name.clone());
    let (mut graph, results) = Graph::of(block, target);
    if enabled {
        graph = graph.saturate(&algebra::RULES).ok_or_else(unsaturated)?;
    }
    let roots = placement::request(&mut graph, &results);
    let fusing: &[_] = if enabled { &[placement::FUSE] } else { &[] };
    let graph = graph.saturate(&[&placement::RULES[..], fusing].concat()).ok_or_else(unsaturated)?;
    Choices::freeze(&graph, &roots).ok_or_else(|| Error::NoKernel(block.name.clone()))
}
