//! A model that is ready to run: its memory, its threads and its open sequences.
//!
//! All allocation and all resolving of addresses happen in [`Session::new`]. The [`kv_manager`] accounts for sequences,
//! [`step`] runs the model on them, and [`prefixes`] lets them share pages.

mod batch;
mod blocks;
mod buffers;
mod device;
mod executor;
mod extent;
mod history;
mod kv_manager;
mod layout;
mod options;
mod pages;
mod prefixes;
mod program;
mod sampling;
mod snapshots;
mod step;
mod tables;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use dsc_abi::Packings;
use dsc_abi::executable::{Code, Executable};

pub use self::batch::Segment;
pub(crate) use self::buffers::Buffers;
pub use self::buffers::Memory;
pub(crate) use self::device::{Device, Portion};
pub(crate) use self::kv_manager::KvCacheManager;
pub use self::kv_manager::SequenceId;
pub use self::options::Options;
pub(crate) use self::prefixes::Snapshot;
pub use self::sampling::Sampling;
pub(crate) use self::snapshots::Move;
use self::snapshots::Snapshots;
pub(crate) use self::tables::{Step, Tables, table_bytes};
use crate::error::{Error, Result};
use crate::host;
use crate::ranks::{LocalRank, Peers, World};
use crate::region::Region;
use crate::weights::Weights;

/// A loaded model, which runs steps of one executable. With several ranks, it is rank 0.
pub struct Session {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: Options,
    /// The KV cache manager of each group of ranks. `snapshots` has an entry for each group too. Only rank 0 tracks
    /// sequences.
    kv_managers: Vec<KvCacheManager>,
    snapshots: Vec<Snapshots>,
    tables: Tables,
    peers: Option<Peers>,
    /// The device of rank 0. It points into the fields above, so none of them may be replaced.
    device: Device,
}

impl Session {
    /// Loads the code, maps the memory that [`crate::Footprint`] counts and starts the threads. For CUDA code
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
        if matches!(executable.code, Code::Cuda(_)) && *weights.packings() != Packings::default() {
            return Err(Error::Inconsistent { problem: "a GPU is given weights that are packed for a CPU".to_owned() });
        }
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let (groups, policy) = (0..executable.layout.dp, options.policy(&executable));
        let kv_managers = groups.clone().map(|group| KvCacheManager::of_group(group, options.limits, policy));
        let (kv_managers, tables) =
            (kv_managers.collect::<Result<Vec<_>>>()?, Tables::new(&executable, options.limits, 0)?);
        let mut peers = Peers::greet(&executable, &weights, &options, world)?;
        let local = peers.as_ref().map_or(LocalRank::ALONE, Peers::local);
        let mut device = Device::new(&executable, &weights, &options, (&kv_managers[0], &tables), local)?;
        peers.as_mut().map(|peers| peers.connect(&mut device)).transpose()?;
        let snapshots = groups.map(|_| Snapshots::new(options.pools().snapshots)).collect();
        Ok(Self { executable, weights, options, kv_managers, snapshots, tables, peers, device })
    }

    /// The executable that the session runs.
    pub fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    /// The weights that the session runs with.
    pub fn weights(&self) -> &Arc<Weights> {
        &self.weights
    }

    /// The options that the session was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The name that the CPU or the GPU's driver reports.
    pub fn device_name(&self) -> String {
        self.device.gpu.as_ref().map_or_else(host::cpu_name, |gpu| gpu.name().to_owned())
    }

    /// Whether [`Self::step_sampling`] can be used.
    pub fn samples_tokens(&self) -> bool {
        self.device.gpu.is_some() && self.peers.is_none()
    }

    /// Returns an error if any rank has failed, after which no step can succeed.
    pub fn check_ranks(&self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::check)
    }

    /// Times every call from now on, and returns the seconds that each call of each plan took since this was last
    /// called.
    ///
    /// A GPU times launches, whose calls get equal shares. Transfers are not counted.
    pub fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        self.device.lap()
    }

    /// Pages this rank's weights in, as a CPU's first step would otherwise have to. Stops early if `is_enough` returns
    /// true.
    pub fn touch_weights(&self, is_enough: impl Fn() -> bool) {
        self.device.touch_weights(is_enough);
    }

    /// Has every rank page all its weights in.
    pub fn warm_up(&mut self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::warm_up)?;
        self.touch_weights(|| false);
        Ok(())
    }

    /// Touches all the memory of a CPU's KV caches now, so that resident memory does not grow as they fill.
    pub fn touch_caches(&mut self) {
        self.device.cpu.iter_mut().flat_map(|cpu| &mut cpu.buffers.pools).for_each(Region::touch);
    }

    /// Starts an empty sequence in the group that has the fewest sequences, unless each has `max_batch` already.
    pub fn open(&mut self) -> Result<SequenceId> {
        let fewest = (0..self.kv_managers.len()).min_by_key(|&group| self.kv_managers[group].held_slots().count());
        self.open_in(fewest.unwrap_or(0))
    }

    /// Like [`Self::open`], in this group of ranks.
    ///
    /// # Panics
    /// If there is no such group.
    pub fn open_in(&mut self, group: usize) -> Result<SequenceId> {
        self.kv_managers[group].open()
    }

    /// Ends a sequence and frees its pages.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn close(&mut self, sequence: SequenceId) {
        self.kv_managers[sequence.group()].close(sequence);
    }

    /// The number of tokens that a sequence holds.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn length(&self, sequence: SequenceId) -> usize {
        self.kv_managers[sequence.group()].length(sequence)
    }

    /// Promises that no logits before `position` will be asked for, so that steps can skip rows that only those need.
    ///
    /// The promise stands, even after a weaker one, until the sequence is truncated. A step that breaks it is refused
    /// if rows have been skipped for it.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn hint_first_output(&mut self, sequence: SequenceId, position: usize) {
        self.kv_managers[sequence.group()].history_mut(sequence).hint_first_output(position);
    }

    /// Forgets all but the first `length` tokens of a sequence, and withdraws what was hinted for it.
    ///
    /// It is refused, and nothing changes, if a token could not follow those that are left: if a ring has overwritten
    /// its sliding window, or rows that it needs were skipped. Cutting back to 0 always works.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        let length = length.min(self.length(sequence));
        self.kv_managers[sequence.group()].history(sequence).check_cut(length, &self.executable.caches)?;
        self.kv_managers[sequence.group()].check_cut(sequence, length)?;
        self.kv_managers[sequence.group()].truncate(sequence, length);
        Ok(())
    }

    /// Passes a failure of the device on to any other ranks, which it would leave waiting in the middle of a step.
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
