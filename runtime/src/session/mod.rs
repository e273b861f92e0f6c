//! A model that is ready to run: its memory, its threads and its open sequences.
//!
//! All allocation and all resolving of addresses happen in [`Session::new`]. A step checks its [`batch`], reserves
//! pages in the [`ledger`], fills the [`tables`], has the [`executor`] run one plan of the [`program`], and commits.

mod batch;
mod blocks;
mod buffers;
mod executor;
mod ledger;
mod options;
mod program;
mod tables;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use self::batch::Batch;
pub use self::batch::Segment;
use self::buffers::Buffers;
pub use self::buffers::Memory;
use self::executor::Executor;
use self::ledger::Ledger;
pub use self::ledger::SequenceId;
pub use self::options::Options;
use self::program::{Operands, Program};
use self::tables::Tables;
pub(crate) use self::tables::table_bytes;
use crate::error::{Error, Result};
use crate::executable::{Code, Executable};
use crate::host;
use crate::weights::Weights;

/// Runs steps of one executable.
pub struct Session {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: Options,
    buffers: Buffers,
    ledger: Ledger,
    tables: Tables,
    /// Points into the fields above, so none of them may be replaced.
    program: Program,
    executor: Executor,
}

impl Session {
    /// Loads the code, maps the memory that [`Executable::footprint`] counts and starts the threads.
    ///
    /// Steps will run the executable's machine code, so it must come from a source that is trusted.
    pub fn new(executable: Arc<Executable>, weights: Arc<Weights>, options: Options) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        let Code::Cpu(code) = &executable.code else {
            return Err(Error::WrongArchitecture { compiled: "CUDA".to_owned() });
        };
        host::check_cpu(code)?;
        options.check(&executable)?;
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let buffers = Buffers::new(&executable, options.limits)?;
        let ledger = Ledger::new(options.limits)?;
        let tables = Tables::new(&executable, options.limits)?;
        let operands = Operands {
            executable: &executable,
            weights: &weights,
            buffers: &buffers,
            ledger: &ledger,
            tables: &tables,
        };
        let program = Program::bind(code, operands, options.isa)?;
        let executor = Executor::new(&executable, options.limits.max_batch, options.threads)?;
        Ok(Self { executable, weights, options, buffers, ledger, tables, program, executor })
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

    /// Forgets all but the first `length` tokens of a sequence. A shorter one is left as it is.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) {
        self.ledger.truncate(sequence, length);
    }

    /// Appends each segment's tokens to its sequence, and returns the wanted rows of logits in segment order.
    ///
    /// It allocates nothing. After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &[Segment<'_>]) -> Result<&[f32]> {
        let batch = self.check(segments)?;
        let plan = self.executable.plans.partition_point(|plan| plan.max_rows < batch.rows);
        self.begin(plan, &batch);
        self.run(plan, 0..self.program.plans[plan].launches.len());
        self.finish(plan, &batch)?;
        Ok(self.logits(plan, &batch))
    }

    /// Takes a step by the given plan, and calls `observe` with each launch's number once it has run.
    ///
    /// All threads are idle meanwhile. A `Break` abandons the step, which leaves every sequence as it was.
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
        self.begin(plan, &batch);
        for launch in 0..self.program.plans[plan].launches.len() {
            self.run(plan, launch..launch + 1);
            let memory = Memory { executable: &self.executable, buffers: &self.buffers, ledger: &self.ledger };
            if observe(launch, &memory).is_break() {
                self.abandon(&batch);
                return Ok(());
            }
        }
        self.finish(plan, &batch)
    }

    fn check<'a>(&self, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        Batch::new(segments, &self.ledger, self.options.limits, self.executable.vocabulary)
    }

    fn begin(&mut self, plan: usize, batch: &Batch<'_>) {
        batch.segments.iter().for_each(|segment| self.ledger.reserve(segment.sequence, segment.tokens.len()));
        self.tables.fill(&self.program.plans[plan].layout, batch.segments, &self.ledger);
    }

    /// Runs the next launches of the step that was begun.
    fn run(&mut self, plan: usize, launches: Range<usize>) {
        // SAFETY: `begin` reserved pages and filled the tables for a checked batch that fits this plan. The session
        // owns the program's operands, and is borrowed exclusively.
        unsafe { self.executor.run(&self.program, &self.program.plans[plan].launches[launches], &self.tables) };
    }

    fn finish(&mut self, plan: usize, batch: &Batch<'_>) -> Result<()> {
        buffers::check_finite(self.logits(plan, batch), self.executable.vocabulary)
            .inspect_err(|_| self.abandon(batch))?;
        batch.segments.iter().for_each(|segment| self.ledger.commit(segment.sequence, segment.tokens.len()));
        Ok(())
    }

    fn abandon(&mut self, batch: &Batch<'_>) {
        batch.segments.iter().for_each(|segment| self.ledger.commit(segment.sequence, 0));
    }

    fn logits(&self, plan: usize, batch: &Batch<'_>) -> &[f32] {
        self.buffers.floats(self.executable.plans[plan].output, batch.wanted * self.executable.vocabulary)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Session");
        fields.field("weights", &self.weights).field("options", &self.options).finish_non_exhaustive()
    }
}
