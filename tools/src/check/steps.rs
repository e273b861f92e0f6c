//! Chooses the steps in which kernels are checked, and feeds sequences the random tokens that come before them.

use std::iter::zip;
use std::sync::Arc;

use dsc_abi::executable::Cache;
use dsc_abi::vision::Grid;
use dsc_abi::{Entry, Limits, NativeDrafter, PAGE_POSITIONS};
use dsc_ir::interp::{self, Step};
use dsc_ir::{Attend, Inst, Op, Program, Retention, TokenDim};
use dsc_passes::{Kernel, Planned};
use dsc_runtime::{Embeddings, Error, Segment, SequenceId, Session, Span};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::noise::{Noise, random_tokens};

/// The cells of the image that a model with a vision tower finds in its longer steps.
const SPAN_CELLS: Grid = Grid { rows: 1, columns: 2 };

/// The most tokens of one sequence in a checked step: more than a block of rows, and few enough for the interpreter.
const ENOUGH_ROWS: usize = 272;
/// The most rows of logits in a checked step, as the head is a model's largest matrix.
const MOST_OUTPUTS: usize = 16;
/// How far past the end of a page or a ring a history goes, so that a row reads from both sides of it.
const OVERHANG: usize = 6;
/// The tokens in a step at the opening of a sequence: fewer than any sliding window or selection is likely to hold.
const OPENING_ROWS: usize = 3;

/// The context that a check after `depth` cached tokens needs.
pub fn context_for(depth: usize) -> usize {
    depth + ENOUGH_ROWS
}

/// The sizes of a step in which a plan is checked.
pub(super) struct StepShape {
    pub(super) plan: usize,
    pub(super) entry: Entry,
    /// The number of tokens that each sequence has cached.
    start: usize,
    /// The new tokens of each sequence: one long run, and a single token for each other sequence that there is room
    /// for. Some entry points take the same number from each.
    lengths: Vec<usize>,
    /// Whether the step opens a sequence. Such a step checks only the kernels that act differently while sliding
    /// windows and selections are not full. Every visible entry counts then, whereas a deep selection seldom shows that
    /// one is missing.
    is_opening: bool,
}

impl StepShape {
    /// The steps that check each plan, in order of their starts, so that one history serves them all.
    pub(super) fn of_each_plan(
        program: &Program,
        planned: &Planned,
        session: &Session,
        depth: Option<usize>,
    ) -> Vec<Self> {
        let limits = session.options().limits;
        let fixed = |plan: usize| program.drafter.as_ref()?.kind.tokens_in(planned.plans[plan].entry);
        // A drafter of blocks needs room for a whole one, after some context.
        let block = program.drafter.as_ref().and_then(|drafter| drafter.kind.tokens_in(Entry::Draft)).unwrap_or(0);
        let at = |plan: usize, depth: usize, mut lengths: Vec<usize>, is_opening| {
            let mut start = storing_position(program, depth, limits.max_context);
            match fixed(plan) {
                Some(each) => {
                    start = start.max(1).min(limits.max_context.saturating_sub(block));
                    let most = planned.plans[plan].rows.min(limits.max_outputs) / each;
                    lengths = vec![each; most.min(limits.max_batch).clamp(1, 3)];
                }
                None => lengths[0] = lengths[0].min(limits.max_context - start),
            }
            Self { plan, entry: planned.plans[plan].entry, start, lengths, is_opening }
        };
        let shape = |plan: usize| {
            if planned.plans[plan].entry == Entry::Vision {
                return Self { plan, entry: Entry::Vision, start: 0, lengths: vec![ENOUGH_ROWS], is_opening: false };
            }
            let lengths = segment_lengths(planned, plan, limits);
            let usual =
                || usual_depth(planned, plan, &session.executable().caches).min(limits.max_context - lengths[0]);
            at(plan, depth.unwrap_or_else(usual), lengths, false)
        };
        let opening =
            |plan: usize| at(plan, 0, vec![OPENING_ROWS.min(planned.plans[plan].rows).min(limits.max_rows)], true);
        let plans = 0..planned.plans.len();
        let openings = plans.clone().filter(|&plan| depth.is_none() && kernels(planned, plan).any(reads_sets));
        let mut shapes: Vec<Self> = openings.map(opening).chain(plans.map(shape)).collect();
        shapes.sort_by_key(|shape| shape.start);
        shapes
    }

    pub(super) fn is_for(&self, kernel: &Kernel) -> bool {
        !self.is_opening || reads_sets(kernel)
    }
}

fn reads_sets(kernel: &Kernel) -> bool {
    kernel.body.insts().any(|(_, inst)| matches!(inst.op, Op::Select(_) | Op::AttendSets(_) | Op::Recall(_)))
}

fn segment_lengths(planned: &Planned, plan: usize, limits: Limits) -> Vec<usize> {
    let rows = planned.plans[plan].rows.min(limits.max_rows);
    let others = limits.max_batch.min(rows).min(3) - 1;
    let least = |kernel: &Kernel| if let TokenDim::Long(least) = kernel.rows.dim { least } else { 0 };
    let enough = kernels(planned, plan).map(least).fold(ENOUGH_ROWS, usize::max);
    [vec![(rows - others).min(enough).min(limits.max_context)], vec![1; others]].concat()
}

/// The default number of cached tokens before a checked step. It crosses a page and wraps every ring. In decode, one
/// part of a split attention gets a second page too.
fn usual_depth(planned: &Planned, plan: usize, caches: &[Cache]) -> usize {
    let whole_turn = |(_, inst): (_, &Inst)| match inst.op {
        Op::Attend(Attend { split: Some(split), .. }) if plan == 0 => split.parts * split.span,
        _ => 0,
    };
    let whole_ring = |cache: &Cache| if let Cache::Ring { positions, .. } = *cache { positions } else { 0 };
    let turns = kernels(planned, plan).flat_map(|kernel| kernel.body.insts()).map(whole_turn);
    turns.chain(caches.iter().map(whole_ring)).fold(PAGE_POSITIONS, usize::max) + OVERHANG
}

/// The first position from `depth` on at which every KV cache stores an entry, or else the last such position before
/// it. In a step of one token anywhere else, some kernels would have no result to compare.
fn storing_position(program: &Program, depth: usize, max_context: usize) -> usize {
    let keeps: Vec<Retention> = program.globals.iter().filter_map(|global| global.ty.keep()).collect();
    let depth = depth.min(max_context - 1);
    let mut near = (depth..max_context).chain((0..depth).rev());
    near.find(|&position| keeps.iter().all(|keep| keep.stores(position))).unwrap_or(depth)
}

fn kernels(planned: &Planned, plan: usize) -> impl Iterator<Item = &Kernel> {
    planned.plans[plan].launches.iter().flatten().map(|invocation| &planned.kernels[invocation.kernel.0])
}

/// A step that is ready to be checked.
pub(super) struct Prepared {
    /// The tokens as the session is given them.
    pub(super) step: Step,
    /// The image whose patches those tokens are, in a step of the vision tower.
    pub(super) image: Option<Noise>,
    /// Where the cells of an image lie among the first sequence's tokens, in a step of the main model.
    span: Option<(usize, Grid)>,
}

impl Prepared {
    /// The step as kernels see it, with the markers of its span.
    pub(super) fn marked(&self, vocabulary: usize) -> Step {
        let mut step = self.step.clone();
        if let Some((first, cells)) = self.span {
            zip(&mut step.segments[0].tokens[first..], cells.slots())
                .for_each(|(id, slot)| *id = slot.token(vocabulary));
        }
        step
    }
}

/// The segments of the interpreter's `step`, in the runtime's form.
pub(super) fn segments<'a>(step: &'a Step, sequences: &[SequenceId]) -> Vec<Segment<'a>> {
    let segment = |interp::Segment { sequence, tokens, outputs, .. }: &'a _| Segment {
        sequence: sequences[*sequence],
        tokens,
        outputs: *outputs,
    };
    step.segments.iter().map(segment).collect()
}

/// Feeds random tokens to sequences, which are closed when it is dropped.
pub(super) struct Feeder<'a> {
    pub(super) session: &'a mut Session,
    pub(super) sequences: Vec<SequenceId>,
    /// The length of each sequence without the step that was last checked.
    histories: Vec<usize>,
    random: ChaCha8Rng,
}

impl<'a> Feeder<'a> {
    pub(super) fn new(session: &'a mut Session) -> Self {
        Self { session, sequences: Vec::new(), histories: Vec::new(), random: ChaCha8Rng::seed_from_u64(0) }
    }

    pub(super) fn open(&mut self) -> Result<(), Error> {
        // Only the first group's memory can be observed.
        self.sequences.push(self.session.open_in(0)?);
        self.histories.push(0);
        Ok(())
    }

    pub(super) fn draw(&mut self, count: usize) -> Vec<u32> {
        random_tokens(self.session, count, &mut self.random)
    }

    /// Rolls back the last step, fills the sequences up to the new step's start, and draws its tokens.
    pub(super) fn prepare(
        &mut self,
        &StepShape { entry, start, ref lengths, .. }: &StepShape,
    ) -> Result<Prepared, Error> {
        let tower = self.session.executable().vision;
        if let Some(tower) = tower.filter(|_| entry == Entry::Vision) {
            let image = Noise::of_about(tower, lengths[0], &mut self.random);
            let (tokens, outputs) = (vec![0; image.patches.count()], tower.cells(image.patches).count());
            let step = Step { segments: vec![interp::Segment { sequence: 0, start, tokens, outputs }] };
            return Ok(Prepared { step, image: Some(image), span: None });
        }
        let mut outputs_left = self.session.options().limits.max_outputs.min(MOST_OUTPUTS);
        let mut step = Step::default();
        for (sequence, &len) in lengths.iter().enumerate() {
            self.fill(sequence, start)?;
            let outputs = match (entry, self.session.executable().drafter) {
                (Entry::Main, _) | (_, None) => {
                    let spare = outputs_left.saturating_sub(lengths.len() - 1 - sequence);
                    let outputs = len.min(spare.max(1)).min(outputs_left);
                    outputs_left -= outputs;
                    outputs
                }
                (_, Some(drafter)) => self.ready_drafter(drafter, entry, self.sequences[sequence], len)?,
            };
            step.segments.push(interp::Segment { sequence, start, tokens: self.draw(len), outputs });
        }
        // The span ends just before the last token, whose rows are never skipped.
        let first = lengths[0].checked_sub(SPAN_CELLS.span_len() + 1).filter(|_| entry == Entry::Main);
        let Some((tower, first)) = tower.zip(first) else { return Ok(Prepared { step, image: None, span: None }) };
        // A step that is repeated has to find the same embeddings.
        let numbers = (0..SPAN_CELLS.count() * tower.width).map(|nth| (nth as f32).sin()).collect();
        let span = Span { start: start + first, embeddings: Arc::new(Embeddings { cells: SPAN_CELLS, numbers }) };
        self.session.place_images(self.sequences[0], vec![span])?;
        Ok(Prepared { step, image: None, span: Some((first, SPAN_CELLS)) })
    }

    /// Runs the step whose outputs the drafter's `entry` reads for its next `len` tokens. Returns how many of those
    /// tokens are outputs.
    fn ready_drafter(
        &mut self,
        drafter: NativeDrafter,
        entry: Entry,
        sequence: SequenceId,
        len: usize,
    ) -> Result<usize, Error> {
        // A step that is repeated has to find the same inputs.
        let vocabulary = self.session.executable().vocabulary;
        let fixed = |count| Vec::from_iter((0..count).map(|nth: usize| (nth * 7919 % vocabulary) as u32));
        self.session.end_draft(sequence);
        match drafter {
            NativeDrafter::Mtp => {
                let tokens = &fixed(len);
                self.session.step(&[Segment { sequence, tokens, outputs: 0 }]).map(|_| 1)
            }
            NativeDrafter::Dspark { block, .. } if entry == Entry::DraftHead => {
                let tokens = &fixed(block);
                self.session.step_entry(Entry::Draft, &[Segment { sequence, tokens, outputs: block }])?;
                self.session.end_draft(sequence);
                Ok(len)
            }
            NativeDrafter::Dspark { .. } => Ok(len),
        }
    }

    fn fill(&mut self, number: usize, length: usize) -> Result<(), Error> {
        if number == self.sequences.len() {
            self.open()?;
        }
        let (sequence, kept) = (self.sequences[number], std::mem::replace(&mut self.histories[number], length));
        self.session.truncate(sequence, kept)?;
        self.session.place_images(sequence, Vec::new())?;
        self.session.hint_first_output(sequence, length);
        for tokens in self.draw(length - kept).chunks(self.session.options().limits.max_rows) {
            let segments = &[Segment { sequence, tokens, outputs: 0 }];
            self.session.step(segments)?;
            if self.session.executable().drafter == Some(NativeDrafter::Mtp) {
                self.session.step_entry(Entry::Draft, segments)?;
            }
        }
        Ok(())
    }
}

impl Drop for Feeder<'_> {
    fn drop(&mut self) {
        self.sequences.iter().for_each(|&sequence| self.session.close(sequence));
    }
}
