//! How a step is run: launches of calls, the rows that each covers, and the addresses that it is given.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use super::{Buffer, BufferId, Transfer};
use crate::vision::Input;
use crate::{Entry, Side, TokenDim};

/// How to run a step of `entry` with up to `max_rows` tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub entry: Entry,
    pub max_rows: usize,
    /// The calls of each launch, which are independent of each other. Threads synchronise between launches.
    pub launches: Vec<Vec<Call>>,
    /// The indices of the launches that a GPU leaves to its host, in order.
    pub host_launches: Vec<usize>,
    /// The first launch of each device after the first. It is empty unless layers are split over several devices.
    pub device_starts: Vec<usize>,
    /// The transfers in order, each with the index of the launch that it follows.
    pub transfers: Vec<(usize, Transfer)>,
    pub buffers: Vec<Buffer>,
    /// The buffers that the runtime fills before the first launch, on every side.
    pub inputs: Vec<(Input, BufferId)>,
    /// The buffer in which the logits, or a vision tower's embeddings, are left, as f32. A bare block has none.
    pub output: Option<BufferId>,
    /// The buffer of the residual stream after each layer.
    pub layers: Vec<BufferId>,
    /// The bytes of weights that a full step reads, if its tokens are routed evenly among the experts.
    pub weight_traffic: u64,
    /// The part of `weight_traffic` that a GPU's host reads.
    pub host_weight_traffic: u64,
    /// The FLOPs of matmuls with weights, at two for a multiply-add, in a full step with one output row for each
    /// sequence.
    pub operations: u64,
    /// The FLOPs of attention in that step.
    pub attention_operations: u64,
}

impl Plan {
    /// The FLOPs of a step of `rows` tokens, counting attention only among those tokens.
    pub fn operations_on(&self, rows: usize) -> f64 {
        let filled = rows as f64 / self.max_rows as f64;
        filled * (self.operations as f64 + filled * self.attention_operations as f64)
    }

    /// The offset of the logits in the arena.
    pub fn logits_offset(&self) -> usize {
        self.output.map_or(0, |output| self.buffers[output.0].bytes.start)
    }

    /// Whether a GPU leaves this launch to its host.
    pub fn is_on_host(&self, launch: usize) -> bool {
        self.host_launches.binary_search(&launch).is_ok()
    }

    pub fn side_of(&self, launch: usize) -> Side {
        match self.is_on_host(launch) {
            true => Side::Host,
            false => Side::Device(self.device_starts.partition_point(|&start| start <= launch)),
        }
    }

    /// The index in [`super::CudaCode::launches`] of a `launch` that runs on a device.
    pub fn device_launch(&self, launch: usize) -> usize {
        launch - self.host_launches.partition_point(|&hosted| hosted < launch)
    }
}

/// One use of a kernel, which is run for each tile of each block of rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub kernel: usize,
    pub arguments: Vec<Argument>,
    /// The tokens that the kernel runs over. If a step has none of them, the kernel is not run.
    pub dim: TokenDim,
    pub blocks: Blocks,
    /// The most rows that a block may have.
    pub rows_per_block: usize,
    pub tiles: usize,
    /// The most threads of a CPU that take part, if not all.
    pub threads: Option<NonZeroUsize>,
    /// The calls whose results this one reads, directly or through a collective, in order. All are in earlier launches.
    ///
    /// These are the edges of the data flow. Buffers are reused by launch, so an order that keeps only these edges also
    /// has to respect [`Buffer::live`].
    pub depends_on: Vec<CallId>,
}

/// The position of a call in its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId {
    pub launch: usize,
    /// The call's index within its launch.
    pub call: usize,
}

/// How a call's rows are cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blocks {
    /// Blocks may be cut anywhere. There are `fan_out` rows for each row of the dimension.
    Rows { fan_out: usize },
    /// No block holds rows of two sequences.
    Sequences,
    /// No block holds rows of two experts. The call's `argument` opens with the `count + 1` starts of their groups, as
    /// u32.
    Groups { argument: usize, count: usize },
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
    /// The KV cache's pool: its pages in order of number, or its rings in order of slot.
    Cache(usize),
    /// The page table: every sequence's page numbers in order of position, as u32.
    Pages,
    /// An i32 for each row of the dimension.
    Table(TokenDim, Field),
    /// A table of i32, for CUDA only: the number of rows in the dimension, the number of sequences that have any, and
    /// then the first row of each such sequence and the end of the last.
    Runs(TokenDim),
    /// Memory that any launch may use until it ends, for CUDA only.
    Scratch,
    /// A number that is passed in place of an address, for CUDA only.
    Number(usize),
}

/// A fact about each row of a token dimension, which the runtime tabulates for kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Field {
    Token,
    Position,
    /// The position of the last token that the row's sequence brings to the step.
    LastPosition,
    /// The first row of the row's sequence in [`TokenDim::Tokens`].
    FirstRow,
    /// How many tokens the row's sequence brings to the step.
    Length,
    /// Where the page numbers of the row's sequence start in [`Argument::Pages`].
    FirstPage,
    /// The slot of the row's sequence, which says where in a ring's pool its entries are.
    Slot,
    /// The same token's row in the given dimension, or -1 if it has none.
    RowIn(TokenDim),
}
