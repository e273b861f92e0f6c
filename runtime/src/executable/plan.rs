//! How a step is run: launches of calls, the rows that each covers, and the addresses that it is given.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use super::Transfer;

/// How to run a step of up to `max_rows` tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub max_rows: usize,
    /// The calls of one launch are independent of each other. Threads meet between launches.
    pub launches: Vec<Vec<Call>>,
    /// Those that a GPU leaves to its host, in order.
    pub host_launches: Vec<usize>,
    /// In order, each with the launch that it follows.
    pub transfers: Vec<(usize, Transfer)>,
    /// Where in the arena the logits of the wanted rows are left, as f32.
    pub output: usize,
    /// The bytes of weights that a full step reads, if its choices among stacked matrices are spread evenly.
    pub weight_traffic: u64,
    /// The part of that which a GPU's host reads.
    pub host_weight_traffic: u64,
    /// Twice the multiply-adds with weights in a full step that wants one row for each sequence.
    pub operations: u64,
}

impl Plan {
    /// Whether a GPU leaves this launch to its host.
    pub fn is_on_host(&self, launch: usize) -> bool {
        self.host_launches.binary_search(&launch).is_ok()
    }

    /// Where a launch of the device is among [`super::CudaCode::launches`].
    pub fn device_launch(&self, launch: usize) -> usize {
        launch - self.host_launches.partition_point(|&hosted| hosted < launch)
    }
}

/// A kernel, run for each tile of each block of rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub kernel: usize,
    pub arguments: Vec<Argument>,
    /// If this has no rows, the kernel is not run.
    pub space: Space,
    pub blocks: Blocks,
    /// No block may have more rows.
    pub rows_per_block: usize,
    pub tiles: usize,
    /// The most threads of a CPU that take part, if not all.
    pub threads: Option<NonZeroUsize>,
}

/// How a call's rows are cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blocks {
    /// Anywhere, in `fan_out` rows for each row of the space.
    Rows { fan_out: usize },
    /// So that no block holds rows of two sequences.
    Sequences,
    /// So that no block holds rows of two groups. The call's `argument` opens with `count + 1` starts, as u32.
    Groups { argument: usize, count: usize },
}

/// Which of a step's tokens have a row. Rows keep the order of the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    Tokens,
    /// Those whose logits are asked for.
    Wanted,
    /// Those of sequences that bring at least this many to the step.
    Long(usize),
    /// Those of sequences that bring fewer than this many.
    Short(usize),
    /// Those at most this many positions before their segment's horizon, or after it. The horizon is the segment's
    /// first wanted position. If it wants none, it is the position after its last token or the one that its sequence
    /// has announced, whichever is later.
    Reach(usize),
    /// The tokens of every group of ranks, one group after another: all of them, or those within this reach.
    Pooled(Option<usize>),
}

/// An address that a kernel is given. Indices refer to the lists of the [`super::Executable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Argument {
    /// A buffer in the arena, which is aligned to 64.
    Arena {
        offset: usize,
        bytes: usize,
    },
    Weight(usize),
    /// A table with the address of each of the stack's weights.
    Stack(usize),
    Constant(usize),
    /// The cache's pool: its pages in order of number, or its rings in order of slot.
    Cache(usize),
    /// Every sequence's page numbers in order of position, as u32.
    Pages,
    /// An i32 for each row of the space.
    Table(Space, Field),
    /// For CUDA, as i32: the rows of the space, the sequences that have any, and then the first row of each of those
    /// and the end of the last.
    Runs(Space),
    /// For CUDA: memory that any launch may use until it ends.
    Scratch,
    /// For CUDA: not an address, but this number.
    Number(usize),
}

/// What a table says about each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Field {
    Token,
    Position,
    /// Where its sequence's page numbers start in [`Argument::Pages`].
    FirstPage,
    /// The slot of its sequence, which says where in a ring's pool its entries are.
    Slot,
    /// The same token's row in that space, or -1 if it has none.
    RowIn(Space),
}
