//! Ranks the candidates of a CUDA sweep where there is no GPU. They are compiled, and priced by the cost model. Nothing
//! is timed or stored.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsc_driver::Model;
use dsc_driver::compile;
use dsc_passes::Plan;

use super::candidates::{SearchSpace, entered};
use super::race::{Compilation, RoundTimes};
use super::{CandidateResult, Sweep, Verdict, screen};
use crate::Result;

/// The candidates of a sweep that was not timed.
#[derive(Clone, Debug)]
pub struct Ranking {
    /// The candidates, ordered by the share of time that the cost model expects each to save. Dropped ones come last.
    pub entries: Vec<CandidateResult>,
    /// Whether no candidate is left.
    pub is_complete: bool,
}

/// Goes through the candidates of `model`, which needs no weights. `progress` is given each trial's entries.
pub fn rank(
    model: &Model,
    sweep: &Sweep,
    progress: &mut dyn FnMut(&[CandidateResult]) -> Result<()>,
) -> Result<Ranking> {
    let (start, compiled) = (Instant::now(), model.outline()?);
    compile::nvrtc()?;
    let (program, options) = (compiled.definition().program(), compiled.definition().compile_options());
    let compilation =
        Compilation { planned: compile::plan(&program, options)?, executable: Arc::clone(compiled.executable()) };
    let mut spaces = SearchSpace::of_each_phase(&program, options, &compilation, sweep, [compiled.prefill_chunk(), 1])?;

    let (mut entries, mut tried, mut last) = (Vec::new(), BTreeSet::new(), Duration::ZERO);
    while !spaces.is_empty() && start.elapsed() + last < sweep.budget {
        let (began, space, first) = (Instant::now(), spaces.remove(0), entries.len());
        let usual = estimate(&compilation.planned.plans[space.plan], options.target);
        let trial = space.next(&compilation, [&usual, &RoundTimes::default()], |key, candidate| {
            tried.contains(&format!("{key} {candidate}"))
        });
        if trial.is_empty() {
            continue;
        }
        let refused = screen::refused(&program, options, space.plan, &trial)?;
        let tuning = entered(options.passes.tuning.clone(), &trial);
        let expected = estimate(&compile::plan(&program, options.tuned(&tuning))?.plans[space.plan], options.target);
        for (key, candidate) in trial {
            tried.insert(format!("{key} {candidate}"));
            let (seconds, verdict) = match refused.contains_key(&key) {
                true => ([f64::NAN; 2], Verdict::Dropped),
                false => ([usual.seconds[&key], expected.seconds[&key]], Verdict::NotTimed),
            };
            let name = compilation.name_of(space.plan, &key);
            entries.push(CandidateResult {
                phase: space.phase,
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
        spaces.push(space);
        last = began.elapsed();
    }
    let ratio =
        |CandidateResult { seconds: [before, after], .. }: &CandidateResult| (after / before).min(f64::INFINITY);
    entries.sort_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    Ok(Ranking { entries, is_complete: spaces.is_empty() })
}

/// The cost model's times for one step. A kernel counts as if it had a launch to itself, and a block has its share of
/// the real launches.
fn estimate(plan: &Plan, target: dsc_driver::Target) -> RoundTimes {
    let (target, step, mut lap) = (compile::costs(target), plan.key(), RoundTimes::default());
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
