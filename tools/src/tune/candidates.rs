//! Lists the candidates that are worth timing for a step, a block or a kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use dsc_abi::Entry;
use dsc_abi::cuda::FIRST_DEPENDENT_CHIP;
use dsc_driver::compile::{self, CompileOptions};
use dsc_driver::{Chips, Target};
use dsc_ir::{Op, Program};
use dsc_passes::{Form, Invocation, Kernel, Schedule, Switch, Switches, Tuning, is_hero};

use super::Sweep;
use super::race::{Compilation, DECODE_STEPS, RoundTimes};
use super::runner::TUNED_PATCHES;
use crate::measure::Phase;
use crate::{Error, Result};

/// The least share of a step's time that a block or a kernel must spend beyond its roofline to be tuned, unless it is
/// asked for by name.
const LEAST_SHARE: f64 = 0.002;

/// The prefetch distances to try on a CPU, in bytes. Less hides no latency, and more outruns the first-level cache.
const CPU_PREFETCHES: RangeInclusive<usize> = 512..=32 << 10;
/// The prefetch distances to try on a GPU, in bytes: from one step of a dot to all that shared memory holds.
const GPU_PREFETCHES: RangeInclusive<usize> = GPU_STAGE_BYTES..=4 * GPU_STAGE_BYTES;
/// The prefetch distance that gives a GPU's matmul one more pipeline stage in flight.
pub(crate) const GPU_STAGE_BYTES: usize = 24 << 10;
/// The number of rows in a block from which a GPU's matmul is bound by arithmetic and not by latency.
const MANY_ROWS: usize = 64;

/// The time below which a call is also tried on fewer threads. A longer call is worth all the threads.
const BRIEF_SECONDS: f64 = 20e-6;

/// A choice to time against the one in use.
#[derive(Clone, Debug, PartialEq)]
pub enum Candidate {
    /// Another way to fuse a block into kernels. The number tells it from other forms that split attention into as many
    /// parts.
    Form(usize, Form),
    /// Another schedule for a kernel.
    Schedule(Schedule),
    /// The optimisations that a whole step goes without.
    Step(Switches),
}

/// The candidates that are timed together: at most one for the key of each step, block or kernel.
pub(super) type Trial = BTreeMap<Arc<str>, Candidate>;

/// The search space of one phase, from which each trial's candidates are drawn.
pub(super) struct SearchSpace<'a> {
    pub(super) phase: Phase,
    pub(super) plan: usize,
    /// The number of tokens that each sequence runs in one round.
    pub(super) tokens: usize,
    sweep: &'a Sweep,
    target: Target,
    /// The optimisations that the user has turned off.
    without: Switches,
    threads: usize,
    forms: BTreeMap<Arc<str>, Vec<Form>>,
    /// The cost model's schedule for each kernel.
    untuned: BTreeMap<Arc<str>, Schedule>,
    /// The kernels that had a stored schedule when the sweep began.
    stored: BTreeSet<String>,
}

impl<'a> SearchSpace<'a> {
    /// The search space of each phase that has something to tune. Prompts have `chunk` tokens.
    pub(super) fn of_each_phase(
        program: &Program,
        options: CompileOptions,
        compilation: &Compilation,
        sweep: &'a Sweep,
        [chunk, threads]: [usize; 2],
    ) -> Result<Vec<Self>> {
        let (target, mut spaces) = (options.target, Vec::<Self>::new());
        let untuned = compile::plan(program, options.tuned(Tuning::NONE))?;
        let schedule = |call: &Invocation| (call.keys.kernel.clone(), untuned.kernels[call.kernel.0].schedule);
        let block = program.drafter.as_ref().and_then(|drafter| drafter.kind.tokens_in(Entry::Draft)).unwrap_or(1);
        for (phase, entry, rows, tokens) in [
            (Phase::Decode, Entry::Main, sweep.batch, DECODE_STEPS),
            (Phase::Prefill, Entry::Main, chunk, chunk),
            (Phase::Draft, Entry::Draft, sweep.batch * block, DECODE_STEPS),
            (Phase::Vision, Entry::Vision, 1, TUNED_PATCHES),
        ] {
            let Some(plan) = compilation.executable.plan_of(entry, rows) else { continue };
            if spaces.iter().all(|space| space.plan != plan)
                && compilation.calls(plan).any(|(name, _)| sweep.covers(name))
            {
                let forms =
                    compile::close_forms(program, options.tuned(Tuning::NONE), compilation.planned.plans[plan].rows)?;
                spaces.push(Self {
                    phase,
                    plan,
                    tokens,
                    sweep,
                    target,
                    without: options.passes.without,
                    threads,
                    forms,
                    stored: options.passes.tuning.schedules.keys().cloned().collect(),
                    untuned: untuned.plans[plan].launches.iter().flatten().map(schedule).collect(),
                });
            }
        }
        match &sweep.kernel {
            Some(name) if compilation.planned.kernels.iter().all(|kernel| kernel.name != *name) => {
                Err(Error::no_such_kernel(name, &compilation.planned))
            }
            Some(name) if spaces.is_empty() => Err(Error::NotTuned { name: name.clone() }),
            _ => Ok(spaces),
        }
    }

    /// Picks the next trial. The step's own candidate comes first, then forms of blocks, and then schedules of kernels,
    /// since a form decides which kernels there are. `usual` has the times of a round of `best`, and `roof` the least
    /// that they could be.
    pub(super) fn next(
        &self,
        best: &Compilation,
        [usual, roof]: [&RoundTimes; 2],
        is_tried: impl Fn(&str, &Candidate) -> bool,
    ) -> Trial {
        let plan = &best.planned.plans[self.plan];
        let flipped = [Switch::DependentLaunch].into_iter().filter(|&switch| !plan.without.has(switch)).collect();
        let (step, other_way) = (plan.key(), Candidate::Step(flipped));
        if self.may_overlap_launches() && !is_tried(&step, &other_way) {
            return Trial::from([(step, other_way)]);
        }
        let total = usual.seconds[&step];
        let first_untried = |key: &Arc<str>, all: Vec<Candidate>| {
            let matters = self.sweep.kernel.is_some() || usual.excess(key, roof) > LEAST_SHARE * total;
            Some((key.clone(), all.into_iter().find(|candidate| matters && !is_tried(key, candidate))?))
        };
        let calls = || best.calls(self.plan).filter(|(name, _)| self.sweep.covers(name)).map(|(_, call)| call);
        // A stored schedule may be from another machine or release, so it first races the cost model's.
        let untuned = |call: &Invocation| {
            let own =
                self.untuned.get(&call.keys.kernel).filter(|&&own| own != best.planned.kernels[call.kernel.0].schedule);
            own.filter(|_| self.stored.contains(&*call.keys.kernel))
                .copied()
                .map(Candidate::Schedule)
                .into_iter()
                .collect()
        };
        let fresh_starts: Trial = calls().filter_map(|call| first_untried(&call.keys.kernel, untuned(call))).collect();
        if !fresh_starts.is_empty() {
            return fresh_starts;
        }
        let forms = |call: &Invocation| {
            let all = &self.forms[&call.keys.block];
            let number = |at: usize| {
                all[..at].iter().filter(|it| it.parts == all[at].parts).count() + usize::from(all[at].parts.is_none())
            };
            (0..all.len()).map(|at| Candidate::Form(number(at), all[at].clone())).collect()
        };
        let of_blocks: Trial = calls().filter_map(|call| first_untried(&call.keys.block, forms(call))).collect();
        if !of_blocks.is_empty() {
            return of_blocks;
        }
        let schedules = |call: &Invocation| {
            let count = calls().filter(|other| other.keys.kernel == call.keys.kernel).count();
            let steps = if matches!(self.phase, Phase::Prefill | Phase::Vision) { 1 } else { self.tokens };
            let is_brief = usual.seconds[&call.keys.kernel] < BRIEF_SECONDS * (count * steps) as f64;
            let kernel = &best.planned.kernels[call.kernel.0];
            let mut all = neighbours(kernel, call.rows, self.target);
            let fewer = NonZeroUsize::new(kernel.schedule.threads.map_or(self.threads, usize::from) / 2);
            if self.target == Target::Cpu && is_brief && fewer.is_some() {
                all.push(kernel.fit(Schedule { threads: fewer, ..kernel.schedule }, call.rows));
            }
            all.into_iter().filter(|&schedule| schedule != kernel.schedule).map(Candidate::Schedule).collect()
        };
        calls().filter_map(|call| first_untried(&call.keys.kernel, schedules(call))).collect()
    }

    /// Whether the sweep is to judge programmatic dependent launch.
    fn may_overlap_launches(&self) -> bool {
        let has_it = |chips: Chips| chips.numbers().iter().any(|&chip| chip >= FIRST_DEPENDENT_CHIP);
        matches!(self.target, Target::Cuda(chips) if has_it(chips)) && !self.without.has(Switch::DependentLaunch)
    }
}

/// Returns `tuning` with the candidates of `trial` entered in it.
pub(super) fn entered<'t>(
    mut tuning: Tuning,
    trial: impl IntoIterator<Item = (&'t Arc<str>, &'t Candidate)>,
) -> Tuning {
    trial.into_iter().for_each(|(key, candidate)| candidate.enter(&mut tuning, key));
    tuning
}

impl Candidate {
    pub(super) fn enter(&self, tuning: &mut Tuning, key: &str) {
        match self {
            Self::Form(_, form) => _ = tuning.forms.insert(key.to_owned(), form.clone()),
            Self::Schedule(schedule) => _ = tuning.schedules.insert(key.to_owned(), *schedule),
            Self::Step(without) => _ = tuning.steps.insert(key.to_owned(), *without),
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Form(_, Form { parts, without, kernels }) => {
                write!(f, "form {kernels}{}", lacking(*without))?;
                parts.map_or(Ok(()), |parts| write!(f, " with attention in {parts} parts"))
            }
            Self::Schedule(schedule) => f.write_str(&describe(*schedule)),
            Self::Step(without) => write!(f, "step{}", lacking(*without)),
        }
    }
}

/// Describes a schedule in words. The tuning store records tried candidates by this text, so it must not change.
pub fn describe(Schedule { rows_per_block, units_per_tile, prefetch, threads, without, .. }: Schedule) -> String {
    let threads = threads.map(|threads| format!(" threads {threads}")).unwrap_or_default();
    format!("rows {rows_per_block} tile {units_per_tile} prefetch {prefetch}{}{threads}", lacking(without))
}

/// The part of a candidate's text that lists the optimisations that it turns off. It has no comma, as it may be a field
/// of a CSV file.
fn lacking(without: Switches) -> String {
    if without.is_empty() { String::new() } else { format!(" without {without}").replace(',', " and ") }
}

/// The schedules that differ from that of `kernel` in one size or switch, the likeliest first. `capacity` is the most
/// rows that the kernel is called with.
pub fn neighbours(kernel: &Kernel, capacity: usize, target: Target) -> Vec<Schedule> {
    let now = kernel.schedule;
    let around = |size: usize| [size.saturating_mul(2), size / 2, size.saturating_mul(4)];
    let mut all: Vec<Schedule> =
        around(now.units_per_tile).map(|units_per_tile| Schedule { units_per_tile, ..now }).into();
    all.extend(around(now.rows_per_block).map(|rows_per_block| Schedule { rows_per_block, ..now }));
    if kernel.body.insts().any(|(_, inst)| matches!(inst.op, Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul)) {
        let useful = if target == Target::Cpu { CPU_PREFETCHES } else { GPU_PREFETCHES };
        let distances = around(now.prefetch).into_iter().filter(|bytes| useful.contains(bytes));
        all.extend(distances.map(|prefetch| Schedule { prefetch, ..now }));
    }
    let switches = Switch::all().filter(|&switch| target != Target::Cpu && may_matter(switch, kernel));
    all.extend(switches.map(|switch| Schedule { without: now.without.flipped(switch), ..now }));
    all.into_iter().map(|wanted| kernel.fit(wanted, capacity)).filter(|&schedule| schedule != now).collect()
}

/// Whether `switch` may change the code of `kernel`. Each candidate costs a compilation, so the others are not tried.
fn may_matter(switch: Switch, kernel: &Kernel) -> bool {
    let has = |test: fn(&Op) -> bool| kernel.body.insts().any(|(_, inst)| test(&inst.op));
    let multiplies = has(|op| matches!(op, Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul));
    let attends = has(|op| matches!(op, Op::Attend(_) | Op::AttendSets(_)));
    let has_many_rows = kernel.schedule.rows_per_block >= MANY_ROWS;
    match switch {
        Switch::SplitKv => attends,
        Switch::SplitK | Switch::TwoBlocks | Switch::LateWait => multiplies && !has_many_rows,
        Switch::Prefetch => (multiplies || attends) && !has_many_rows,
        Switch::DotPipeline => has(|op| *op == Op::RoutedMatmul),
        Switch::WideLoops => has(|op| matches!(op, Op::Reduce(..))) || !has(is_hero),
        Switch::WarpLoops => has(|op| matches!(op, Op::Repeat(_))),
        Switch::Wgmma => attends || multiplies && has_many_rows,
        Switch::PingPong => multiplies && has_many_rows,
        Switch::RaggedRows => has(|op| *op == Op::GroupedMatmul),
        Switch::SharedMemory => has_many_rows || !multiplies,
        Switch::SplitRows => kernel.schedule.rows_per_block == 1 && !has(is_hero),
        Switch::SplitColumns => has(|op| *op == Op::Matmul) && !has_many_rows,
        Switch::RegisterEpilogue => has(|op| matches!(op, Op::Matmul | Op::GroupedMatmul)),
        Switch::SplitDepth | Switch::DependentLaunch | Switch::OneTerm | Switch::Latents => false,
    }
}
