//! The compile report: one page that shows what each stage made of a model.
//!
//! This module gathers the facts as JSON, and the scripts in `page/` draw them. All text reaches the page through that
//! JSON and enters the document as text nodes, so no name is ever read as markup.

mod blocks;
mod kernels;
mod memory;
mod profile;
mod sources;
mod table;

use std::iter::zip;

use dsc_abi::executable::Executable;
use dsc_driver::Definition;
use dsc_driver::compile::{self, CompileError, CompileOptions};
use dsc_passes::{Experts, Planned};
use serde_json::{Value, json};

use self::blocks::Graphs;
pub use self::profile::{Profile, ProfileError};
use self::sources::Sources;
use self::table::Table;
use crate::sweep_file::Sheet;

/// The text that every report starts with, by which it is told from other files.
pub const HEADING: &str = "<!doctype html>\n<!-- A report of dsc explain -->\n";

const SCRIPT: &str = concat!(
    include_str!("page/basics.js"),
    include_str!("page/layout.js"),
    include_str!("page/graphs.js"),
    include_str!("page/blocks.js"),
    include_str!("page/roofline.js"),
    include_str!("page/kernels.js"),
    include_str!("page/memory.js"),
    include_str!("page/sweep.js"),
    include_str!("page/main.js"),
);

/// An error in making a report.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum Error {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Profile(#[from] ProfileError),
}

/// The report on the model called `name`. It needs no weights and no NVRTC, and the same input gives the same page.
pub fn report(
    name: &str,
    definition: &Definition,
    profile: Option<&Profile>,
    sweep: Option<&Sheet>,
) -> Result<String, Error> {
    let (program, options) = (definition.program(), definition.compile_options());
    let planned = compile::plan(&program, options)?;
    let (executable, sources) = Sources::generate(&program, &planned, options)?;
    let measured = profile.map(|profile| profile.applied_to(&executable, &planned, options.target)).transpose()?;
    let (costs, limits) = (compile::costs(options.target), options.limits);
    let kinds = dsc_passes::explain::blocks(&program, &costs, limits, options.passes).map_err(CompileError::from)?;

    let (mut texts, mut graphs) = (Table::default(), Graphs::default());
    let mut plans = Vec::new();
    for (number, (plan, kinds)) in zip(&planned.plans, &kinds).enumerate() {
        let step = PlanView { executable: &executable, planned: &planned, costs: &costs, number };
        let timed = profile.map(|profile| profile.steps_of(&executable, number)).unwrap_or_default();
        plans.push(json!({
            "isTimed": !timed.is_empty(),
            "entry": plan.entry.name(),
            "rows": plan.rows,
            "depth": plan.depth,
            "launches": plan.launches.len(),
            "seconds": step.calls().map(|call| call.seconds).sum::<f64>(),
            "blocks": graphs.blocks(kinds, &program, step, &mut texts),
            "kernels": kernels::of(step, kinds, &timed, &sources, &mut texts),
            "memory": memory::of(step, kinds, &mut texts),
        }));
    }
    Ok(page(&json!({
        "model": summary(name, definition),
        "nominal": nominal(&costs),
        "host": costs.host.as_ref().map(|host| nominal(&host.target)),
        "sweep": sweep,
        "plans": plans,
        "measured": measured,
        "graphs": graphs.into_json(),
        "texts": texts.into_items(),
    })))
}

fn nominal(costs: &dsc_passes::Target) -> Value {
    json!({"bandwidth": costs.bytes_per_second, "peak": 2.0 * costs.multiply_adds_per_second, "launchSeconds": costs.launch_seconds})
}

/// One plan of the model, both as the passes made it and as the back end compiled it.
#[derive(Clone, Copy)]
struct PlanView<'a> {
    executable: &'a Executable,
    planned: &'a Planned,
    costs: &'a dsc_passes::Target,
    number: usize,
}

impl<'a> PlanView<'a> {
    fn plan(self) -> &'a dsc_passes::Plan {
        &self.planned.plans[self.number]
    }

    fn calls(self) -> impl Iterator<Item = Call<'a>> {
        let launches = zip(&self.executable.plans[self.number].launches, &self.plan().launches).enumerate();
        launches.flat_map(move |(launch, (calls, invocations))| {
            let host = self.costs.host.as_ref().filter(|_| self.plan().host_launches.contains(&launch));
            let whole = host.map_or(self.costs, |host| &host.target).seconds(invocations.iter().map(|call| call.work));
            let weight =
                |call: &dsc_passes::Invocation| call.work.seconds.max(call.work.item_seconds).max(f64::MIN_POSITIVE);
            let weights: f64 = invocations.iter().map(weight).sum();
            zip(calls, invocations).map(move |(call, invocation)| Call {
                launch,
                seconds: whole * weight(invocation) / weights,
                compiled: call.kernel,
                fused: &self.planned.kernels[invocation.kernel.0],
                invocation,
            })
        })
    }
}

/// One kernel call of a plan.
#[derive(Clone, Copy)]
struct Call<'a> {
    launch: usize,
    /// The call's share of its launch's estimated time. Every view sums these shares, so the views agree.
    seconds: f64,
    /// The kernel's number in the executable.
    compiled: usize,
    fused: &'a dsc_passes::Kernel,
    invocation: &'a dsc_passes::Invocation,
}

fn summary(name: &str, definition: &Definition) -> Value {
    let CompileOptions { target, limits, passes } = definition.compile_options();
    json!({
        "name": name,
        "version": env!("CARGO_PKG_VERSION"),
        "layers": definition.layer_count(),
        "ranks": Some(definition.layout()).filter(|layout| layout.ranks() > 1).map(|layout| layout.to_string()),
        "placement": match (definition.split(), passes.experts) {
            (Some(split), _) => Some(format!("layers split as {split}")),
            (None, Experts::Host { .. }) => Some("experts on the host".to_owned()),
            (None, Experts::Device | Experts::Disk) => None,
        },
        "target": target.to_string(),
        "weights": definition.weight_format().to_string(),
        "activations": definition.activation_formats(),
        "cache": definition.cache_formats(),
        "maxContext": limits.max_context,
        "maxBatch": limits.max_batch,
        "fused": passes.fuse,
        "invariant": passes.invariant,
    })
}

fn page(facts: &Value) -> String {
    // Only `<` can end a script element early, and JSON has it only within strings.
    let facts = facts.to_string().replace('<', "\\u003c");
    let style = include_str!("page/style.css");
    format!(include_str!("page/page.html"), HEADING = HEADING, style = style, facts = facts, script = SCRIPT)
}
