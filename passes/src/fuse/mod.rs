//! Fusion: egg lists the ways to compute a block, and extraction picks the cheapest for each size of step.
//!
//! 1. [`algebra`] adds equal forms of values: absorbed attention, experts sorted into groups, and so on.
//! 2. [`placement`] adds, for each value, the ways to store it and the ways to use it: loaded, or computed in line.
//! 3. [`choices`] freezes the e-graph, [`search`] picks a choice for each class, and [`cost`] prices the kernels that
//!    such a selection implies. Work that is shared within a kernel, or through a buffer, is paid for once.
//! 4. [`assemble`] writes the chosen kernels out.

mod account;
mod algebra;
mod assemble;
mod canonical;
mod choices;
mod cost;
mod graph;
mod heroes;
mod locality;
mod placement;
mod reach;
mod search;
mod spread;
mod survey;
#[cfg(test)]
mod tests;

pub(crate) use account::key_of;
pub use account::{Cost, Input, Origin, Placed, Saturation, Way};
pub(crate) use assemble::{FusedBlock, Slot};
pub use locality::operand_places;

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use dsc_ir::{Function, Inst, Op};
use egg::Id;

use crate::switches::Scope;
use crate::target::Workload;
use crate::tuning::{fingerprint, key};
use crate::{Error, Form, Passes, Schedule, Switch, Switches, Target, Tuning};
use assemble::FusedKernel;
use choices::{Choices, Selection};
use cost::CostModel;
use graph::Graph;
use reach::Reaches;

/// The counts of parts that tuning tries for split-KV attention.
const TRIED_PARTS: [usize; 4] = [1, 2, 4, 16];
/// The most parts of split-KV attention. A file of measured choices may ask for any count, and gets no more than this.
const MOST_PARTS: usize = 256;

/// The settings in which a [`Form`] makes the rewrite rules differ from their defaults.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Variant {
    parts: Option<usize>,
    without: Switches,
}

/// Fuses blocks, saturating each kind once however many plans use it.
pub(crate) struct Fuser<'t> {
    target: Target,
    passes: Passes<&'t Tuning>,
    /// The saturated e-graph of each variant of each block.
    kinds: BTreeMap<(Function, Variant), Choices>,
    /// The blocks that have been fused so far, by their keys.
    fused: BTreeMap<Arc<str>, FusedBlock>,
}

impl<'t> Fuser<'t> {
    pub(crate) fn new(target: &Target, passes: Passes<&'t Tuning>) -> Self {
        Self { target: target.without(passes.without), passes, kinds: BTreeMap::new(), fused: BTreeMap::new() }
    }

    /// Cuts `block` into kernels in the way that tuning measured, or else in the cheapest. Results are cached by the
    /// workload's count of rows, so no two workloads may have the same count.
    pub(crate) fn fuse(&mut self, block: &Function, workload: &Workload) -> Result<FusedBlock, Error> {
        let (block, reaches) = Reaches::abstracted(block);
        let (key, tuning) = (block_key(&block, workload), self.passes.tuning);
        if !self.fused.contains_key(&key) {
            let mut measured = None;
            if let Some(form) = tuning.forms.get(&*key) {
                let variant = Variant { parts: form.parts, without: form.without.within(Scope::Block) };
                let ways = self.ways(&block, workload, variant, true)?;
                measured = ways.into_iter().find(|way| way.fingerprint() == form.kernels);
            }
            let fused = match measured {
                Some(way) => way,
                None => self.ways(&block, workload, Variant::default(), false)?.remove(0),
            };
            self.fused.insert(key.clone(), fused);
        }
        Ok(reaches.restore(self.fused[&key].clone(), workload))
    }

    /// Lists the alternatives to the cheapest way under the block's key, unless `forms` has that already.
    pub(crate) fn add_close_forms(
        &mut self,
        block: &Function,
        workload: &Workload,
        forms: &mut BTreeMap<Arc<str>, Vec<Form>>,
    ) -> Result<(), Error> {
        let (block, _) = Reaches::abstracted(block);
        let Entry::Vacant(entry) = forms.entry(block_key(&block, workload)) else { return Ok(()) };
        entry.insert(self.close_ways(&block, workload)?.into_iter().skip(1).map(|(form, _)| form).collect());
        Ok(())
    }

    /// The cheapest way, those close to it, and the cheapest of each other variant. No two are the same.
    fn close_ways(&mut self, block: &Function, workload: &Workload) -> Result<Vec<(Form, FusedBlock)>, Error> {
        let attends = block.insts().any(|(_, inst)| matches!(inst.op, Op::Attend(_)));
        let may_split = attends && !self.passes.invariant;
        let usual = Variant::default();
        let splits = TRIED_PARTS.map(|parts| Variant { parts: Some(parts), ..usual }).into_iter().filter(|_| may_split);
        let is_deep = |inst: &Inst| inst.op == Op::Matmul && algebra::parts_on_gpu(&block[inst.operands[1]].ty) > 1;
        let splits_depth = self.target.gpu.is_some() && block.insts().any(|(_, inst)| is_deep(inst));
        let in_turn = splits_depth.then(|| Variant { without: Switches::NONE.flipped(Switch::SplitDepth), ..usual });
        let mut found: Vec<(Form, FusedBlock)> = Vec::new();
        for variant @ Variant { parts, without } in std::iter::once(usual).chain(splits).chain(in_turn) {
            for way in self.ways(block, workload, variant, variant == usual)? {
                let kernels = way.fingerprint();
                if found.iter().all(|(known, _)| known.kernels != kernels) {
                    found.push((Form { parts, without, kernels }, way));
                }
            }
        }
        Ok(found)
    }

    /// The cheapest way to cut `block` into kernels, and then those that come close if they are asked for.
    fn ways(
        &mut self,
        block: &Function,
        workload: &Workload,
        variant: Variant,
        with_close: bool,
    ) -> Result<Vec<FusedBlock>, Error> {
        let choices = match self.kinds.entry((block.clone(), variant)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let target = splitting(&self.target, self.passes, variant.parts).without(variant.without);
                new.insert(saturate(block, &target, self.passes)?)
            }
        };
        let mut model = CostModel::new(choices, &self.target, workload, self.passes.fuse);
        let cheapest = search::cheapest(&mut model);
        let close = if with_close { search::close_to(&mut model, &cheapest) } else { Vec::new() };
        let (key, measured) = (block_key(block, workload), &self.passes.tuning.schedules);
        let way = |selection: &Selection| {
            let mut with = |schedules: &[Schedule]| {
                let partition =
                    model.partition_as(selection, schedules).ok_or_else(|| Error::NoKernel(block.name.clone()))?;
                Ok(assemble::assemble(&block.name, &key, workload.rows, choices, selection, &partition))
            };
            let untuned = with(&[])?;
            if untuned.kernels.iter().all(|fused| !measured.contains_key(&*fused.keys.kernel)) {
                return Ok(untuned);
            }
            let schedule = |FusedKernel { kernel, keys, .. }: &FusedKernel| match measured.get(&*keys.kernel) {
                Some(&wanted) => kernel.fit(wanted, workload.capacity(kernel.rows)),
                None => kernel.schedule,
            };
            with(&untuned.kernels.iter().map(schedule).collect::<Vec<_>>())
        };
        std::iter::once(&cheapest).chain(&close).map(way).collect()
    }
}

/// Adjusts `target` so that split-KV attention has as many `parts` as a tuning asks for. An invariant plan keeps its
/// own count, since another would change its bits.
fn splitting(target: &Target, passes: Passes<&Tuning>, parts: Option<usize>) -> Target {
    match parts {
        _ if passes.invariant => Target { attention_parts: target.invariant_attention_parts, ..target.clone() },
        // With unlimited workers, only the limit on parts decides the split.
        Some(parts) => Target { workers: usize::MAX, attention_parts: parts.clamp(1, MOST_PARTS), ..target.clone() },
        None => target.clone(),
    }
}

fn block_key(block: &Function, workload: &Workload) -> Arc<str> {
    key(&block.name, workload.rows, &fingerprint(block))
}

fn saturate(block: &Function, target: &Target, passes: Passes<&Tuning>) -> Result<Choices, Error> {
    let (graph, roots) = saturated_graph(block, target, passes)?;
    Choices::freeze(&graph, &roots).ok_or_else(|| Error::NoKernel(block.name.clone()))
}

/// The e-graph of `block` after all rules, and the goals that ask for its results.
fn saturated_graph<'t>(
    block: &Function,
    target: &'t Target,
    passes: Passes<&Tuning>,
) -> Result<(Graph<'t>, Vec<Id>), Error> {
    let unsaturated = || Error::Unsaturated(block.name.clone());
    let (mut graph, mut results) = Graph::of(block, target);
    if passes.fuse {
        (graph, results) = graph.simplified(&canonical::RULES, block).ok_or_else(unsaturated)?;
        let rules: &[_] = if passes.invariant { &algebra::INVARIANT_RULES } else { &algebra::RULES };
        graph = graph.saturate(rules).ok_or_else(unsaturated)?;
    }
    let roots = placement::request(&mut graph, &results);
    Ok((graph.saturate(&placement::rules(passes)).ok_or_else(unsaturated)?, roots))
}
