//! The buffers of one plan: where and when each lies in the arena, and what writes it.

use std::iter::zip;

use dsc_passes::Location;
use dsc_passes::explain::Block;
use serde_json::{Value, json};

use super::Step;
use super::table::Table;

/// The buffers of a plan as JSON. Each is an array, `[offset, bytes, first launch, last launch, kernel, block, type]`,
/// as there are thousands.
pub(super) fn of(step: Step, kinds: &[Block], texts: &mut Table<String>) -> Value {
    let (plan, mut buffers) = (step.plan(), Vec::new());
    for call in step.calls() {
        let block = kinds.iter().position(|kind| kind.key == call.invocation.keys.block);
        for (output, &result) in zip(&call.invocation.outputs, &call.fused.body.results) {
            let Location::Buffer(id) = output else { continue };
            let (bytes, live) = (&plan.buffers[id.0].bytes, &plan.buffers[id.0].live);
            let ty = texts.number(call.fused.body[result].ty.to_string());
            buffers.push(json!([bytes.start, bytes.len(), live.start(), live.end(), call.compiled, block, ty]));
        }
    }
    json!({"bytes": plan.arena_bytes(), "peakLive": plan.peak_live_bytes(), "buffers": buffers})
}
