//! What each compiled kernel does in one step, by the cost model.

use std::collections::BTreeMap;

use dsc_passes::Work;
use serde_json::{Value, json};

use super::sources::Sources;
use super::table::Table;
use super::{Call, Step};

/// The figures of each kernel in a step, summed over its calls.
pub(super) fn of(step: Step, sources: &Sources, texts: &mut Table<String>) -> Value {
    let mut by_kernel: BTreeMap<usize, Vec<Call>> = BTreeMap::new();
    step.calls().for_each(|call| by_kernel.entry(call.compiled).or_default().push(call));
    let kernel = |(compiled, calls): (usize, Vec<Call>)| {
        let sum = |part: fn(Work) -> f64| calls.iter().map(|call| part(call.invocation.work)).sum::<f64>();
        let sources = sources.of(step, calls[0]).into_iter().map(|(stage, text)| json!([stage, texts.number(text)]));
        json!({
            "compiled": compiled,
            "calls": calls.len(),
            "bytes": sum(|work| work.weight_bytes + work.cache_bytes),
            "operations": sum(|work| 2.0 * (work.multiply_adds + work.cache_multiply_adds)),
            "seconds": sum(|work| work.seconds),
            "sources": sources.collect::<Value>(),
        })
    };
    by_kernel.into_iter().map(kernel).collect()
}
