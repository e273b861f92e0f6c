//! A model that is ready to run: its memory, its threads and its open sequences.
//!
//! All allocation and all resolving of addresses happen in [`Session::new`]. The [`ledger`] accounts for sequences,
//! [`step`] runs the model on them, and [`prefixes`] lets them share pages.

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
mod step;
mod tables;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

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
use crate::executable::Executable;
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

    /// A failure of the device leaves any other ranks in the middle of a step, so it is theirs too.
    fn shared_fate(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error| match &self.peers {
            Some(peers) => peers.fail(error),
            None => error,
        })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Session");
        fields.field("weights", &self.weights).field("options", &self.options).finish_non_exhaustive()
    }
}
