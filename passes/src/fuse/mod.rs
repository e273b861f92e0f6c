//! Fusion: egg lists the ways to compute a block, and extraction picks the cheapest for each size of step.
//!
//! 1. [`algebra`] adds equal forms of values: absorbed attention, experts sorted into groups, and so on.
//! 2. [`placement`] adds, for each value, the ways to store it and the ways to use it: loaded, or computed in line.
//! 3. [`choices`] freezes the e-graph, [`search`] picks a choice for each class, and [`cost`] prices the kernels that
//!    such a selection implies. Work that is shared within a kernel, or through a buffer, is paid for once.
//! 4. [`assemble`] writes the chosen kernels out.

mod algebra;
mod anchors;
mod assemble;
mod choices;
mod cost;
mod graph;
mod locality;
mod placement;
mod reach;
mod search;
mod spread;
mod survey;
#[cfg(test)]
mod tests;

pub(crate) use assemble::{FusedBlock, Slot};
pub use locality::operand_places;

use std::collections::btree_map::{BTreeMap, Entry};

use dsc_ir::Function;

use crate::target::Workload;
use crate::{Error, Target};
use choices::Choices;
use cost::CostModel;
use graph::Graph;
use reach::Reaches;

/// Fuses blocks, saturating each kind once however many plans use it.
pub(crate) struct Fuser<'t> {
    target: &'t Target,
    enabled: bool,
    kinds: BTreeMap<Function, Kind>,
}

struct Kind {
    choices: Choices,
    /// The kernels for the last workload.
    fused: Option<(Workload, FusedBlock)>,
}

impl<'t> Fuser<'t> {
    pub(crate) fn new(target: &'t Target, enabled: bool) -> Self {
        Self { target, enabled, kinds: BTreeMap::new() }
    }

    pub(crate) fn fuse(&mut self, block: &Function, workload: &Workload) -> Result<FusedBlock, Error> {
        let (abstracted, reaches) = Reaches::abstracted(block);
        let Kind { choices, fused } = match self.kinds.entry(abstracted) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let choices = saturate(new.key(), self.target, self.enabled)?;
                new.insert(Kind { choices, fused: None })
            }
        };
        let (_, kernels) = match fused.take().filter(|(known, _)| known == workload) {
            Some(known) => fused.insert(known),
            None => {
                let mut model = CostModel::new(choices, self.target, workload, self.enabled);
                let selection = search::cheapest(&mut model);
                let partition = model.partition(&selection).ok_or_else(|| Error::NoKernel(block.name.clone()))?;
                fused.insert((*workload, assemble::assemble(&block.name, choices, &selection, &partition)))
            }
        };
        Ok(reaches.restore(kernels.clone(), workload))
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
