//! Profiles a session: the work of each kernel in some timed steps, and how long it took.

use std::collections::BTreeMap;
use std::iter::zip;

use dsc_abi::Entry;
use dsc_abi::executable::{Code, Executable};
use dsc_abi::vision::Grid;
use dsc_driver::{Result, compile};
use dsc_passes::{Invocation, Planned};
use dsc_runtime::{Pixels, Session};
use serde::Serialize;

use crate::figures::{Figures, Step};

/// The steps of one run, and its kernels, the slowest first.
#[derive(Clone, Debug)]
pub struct Profile {
    pub steps: Vec<Step>,
    pub kernels: Vec<KernelProfile>,
}

/// The work and the time of one kernel in a run. A GPU runs the kernels of a launch at once, so there it covers them
/// together.
#[derive(Clone, Debug, Serialize)]
pub struct KernelProfile {
    /// The kernel's name, or those of `kernels` with ` + ` between them.
    pub kernel: String,
    /// The kernels that were timed together.
    pub kernels: Vec<String>,
    pub seconds: f64,
    #[serde(flatten)]
    pub figures: Figures,
}

impl Profile {
    /// The profile of the `steps` of `entry` that `session` has taken since its last lap.
    pub(crate) fn since_lap(session: &mut Session, entry: Entry, steps: Vec<Step>) -> Result<Self> {
        let executable = &session.executable().clone();
        let planned = compile::debug_info(executable)?.planned;
        let mut times = BTreeMap::<_, f64>::new();
        for (plan, seconds) in session.lap()?.iter().enumerate() {
            let mut seconds = seconds.iter();
            // The shares that the calls of a launch were given add up to its measured time.
            for (names, calls) in timed_together(executable, &planned, plan) {
                *times.entry(names).or_default() += seconds.by_ref().take(calls.len()).sum::<f64>();
            }
        }
        let profile = |(names, figures): (Vec<&str>, Figures)| {
            let kernels = names.iter().map(ToString::to_string).collect();
            KernelProfile { kernel: names.join(" + "), kernels, seconds: times[&names], figures }
        };
        let mut kernels = Vec::from_iter(work_of(executable, &planned, entry, &steps).into_iter().map(profile));
        kernels.retain(|kernel| kernel.seconds > 0.0);
        kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(Self { steps, kernels })
    }

    /// Runs the vision tower of `session` on an image of these `patches` and `cells`, with each call timed.
    pub fn of_tower(session: &mut Session, pixels: Pixels<'_>, [patches, cells]: [Grid; 2]) -> Result<Self> {
        session.lap()?;
        session.encode(pixels)?;
        Self::since_lap(session, Entry::Vision, vec![Step::of(1, 0..patches.count(), cells.count())])
    }
}

/// The work in `steps` of each set of kernels that is timed together. A step that no plan takes is left out.
pub(crate) fn work_of<'p>(
    executable: &Executable,
    planned: &'p Planned,
    entry: Entry,
    steps: &[Step],
) -> BTreeMap<Vec<&'p str>, Figures> {
    let mut all = BTreeMap::<_, Figures>::new();
    for step in steps {
        let plan = executable.plan_of(entry, step.tokens());
        for (names, calls) in plan.into_iter().flat_map(|plan| timed_together(executable, planned, plan)) {
            let of_call = |call: &Invocation| Figures::of_call(planned, call, step, executable.layout.dp);
            let known = all.entry(names).or_default();
            *known = *known + Figures { calls: 1, ..calls.iter().map(of_call).sum() };
        }
    }
    all
}

/// The calls of a plan in order, in the groups that can be timed, each with the sorted names of its kernels. A CPU times
/// each call, and a GPU each launch.
fn timed_together<'p>(
    executable: &Executable,
    planned: &'p Planned,
    plan: usize,
) -> impl Iterator<Item = (Vec<&'p str>, &'p [Invocation])> + use<'p> {
    let (plan, is_cuda) = (&planned.plans[plan], matches!(executable.code, Code::Cuda(_)));
    zip(0.., &plan.launches).flat_map(move |(launch, calls)| {
        let size = if is_cuda && !plan.host_launches.contains(&launch) { calls.len().max(1) } else { 1 };
        calls.chunks(size).map(|calls| {
            let mut names = Vec::from_iter(calls.iter().map(|call| &*planned.kernels[call.kernel.0].name));
            names.sort_unstable();
            (names, calls)
        })
    })
}
