//! Measured times: the output of `dsc bench --profile --json`.
//!
//! That output does not name its model. It does give the work of a token, and the kernels that ran, which tell models,
//! depths and numerics apart.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use dsc_abi::Entry;
use dsc_abi::executable::Executable;
use dsc_driver::Target;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::measure::{Phase, bytes_per_token};

/// The relative tolerance for comparing the work of a token. That is the quotient of two rates, so it is exact but for
/// their rounding.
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

#[derive(Debug, Deserialize)]
#[serde(expecting = "the object that `dsc bench` prints")]
struct Bench {
    device: String,
    threads: usize,
    /// The instruction set, which only a CPU has.
    isa: Option<String>,
    prefill_tokens_per_s: Option<f64>,
    prefill_operations_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
    decode_bytes_per_s: Option<f64>,
    /// The size of the image that `--image` timed.
    patches: Option<usize>,
    tokens: Option<f64>,
    vision_seconds: Option<f64>,
    vision_operations_per_s: Option<f64>,
    peak_operations_per_s: Option<f64>,
    read_bytes_per_s: Option<f64>,
    profile: Option<Phases>,
    note: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Phases {
    #[serde(default)]
    prefill: Vec<Timed>,
    #[serde(default)]
    decode: Vec<Timed>,
    #[serde(default)]
    vision: Vec<Timed>,
}

#[derive(Debug, Deserialize)]
struct Timed {
    kernel: String,
    /// The kernels of a GPU's launch, which `kernel` names together.
    #[serde(default)]
    kernels: Vec<String>,
    /// A simulator gives none.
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
    /// The work per second: bytes for decode, and operations otherwise.
    work_per_s: Option<f64>,
    bench: &'a Bench,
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

    /// The profile's figures for the page. Fails unless it is a profile of `executable`.
    pub(super) fn applied_to(&self, executable: &Executable, target: Target) -> Result<Value, ProfileError> {
        let (bench, other) =
            (&self.bench, |difference| ProfileError::OtherModel { path: self.path.clone(), difference });
        if bench.isa.is_some() != (target == Target::Cpu) {
            let device = if bench.isa.is_some() { "CPU" } else { "GPU" };
            return Err(other(format!("it was measured on a {device}, but the target is {target}")));
        }
        let phases = bench.runs().map(|run| run.applied_to(executable).map_err(other));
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
        let runs = self.profile.iter().flat_map(move |Phases { prefill, decode, vision }| {
            [
                (Phase::Decode, decode, self.decode_tokens_per_s, self.decode_bytes_per_s),
                (Phase::Prefill, prefill, self.prefill_tokens_per_s, self.prefill_operations_per_s),
                (Phase::Vision, vision, image_tokens_per_s, self.vision_operations_per_s),
            ]
        });
        runs.map(|(phase, kernels, tokens_per_s, work_per_s)| Run {
            phase,
            kernels,
            tokens_per_s,
            work_per_s,
            bench: self,
        })
        .filter(|run| !run.kernels.is_empty())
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
            if run.work_per_token().is_none() {
                return Err(format!("it has times of {phase}, but no positive speed for it"));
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

impl Timed {
    /// The kernels that took this time together, of which there is at least one.
    fn names(&self) -> &[String] {
        if self.kernels.len() > 1 { &self.kernels } else { std::slice::from_ref(&self.kernel) }
    }
}

impl Run<'_> {
    fn work_per_token(&self) -> Option<f64> {
        Some(self.work_per_s? / self.tokens_per_s.filter(|&speed| speed > 0.0)?)
    }

    fn applied_to(&self, executable: &Executable) -> Result<Value, String> {
        let number = |kernel: &String| {
            let found = executable.kernels.iter().position(|name| name == kernel);
            found
                .ok_or_else(|| format!("it times a kernel `{}`, which this model does not have", kernel.escape_debug()))
        };
        let numbers = self.kernels.iter().map(|timed| timed.names().iter().map(number).collect());
        let numbers: Vec<Vec<usize>> = numbers.collect::<Result<_, _>>()?;
        let kernel = |(compiled, timed): (&Vec<usize>, &Timed)| {
            json!({
                "compiled": compiled[0],
                "beside": compiled[1..],
                "seconds": timed.seconds,
                "bytes": timed.bytes,
                "operations": timed.operations,
                "shareOfLimit": timed.share_of_limit,
            })
        };
        Ok(json!({
            "name": self.phase,
            "plan": self.plan(executable, &numbers.concat())?,
            "tokensPerSecond": self.tokens_per_s,
            "kernels": numbers.iter().zip(self.kernels).map(kernel).collect::<Value>(),
        }))
    }

    /// The plan that did most of the run, in which the kernels with these numbers were `timed`.
    fn plan(&self, executable: &Executable, timed: &[usize]) -> Result<usize, String> {
        let (plans, found) = (&executable.plans, self.work_per_token().expect("it was validated"));
        let is_found = |expected: f64| (found - expected).abs() <= TOLERANCE * expected;
        let runs = |plan: usize, kernel| plans[plan].launches.iter().flatten().any(|call| call.kernel == kernel);
        let (fitting, unit): (Vec<usize>, _) = match self.phase {
            Phase::Prefill => {
                let fits = |&plan: &usize| is_found(plans[plan].operations as f64 / plans[plan].max_rows as f64);
                ((0..=executable.plan_for(executable.limits.max_rows)).filter(fits).collect(), "operations")
            }
            Phase::Decode | Phase::Draft => {
                let fits = |batch| is_found(bytes_per_token(executable, batch)).then(|| executable.plan_for(batch));
                ((1..=executable.limits.max_batch).filter_map(fits).collect(), "bytes")
            }
            Phase::Vision => {
                let (patches, tokens) = self.bench.patches.zip(self.bench.tokens).unwrap_or_default();
                let fits = |&plan: &usize| is_found(plans[plan].operations_on(patches) / tokens);
                (executable.plan_of(Entry::Vision, patches).filter(fits).into_iter().collect(), "operations")
            }
        };
        // A prompt's last chunk may take a smaller plan, so the one that fits need not have every kernel.
        let missing = |&plan: &usize| timed.iter().filter(|&&kernel| !runs(plan, kernel)).count();
        let phase = self.phase;
        fitting
            .into_iter()
            .min_by_key(missing)
            .ok_or_else(|| format!("a token of its {phase} takes {found:.0} {unit}, which no plan of this model does"))
    }
}
