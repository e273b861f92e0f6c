//! The report's data on the memory plan: where and when each buffer lies in the arena, and what writes it.

use std::collections::BTreeSet;
use std::iter::zip;

use dsc_passes::Location;
use dsc_passes::explain::Block;
use serde_json::{Value, json};

use super::PlanView;
use super::table::Table;

/// The buffers of a plan as JSON. Each is an array, `[offset, bytes, first launch, last launch, block, writer, type, readers]`,
/// as there are thousands.
pub(super) fn of(step: PlanView, kinds: &[Block], texts: &mut Table<String>) -> Value {
    let (plan, mut buffers) = (step.plan(), Vec::new());
    let mut readers = vec![BTreeSet::new(); plan.buffers.len()];
    for call in step.calls() {
        for input in &call.invocation.inputs {
            if let Location::Buffer(id) = input {
                readers[id.0].insert(&*call.fused.name);
            }
        }
    }
    for call in step.calls() {
        let block = kinds.iter().position(|kind| kind.key == call.invocation.keys.block);
        for (output, &result) in zip(&call.invocation.outputs, &call.fused.body.results) {
            let Location::Buffer(id) = output else { continue };
            let (bytes, live) = (&plan.buffers[id.0].bytes, &plan.buffers[id.0].live);
            let readers = Vec::from_iter(readers[id.0].iter().copied()).join(", ");
            let [writer, ty, readers] = [call.fused.name.clone(), call.fused.body[result].ty.to_string(), readers]
                .map(|text| texts.number(text));
            buffers.push(json!([bytes.start, bytes.len(), live.start(), live.end(), block, writer, ty, readers]));
        }
    }
    json!({"bytes": plan.arena_bytes(), "peakLive": plan.peak_live_bytes(), "buffers": buffers})
}
