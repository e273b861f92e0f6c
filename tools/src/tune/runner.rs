//! Runs single plans of a model on random tokens, and times them. It samples nothing.

use std::time::Instant;

use dsc_abi::{Entry, NativeDrafter};
use dsc_driver::Result;
use dsc_runtime::{Segment, SequenceId, Session};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::measure::Phase;
use crate::noise::{Noise, random_tokens};

/// The number of patches of the image that a vision tower is timed on. More would take too much of a CPU's budget.
pub(super) const TUNED_PATCHES: usize = 1536;

/// Feeds random tokens to a batch of sequences, and cuts them back to their depth after each run.
pub(super) struct PlanRunner {
    session: Session,
    sequences: Vec<SequenceId>,
    chunk: usize,
    depth: usize,
    rng: ChaCha8Rng,
}

/// The granularity at which a run is timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Clock {
    /// Each call is timed. A runner goes on timing calls once it has begun, and that keeps a GPU's launches from
    /// overlapping.
    Calls,
    /// Only whole steps are timed.
    Steps,
}

/// The times of one run.
pub(super) struct RunTimes {
    pub(super) seconds: f64,
    pub(super) tokens_per_s: f64,
    /// The seconds of each call of each plan, if calls were timed.
    pub(super) calls: Vec<Vec<f64>>,
}

impl PlanRunner {
    /// Opens `batch` sequences, and fills them with `depth` tokens, `chunk` at a time.
    pub(super) fn new(mut session: Session, chunk: usize, batch: usize, depth: usize) -> Result<Self> {
        let sequences = (0..batch).map(|_| session.open()).collect::<Result<_, _>>()?;
        let mut runner = Self { session, sequences, chunk, depth, rng: ChaCha8Rng::seed_from_u64(0) };
        runner.rewind()?;
        Ok(runner)
    }

    /// The logits of one step of `phase`, on tokens that are the same for every runner.
    pub(super) fn logits(&mut self, phase: Phase) -> Result<Vec<f32>> {
        self.rng = ChaCha8Rng::seed_from_u64(1);
        let logits = match phase {
            Phase::Prefill => self.step(Entry::Main, [1, self.chunk, 1])?.to_vec(),
            Phase::Decode => self.decode()?.to_vec(),
            Phase::Draft => {
                self.leave_state()?;
                self.draft()?.to_vec()
            }
            Phase::Vision => {
                let image = self.image(TUNED_PATCHES);
                self.session.encode(image.pixels())?.numbers
            }
        };
        self.rewind()?;
        Ok(logits)
    }

    /// Runs and times `phase` for this many `tokens` of each sequence.
    pub(super) fn time(&mut self, phase: Phase, tokens: usize, clock: Clock) -> Result<RunTimes> {
        if phase == Phase::Draft {
            self.leave_state()?;
        }
        let lap = |session: &mut Session| if clock == Clock::Calls { session.lap() } else { Ok(Vec::new()) };
        let image = (phase == Phase::Vision).then(|| self.image(tokens));
        lap(&mut self.session)?;
        let start = Instant::now();
        match phase {
            Phase::Prefill => self.prefill(tokens, false)?,
            Phase::Decode => (0..tokens).try_for_each(|_| self.decode().map(drop))?,
            Phase::Draft => (0..tokens).try_for_each(|_| self.draft().map(drop))?,
            Phase::Vision => image.iter().try_for_each(|image| self.session.encode(image.pixels()).map(drop))?,
        }
        let seconds = start.elapsed().as_secs_f64();
        let tokens_per_s = image.map_or(tokens * self.sequences.len(), |image| image.patches.count()) as f64 / seconds;
        let calls = lap(&mut self.session)?;
        self.rewind()?;
        Ok(RunTimes { seconds, tokens_per_s, calls })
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
        self.prefill(self.depth, self.session.executable().drafter == Some(NativeDrafter::Mtp))?;
        self.rng = later;
        Ok(())
    }

    /// Appends `count` random tokens to each sequence. With `feeds_drafter`, the drafter goes over the same positions,
    /// so that its cache has entries for them.
    fn prefill(&mut self, count: usize, feeds_drafter: bool) -> Result<()> {
        for index in 0..self.sequences.len() {
            let (sequence, prompt) = (self.sequences[index], self.random_tokens(count));
            self.session.hint_first_output(sequence, (self.session.length(sequence) + count).saturating_sub(1));
            let mut chunks = prompt.chunks(self.chunk).peekable();
            while let Some(tokens) = chunks.next() {
                let outputs = usize::from(chunks.peek().is_none());
                self.session.step(&[Segment { sequence, tokens, outputs }])?;
                if feeds_drafter {
                    self.session.step_entry(Entry::Draft, &[Segment { sequence, tokens, outputs: 0 }])?;
                }
            }
        }
        Ok(())
    }

    fn decode(&mut self) -> Result<&[f32]> {
        self.step(Entry::Main, [self.sequences.len(), 1, 1])
    }

    /// Has the main model leave the state that a drafter reads at the end of each sequence.
    fn leave_state(&mut self) -> Result<()> {
        self.decode()?;
        self.rewind()
    }

    fn draft(&mut self) -> Result<&[f32]> {
        self.sequences.iter().for_each(|&sequence| self.session.end_draft(sequence));
        let block = self.session.executable().drafter.and_then(|kind| kind.tokens_in(Entry::Draft)).unwrap_or(1);
        self.step(Entry::Draft, [self.sequences.len(), block, block])
    }

    /// Runs `entry` on the first `sequences`, each of which gets `each` random tokens and has this many `outputs`.
    fn step(&mut self, entry: Entry, [sequences, each, outputs]: [usize; 3]) -> Result<&[f32]> {
        let tokens = self.random_tokens(sequences * each);
        let segment = |(&sequence, tokens)| Segment { sequence, tokens, outputs };
        let segments: Vec<Segment> = self.sequences.iter().zip(tokens.chunks(each)).map(segment).collect();
        Ok(self.session.step_entry(entry, &segments)?)
    }

    fn image(&mut self, patches: usize) -> Noise {
        Noise::of_about(self.session.executable().vision.expect("only a tower has this phase"), patches, &mut self.rng)
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        random_tokens(&self.session, count, &mut self.rng)
    }
}
