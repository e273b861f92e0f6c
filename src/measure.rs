//! Runs a model on random tokens, to time it as a whole or kernel by kernel.

use std::time::Instant;

use dsc_abi::executable::Executable;
use dsc_ir::{Class, Op, TokenDim};
use dsc_passes::{Invocation, Kernel, Planned};
use dsc_runtime::{Sampling, Segment, SequenceId, Session};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::{Result, compile};

/// The two phases of inference, whose speeds are bound by different limits of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Each sequence in turn reads a prompt.
    Prefill,
    /// Each step has one token for every sequence.
    Decode,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(if *self == Self::Prefill { "prefill" } else { "decode" })
    }
}

/// Feeds random tokens to a batch of sequences, and cuts them back to their depth after each run.
pub struct Runner {
    session: Session,
    sequences: Vec<SequenceId>,
    chunk: usize,
    depth: usize,
    rng: ChaCha8Rng,
}

/// How long one run took.
pub struct Timing {
    pub tokens_per_s: f64,
    /// The seconds of each call of each plan, if those were asked for.
    pub(crate) calls: Vec<Vec<f64>>,
}

/// What one kernel did in a run.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelProfile {
    pub kernel: String,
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
    /// Opens `batch` sequences, and fills them with `depth` tokens, `chunk` at a time.
    pub fn new(mut session: Session, chunk: usize, batch: usize, depth: usize) -> Result<Self> {
        let sequences = (0..batch).map(|_| session.open()).collect::<Result<_, _>>()?;
        let mut runner = Self { session, sequences, chunk, depth, rng: ChaCha8Rng::seed_from_u64(0) };
        runner.rewind()?;
        Ok(runner)
    }

    /// Runs `phase` for so many `tokens` of each sequence.
    pub fn time(&mut self, phase: Phase, tokens: usize) -> Result<Timing> {
        self.time_with(phase, tokens, |_| Ok(Vec::new()))
    }

    /// Like [`Self::time`], but also times each call, which slows a step a little from then on.
    pub(crate) fn time_calls(&mut self, phase: Phase, tokens: usize) -> Result<Timing> {
        self.time_with(phase, tokens, Session::lap)
    }

    /// Runs `phase` with each call timed, and gives the figures of each kernel, the slowest first.
    pub fn profile(&mut self, phase: Phase, tokens: usize) -> Result<Vec<KernelProfile>> {
        let executable = &self.session.executable().clone();
        let planned = compile::debug_info(executable)?.planned;
        let named = |kernel: &String| KernelProfile { kernel: kernel.clone(), ..KernelProfile::default() };
        let mut profiles: Vec<KernelProfile> = executable.kernels.iter().map(named).collect();
        for (plan, seconds) in self.time_calls(phase, tokens)?.calls.iter().enumerate() {
            calls(executable, &planned, plan)
                .zip(seconds)
                .for_each(|((index, _), seconds)| profiles[index].seconds += seconds);
        }

        let batch = self.sequences.len();
        let (each, together, turns) = if phase == Phase::Decode { (1, batch, 1) } else { (self.chunk, 1, batch) };
        for done in (0..tokens).step_by(each) {
            let count = each.min(tokens - done);
            let plan = executable.plan_for(count * together);
            let step = StepSize { sequences: together, tokens: count, depth: self.depth + done };
            for (index, invocation) in calls(executable, &planned, plan) {
                let kernel = &planned.kernels[invocation.kernel.0];
                let filled = (count * together) as f64 / planned.plans[plan].rows as f64;
                (0..turns).for_each(|_| profiles[index].count(kernel, invocation, step, filled));
            }
        }
        profiles.retain(|profile| profile.seconds > 0.0);
        profiles.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(profiles)
    }

    /// The logits of one step of `phase`, on tokens that are the same for every runner.
    pub(crate) fn logits(&mut self, phase: Phase) -> Result<Vec<f32>> {
        self.rng = ChaCha8Rng::seed_from_u64(1);
        let (each, together) = if phase == Phase::Decode { (1, self.sequences.len()) } else { (self.chunk, 1) };
        let tokens = self.random_tokens(each * together);
        let logits = self.session.step(&segments(&self.sequences, &tokens, each))?.to_vec();
        self.rewind()?;
        Ok(logits)
    }

    fn time_with(
        &mut self,
        phase: Phase,
        tokens: usize,
        lap: fn(&mut Session) -> dsc_runtime::Result<Vec<Vec<f64>>>,
    ) -> Result<Timing> {
        lap(&mut self.session)?;
        let start = Instant::now();
        match phase {
            Phase::Prefill => self.prefill(tokens)?,
            Phase::Decode => self.decode(tokens)?,
        }
        let tokens_per_s = (tokens * self.sequences.len()) as f64 / start.elapsed().as_secs_f64();
        let calls = lap(&mut self.session)?;
        self.rewind()?;
        Ok(Timing { tokens_per_s, calls })
    }

    fn rewind(&mut self) -> Result<()> {
        let Self { session, sequences, depth, .. } = self;
        if sequences
            .iter()
            .all(|&sequence| session.length(sequence) >= *depth && session.truncate(sequence, *depth).is_ok())
        {
            return Ok(());
        }
        // The sequences are new, or their sliding windows have moved on. Every runner gives them the same history.
        sequences.iter().try_for_each(|&sequence| session.truncate(sequence, 0))?;
        let later = std::mem::replace(&mut self.rng, ChaCha8Rng::seed_from_u64(2));
        self.prefill(self.depth)?;
        self.rng = later;
        Ok(())
    }

    fn prefill(&mut self, count: usize) -> Result<()> {
        for index in 0..self.sequences.len() {
            let (sequence, prompt) = (self.sequences[index], self.random_tokens(count));
            self.session.hint_first_output(sequence, (self.session.length(sequence) + count).saturating_sub(1));
            let mut chunks = prompt.chunks(self.chunk).peekable();
            while let Some(tokens) = chunks.next() {
                let outputs = usize::from(chunks.peek().is_none());
                self.step(&[Segment { sequence, tokens, outputs }])?;
            }
        }
        Ok(())
    }

    fn decode(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let tokens = self.random_tokens(self.sequences.len());
            self.step(&segments(&self.sequences, &tokens, 1))?;
        }
        Ok(())
    }

    /// Takes a step as a reply does: logits stay on a device that can sample from them.
    fn step(&mut self, segments: &[Segment]) -> Result<()> {
        match self.session.samples_tokens() && segments.iter().any(|segment| segment.outputs > 0) {
            true => Ok(self.session.step_sampling(segments, &Sampling::GREEDY).map(drop)?),
            false => Ok(self.session.step(segments).map(drop)?),
        }
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.session.executable().vocabulary as u32;
        (0..count).map(|_| self.rng.random_range(0..vocabulary)).collect()
    }
}

fn segments<'a>(sequences: &[SequenceId], tokens: &'a [u32], each: usize) -> Vec<Segment<'a>> {
    sequences
        .iter()
        .zip(tokens.chunks(each))
        .map(|(&sequence, tokens)| Segment { sequence, tokens, outputs: 1 })
        .collect()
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

/// The median of `values`, if there are any.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

#[derive(Clone, Copy)]
struct StepSize {
    sequences: usize,
    /// The number of tokens of each sequence.
    tokens: usize,
    depth: usize,
}

impl KernelProfile {
    /// Adds the work of one call, in a step that has this `filled` share of its plan's rows.
    fn count(&mut self, kernel: &Kernel, invocation: &Invocation, step: StepSize, filled: f64) {
        let operations = 2.0 * invocation.work.multiply_adds * filled;
        self.bytes += invocation.work.weight_bytes;
        self.operations += operations;
        for (_, inst) in kernel.body.insts() {
            let operands = kernel.body.types(&inst.operands);
            match inst.op {
                Op::Quantize(dsc_ir::Rounding::Int8) => self.integer_operations = self.operations,
                Op::Attend(options) if matches!(operands[1].class, Class::Cache(_)) => {
                    let caches = if inst.operands[1] == inst.operands[2] { &operands[1..2] } else { &operands[1..3] };
                    let positions = step.sequences * (step.depth + step.tokens);
                    self.bytes += (positions * caches.iter().map(|cache| cache.bytes()).sum::<usize>()) as f64;
                    let end = step.depth + step.tokens;
                    let queries = match kernel.rows.dim {
                        TokenDim::Outputs => 1,
                        TokenDim::Reach(reach) => step.tokens.min(reach + 1),
                        TokenDim::Long(least) if step.tokens < least => 0,
                        TokenDim::Short(limit) if step.tokens >= limit => 0,
                        TokenDim::Tokens | TokenDim::Long(_) | TokenDim::Short(_) | TokenDim::Pooled(_) => step.tokens,
                    };
                    let pairs = step.sequences * queries * (2 * end + 1 - queries) / 2;
                    let (heads, key_width) = (operands[0].shape[0], operands[0].shape[1]);
                    self.operations += (2 * pairs * heads * (key_width + options.value_width)) as f64;
                }
                _ => {}
            }
        }
    }
}
