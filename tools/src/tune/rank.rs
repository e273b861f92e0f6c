//! A CUDA sweep with no GPU: the candidates are compiled, and priced by the cost model. Nothing is timed or stored.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsc_driver::Model;
use dsc_driver::compile;
use dsc_passes::Plan;

use super::candidates::{Field, entered};
use super::race::{Lap, Listing};
use super::{Entry, Sweep, Verdict, screen};
use crate::Result;

/// The candidates of a sweep that was not timed.
#[derive(Clone, Debug)]
pub struct Ranking {
    /// The candidates, ordered by the share of time that the cost model expects each to save. Dropped ones come last.
    pub entries: Vec<Entry>,
    /// Whether no candidate is left.
    pub is_complete: bool,
}

/// Goes through the candidates of `model`, which needs no weights. `progress` is given each trial's entries.
pub fn rank(model: &Model, sweep: &Sweep, progress: &mut dyn FnMut(&[Entry]) -> Result<()>) -> Result<Ranking> {
    let (start, compiled) = (Instant::now(), model.outline()?);
    compile::nvrtc()?;
    let (program, options) = (compiled.definition().program(), compiled.definition().compile_options());
    let listing = Listing { planned: compile::plan(&program, options)?, executable: Arc::clone(compiled.executable()) };
    let mut fields = Field::of_each_phase(&program, options, &listing, sweep, [compiled.prefill_chunk(), 1])?;

    let (mut entries, mut tried, mut last) = (Vec::new(), BTreeSet::new(), Duration::ZERO);
    while !fields.is_empty() && start.elapsed() + last < sweep.budget {
        let (began, field, first) = (Instant::now(), fields.remove(0), entries.len());
        let usual = estimate(&listing.planned.plans[field.plan], options.target);
        let trial = field
            .next(&listing, [&usual, &Lap::default()], |key, candidate| tried.contains(&format!("{key} {candidate}")));
        if trial.is_empty() {
            continue;
        }
        let refused = screen::refused(&program, options, field.plan, &trial)?;
        let tuning = entered(options.passes.tuning.clone(), &trial);
        let expected = estimate(&compile::plan(&program, options.tuned(&tuning))?.plans[field.plan], options.target);
        for (key, candidate) in trial {
            tried.insert(format!("{key} {candidate}"));
            let (seconds, verdict) = match refused.contains_key(&key) {
                true => ([f64::NAN; 2], Verdict::Dropped),
                false => ([usual.seconds[&key], expected.seconds[&key]], Verdict::NotTimed),
            };
            let name = listing.name_of(field.plan, &key);
            entries.push(Entry {
                phase: field.phase,
                key,
                name,
                candidate,
                seconds,
                spread: None,
                least_seconds: None,
                verdict,
            });
        }
        progress(&entries[first..])?;
        fields.push(field);
        last = began.elapsed();
    }
    let ratio = |Entry { seconds: [before, after], .. }: &Entry| (after / before).min(f64::INFINITY);
    entries.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    Ok(Ranking { entries, is_complete: fields.is_empty() })
}

/// The cost model's times for one step. A kernel counts as if it had a launch to itself, and a block has its share of
/// the real launches.
fn estimate(plan: &Plan, target: dsc_driver::Target) -> Lap {
    let (target, step, mut lap) = (compile::costs(target), plan.key(), Lap::default());
    for launch in &plan.launches {
        let share = target.seconds(launch.iter().map(|call| call.work)) / launch.len() as f64;
        lap.add(&step, share * launch.len() as f64);
        for call in launch {
            lap.add(&call.keys.block, share);
            lap.add(&call.keys.kernel, target.seconds(iter::once(call.work)));
        }
    }
    lap
}
