//! A model that is ready to run: its memory, its threads and its open sequences.
//!
//! All allocation and all resolving of addresses happen in [`Session::new`]. [`crate::kv`] accounts for sequences,
//! [`step`] runs the model on them, [`prefixes`] lets them share pages, [`draft`] serves the model's drafter, and
//! [`vision`] runs its vision tower.

mod draft;
mod prefixes;
mod step;
#[cfg(test)]
mod tests;
mod vision;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use dsc_abi::Packings;
use dsc_abi::executable::{Code, Executable};

pub use self::prefixes::{Hit, Snapshot};
use crate::backend::{Backend, Setup};
use crate::backends;
use crate::comm::LocalRank;
use crate::cuda::SpotChecker;
use crate::error::{Error, Result};
use crate::experts::ExpertStatistics;
use crate::kv::{KvCacheManager, SequenceId, Snapshots};
use crate::options::SessionOptions;
use crate::ranks::{Peers, World};
use crate::tables::Tables;
use crate::weights::Weights;

/// A loaded model, which runs steps of one executable. With several ranks, it is rank 0.
pub struct Session {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    options: SessionOptions,
    /// The KV cache manager of each group of ranks. `snapshots` has an entry for each group too. Only rank 0 tracks
    /// sequences.
    kv_managers: Vec<KvCacheManager>,
    snapshots: Vec<Snapshots>,
    tables: Tables,
    peers: Option<Peers>,
    tower_progress: Option<vision::TowerProgress>,
    /// The time at which the weights' files are next checked for changes.
    next_watch: Instant,
    /// The back end of rank 0. It points into the fields above, so none of them may be replaced.
    backend: Box<dyn Backend>,
}

impl Session {
    /// Loads the code, maps the memory that [`crate::Footprint`] counts and starts the threads. For CUDA code
    /// it opens a GPU for each rank instead, and uploads the weights.
    ///
    /// Steps will run the executable's machine code, so it must come from a source that is trusted.
    pub fn new(executable: Arc<Executable>, weights: Arc<Weights>, options: SessionOptions) -> Result<Self> {
        Self::start(executable, weights, options, None)
    }

    /// Like [`Self::new`], for rank 0 of `world`, whose other ranks [follow](crate::follow).
    pub fn leading(
        world: &World,
        executable: Arc<Executable>,
        weights: Arc<Weights>,
        options: SessionOptions,
    ) -> Result<Self> {
        Self::start(executable, weights, options, Some(world))
    }

    fn start(
        executable: Arc<Executable>,
        weights: Arc<Weights>,
        options: SessionOptions,
        world: Option<&World>,
    ) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        backends::check(&executable, &options)?;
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
        let mut peers = Peers::start(&executable, &weights, &options, world)?;
        let local = peers.as_ref().map_or(LocalRank::ALONE, Peers::local);
        let mut backend = backends::start(Setup {
            executable: &executable,
            weights: &weights,
            options: &options,
            kv_manager: &kv_managers[0],
            tables: &tables,
            local,
        })?;
        peers.as_mut().map(|peers| peers.connect(&mut *backend)).transpose()?;
        let snapshots = groups.map(|_| Snapshots::new(options.pools().snapshots)).collect();
        Ok(Self {
            executable,
            weights,
            options,
            kv_managers,
            snapshots,
            tables,
            peers,
            tower_progress: None,
            next_watch: Instant::now(),
            backend,
        })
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
    pub fn options(&self) -> &SessionOptions {
        &self.options
    }

    /// The name that the CPU or the GPU's driver reports.
    pub fn device_name(&self) -> String {
        self.backend.name()
    }

    /// The sizes and hit counts of rank 0's pools of experts.
    pub fn expert_statistics(&self) -> ExpertStatistics {
        self.backend.expert_statistics()
    }

    /// Loads CUDA code on the simulator, to check it against this session's steps. Both executables must have the same
    /// plans.
    pub fn spot_checker(&self, executable: Arc<Executable>) -> Result<SpotChecker> {
        SpotChecker::new(executable, &self.executable, &self.weights, &self.options)
    }

    /// Returns an error if any rank has failed, after which no step can succeed.
    pub fn check_ranks(&self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::check)
    }

    /// Times every call from now on, and returns the seconds that each call of each plan took since this was last
    /// called.
    ///
    /// A GPU times launches, and their calls get equal shares, so only the sum for a launch is true.
    /// Transfers are not counted.
    pub fn lap(&mut self) -> Result<Vec<Vec<f64>>> {
        self.backend.lap()
    }

    /// Pages this rank's weights in, as a CPU's first step would otherwise have to. Stops early if `is_enough` returns
    /// true.
    pub fn touch_weights(&self, is_enough: impl Fn() -> bool) {
        self.backend.touch_weights(&is_enough);
    }

    /// Has every rank page all its weights in.
    pub fn warm_up(&mut self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), Peers::warm_up)?;
        self.touch_weights(|| false);
        Ok(())
    }

    /// Makes this session use the threads of `other`, if both have the same number. Their steps then take turns.
    pub fn share_threads_of(&mut self, other: &mut Self) {
        if self.options.threads == other.options.threads
            && let Some((own, shared)) = self.backend.team().zip(other.backend.team())
        {
            *own = Arc::clone(shared);
        }
    }

    /// Touches all the memory of a CPU's KV caches now, so that resident memory does not grow as they fill.
    pub fn touch_caches(&mut self) {
        self.backend.touch_caches();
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
    fn propagate_failure<T>(&self, outcome: Result<T>) -> Result<T> {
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
