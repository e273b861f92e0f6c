//! Reads measured times, which are the output of `dsc bench --profile --json`, and matches them to a model's kernels.
//!
//! A profile does not name its model. To refuse one from another model or other numerics, the bytes and operations that
//! it states for each kernel are compared with the model's own.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use dsc_abi::Entry;
use dsc_abi::executable::Executable;
use dsc_driver::Target;
use dsc_passes::Planned;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::figures::Step;
use crate::measure::Phase;
use crate::profile::work_of;

/// The relative tolerance for comparing the work of a kernel. The figures are exact, except for being printed in
/// decimal.
const TOLERANCE: f64 = 1e-9;

/// The times of each kernel in one run of `dsc bench`.
#[derive(Debug)]
pub struct Profile {
    path: PathBuf,
    bench: Bench,
}

/// A profile that cannot be used.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum ProfileError {
    #[error("cannot read the profile {}: {cause}", path.display())]
    #[diagnostic(help("{HOW_TO_MAKE}"))]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is not a profile: {problem}", path.display())]
    #[diagnostic(help("{HOW_TO_MAKE}"))]
    Malformed { path: PathBuf, problem: String },
    #[error("{} is a profile of another model, or of other flags: {difference}", path.display())]
    #[diagnostic(help(
        "give `dsc bench` and `dsc explain` the same model and flags; with `bench --batch`, give both --max-batch and \
         --max-context too"
    ))]
    OtherModel { path: PathBuf, difference: String },
}

const HOW_TO_MAKE: &str = "make one with `dsc bench MODEL --profile --json > FILE`";

/// The JSON that `dsc bench` prints, as far as the report reads it.
#[derive(Debug, Deserialize)]
#[serde(expecting = "the object that `dsc bench` prints")]
struct Bench {
    device: String,
    threads: usize,
    /// The instruction set, which only a CPU has.
    isa: Option<String>,
    prefill_tokens_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
    /// The tokens of the image that `--image` timed.
    tokens: Option<f64>,
    vision_seconds: Option<f64>,
    peak_operations_per_s: Option<f64>,
    read_bytes_per_s: Option<f64>,
    profile: Option<Phases<Timed>>,
    profile_steps: Option<Phases<Step>>,
    note: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Phases<T> {
    prefill: Option<Vec<T>>,
    decode: Option<Vec<T>>,
    vision: Option<Vec<T>>,
}

impl<T> Phases<T> {
    fn of(all: Option<&Self>, phase: Phase) -> &[T] {
        let found = all.and_then(|all| match phase {
            Phase::Prefill => all.prefill.as_deref(),
            Phase::Decode => all.decode.as_deref(),
            Phase::Vision => all.vision.as_deref(),
            Phase::Draft => None,
        });
        found.unwrap_or_default()
    }
}

#[derive(Debug, Deserialize)]
struct Timed {
    /// The kernel's name or, for a GPU's launch, the names of its kernels with ` + ` between them.
    kernel: String,
    calls: usize,
    /// The measured time. A simulator gives none.
    seconds: Option<f64>,
    bytes: f64,
    operations: f64,
    /// The share of the machine's limit that the kernel reached. Unlike the roofline, it holds integer and float
    /// operations each to their own peak.
    share_of_limit: Option<f64>,
}

/// A phase that was timed.
struct Run<'a> {
    phase: Phase,
    kernels: &'a [Timed],
    tokens_per_s: Option<f64>,
    steps: &'a [Step],
}

impl Profile {
    /// Reads a file, and checks all that does not depend on the model.
    pub fn read(path: &Path) -> Result<Self, ProfileError> {
        let unreadable = |cause| ProfileError::Unreadable { path: path.to_owned(), cause };
        let malformed = |problem| ProfileError::Malformed { path: path.to_owned(), problem };
        let bench: Bench = serde_json::from_reader(BufReader::new(File::open(path).map_err(unreadable)?))
            .map_err(|error| if error.is_io() { unreadable(error.into()) } else { malformed(error.to_string()) })?;
        bench.validate().map_err(malformed)?;
        Ok(Self { path: path.to_owned(), bench })
    }

    /// The steps that `plan` took, in the first phase that has any.
    pub(super) fn steps_of(&self, executable: &Executable, plan: usize) -> Vec<&Step> {
        let mut each = self
            .bench
            .runs()
            .map(|run| Vec::from_iter(run.steps.iter().filter(|step| run.plan(executable, step) == Some(plan))));
        each.find(|steps| !steps.is_empty()).unwrap_or_default()
    }

    /// The profile's figures for the page. Fails unless it is a profile of `executable`.
    pub(super) fn applied_to(
        &self,
        executable: &Executable,
        planned: &Planned,
        target: Target,
    ) -> Result<Value, ProfileError> {
        let (bench, other) =
            (&self.bench, |difference| ProfileError::OtherModel { path: self.path.clone(), difference });
        if bench.isa.is_some() != (target == Target::Cpu) {
            let device = if bench.isa.is_some() { "CPU" } else { "GPU" };
            return Err(other(format!("it was measured on a {device}, but the target is {target}")));
        }
        let phases = bench.runs().map(|run| run.applied_to(executable, planned).map_err(other));
        Ok(json!({
            "device": bench.device,
            "threads": bench.threads,
            "isa": bench.isa,
            "peak": bench.peak_operations_per_s,
            "bandwidth": bench.read_bytes_per_s,
            "phases": phases.collect::<Result<Value, _>>()?,
        }))
    }
}

impl Bench {
    fn runs(&self) -> impl Iterator<Item = Run<'_>> {
        let image_tokens_per_s = self.tokens.zip(self.vision_seconds).map(|(tokens, seconds)| tokens / seconds);
        let speeds = [
            (Phase::Decode, self.decode_tokens_per_s),
            (Phase::Prefill, self.prefill_tokens_per_s),
            (Phase::Vision, image_tokens_per_s),
        ];
        let run = |(phase, tokens_per_s)| {
            let (kernels, steps) =
                (Phases::of(self.profile.as_ref(), phase), Phases::of(self.profile_steps.as_ref(), phase));
            Run { phase, kernels, tokens_per_s, steps }
        };
        speeds.into_iter().map(run).filter(|run| !run.kernels.is_empty())
    }

    fn validate(&self) -> Result<(), String> {
        if self.runs().flat_map(|run| run.kernels).all(|timed| timed.seconds.is_none()) {
            let cause = self.note.as_deref().unwrap_or("`dsc bench` gives them only with --profile");
            return Err(format!("it has no times of kernels ({})", cause.escape_debug()));
        }
        if [self.peak_operations_per_s, self.read_bytes_per_s].into_iter().flatten().any(|limit| limit <= 0.0) {
            return Err("`peak_operations_per_s` and `read_bytes_per_s` must be positive".to_owned());
        }
        for run @ Run { phase, kernels, .. } in self.runs() {
            if !run.tokens_per_s.is_some_and(|speed| speed > 0.0) {
                return Err(format!("it has times of {phase}, but no positive speed for it"));
            }
            if run.steps.is_empty() {
                return Err(format!("it has times of {phase}, but no `profile_steps` for it"));
            }
            let mut seen = BTreeSet::new();
            for &Timed { ref kernel, seconds, bytes, operations, .. } in kernels {
                let (name, seconds) = (kernel.escape_debug(), seconds.unwrap_or(0.0));
                if seconds <= 0.0 || bytes < 0.0 || operations < 0.0 {
                    return Err(format!(
                        "in {phase}, `{name}` has {seconds} seconds, {bytes} bytes, {operations} operations"
                    ));
                }
                if !seen.insert(kernel) {
                    return Err(format!("in {phase}, `{name}` is listed twice"));
                }
            }
        }
        Ok(())
    }
}

impl Run<'_> {
    fn entry(&self) -> Entry {
        if self.phase == Phase::Vision { Entry::Vision } else { Entry::Main }
    }

    /// The plan that takes `step`, if it is within the model's limits.
    fn plan(&self, executable: &Executable, step: &Step) -> Option<usize> {
        let limits = executable.limits_of(self.entry(), executable.limits);
        let fits = step.sequences.iter().all(|positions| !positions.is_empty() && positions.end <= limits.max_context);
        executable.plan_of(self.entry(), step.tokens()).filter(|_| fits && step.outputs <= limits.max_outputs)
    }

    fn applied_to(&self, executable: &Executable, planned: &Planned) -> Result<Value, String> {
        let (phase, plans) = (self.phase, self.steps.iter().map(|step| self.plan(executable, step)));
        let plans: Vec<usize> =
            plans.collect::<Option<_>>().ok_or(format!("a step of its {phase} is beyond this model's limits"))?;
        let work = work_of(executable, planned, self.entry(), self.steps);
        let hosted = planned.plans.iter().flat_map(|plan| plan.host_launches.iter().flat_map(|&at| &plan.launches[at]));
        let hosted = BTreeSet::from_iter(hosted.map(|call| &*planned.kernels[call.kernel.0].name));
        let kernel = |timed: &Timed| {
            let (names, name) = (Vec::from_iter(timed.kernel.split(" + ")), timed.kernel.escape_debug());
            let own = work
                .get(&names)
                .ok_or_else(|| format!("it times a kernel `{name}`, which this model does not have"))?;
            let figures = [
                ("calls", timed.calls as f64, own.calls as f64),
                ("bytes", timed.bytes, own.bytes),
                ("operations", timed.operations, own.operations),
            ];
            match figures.into_iter().find(|(_, found, expected)| (found - expected).abs() > TOLERANCE * expected) {
                Some((unit, found, expected)) => {
                    Err(format!("in its {phase}, `{name}` has {found:.0} {unit}, and in this model {expected:.0}"))
                }
                None => Ok(json!({
                    "name": timed.kernel,
                    "names": names,
                    "onHost": hosted.contains(names[0]),
                    "calls": own.calls,
                    "seconds": timed.seconds,
                    "bytes": own.bytes,
                    "operations": own.operations,
                    "shareOfLimit": timed.share_of_limit,
                })),
            }
        };
        let starts = || self.steps.iter().flat_map(|step| &step.sequences).map(|positions| positions.start);
        Ok(json!({
            "name": phase,
            // A prompt's last chunk may take a smaller plan than the others.
            "plan": plans.iter().max(),
            "steps": self.steps.len(),
            "depths": [starts().min(), starts().max()],
            "tokensPerSecond": self.tokens_per_s,
            "kernels": self.kernels.iter().map(kernel).collect::<Result<Value, _>>()?,
        }))
    }
}
