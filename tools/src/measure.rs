//! Times an engine on random prompts, as a whole or kernel by kernel.

use std::collections::BTreeMap;
use std::iter::zip;
use std::ops::Range;
use std::time::Instant;

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::executable::{Code, Executable};
use dsc_driver::{Result, compile};
use dsc_engine::{Drafting, Engine, Event, InputProcessor, Request};
use dsc_ir::{Class, Input, Op, TokenDim};
use dsc_passes::{Invocation, Kernel, Planned};
use dsc_runtime::{ExpertStatistics, Pixels, Session};
use dsc_text::{GenerationConfig, SamplingOptions};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

/// The phases of inference, whose speeds are bound by different limits of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Each sequence reads a prompt.
    Prefill,
    /// Each step has one token for every sequence.
    Decode,
    /// Each step runs the layers of a drafter for every sequence. Only tuning times that alone.
    Draft,
    /// The vision tower encodes an image.
    Vision,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Draft => "draft",
            Self::Vision => "vision",
        })
    }
}

/// Gives an engine a batch of requests as a server would, whose prompts start with what its prefix cache holds.
pub struct Runner {
    engine: Engine,
    input: InputProcessor,
    /// The start of each sequence's prompts.
    histories: Vec<Vec<u32>>,
    rng: ChaCha8Rng,
    /// The steps of the latest decode that were rounds of drafting, each with its means over the sequences.
    rounds: Vec<RoundCosts>,
}

/// What a round of drafting takes and gives.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RoundCosts {
    pub draft_seconds: f64,
    /// The time of the model's own step.
    pub verify_seconds: f64,
    /// The guesses of a sequence that are verified.
    pub proposed: f64,
    pub accepted: f64,
}

/// The steps of one run that count, and how long they took.
struct Run {
    /// The positions that each step computed for each sequence.
    steps: Vec<Vec<Range<usize>>>,
    /// For each step, whether it had outputs. The early chunks of a prompt have none.
    has_outputs: Vec<bool>,
    /// How many positions had guesses that did not stand.
    refused: usize,
    seconds: f64,
}

/// What one kernel did in a run. A GPU runs the kernels of a launch at once, so there it is what they did together.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelProfile {
    /// The kernel's name, or those of `kernels` with ` + ` between them.
    pub kernel: String,
    /// The kernels that were timed together.
    pub kernels: Vec<String>,
    /// How often they ran.
    pub calls: usize,
    pub seconds: f64,
    /// The bytes read of weights and of KV caches that are read whole, each once in a step. Experts count as chosen
    /// evenly.
    pub bytes: f64,
    /// The operations on those weights and caches: twice the multiply-adds.
    pub operations: f64,
    /// The part of the operations that is done in integers.
    #[serde(skip)]
    pub integer_operations: f64,
}

impl Runner {
    /// The context that each sequence needs, for runs of these lengths from `depth`.
    pub fn context(depth: usize, prompt_tokens: usize, decoded_tokens: usize) -> usize {
        // Unless the cache has the whole history, a step with more tokens gives the first token of a reply.
        depth
            + prompt_tokens.max(if depth.is_multiple_of(PAGE_POSITIONS) { decoded_tokens } else { decoded_tokens + 2 })
    }

    /// Fills the prefix cache of `session` with `batch` histories of `depth` tokens.
    pub fn new(session: Session, drafting: Drafting, batch: usize, depth: usize) -> Result<Self> {
        let input = InputProcessor::new(&session, None, GenerationConfig::default(), Vec::new());
        let (engine, rng) = (Engine::with_drafting(session, drafting), ChaCha8Rng::seed_from_u64(0));
        let mut runner = Self { engine, input, histories: Vec::new(), rng, rounds: Vec::new() };
        runner.histories = (0..batch).map(|_| runner.random_tokens(depth)).collect();
        if depth >= PAGE_POSITIONS {
            runner.run(Phase::Prefill, 1, |_| Ok(()))?;
        }
        Ok(runner)
    }

    /// Runs `phase` for so many `tokens` of each sequence, and gives the tokens per second of all together.
    pub fn time(&mut self, phase: Phase, tokens: usize) -> Result<f64> {
        let Run { steps, refused, seconds, .. } = self.run(phase, tokens, |_| Ok(()))?;
        Ok((steps.iter().flatten().map(Range::len).sum::<usize>() - refused) as f64 / seconds)
    }

    /// How well the pools of experts have served in all runs so far.
    pub fn expert_statistics(&self) -> ExpertStatistics {
        self.engine.session().expert_statistics()
    }

    /// The median times and mean counts of the rounds in the latest decode, if that drafted.
    pub fn round_costs(&self) -> Option<RoundCosts> {
        let all = |part: fn(&RoundCosts) -> f64| self.rounds.iter().map(part);
        let mean = |part| all(part).sum::<f64>() / self.rounds.len() as f64;
        Some(RoundCosts {
            draft_seconds: median(all(|round| round.draft_seconds).collect())?,
            verify_seconds: median(all(|round| round.verify_seconds).collect())?,
            proposed: mean(|round| round.proposed),
            accepted: mean(|round| round.accepted),
        })
    }

    /// Runs `phase` with each call timed, which slows a step a little from then on. Gives the figures of each kernel,
    /// or on a GPU of each kind of launch, the slowest first.
    pub fn profile(&mut self, phase: Phase, tokens: usize) -> Result<Vec<KernelProfile>> {
        let executable = &self.engine.session().executable().clone();
        let planned = compile::debug_info(executable)?.planned;
        let Run { steps, has_outputs, .. } = self.run(phase, tokens, |session| Ok(session.lap().map(drop)?))?;
        let mut profiles = times_of_kernels(self.engine.session_mut(), &planned)?;
        for (step, has_outputs) in zip(&steps, has_outputs) {
            // The figures are those of one rank.
            let step = &step[..step.len().div_ceil(executable.layout.dp)];
            let rows = step.iter().map(Range::len).sum::<usize>().min(executable.limits.max_rows);
            let plan = executable.plan_for(rows);
            let filled = rows as f64 / planned.plans[plan].rows as f64;
            for (kernels, invocations) in timed_together(executable, &planned, plan) {
                let profile = profiles.entry(kernels).or_default();
                profile.calls += 1;
                let is_run =
                    |it: &&Invocation| has_outputs || planned.kernels[it.kernel.0].rows.dim != TokenDim::Outputs;
                for invocation in invocations.iter().filter(is_run) {
                    profile.count(&planned.kernels[invocation.kernel.0], invocation, step, filled);
                }
            }
        }
        Ok(slowest_first(executable, profiles))
    }

    /// `begin` is called whenever the steps that count may be about to begin.
    fn run(&mut self, phase: Phase, tokens: usize, begin: impl Fn(&mut Session) -> Result<()>) -> Result<Run> {
        let is_cached = self.histories.iter().all(|history| history.len().is_multiple_of(PAGE_POSITIONS));
        let (added, max_tokens) =
            if phase == Phase::Prefill { (tokens, 1) } else { (1, tokens + usize::from(!is_cached)) };
        for nth in 0..self.histories.len() {
            let added = self.random_tokens(added);
            // A greedy reply would soon repeat itself, and so find its experts in the CPU's caches.
            let sampling = SamplingOptions { temperature: Some(1.0), ..SamplingOptions::default() };
            let request =
                Request { max_tokens: Some(max_tokens), sampling, seed: Some(self.rng.random()), ..Request::default() };
            self.engine.submit(self.input.process(&[&self.histories[nth][..], &added].concat(), &request)?);
        }
        let mut run = Run { steps: Vec::new(), has_outputs: Vec::new(), refused: 0, seconds: 0.0 };
        self.rounds.clear();
        while !self.engine.is_idle() {
            if run.steps.is_empty() {
                begin(self.engine.session_mut())?;
            }
            let start = Instant::now();
            self.engine.step(None);
            let (mut rounds, mut has_outputs) = (Vec::new(), false);
            for (_, event) in self.engine.take_events() {
                if let Event::Updated(update) = event? {
                    rounds.extend(update.round);
                    has_outputs = true;
                }
            }
            let seconds = start.elapsed().as_secs_f64();
            let [proposed, accepted] =
                rounds.iter().fold([0; 2], |[all, right], it| [all + it.proposed, right + it.accepted]);
            let step = self.engine.last_step();
            if phase == Phase::Prefill || step.iter().map(Range::len).sum::<usize>() == step.len() + proposed {
                let (draft_seconds, sequences) = (self.engine.last_draft_time().as_secs_f64(), rounds.len() as f64);
                self.rounds.extend((!rounds.is_empty()).then(|| RoundCosts {
                    draft_seconds,
                    verify_seconds: seconds - draft_seconds,
                    proposed: proposed as f64 / sequences,
                    accepted: accepted as f64 / sequences,
                }));
                (run.seconds, run.refused) = (run.seconds + seconds, run.refused + proposed - accepted);
                run.steps.push(step.to_vec());
                run.has_outputs.push(has_outputs);
            }
        }
        Ok(run)
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.rng.random_range(0..self.input.vocabulary() as u32)).collect()
    }
}

/// Runs the vision tower of `session` on `pixels` with each call timed, and gives its kernels as [`Runner::profile`] does.
pub fn profile_tower(session: &mut Session, pixels: Pixels<'_>) -> Result<Vec<KernelProfile>> {
    let executable = &session.executable().clone();
    let planned = compile::debug_info(executable)?.planned;
    session.lap()?;
    session.encode(pixels)?;
    let (mut profiles, plan) = (times_of_kernels(session, &planned)?, planned.plans.len() - 1);
    let patches = pixels.rgb.len() / executable.vision.map_or(1, |tower| tower.layout(Input::Pixels).2);
    let filled = patches as f64 / planned.plans[plan].rows as f64;
    for (kernels, invocations) in timed_together(executable, &planned, plan) {
        let profile = profiles.entry(kernels).or_default();
        profile.calls += 1;
        for Invocation { work, .. } in invocations {
            profile.bytes += work.weight_bytes;
            profile.operations += 2.0 * filled * (work.multiply_adds + filled * work.cache_multiply_adds);
        }
    }
    Ok(slowest_first(executable, profiles))
}

/// The seconds since the last lap of `session`, for each set of kernels that is timed together.
fn times_of_kernels(session: &mut Session, planned: &Planned) -> Result<BTreeMap<Vec<usize>, KernelProfile>> {
    let executable = &session.executable().clone();
    let mut profiles = BTreeMap::<Vec<usize>, KernelProfile>::new();
    for (plan, seconds) in session.lap()?.iter().enumerate() {
        let mut seconds = seconds.iter();
        // The shares that the calls of a launch were given add up to its measured time.
        for (kernels, _) in timed_together(executable, planned, plan) {
            let sum: f64 = seconds.by_ref().take(kernels.len()).sum();
            profiles.entry(kernels).or_default().seconds += sum;
        }
    }
    Ok(profiles)
}

fn slowest_first(executable: &Executable, profiles: BTreeMap<Vec<usize>, KernelProfile>) -> Vec<KernelProfile> {
    let named = |(kernels, profile): (Vec<usize>, KernelProfile)| {
        let kernels: Vec<String> = kernels.into_iter().map(|kernel| executable.kernels[kernel].clone()).collect();
        KernelProfile { kernel: kernels.join(" + "), kernels, ..profile }
    };
    let mut profiles: Vec<_> = profiles.into_iter().map(named).filter(|profile| profile.seconds > 0.0).collect();
    profiles.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    profiles
}

/// The bytes of weights read for each token of a decode step. A plan counts the experts of its largest step, which a
/// smaller batch may not reach.
pub fn bytes_per_token(executable: &Executable, batch: usize) -> f64 {
    let [shared, alone] = [batch, 1].map(|rows| executable.plans[executable.plan_for(rows)].weight_traffic as f64);
    alone.min(shared / batch as f64)
}

/// The calls of a plan in the order that they are timed in, each with the number of its compiled kernel.
pub(crate) fn calls<'a>(
    executable: &'a Executable,
    planned: &'a Planned,
    plan: usize,
) -> impl Iterator<Item = (usize, &'a Invocation)> {
    let compiled = executable.plans[plan].launches.iter().flatten().map(|call| call.kernel);
    compiled.zip(planned.plans[plan].launches.iter().flatten())
}

/// The calls of a plan in order, in the groups that can be timed, each with the sorted numbers of its compiled kernels. A
/// CPU times each call, and a GPU each launch.
fn timed_together<'a>(
    executable: &'a Executable,
    planned: &'a Planned,
    plan: usize,
) -> impl Iterator<Item = (Vec<usize>, &'a [Invocation])> {
    let (compiled, is_cuda) = (&executable.plans[plan], matches!(executable.code, Code::Cuda(_)));
    zip(&compiled.launches, &planned.plans[plan].launches).enumerate().flat_map(
        move |(launch, (calls, invocations))| {
            let size = if is_cuda && !compiled.is_on_host(launch) { calls.len().max(1) } else { 1 };
            zip(calls.chunks(size), invocations.chunks(size)).map(|(calls, invocations)| {
                let mut kernels: Vec<usize> = calls.iter().map(|call| call.kernel).collect();
                kernels.sort_unstable();
                (kernels, invocations)
            })
        },
    )
}

/// The median of `values`, if there are any.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

impl KernelProfile {
    /// Adds the work of one call, in a step that has this `filled` share of its plan's rows.
    fn count(&mut self, kernel: &Kernel, invocation: &Invocation, step: &[Range<usize>], filled: f64) {
        let operations = 2.0 * invocation.work.multiply_adds * filled;
        self.bytes += invocation.work.weight_bytes;
        self.operations += operations;
        for (_, inst) in kernel.body.insts() {
            let operands = kernel.body.types(&inst.operands);
            match inst.op {
                Op::Quantize(dsc_ir::Rounding::Int8) => self.integer_operations = self.operations,
                Op::Attend(options) if matches!(operands[1].class, Class::Cache(_)) => {
                    let caches = if inst.operands[1] == inst.operands[2] { &operands[1..2] } else { &operands[1..3] };
                    let positions: usize = step.iter().map(|positions| positions.end).sum();
                    self.bytes += (positions * caches.iter().map(|cache| cache.bytes()).sum::<usize>()) as f64;
                    let pairs = |positions: &Range<usize>| {
                        let tokens = positions.len();
                        let queries = match kernel.rows.dim {
                            TokenDim::Outputs => 1,
                            TokenDim::Reach(reach) => tokens.min(reach + 1),
                            TokenDim::Long(least) if tokens < least => 0,
                            TokenDim::Short(limit) if tokens >= limit => 0,
                            TokenDim::Tokens | TokenDim::Long(_) | TokenDim::Short(_) | TokenDim::Pooled(_) => tokens,
                        };
                        queries * (2 * positions.end + 1 - queries) / 2
                    };
                    let pairs: usize = step.iter().map(pairs).sum();
                    let (heads, key_width) = (operands[0].shape[0], operands[0].shape[1]);
                    self.operations += (2 * pairs * heads * (key_width + options.value_width)) as f64;
                }
                _ => {}
            }
        }
    }
}
