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
use self::device::Device;
use self::ledger::Allotment;
pub(crate) use self::ledger::Ledger;
pub use self::ledger::SequenceId;
pub use self::options::Options;
pub(crate) use self::prefixes::Snapshot;
pub(crate) use self::snapshots::Move;
use self::snapshots::Snapshots;
pub(crate) use self::tables::{Tables, table_bytes};
use crate::error::{Error, Result};
use crate::executable::{Code, Executable, Space};
use crate::host;
use crate::region::Region;
use crate::weights::Weights;

/// Runs steps of one executable.
pub struct Session {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: Options,
    ledger: Ledger,
    snapshots: Snapshots,
    tables: Tables,
    /// Points into the fields above, so none of them may be replaced.
    device: Device,
}

impl Session {
    /// Loads the code, maps the memory that [`Executable::footprint`] counts and starts the threads. For CUDA code
    /// it opens the first GPU instead, and uploads the weights.
    ///
    /// Steps will run the executable's machine code, so it must come from a source that is trusted.
    pub fn new(executable: Arc<Executable>, weights: Arc<Weights>, options: Options) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        options.check(&executable)?;
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let allotment = match (&executable.code, options.shared) {
            (Code::Cuda(_), None) => Allotment::Fixed,
            _ => Allotment::OnDemand { pages: options.pools().pages },
        };
        let ledger = Ledger::new(options.limits, allotment)?;
        let tables = Tables::new(&executable, options.limits)?;
        let device = Device::new(&executable, &weights, &options, &ledger, &tables)?;
        let snapshots = Snapshots::new(options.pools().snapshots);
        Ok(Self { executable, weights, options, ledger, snapshots, tables, device })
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
        match &self.device {
            Device::Cpu(_) => host::cpu_name(),
            Device::Cuda(gpu) => gpu.name().to_owned(),
        }
    }

    /// Whether [`Self::step_choosing`] can be used.
    pub fn chooses_tokens(&self) -> bool {
        matches!(self.device, Device::Cuda(_))
    }

    /// Times every call from now on, and returns the seconds that each call of each plan took since the last lap.
    ///
    /// A GPU times launches, whose calls get equal shares.
    pub fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        self.device.lap(&self.executable)
    }

    /// Has the system back all of a CPU's caches now, so that resident memory does not grow as they fill.
    pub fn touch_caches(&mut self) {
        if let Device::Cpu(cpu) = &mut self.device {
            cpu.buffers.pools.iter_mut().for_each(Region::touch);
        }
    }

    /// Starts an empty sequence, unless `max_batch` are open already.
    pub fn open(&mut self) -> Result<SequenceId> {
        self.ledger.open()
    }

    /// Ends a sequence and frees its pages.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn close(&mut self, sequence: SequenceId) {
        self.ledger.close(sequence);
    }

    /// The number of tokens that a sequence holds.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn length(&self, sequence: SequenceId) -> usize {
        self.ledger.length(sequence)
    }

    /// Promises that no logits before `position` will be wanted, so that steps can skip rows that only those need.
    ///
    /// The promise stands, even after a weaker one, until the sequence is truncated. A step that breaks it is refused
    /// if rows have been skipped for it.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn announce(&mut self, sequence: SequenceId, position: usize) {
        self.ledger.history_mut(sequence).announce(position);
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
        self.ledger.history(sequence).check_cut(length, &self.executable.caches)?;
        self.ledger.check_cut(sequence, length)?;
        self.ledger.truncate(sequence, length);
        Ok(())
    }

    /// Appends each segment's tokens to its sequence, and returns the wanted rows of logits in segment order.
    ///
    /// It allocates nothing. After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &[Segment<'_>]) -> Result<&[f32]> {
        let batch = self.check(segments)?;
        let plan = self.plan_for(&batch);
        self.attempt(plan, &batch, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.device.run(plan, None, &session.tables)? };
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
        let plan = self.plan_for(&batch);
        self.attempt(plan, &batch, |session| {
            let Device::Cuda(gpu) = &mut session.device else { return Err(Error::CannotChoose) };
            // SAFETY: the step has just been begun.
            unsafe { gpu.run_choosing(plan, &session.tables, &choice, batch.wanted)? };
            if let Some(token) = gpu.chosen()[..batch.wanted].iter().copied().find(|&id| id as usize >= vocabulary) {
                session.check_logits(plan, &batch)?;
                return Err(Error::Inconsistent { problem: format!("token id {token} was chosen from finite logits") });
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let Device::Cuda(gpu) = &self.device else { unreachable!("only a GPU completes such a step") };
        Ok(&gpu.chosen()[..batch.wanted])
    }

    /// Takes a step by the given plan, and calls `observe` with each launch's number once it has run.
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
            let Self { executable, options, ledger, tables, device, .. } = session;
            let mut copy = None;
            for launch in 0..executable.plans[plan].launches.len() {
                // SAFETY: the step has been begun, and its launches run in order.
                unsafe { device.run(plan, Some(launch), tables)? };
                let buffers = match device {
                    Device::Cpu(cpu) => &cpu.buffers,
                    Device::Cuda(gpu) => {
                        let copy = match &mut copy {
                            Some(copy) => copy,
                            none => none.insert(Buffers::new(executable, options)?),
                        };
                        gpu.fetch_memory(executable, ledger, copy)?;
                        copy
                    }
                };
                if observe(launch, &Memory { executable, buffers, ledger }).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            session.check_logits(plan, &batch).map(ControlFlow::Continue)
        })
    }

    fn check<'a>(&self, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        Batch::new(segments, &self.ledger, self.options.limits, self.executable.vocabulary)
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
        batch.segments.iter().for_each(|segment| self.ledger.reserve(segment.sequence, segment.tokens.len()));
        self.tables.fill(plan, batch.segments, &self.ledger);
        let outcome = self.device.send_pages(&mut self.ledger).and_then(|()| run(self));
        let is_complete = matches!(outcome, Ok(ControlFlow::Continue(())));
        let shortest_reach = self.tables.layout(plan).shortest_reach.filter(|_| is_complete);
        for (segment, extent) in batch.segments.iter().zip(self.tables.extents()) {
            if shortest_reach.is_some_and(|reach| extent.tokens_in(Space::Reach(reach)).start > 0) {
                self.ledger.history_mut(segment.sequence).record_skip(extent.start, extent.horizon);
            }
            self.ledger.commit(segment.sequence, if is_complete { segment.tokens.len() } else { 0 });
        }
        outcome.map(drop)
    }

    /// Brings the logits of a step that has run to the host, and refuses any that are not finite.
    fn check_logits(&mut self, plan: usize, batch: &Batch<'_>) -> Result<()> {
        if let Device::Cuda(gpu) = &mut self.device {
            gpu.fetch_logits(plan, batch.wanted * self.executable.vocabulary)?;
        }
        buffers::check_finite(self.logits(plan, batch), self.executable.vocabulary)
    }

    fn logits(&self, plan: usize, batch: &Batch<'_>) -> &[f32] {
        let len = batch.wanted * self.executable.vocabulary;
        match &self.device {
            Device::Cpu(cpu) => cpu.buffers.floats(self.executable.plans[plan].output, len),
            Device::Cuda(gpu) => &gpu.logits()[..len],
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Session");
        fields.field("weights", &self.weights).field("options", &self.options).finish_non_exhaustive()
    }
}
