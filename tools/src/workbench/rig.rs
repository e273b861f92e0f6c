//! Runs copies of one block, and times their kernels.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsc_abi::Entry;
use dsc_abi::executable::Executable;
use dsc_driver::compile::{self, CompileOptions};
use dsc_driver::{Definition, Model, Target, is_simulator, load};
use dsc_ir::{Global, Program};
use dsc_passes::{Planned, Schedule, Tuning};
use dsc_runtime::{Segment, SequenceId, Session, Weights};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::Subject;
use crate::figures::{Figures, Step};
use crate::measure::Samples;
use crate::noise::random_tokens;
use crate::{Error, Result};

/// The bytes of weights that a step has to read so that none are left in a hardware cache from the step before.
const COLD_BYTES: f64 = 256e6;
const MOST_COPIES: usize = 64;
/// The most bytes of weights in all copies. A step reads only some of the experts.
const MOST_BYTES: usize = 4 << 30;

/// The least and the most steps that are timed. Between the two, timing stops after [`LEAST_TIME`].
const SAMPLES: std::ops::RangeInclusive<usize> = 5..=200;
const LEAST_TIME: Duration = Duration::from_millis(150);

/// The sizes of a step, in which each of `batch` sequences has `tokens` new tokens after `depth` cached ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    pub tokens: usize,
    pub depth: usize,
    pub batch: usize,
}

/// The work and the measured time of one kernel.
#[derive(Clone, Debug)]
pub struct Timing {
    pub kernel: String,
    /// How often the kernel runs in one call of the block, and the bytes and operations of those runs together.
    pub figures: Figures,
    /// The times of those calls together. A simulator gives none.
    pub samples: Option<Samples>,
    pub schedule: Schedule,
}

/// A block with random weights, which can be compiled under any tuning and timed.
pub struct Rig<'s> {
    pub(crate) subject: &'s Subject,
    pub(crate) model: Model,
    pub(crate) program: Program,
    definition: Definition,
    weights: Arc<Weights>,
    /// The latest session, which keeps the weights on a GPU until the next one shares them.
    latest: RefCell<Option<Session>>,
}

/// The block, compiled under one tuning.
pub(crate) struct Build {
    pub(crate) planned: Planned,
    pub(crate) executable: Arc<Executable>,
}

impl Shape {
    pub(crate) fn step(self) -> Step {
        Step::of(self.batch, self.depth..self.depth + self.tokens, 1)
    }

    /// The plan of `executable` that takes this step.
    pub(crate) fn plan(self, executable: &Executable) -> Result<usize> {
        let (Self { tokens, depth, batch }, limits) = (self, executable.limits);
        if depth.saturating_add(tokens) > limits.max_context {
            return Err(Error::TooDeep { depth, tokens, context: limits.max_context });
        }
        let rows = tokens.saturating_mul(batch);
        executable.plan_of(Entry::Main, rows).ok_or(Error::TooWide { rows, limit: limits.max_rows })
    }
}

/// Repeats `block` often enough that a step finds none of its weights in a hardware cache. One copy will do on a
/// simulator.
pub(crate) fn cold(block: &Program, options: CompileOptions) -> Result<Program> {
    let planned = compile::plan(block, options)?;
    let read: f64 = planned.plans[0].launches.iter().flatten().map(|call| call.work.weight_bytes).sum();
    let held = block.globals.iter().filter(|it| !it.weights().0.is_empty()).map(|Global { ty, .. }| ty.bytes());
    let most = (MOST_BYTES / held.fold(1, usize::saturating_add)).clamp(1, MOST_COPIES);
    let is_simulated =
        options.target != Target::Cpu && dsc_runtime::cuda::device_name().is_ok_and(|name| is_simulator(&name));
    Ok(block.repeated(if is_simulated || read == 0.0 { 1 } else { ((COLD_BYTES / read).ceil() as usize).min(most) }))
}

impl<'s> Rig<'s> {
    /// Makes up weights for `subject`, which is a part of `model`.
    pub fn new(model: &Model, subject: &'s Subject) -> Result<Self> {
        let whole = &subject.whole.0;
        let program = cold(&subject.block, whole.compile_options())?;
        let model = model.of_block(whole, program.clone());
        load::ensure_device(&model)?;
        let definition = whole.with_block(program.clone());
        let weights = Arc::new(load::random_weights(&model, &definition.clone().outline()?)?);
        Ok(Self { subject, model, program, definition, weights, latest: RefCell::new(None) })
    }

    /// Times the kernels of interest in a step of each of these `shapes`.
    pub fn time_each(&self, shapes: &[Shape]) -> Result<Vec<Vec<Timing>>> {
        let build = self.build(self.options().passes.tuning)?;
        shapes.iter().try_for_each(|shape| shape.plan(&build.executable).map(drop))?;
        shapes.iter().map(|&shape| self.time(&build, shape)).collect()
    }

    /// The device, once something has been timed on it.
    pub fn device_name(&self) -> Option<String> {
        self.latest.borrow().as_ref().map(Session::device_name)
    }

    pub(crate) fn options(&self) -> CompileOptions<'_> {
        self.definition.compile_options()
    }

    pub(crate) fn plan(&self, tuning: &Tuning) -> Result<Planned> {
        self.subject.plan(&self.program, self.options().tuned(tuning))
    }

    pub(crate) fn build(&self, tuning: &Tuning) -> Result<Build> {
        let planned = self.plan(tuning)?;
        Ok(Build { executable: Arc::new(compile::generate(&self.program, &planned, self.options())?), planned })
    }

    pub(crate) fn session(&self, build: &Build) -> Result<Session> {
        let options = self.model.options();
        let usual = dsc_runtime::SessionOptions::new(&build.executable);
        let options = dsc_runtime::SessionOptions {
            threads: options.thread_count(),
            isa: options.isa.unwrap_or(usual.isa),
            ..usual
        };
        Ok(Session::new(Arc::clone(&build.executable), Arc::clone(&self.weights), options)?)
    }

    pub(crate) fn time(&self, build: &Build, shape: Shape) -> Result<Vec<Timing>> {
        let (planned, plan) = (&build.planned, shape.plan(&build.executable)?);
        let copies = self.program.calls.len() / self.subject.block.calls.len();
        let mut kernels: Vec<(Timing, Vec<usize>)> = Vec::new();
        for (place, call) in self.subject.calls(planned, plan) {
            let kernel = &planned.kernels[call.kernel.0];
            let nth = kernels.iter().position(|(known, _)| known.kernel == kernel.name).unwrap_or_else(|| {
                let (name, figures, schedule) = (kernel.name.clone(), Figures::default(), kernel.schedule);
                kernels.push((Timing { kernel: name, figures, samples: None, schedule }, Vec::new()));
                kernels.len() - 1
            });
            let (timing, places) = &mut kernels[nth];
            timing.figures = timing.figures + Figures::of_call(planned, call, &shape.step(), 1);
            places.push(place);
        }
        let laps = if kernels.is_empty() { Vec::new() } else { self.laps(build, shape, plan)? };
        let timing = |(timing, places): (Timing, Vec<usize>)| {
            let seconds = laps.iter().map(|lap| places.iter().map(|&place| lap[place]).sum::<f64>() / copies as f64);
            Timing { figures: timing.figures.over(copies), samples: Samples::of(seconds.collect()), ..timing }
        };
        Ok(kernels.into_iter().map(timing).collect())
    }

    /// The seconds of each call of `plan`, in each of several steps that follow one for warming up.
    fn laps(&self, build: &Build, Shape { tokens, depth, batch }: Shape, plan: usize) -> Result<Vec<Vec<f64>>> {
        let session = self.session(build)?;
        let mut latest = self.latest.borrow_mut();
        let (session, mut random) = (latest.insert(session), ChaCha8Rng::seed_from_u64(0));
        // Only a KV cache makes the work depend on the depth.
        let depth = if build.executable.caches.is_empty() { 0 } else { depth };
        let sequences = (0..batch).map(|_| filled(session, depth, &mut random)).collect::<Result<Vec<_>>>()?;
        let (mut laps, mut start) = (Vec::new(), None::<Instant>);
        session.lap()?;
        while laps.len() < *SAMPLES.start()
            || laps.len() < *SAMPLES.end() && start.is_some_and(|it| it.elapsed() < LEAST_TIME)
        {
            let ids = random_tokens(session, batch * tokens, &mut random);
            let segment = |(&sequence, tokens)| Segment { sequence, tokens, outputs: 1 };
            session.step(&Vec::from_iter(sequences.iter().zip(ids.chunks(tokens)).map(segment)))?;
            if is_simulator(&session.device_name()) {
                break;
            }
            let lap = session.lap()?.swap_remove(plan);
            laps.extend(start.map(|_| lap));
            start.get_or_insert_with(Instant::now);
            sequences.iter().try_for_each(|&sequence| session.truncate(sequence, depth))?;
        }
        Ok(laps)
    }
}

/// Opens a sequence, and fills it with `depth` random tokens.
fn filled(session: &mut Session, depth: usize, random: &mut impl Rng) -> Result<SequenceId> {
    let sequence = session.open()?;
    for tokens in random_tokens(session, depth, random).chunks(session.options().limits.max_rows) {
        session.step(&[Segment { sequence, tokens, outputs: 0 }])?;
    }
    Ok(sequence)
}
