//! The report's data on each kernel: its work in one step, and the time that the cost model gives it.

use std::collections::BTreeMap;

use dsc_passes::explain::Block;
use serde_json::{Value, json};

use super::sources::Sources;
use super::table::Table;
use super::{Call, PlanView};
use crate::figures::{self, Figures};

/// The figures of each kernel in a step, summed over its calls. If a profile has `timed` steps of this plan, the work is
/// that of their mean.
pub(super) fn of(
    step: PlanView,
    kinds: &[Block],
    timed: &[&figures::Step],
    sources: &Sources,
    texts: &mut Table<String>,
) -> Value {
    let (plan, groups) = (step.plan(), step.executable.layout.dp);
    let typical = Figures::of_kernels(step.planned, plan, &figures::Step::of_plan(step.executable, plan), groups);
    let timed = Vec::from_iter(timed.iter().map(|timed| Figures::of_kernels(step.planned, plan, timed, groups)));
    let mut by_name: BTreeMap<&str, Vec<Call>> = BTreeMap::new();
    step.calls().for_each(|call| by_name.entry(&call.fused.name).or_default().push(call));
    let kernel = |(name, calls): (&str, Vec<Call>)| {
        let work = if timed.is_empty() {
            typical[name]
        } else {
            timed.iter().map(|all| all[name]).sum::<Figures>().over(timed.len())
        };
        let in_block = |(number, kind): (usize, &Block)| {
            let own = Vec::from_iter(
                calls.iter().filter(|call| call.invocation.keys.block == kind.key).map(|call| call.seconds),
            );
            (!own.is_empty()).then(|| json!({"block": number, "calls": own.len(), "seconds": own.iter().sum::<f64>()}))
        };
        let sources = sources.of(step, calls[0]).into_iter().map(|(stage, text)| json!([stage, texts.number(text)]));
        json!({
            "name": name,
            "onHost": plan.host_launches.contains(&calls[0].launch),
            "calls": work.calls,
            "bytes": work.bytes,
            "operations": work.operations,
            "typical": typical[name],
            "seconds": calls.iter().map(|call| call.seconds).sum::<f64>(),
            "blocks": kinds.iter().enumerate().filter_map(in_block).collect::<Value>(),
            "sources": sources.collect::<Value>(),
        })
    };
    by_name.into_iter().map(kernel).collect()
}
