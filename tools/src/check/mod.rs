//! Checks a compiled model, by running each kernel beside the interpreter on the inputs that the kernel itself was
//! given.
//!
//! Errors therefore do not pile up from kernel to kernel, and a routing that flips under fast numerics does no harm.
//! [`accumulated()`] lets them pile up, and says how they do.

mod accumulated;
mod cancellation;
mod compare;
mod growth;
mod judge;
mod nearest;
mod observe;
mod repeat;
mod sample;
mod steps;
#[cfg(test)]
mod tests;
mod ties;

use std::ops::{ControlFlow, Range};

use dsc_driver::compile::{self, CompileError};
use dsc_ir::Program;
use dsc_passes::{DebugInfo, Invocation, Planned};
use dsc_runtime::cuda::SpotChecker;
use dsc_runtime::{Memory, SequenceId, Session};

pub use self::accumulated::{Trial, accumulated, ensure_layers};
pub use self::compare::Deviation;
pub use self::growth::{Conclusion, Growth, LayerReport, Stage};
use self::judge::Verdict;
pub(crate) use self::observe::Observer;
pub use self::repeat::{Repeated, repeat};
pub use self::sample::{Coverage, stand_in};
pub use self::steps::context_for;
use self::steps::{Feeder, Prepared, StepShape};

/// The result of checking one kernel.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct KernelReport {
    pub kernel: String,
    /// The size of step that the kernel's plan is for.
    pub plan_rows: usize,
    /// The number of tokens that were cached before the step.
    pub depth: usize,
    pub error: Deviation,
    pub tolerance: Deviation,
    /// The share of the results that was compared, if only a sample of the kernel's thread blocks ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<Coverage>,
}

impl KernelReport {
    /// Whether the kernel's error is beyond its tolerance.
    pub fn is_wrong(&self) -> bool {
        self.error.exceeds(self.tolerance)
    }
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
    #[error("the sampled blocks of the kernel `{0}` wrote none of one of its results")]
    #[diagnostic(help("`dsc compile --emit cuda` shows what they do; please report this"))]
    NothingWritten(String),
    #[error(
        "the same step gave {logits} other logits in repeat {repeat} (plan for {plan_rows} tokens, after {depth} cached)"
    )]
    #[diagnostic(help("kernels race, or the device's memory is faulty; please report this"))]
    Unrepeatable { plan_rows: usize, depth: usize, repeat: usize, logits: usize },
    #[error("{}..{} is not a range of this model's {count} layers", layers.start, layers.end)]
    #[diagnostic(help("A..B is the layers from A up to but not including B, so 0..{count} is all of them"))]
    NoSuchLayers { layers: Range<usize>, count: usize },
    #[error(transparent)]
    #[diagnostic(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Runtime(#[from] dsc_runtime::Error),
}

/// Checks each compiled kernel of each plan at its first use, and stops at the first that differs.
///
/// `session` has no open sequence.
pub fn check(session: &mut Session, progress: &mut dyn FnMut(&KernelReport)) -> Result<Vec<KernelReport>, CheckError> {
    check_with(None, None, session, progress)
}

/// Like [`check`], but after `depth` cached tokens if that is given. The context should then be at least
/// [`context_for`] that depth.
///
/// With a `spot_checker`, it judges a sample of the thread blocks of each CUDA kernel, and `session` runs the
/// [`stand_in`] for them.
pub fn check_with(
    spot_checker: Option<&mut SpotChecker>,
    depth: Option<usize>,
    session: &mut Session,
    progress: &mut dyn FnMut(&KernelReport),
) -> Result<Vec<KernelReport>, CheckError> {
    let DebugInfo { program, planned } = &compile::debug_info(session.executable())?;
    let shapes = StepShape::of_each_plan(program, planned, session, depth);
    let mut checker = Checker {
        program,
        planned,
        spot_checker,
        progress,
        is_asked_for: &|_| true,
        reports: Vec::new(),
        compared: Vec::new(),
    };
    let (mut feeder, mut not_finite, mut bad_logits) = (Feeder::new(session), None, None);
    for shape in shapes {
        let step = feeder.prepare(&shape)?;
        match checker.step(feeder.session, &shape, &step, &feeder.sequences) {
            // A faulty kernel that is yet to be compared may be the cause, and naming that says more.
            Err(error @ CheckError::NotFinite(_)) => not_finite = not_finite.or(Some(error)),
            Err(error @ CheckError::Runtime(dsc_runtime::Error::NonFiniteLogits { .. })) => bad_logits = Some(error),
            other => other?,
        }
    }
    not_finite.or(bad_logits).map_or(Ok(()), Err)?;
    let (Checker { reports, compared, .. }, names) = (checker, &feeder.session.executable().kernels);
    match (0..names.len()).find(|kernel| !compared.contains(kernel)) {
        Some(kernel) => Err(CheckError::NotReached(names[kernel].clone())),
        None => Ok(reports),
    }
}

/// Like [`check`], for just the calls of one plan that are asked for.
pub(crate) fn check_some(
    session: &mut Session,
    plan: usize,
    is_asked_for: &dyn Fn(&Invocation) -> bool,
) -> Result<(), CheckError> {
    let DebugInfo { program, planned } = &compile::debug_info(session.executable())?;
    let shapes = StepShape::of_each_plan(program, planned, session, None);
    let mut checker = Checker {
        program,
        planned,
        spot_checker: None,
        progress: &mut |_| {},
        is_asked_for,
        reports: Vec::new(),
        compared: Vec::new(),
    };
    let mut feeder = Feeder::new(session);
    shapes.iter().filter(|shape| shape.plan == plan).try_for_each(|shape| {
        let step = feeder.prepare(shape)?;
        checker.step(feeder.session, shape, &step, &feeder.sequences)
    })
}

/// Compares kernels with the interpreter as steps run, and collects the reports.
struct Checker<'a> {
    program: &'a Program,
    planned: &'a Planned,
    spot_checker: Option<&'a mut SpotChecker>,
    progress: &'a mut dyn FnMut(&KernelReport),
    is_asked_for: &'a dyn Fn(&Invocation) -> bool,
    reports: Vec<KernelReport>,
    /// The compiled kernel of each report.
    compared: Vec<usize>,
}

impl Checker<'_> {
    fn step(
        &mut self,
        session: &mut Session,
        shape: &StepShape,
        prepared: &Prepared,
        sequences: &[SequenceId],
    ) -> Result<(), CheckError> {
        let (executable, weights) = (session.executable().clone(), session.weights().clone());
        let (index, plan) = (shape.plan, &self.planned.plans[shape.plan]);
        let step = &prepared.marked(executable.vocabulary);
        let observer = Observer::new(self.program, plan, &executable, &weights, step, sequences);
        let (mut seen, mut failure) = (Vec::new(), None);
        let observe = &mut |launch: usize, memory: &Memory<'_>| {
            let calls = plan.launches[launch].iter().zip(&executable.plans[index].launches[launch]);
            for (number, (invocation, call)) in calls.enumerate() {
                // Fused kernels that differ only in their token dimensions are the same code, cut up in the same way.
                let kernel = &self.planned.kernels[invocation.kernel.0];
                let compiled = (call.kernel, kernel.schedule);
                if seen.contains(&compiled) || !shape.is_for(kernel) || !(self.is_asked_for)(invocation) {
                    continue;
                }
                let name = &executable.kernels[call.kernel];
                let verdict = match self.spot_checker.as_mut().filter(|_| !plan.host_launches.contains(&launch)) {
                    Some(spot_checker) => {
                        observer.judge_sample(name, kernel, [index, launch, number], memory, spot_checker)
                    }
                    None => Ok(observer.judge(name, kernel, invocation, memory)),
                };
                failure = Some(match verdict {
                    Err(error) => error,
                    Ok(Verdict::NoResults) => continue,
                    Ok(Verdict::NotFinite) => CheckError::NotFinite(name.clone()),
                    Ok(Verdict::Compared(report)) if report.is_wrong() => CheckError::Differs(report),
                    Ok(Verdict::Compared(report)) => {
                        seen.push(compiled);
                        (self.progress)(&report);
                        self.reports.push(report);
                        self.compared.push(call.kernel);
                        continue;
                    }
                });
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        };
        match &prepared.image {
            Some(image) => session.encode_observed(image.pixels(), observe)?,
            None => session.step_observed(index, &steps::segments(&prepared.step, sequences), observe)?,
        }
        failure.map_or(Ok(()), Err)
    }
}
