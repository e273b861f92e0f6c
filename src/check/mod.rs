//! Runs each kernel beside the interpreter, on the inputs that the kernel itself was given.
//!
//! Errors therefore do not pile up from kernel to kernel, and a routing that flips under fast numerics does no harm.

mod compare;
mod observe;

use std::ops::ControlFlow;

use dsc_ir::interp::{self, Step};
use dsc_ir::{Attend, Inst, Op, Program, Space};
use dsc_passes::{Kernel, KernelId, Planned};
use dsc_runtime::abi::PAGE_POSITIONS;
use dsc_runtime::executable::{Executable, Limits};
use dsc_runtime::{Segment, SequenceId, Session};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::compile::{self, CompileError, CompileOptions};
pub use compare::Deviation;
use observe::Observer;

/// Tokens in a checked run: more than a block of rows, and few enough for the interpreter.
const ENOUGH_ROWS: usize = 272;
/// The most rows of logits in a checked step, as the head is a model's largest matrix.
const MOST_WANTED: usize = 16;

/// How one kernel did.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct KernelReport {
    pub kernel: String,
    /// The size of step that the kernel's plan is for.
    pub plan_rows: usize,
    pub error: Deviation,
    pub tolerance: Deviation,
}

/// A kernel that is wrong, or a check that could not be made.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum CheckError {
    #[error(
        "the kernel `{}` differs from the interpreter by {}, where {} is allowed (plan for {} tokens)",
        .0.kernel, .0.error, .0.tolerance, .0.plan_rows
    )]
    #[diagnostic(help("`dsc compile --emit fused` shows what it should compute; please report this"))]
    Differs(KernelReport),
    #[error("the kernel `{0}` gives numbers that are not finite, and so does the interpreter")]
    #[diagnostic(help("a weight that it reads is damaged, or the numbers overflow; try `--exact`"))]
    NotFinite(String),
    #[error("the kernel `{0}` was not compared, as no step within these limits runs it")]
    #[diagnostic(help("check without lowering the limits that the model was compiled for"))]
    NotReached(String),
    #[error("the artifact's launches are not those that this build of dsc plans for its model")]
    #[diagnostic(help("compile the model again, then check it"))]
    OtherPlan,
    #[error(transparent)]
    #[diagnostic(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Runtime(#[from] dsc_runtime::Error),
}

/// Checks each kernel of each plan at its first use, and stops at the first that differs.
///
/// `session` runs what `program` and `options` compile to, and has no open sequence.
pub fn check(
    program: &Program,
    options: CompileOptions,
    session: &mut Session,
    progress: &mut dyn FnMut(&KernelReport),
) -> Result<Vec<KernelReport>, CheckError> {
    let planned = compile::plan(program, options)?;
    if !same_launches(&compile::outline(program, &planned, options)?, session) {
        return Err(CheckError::OtherPlan);
    }
    let mut checker = Checker { program, planned: &planned, random: ChaCha8Rng::seed_from_u64(0), reports: Vec::new() };
    let mut not_finite = None;
    for plan in 0..planned.plans.len() {
        let limits = session.options().limits;
        let lengths = segment_lengths(&planned, plan, limits);
        let sequences = lengths.iter().map(|_| session.open()).collect::<Result<Vec<_>, _>>()?;
        let outcome = checker.plan(session, plan, &sequences, &lengths, progress);
        sequences.into_iter().for_each(|sequence| session.close(sequence));
        match outcome {
            // A faulty kernel of a later plan may have spoilt the history, and naming that says more.
            Err(error @ CheckError::NotFinite(_)) => not_finite = not_finite.or(Some(error)),
            other => other?,
        }
    }
    not_finite.map_or(Ok(()), Err)?;
    let reports = checker.reports;
    let mut names = session.executable().kernels.iter();
    match names.find(|&name| reports.iter().all(|report| report.kernel != *name)) {
        Some(name) => Err(CheckError::NotReached(name.clone())),
        None => Ok(reports),
    }
}

fn same_launches(expected: &Executable, session: &Session) -> bool {
    let actual = session.executable();
    (&expected.plans, &expected.weights, &expected.caches) == (&actual.plans, &actual.weights, &actual.caches)
}

/// One long run of tokens, and a single token from each other sequence that there is room for.
fn segment_lengths(planned: &Planned, plan: usize, limits: Limits) -> Vec<usize> {
    let rows = planned.plans[plan].rows.min(limits.max_rows);
    let others = limits.max_batch.min(rows).min(3) - 1;
    let least = |kernel: &Kernel| if let Space::Long(least) = kernel.rows.space { least } else { 0 };
    let enough = kernels(planned, plan).map(least).fold(ENOUGH_ROWS, usize::max);
    [vec![(rows - others).min(enough).min(limits.max_context)], vec![1; others]].concat()
}

/// How many positions to cache before a step. In decode, one part of a split attention has to get a second page.
fn history(planned: &Planned, plan: usize) -> usize {
    let whole_turn = |(_, inst): (_, &Inst)| match inst.op {
        Op::Attend(Attend { split: Some(split), .. }) if plan == 0 => split.parts * split.span,
        _ => 0,
    };
    kernels(planned, plan).flat_map(|kernel| kernel.body.insts()).map(whole_turn).fold(PAGE_POSITIONS, usize::max) + 6
}

fn kernels(planned: &Planned, plan: usize) -> impl Iterator<Item = &Kernel> {
    planned.plans[plan].launches.iter().flatten().map(|invocation| &planned.kernels[invocation.kernel.0])
}

struct Checker<'a> {
    program: &'a Program,
    planned: &'a Planned,
    random: ChaCha8Rng,
    reports: Vec<KernelReport>,
}

impl Checker<'_> {
    fn plan(
        &mut self,
        session: &mut Session,
        index: usize,
        sequences: &[SequenceId],
        lengths: &[usize],
        progress: &mut dyn FnMut(&KernelReport),
    ) -> Result<(), CheckError> {
        let step = self.prepare(session, sequences, lengths, history(self.planned, index))?;
        let segment = |(segment, &sequence): (_, &SequenceId)| {
            let interp::Segment { tokens, wanted, .. }: &interp::Segment = segment;
            Segment { sequence, tokens, wanted: *wanted }
        };
        let segments: Vec<Segment> = step.segments.iter().zip(sequences).map(segment).collect();

        let (executable, weights) = (session.executable().clone(), session.weights().clone());
        let plan = &self.planned.plans[index];
        let observer = Observer::new(self.program, plan, &executable, &weights, &step, sequences);
        let (mut seen, mut failure): (Vec<KernelId>, _) = (Vec::new(), None);
        session.step_observed(index, &segments, &mut |launch, memory| {
            for (invocation, call) in plan.launches[launch].iter().zip(&executable.plans[index].launches[launch]) {
                let kernel = &self.planned.kernels[invocation.kernel.0];
                if seen.contains(&invocation.kernel) || step.count(kernel.rows) == 0 {
                    continue;
                }
                seen.push(invocation.kernel);
                let name = executable.kernels[call.kernel].clone();
                let Some(error) = observer.error(kernel, invocation, memory) else {
                    failure = Some(CheckError::NotFinite(name));
                    return ControlFlow::Break(());
                };
                let tolerance = Deviation::allowed(&kernel.body);
                let report = KernelReport { kernel: name, plan_rows: plan.rows, error, tolerance };
                if error.exceeds(tolerance) {
                    failure = Some(CheckError::Differs(report));
                    return ControlFlow::Break(());
                }
                progress(&report);
                self.reports.push(report);
            }
            ControlFlow::Continue(())
        })?;
        failure.map_or(Ok(()), Err)
    }

    /// Gives each sequence a history, and draws the tokens of the step to check.
    fn prepare(
        &mut self,
        session: &mut Session,
        sequences: &[SequenceId],
        lengths: &[usize],
        history: usize,
    ) -> Result<Step, CheckError> {
        let (limits, vocabulary) = (session.options().limits, session.executable().vocabulary as u32);
        let mut draw = |count| (0..count).map(|_| self.random.random_range(0..vocabulary)).collect::<Vec<u32>>();
        let mut wanted_left = limits.max_wanted.min(MOST_WANTED);
        let mut step = Step::default();
        for (number, (&sequence, &len)) in sequences.iter().zip(lengths).enumerate() {
            let start = history.min(limits.max_context - len);
            for tokens in draw(start).chunks(limits.max_rows) {
                session.step(&[Segment { sequence, tokens, wanted: 0 }])?;
            }
            let wanted = len.min(wanted_left.saturating_sub(lengths.len() - 1 - number).max(1)).min(wanted_left);
            wanted_left -= wanted;
            step.segments.push(interp::Segment { sequence: number, start, tokens: draw(len), wanted });
        }
        Ok(step)
    }
}
