//! The interface behind which a rank's device runs steps.

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{Executable, Plan};
use dsc_abi::vision::Input;

use crate::buffers::Buffers;
use crate::comm::{Connection, LocalRank};
use crate::error::Result;
use crate::experts::ExpertStatistics;
use crate::kv::{KvCacheManager, Move};
use crate::options::SessionOptions;
use crate::sampling::{Samples, Sampling};
use crate::tables::Tables;
use crate::threads::SharedTeam;
use crate::weights::Weights;

/// The arguments from which a back end is started. It keeps pointers into `kv_manager` and `tables`, so it may run only
/// while they live.
#[derive(Clone, Copy)]
pub(crate) struct Setup<'a> {
    pub(crate) executable: &'a Arc<Executable>,
    pub(crate) weights: &'a Arc<Weights>,
    pub(crate) options: &'a SessionOptions,
    pub(crate) kv_manager: &'a KvCacheManager,
    pub(crate) tables: &'a Tables,
    pub(crate) local: LocalRank,
}

/// The part of a plan to run.
#[derive(Clone, Copy)]
pub(crate) enum Portion {
    /// One launch, with the transfers that follow it.
    Launch(usize),
    Whole,
}

/// One rank's device, with its code, its weights and the memory that steps write. The device is idle between calls.
pub(crate) trait Backend: Send {
    /// The name that the CPU or the GPU's driver reports.
    fn name(&self) -> String;

    /// Creates the rank's communicators, which has to come first if there are other ranks. Returns once the other ranks
    /// of its collectives have done the same.
    fn connect(&mut self, connection: Connection<'_>) -> Result<()>;

    /// Pages in the weights that the CPU reads, stopping early if `is_enough` returns true.
    fn touch_weights(&self, is_enough: &dyn Fn() -> bool);

    /// Makes all the memory of the KV caches resident.
    fn touch_caches(&mut self);

    /// Turns timing on, and returns the seconds of each call of each plan since the last lap. See
    /// [`crate::Session::lap`].
    fn lap(&mut self) -> Result<Vec<Vec<f64>>>;

    fn expert_statistics(&self) -> ExpertStatistics;

    /// Copies ranges of bytes within or between the KV caches.
    fn copy(&mut self, moves: &mut dyn Iterator<Item = Move>) -> Result<()>;

    /// Copies some bytes of a KV cache to the host.
    fn read(&mut self, cache: usize, bytes: Range<usize>) -> Result<Vec<u8>>;

    /// Copies `bytes` to `offset` in the arena of every side.
    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Copies some bytes of the last device's arena to the host.
    fn read_arena(&mut self, bytes: Range<usize>) -> Result<Vec<u8>>;

    /// Fills an `input` of `plan` from `first_row` on, unless the plan does not read it. The rows must fit the plan.
    fn supply(&mut self, plan: &Plan, input: Input, first_row: usize, rows: &[u8]) -> Result<()> {
        let Some(&(_, id)) = plan.inputs.iter().find(|(read, _)| *read == input) else { return Ok(()) };
        let buffer = &plan.buffers[id.0];
        self.write_arena(buffer.bytes.start + buffer.contents.bytes(first_row), rows)
    }

    /// Fills the inputs of the step that `tables` describe.
    fn supply_step(&mut self, plan: &Plan, tables: &Tables) -> Result<()> {
        tables.embeddings().try_for_each(|(first_row, rows)| self.supply(plan, Input::Embeddings, first_row, rows))
    }

    /// The threads that run the rank's CPU code, if it has any.
    fn team(&mut self) -> Option<&mut SharedTeam>;

    /// Brings the device's copy of the page `table` up to date in the `stale` ranges.
    fn send_pages(&mut self, table: &[u32], stale: &mut dyn Iterator<Item = Range<usize>>) -> Result<()>;

    /// Runs a `portion` of a plan.
    ///
    /// # Safety
    /// `tables` must have been filled for this plan with a checked batch that fits it and has its pages, and any
    /// launches before one that is named must have run since. What the [`Setup`] pointed to must be alive.
    unsafe fn run(&mut self, plan: usize, portion: Portion, tables: &Tables) -> Result<()>;

    /// Runs a whole plan, and samples each output row where its logits are.
    ///
    /// # Safety
    /// The conditions of [`Self::run`] must hold. `rows` must have an entry for each output row, and must have been
    /// checked.
    unsafe fn run_sampling(&mut self, plan: usize, tables: &Tables, rows: &[Sampling]) -> Result<Samples>;

    /// Makes the first `rows` rows of a step's logits available through [`Self::logits`].
    fn fetch_logits(&mut self, plan: usize, rows: usize) -> Result<()>;

    fn logits(&self, plan: usize, rows: usize) -> &[f32];

    /// The memory that `launch` has just worked on. For a GPU it is a copy, which has only the pages and rings that the
    /// sequences of `kv_manager` hold.
    fn buffers(&mut self, plan: usize, launch: usize, kv_manager: &KvCacheManager) -> Result<&mut Buffers>;
}
