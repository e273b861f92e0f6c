//! Times an engine on random prompts, as a whole or kernel by kernel.

use std::iter::zip;
use std::ops::Range;
use std::time::Instant;

use dsc_abi::executable::Executable;
use dsc_abi::{Entry, PAGE_POSITIONS};
use dsc_driver::Result;
use dsc_engine::{Drafting, Engine, Event, InputProcessor, Request};
use dsc_runtime::{ExpertStatistics, Session};
use dsc_text::{GenerationConfig, SamplingOptions};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::figures::Step;
use crate::profile::Profile;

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

/// A benchmark driver. It gives an engine batches of requests as a server would, and their prompts start with what the
/// prefix cache holds.
pub struct Runner {
    engine: Engine,
    input: InputProcessor,
    /// The start of each sequence's prompts.
    histories: Vec<Vec<u32>>,
    rng: ChaCha8Rng,
    /// The steps of the latest decode that were rounds of drafting, each with its means over the sequences.
    rounds: Vec<RoundCosts>,
}

/// The times and the counts of guesses of one round of drafting.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RoundCosts {
    pub draft_seconds: f64,
    /// The time of the model's own step.
    pub verify_seconds: f64,
    /// The number of guesses of a sequence that are verified.
    pub proposed: f64,
    pub accepted: f64,
}

/// The timed steps of one run, and how long they took.
struct Run {
    /// The positions that each step computed for each sequence.
    steps: Vec<Vec<Range<usize>>>,
    /// Whether each step had outputs. The early chunks of a prompt have none.
    has_outputs: Vec<bool>,
    /// The number of positions whose guesses were rejected.
    refused: usize,
    seconds: f64,
}

/// The median of some times, and how far they scatter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Samples {
    pub median: f64,
    /// The range of the middle half, as a share of the median.
    pub spread: f64,
}

impl Samples {
    pub(crate) fn of(mut seconds: Vec<f64>) -> Option<Self> {
        seconds.sort_by(f64::total_cmp);
        let (low, high) = (*seconds.get(seconds.len() / 4)?, seconds[seconds.len() - 1 - seconds.len() / 4]);
        let median = median(seconds)?;
        Some(Self { median, spread: if median > 0.0 { (high - low) / median } else { 0.0 } })
    }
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

    /// Runs `phase` for this many `tokens` of each sequence, and returns the tokens per second of all together.
    pub fn time(&mut self, phase: Phase, tokens: usize) -> Result<f64> {
        let Run { steps, refused, seconds, .. } = self.run(phase, tokens, |_| Ok(()))?;
        Ok((steps.iter().flatten().map(Range::len).sum::<usize>() - refused) as f64 / seconds)
    }

    /// The statistics of the pools of experts, over all runs so far.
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

    /// Runs `phase` with each call timed, which slows a step a little from then on.
    pub fn profile(&mut self, phase: Phase, tokens: usize) -> Result<Profile> {
        let groups = self.engine.session().executable().layout.dp;
        let Run { steps, has_outputs, .. } = self.run(phase, tokens, |session| Ok(session.lap().map(drop)?))?;
        // The figures are those of one rank.
        let step = |(mut sequences, has_outputs): (Vec<_>, bool)| {
            sequences.truncate(sequences.len().div_ceil(groups));
            Step { sequences, outputs: has_outputs.into() }
        };
        Profile::since_lap(self.engine.session_mut(), Entry::Main, zip(steps, has_outputs).map(step).collect())
    }

    /// Submits a request for each sequence, and times the steps of `phase`. `begin` is called before each step until
    /// one has been timed.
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

/// The bytes of weights read for each token of a decode step. A plan counts the experts of its largest step, which a
/// smaller batch may not reach.
pub fn bytes_per_token(executable: &Executable, batch: usize) -> f64 {
    let [shared, alone] = [batch, 1].map(|rows| executable.plans[executable.plan_for(rows)].weight_traffic as f64);
    alone.min(shared / batch as f64)
}

/// The median of `values`, if there are any.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}
