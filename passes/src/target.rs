//! What the passes assume about the machine and about the steps that it will run.

use dsc_ir::{Rows, Space};

use crate::Work;

/// A device, as the cost model sees it. Rates are for all workers together, in units per second.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// How many work items run at once.
    pub workers: usize,
    pub launch_seconds: f64,
    pub bytes_per_second: f64,
    /// In contractions and attention.
    pub multiply_adds_per_second: f64,
    /// In element-wise code.
    pub maps_per_second: f64,
    /// Whether a worker that takes several tiles of one block computes the block's prologue only once.
    pub keeps_prologue: bool,
    /// Whether kernels are cut finer than the sizes below, where those would leave workers idle.
    pub spreads: bool,
    /// The most rows in a work item of a row kernel.
    pub row_kernel_rows: usize,
    /// The most parts that attention is split into. Each costs the combination another pass over the result.
    pub attention_parts: usize,
    /// Positions in a page of a cache.
    pub page_positions: usize,
    /// The most rows that meet one tile of weights.
    pub block_rows: usize,
    /// The columns of a tile of weights, for few rows and for many.
    pub tile_columns: [usize; 2],
    /// The most bytes of queries and running sums that one attention work item should hold.
    pub attention_bytes: usize,
    /// How many bytes ahead a product asks for its weights.
    pub prefetch: usize,
    /// For a device with memory of its own.
    pub host: Option<Box<Host>>,
}

/// The CPU beside a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub target: Target,
    /// Of copies to the device.
    pub link_bytes_per_second: f64,
}

impl Target {
    /// A launch takes its fixed cost plus the time of its kernels, but no less than its longest work item.
    pub fn seconds(&self, launch: impl Iterator<Item = Work>) -> f64 {
        let (total, longest) =
            launch.fold((0.0, 0.0), |(total, longest), work| (total + work.seconds, work.item_seconds.max(longest)));
        self.launch_seconds + f64::max(total, longest)
    }
}

/// The sizes that memory is planned for. Each is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one sequence.
    pub max_context: usize,
    /// Sequences in one step.
    pub max_batch: usize,
    /// Tokens in one step.
    pub max_rows: usize,
    /// Tokens of one step whose logits are asked for.
    pub max_wanted: usize,
}

/// The step that a plan is chosen for: one sequence brings a chunk, and each other one brings a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) rows: usize,
    pub(crate) wanted: usize,
    pub(crate) sequences: usize,
    /// Positions that each sequence has cached already.
    pub(crate) depth: usize,
    /// Groups of ranks, each of which has such a step.
    pub(crate) groups: usize,
}

impl Workload {
    /// Attention is planned for this depth. Much less and it is too cheap to matter; more changes no choice.
    const TYPICAL_DEPTH: usize = 2048;

    pub(crate) fn new(rows: usize, limits: Limits) -> Self {
        Self {
            rows,
            wanted: limits.max_wanted.min(rows),
            sequences: limits.max_batch.min(rows),
            depth: limits.max_context.saturating_sub(rows).min(Self::TYPICAL_DEPTH),
            groups: 1,
        }
    }

    /// The most rows that any step of this plan can have.
    pub(crate) fn capacity(&self, rows: Rows) -> usize {
        rows.fan_out()
            * match rows.space {
                Space::Tokens | Space::Long(_) | Space::Reach(_) => self.rows,
                Space::Wanted => self.wanted,
                Space::Short(limit) => self.rows.min(self.sequences * limit.saturating_sub(1)).max(1),
                Space::Pooled(_) => self.groups * self.capacity(rows.space.own().into()),
            }
    }

    /// The sequences in `space` during the typical step, as pairs of how many there are and how many rows each has.
    /// Every token counts as within reach, as those of a prompt's last chunks are.
    pub(crate) fn runs(&self, space: Space) -> impl Iterator<Item = (usize, usize)> {
        let (groups, space) = (if space == space.own() { 1 } else { self.groups }, space.own());
        let others = self.sequences - 1;
        let chunk = if space == Space::Wanted { self.wanted.saturating_sub(others).max(1) } else { self.rows - others };
        [(groups, chunk), (groups * others, 1)].into_iter().filter(move |&(count, len)| match space {
            Space::Tokens | Space::Wanted | Space::Reach(_) | Space::Pooled(_) => count > 0,
            Space::Long(least) => count > 0 && len >= least,
            Space::Short(limit) => count > 0 && len < limit,
        })
    }

    /// The share of the typical step's tokens that lie within `reach` of its wanted ones.
    pub(crate) fn share_within(&self, reach: usize) -> f64 {
        ((self.wanted + reach) as f64 / self.rows as f64).min(1.0)
    }

    /// The rows of the typical step.
    pub(crate) fn typical(&self, rows: Rows) -> usize {
        self.runs(rows.space).map(|(count, len)| count * len).sum::<usize>() * rows.fan_out()
    }
}
