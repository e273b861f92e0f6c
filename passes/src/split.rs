//! Finds the weights and KV caches that each layer uses, which decide where layers can be split between devices.

use std::collections::{BTreeMap, BTreeSet};

use dsc_ir::{GlobalId, Operand, Program, Source};

/// What one layer needs of the side that runs it.
#[derive(Clone, Debug, Default)]
pub struct LayerUse {
    /// The weights, constants and KV caches that the layer uses.
    pub globals: BTreeSet<GlobalId>,
    /// Whether a split may fall just before this layer. It may not if layers on both sides would share a KV cache.
    pub may_start_side: bool,
}

/// The uses of each layer. One more entry stands for the head and any drafter.
pub fn layer_uses(program: &Program) -> Vec<LayerUse> {
    let mut uses = vec![LayerUse { may_start_side: true, ..LayerUse::default() }; program.layers.len() + 1];
    let mut first_users = BTreeMap::new();
    for (call, layer) in program.calls.iter().zip(layers_of_calls(program)) {
        for &operand in &call.operands {
            let Some(id) = global_behind(program, operand) else { continue };
            uses[layer].globals.insert(id);
            if let Source::Cache(_) = program.globals[id.0].source {
                let first = *first_users.entry(id).or_insert(layer);
                uses[..=layer].iter_mut().skip(first + 1).for_each(|later| later.may_start_side = false);
            }
        }
    }
    uses
}

/// The layer that each call belongs to. The calls after the last layer count as one more.
pub fn layers_of_calls(program: &Program) -> impl Iterator<Item = usize> {
    let ends_before = |state: &Operand, later: usize| matches!(*state, Operand::Result { call, .. } if call < later);
    (0..program.calls.len()).map(move |call| program.layers.partition_point(|state| ends_before(state, call)))
}

/// The global that `operand` is, or the KV cache of which it is a later version.
fn global_behind(program: &Program, operand: Operand) -> Option<GlobalId> {
    let (call, index) = match operand {
        Operand::Global(id) => return Some(id),
        Operand::Result { call, index } => (&program.calls[call], index),
    };
    let block = &program.blocks[call.block.0];
    let mut version = block.results[index];
    block[version].ty.keep()?;
    while let Some(&earlier) = block[version].operands.first() {
        version = earlier;
    }
    global_behind(program, call.operands[block.params().iter().position(|&param| param == version)?])
}
