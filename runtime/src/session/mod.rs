//! A model that is ready to run: its memory, its threads and its open sequences.
//!
//! All allocation and all resolving of addresses happen in [`Session::new`]. A step checks its [`batch`], reserves
//! pages in the [`ledger`], fills the [`tables`], has the [`device`] run one plan, and commits.

mod batch;
mod blocks;
mod buffers;
mod choice;
mod device;
mod executor;
mod extent;
mod history;
mod layout;
mod ledger;
mod options;
mod pages;
mod prefixes;
mod program;
mod snapshots;
mod tables;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use self::batch::Batch;
pub use self::batch::Segment;
pub(crate) use self::buffers::Buffers;
pub use self::buffers::Memory;
pub use self::choice::Choice;
pub(crate) use self::device::{Device, Portion};
pub(crate) use self::ledger::Ledger;
pub use self::ledger::SequenceId;
pub use self::options::Options;
pub(crate) use self::prefixes::Snapshot;
pub(crate) use self::snapshots::Move;
use self::snapshots::Snapshots;
pub(crate) use self::tables::{Step, Tables, table_bytes};
use crate::error::{Error, Result};
use crate::executable::{Executable, Space};
use crate::host;
use crate::ranks::{Peers, Seat, World};
use crate::region::Region;
use crate::weights::Weights;

/// Runs steps of one executable, as its first rank.
pub struct Session {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: Options,
    /// These two have one for each group of ranks. The other ranks keep no account of their own.
    ledgers: Vec<Ledger>,
    snapshots: Vec<Snapshots>,
    tables: Tables,
    peers: Option<Peers>,
    /// Points into the fields above, so none of them may be replaced.
    device: Device,
}

impl Session {
    /// Loads the code, maps the memory that [`Executable::footprint`] counts and starts the threads. For CUDA code
    /// it opens a GPU for each rank instead, and uploads the weights.
    ///
    /// Steps will run the executable's machine code, so it must come from a source that is trusted.
    pub fn new(executable: Arc<Executable>, weights: Arc<Weights>, options: Options) -> Result<Self> {
        Self::start(executable, weights, options, None)
    }

    /// Like [`Self::new`], for rank 0 of `world`, whose other ranks [follow](World::follow).
    pub fn leading(
        world: &World,
        executable: Arc<Executable>,
        weights: Arc<Weights>,
        options: Options,
    ) -> Result<Self> {
        Self::start(executable, weights, options, Some(world))
    }

    fn start(
        executable: Arc<Executable>,
        weights: Arc<Weights>,
        options: Options,
        world: Option<&World>,
    ) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        options.check(&executable)?;
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let (groups, allotment) = (0..executable.layout.dp, options.allotment(&executable));
        let ledgers = groups.clone().map(|group| Ledger::of_group(group, options.limits, allotment));
        let (ledgers, tables) = (ledgers.collect::<Result<Vec<_>>>()?, Tables::new(&executable, options.limits, 0)?);
        let mut peers = Peers::greet(&executable, &weights, &options, world)?;
        let seat = peers.as_ref().map_or(Seat::ALONE, Peers::seat);
        let mut device = Device::new(&executable, &weights, &options, (&ledgers[0], &tables), seat)?;
        peers.as_mut().map(|peers| peers.connect(&mut device)).transpose()?;
        let snapshots = groups.map(|_| Snapshots::new(options.pools().snapshots)).collect();
        Ok(Self { executable, weights, options, ledgers, snapshots, tables, peers, device })
    }

    /// The executable that it runs.
    pub fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    /// The weights that it runs with.
    pub fn weights(&self) -> &Arc<Weights> {
        &self.weights
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The name that the CPU or the GPU's driver reports.
    pub fn device_name(&self) -> String {
        self.device.gpu.as_ref().map_or_else(host::cpu_name, |gpu| gpu.name().to_owned())
    }

    /// Whether [`Self::step_choosing`] can be used.
    pub fn chooses_tokens(&self) -> bool {
        self.device.gpu.is_some() && self.peers.is_none()
    }

    /// Fails if a rank has, after which no step can succeed.
    pub fn check_ranks(&self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::check)
    }

    /// Times every call from now on, and returns the seconds that each call of each plan took since the last lap.
    ///
    /// A GPU times launches, whose calls get equal shares. Transfers are not counted.
    pub fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        self.device.lap()
    }

    /// Pages this rank's weights in, as a CPU's first step would otherwise have to, until they all are or `is_enough`.
    pub fn touch_weights(&self, is_enough: impl Fn() -> bool) {
        self.device.touch_weights(is_enough);
    }

    /// Has every rank page all its weights in.
    pub fn warm_up(&mut self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::warm_up)?;
        self.touch_weights(|| false);
        Ok(())
    }

    /// Has the system back all of a CPU's caches now, so that resident memory does not grow as they fill.
    pub fn touch_caches(&mut self) {
        self.device.cpu.iter_mut().flat_map(|cpu| &mut cpu.buffers.pools).for_each(Region::touch);
    }

    /// Starts an empty sequence in the group that has fewest, unless each has `max_batch` already.
    pub fn open(&mut self) -> Result<SequenceId> {
        let fewest = (0..self.ledgers.len()).min_by_key(|&group| self.ledgers[group].held_slots().count());
        self.open_in(fewest.unwrap_or(0))
    }

    /// Like [`Self::open`], in this group of ranks.
    ///
    /// # Panics
    /// If there is no such group.
    pub fn open_in(&mut self, group: usize) -> Result<SequenceId> {
        self.ledgers[group].open()
    }

    /// Ends a sequence and frees its pages.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn close(&mut self, sequence: SequenceId) {
        self.ledgers[sequence.group()].close(sequence);
    }

    /// The number of tokens that a sequence holds.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn length(&self, sequence: SequenceId) -> usize {
        self.ledgers[sequence.group()].length(sequence)
    }

    /// Promises that no logits before `position` will be wanted, so that steps can skip rows that only those need.
    ///
    /// The promise stands, even after a weaker one, until the sequence is truncated. A step that breaks it is refused
    /// if rows have been skipped for it.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn announce(&mut self, sequence: SequenceId, position: usize) {
        self.ledgers[sequence.group()].history_mut(sequence).announce(position);
    }

    /// Forgets all but the first `length` tokens of a sequence, and withdraws what was announced for it.
    ///
    /// It is refused, and nothing changes, if a token could not follow those that are left: if a ring has overwritten
    /// its window, or rows that it needs were skipped. Cutting back to 0 always works.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        let length = length.min(self.length(sequence));
        self.ledgers[sequence.group()].history(sequence).check_cut(length, &self.executable.caches)?;
        self.ledgers[sequence.group()].check_cut(sequence, length)?;
        self.ledgers[sequence.group()].truncate(sequence, length);
        Ok(())
    }

    /// Appends each segment's tokens to its sequence, and returns the wanted rows of logits in segment order.
    ///
    /// The limits hold for each group of ranks. On a single rank it allocates nothing, unless experts are streamed.
    /// After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &[Segment<'_>]) -> Result<&[f32]> {
        let batch = self.check(segments)?;
        let plan = self.plan_for(&batch);
        self.attempt(plan, &batch, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.run(plan, Portion::Whole)? };
            session.check_logits(plan, &batch).map(ControlFlow::Continue)
        })?;
        Ok(self.logits(plan, &batch))
    }

    /// Like [`Self::step`], but returns a token for each wanted row, and leaves the logits on the device.
    ///
    /// It is one graph launch. While each step feeds back the tokens of the last, for the same sequences and with the
    /// same `choice`, nothing is sent to the device and only the tokens come from it.
    pub fn step_choosing(&mut self, segments: &[Segment<'_>], choice: &Choice) -> Result<&[u32]> {
        let vocabulary = self.executable.vocabulary;
        let (batch, choice) = (self.check(segments)?, choice.encode(vocabulary)?);
        if !self.chooses_tokens() {
            return Err(Error::CannotChoose);
        }
        let plan = self.plan_for(&batch);
        self.attempt(plan, &batch, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.run(plan, Portion::Choice(&choice))? };
            if let Some(token) = session.chosen(&batch).iter().copied().find(|&id| id as usize >= vocabulary) {
                session.check_logits(plan, &batch)?;
                return Err(Error::Inconsistent { problem: format!("token id {token} was chosen from finite logits") });
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(self.chosen(&batch))
    }

    fn chosen(&self, batch: &Batch<'_>) -> &[u32] {
        self.device.gpu.as_ref().map_or(&[], |gpu| &gpu.chosen()[..batch.wanted])
    }

    /// Takes a step by the given plan, and calls `observe` with each launch's number once it and its transfers have run.
    /// It sees the first rank.
    ///
    /// The device is idle meanwhile. A `Break` abandons the step, which leaves every sequence as it was.
    pub fn step_observed(
        &mut self,
        plan: usize,
        segments: &[Segment<'_>],
        observe: &mut dyn FnMut(usize, &Memory<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let batch = self.check(segments)?;
        let plans = &self.executable.plans;
        let limit = plans.get(plan).ok_or(Error::UnknownPlan { plan, plans: plans.len() })?.max_rows;
        if batch.rows > limit {
            return Err(Error::TooManyRows { rows: batch.rows, limit });
        }
        self.attempt(plan, &batch, |session| {
            let (mut copy, mut flow) = (None, ControlFlow::Continue(()));
            for launch in 0..session.executable.plans[plan].launches.len() {
                // SAFETY: the step has been begun, and its launches run in order.
                unsafe { session.run(plan, Portion::Launch(launch))? };
                if flow.is_continue() {
                    flow = observe(launch, &session.memory(plan, launch, &mut copy)?);
                }
                // Other ranks would wait for the rest of the step.
                if flow.is_break() && session.peers.is_none() {
                    return Ok(flow);
                }
            }
            let checked = session.check_logits(plan, &batch);
            if flow.is_break() { session.check_ranks().map(|()| flow) } else { checked.map(|()| flow) }
        })
    }

    /// What `launch` has just worked on. That of a GPU is brought to `copy`.
    fn memory<'a>(&'a mut self, plan: usize, launch: usize, copy: &'a mut Option<Buffers>) -> Result<Memory<'a>> {
        let Self { executable, options, ledgers, device: Device { cpu, gpu, .. }, .. } = self;
        let buffers = match (cpu, gpu) {
            (_, Some(gpu)) if !executable.plans[plan].is_on_host(launch) => {
                let copy = match copy {
                    Some(copy) => copy,
                    none => none.insert(Buffers::new(executable, options)?),
                };
                gpu.fetch_memory(executable, &ledgers[0], copy)?;
                copy
            }
            (cpu, _) => &cpu.as_ref().expect("validation found code for every launch").buffers,
        };
        Ok(Memory { executable, buffers, ledger: &ledgers[0] })
    }

    fn check<'a>(&self, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        Batch::new(segments, &self.ledgers, self.options.limits, self.executable.vocabulary)
    }

    fn plan_for(&self, batch: &Batch<'_>) -> usize {
        self.executable.plans.partition_point(|plan| plan.max_rows < batch.rows)
    }

    /// Begins a step that fits `plan`: reserves its pages and fills the tables. Commits it if `run` says to continue.
    fn attempt(
        &mut self,
        plan: usize,
        batch: &Batch<'_>,
        run: impl FnOnce(&mut Self) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        for &Segment { sequence, tokens, .. } in batch.segments {
            self.ledgers[sequence.group()].reserve(sequence, tokens.len());
        }
        self.tables.fill(plan, batch.segments, &self.ledgers);
        let outcome = self.announce_step(plan).and_then(|()| run(self));
        let is_complete = matches!(outcome, Ok(ControlFlow::Continue(())));
        let shortest_reach = self.tables.layout(plan).shortest_reach.filter(|_| is_complete);
        for (segment, extent) in batch.segments.iter().zip(&self.tables.step().extents) {
            let ledger = &mut self.ledgers[extent.group];
            if shortest_reach.is_some_and(|reach| extent.tokens_in(Space::Reach(reach)).start > 0) {
                ledger.history_mut(segment.sequence).record_skip(extent.start, extent.horizon);
            }
            ledger.commit(segment.sequence, if is_complete { segment.tokens.len() } else { 0 });
        }
        outcome.map(drop)
    }

    /// Starts the other ranks on the step, and tells a GPU of its new pages.
    fn announce_step(&mut self, plan: usize) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), |peers| peers.start_step(plan, self.tables.step(), &self.ledgers))?;
        let sent = self.device.send_pages(&self.ledgers[0], self.ledgers[0].unsent_pages());
        self.shared_fate(sent)?;
        self.ledgers.iter_mut().for_each(Ledger::record_sent);
        Ok(())
    }

    /// # Safety
    /// See [`Device::run`].
    unsafe fn run(&mut self, plan: usize, portion: Portion<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.device.run(plan, portion, &self.tables) };
        self.shared_fate(outcome)
    }

    /// A failure of the device leaves any other ranks in the middle of a step, so it is theirs too.
    fn shared_fate(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error| match &self.peers {
            Some(peers) => peers.fail(error),
            None => error,
        })
    }

    /// Brings the logits of a step that has run to the host, and refuses any that are not finite.
    fn check_logits(&mut self, plan: usize, batch: &Batch<'_>) -> Result<()> {
        let own = self.tables.count(Space::Wanted);
        let fetched = self.device.fetch_logits(plan, own);
        self.shared_fate(fetched)?;
        if let Some(peers) = self.peers.as_mut().filter(|_| own < batch.wanted) {
            peers.gather_logits(self.tables.step(), self.device.logits(plan, own))?;
        }
        buffers::check_finite(self.logits(plan, batch), self.executable.vocabulary)
    }

    fn logits(&self, plan: usize, batch: &Batch<'_>) -> &[f32] {
        match &self.peers {
            Some(peers) if self.tables.count(Space::Wanted) < batch.wanted => peers.logits(),
            _ => self.device.logits(plan, batch.wanted),
        }
    }

    /// Copies within the caches of a group.
    fn copy(&mut self, group: usize, moves: impl Iterator<Item = Move>) -> Result<()> {
        let Some(peers) = &self.peers else { return self.device.copy(moves) };
        let moves: Vec<Move> = moves.collect();
        peers.copy(group, &moves)?;
        let copied = if group == 0 { self.device.copy(moves.into_iter()) } else { Ok(()) };
        self.shared_fate(copied)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Session");
        fields.field("weights", &self.weights).field("options", &self.options).finish_non_exhaustive()
    }
}
