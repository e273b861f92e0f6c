//! What a compiler hands to the runtime: code, launch lists with their dependencies, a buffer table and a weight table.
//!
//! An artifact encodes these types by position, so adding or moving a field or a variant needs a new format version.

mod buffer;
mod code;
mod memory;
mod plan;
mod transfer;
mod validate;
mod weight;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::buffer::{Buffer, BufferId, Contents};
pub use self::code::{Chip, Code, CpuCode, CpuKernel, CudaCode, CudaEstimate, CudaFunction, CudaLaunch};
pub use self::memory::{Home, Homes, HostWeights};
pub use self::plan::{Argument, Blocks, Call, CallId, Field, Plan};
pub use self::transfer::{Filled, GraphSegment, Routing, Transfer};
pub use self::validate::validate_weights;
pub use self::weight::{Part, Role, Weight};
use crate::vision::VisionTower;
use crate::{Entry, Limits, NativeDrafter, ParallelConfig};

/// One compiled model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Executable {
    pub code: Code,
    /// The name of each compiled kernel. Kernels that differ only in their schedules have the same name.
    pub kernels: Vec<String>,
    pub weights: Vec<Weight>,
    /// The stacks of expert weights, each a list of indices into `weights`.
    pub stacks: Vec<Vec<usize>>,
    /// Each constant, as raw 32-bit words. A 64-bit integer is two, low word first.
    pub constants: Vec<Vec<u32>>,
    pub caches: Vec<Cache>,
    /// The index of each cache that has a name.
    pub cache_names: BTreeMap<String, usize>,
    /// The plans, in order of entry point and then of `max_rows`. The first is the main model's for one token.
    pub plans: Vec<Plan>,
    /// The drafter whose entry points follow the main one.
    pub drafter: Option<NativeDrafter>,
    /// The vision tower, whose one plan comes last.
    pub vision: Option<VisionTower>,
    /// The size of the one arena that all plans use. The vision tower has a part to itself, so that other steps can run
    /// between its launches.
    pub arena_bytes: usize,
    /// The number of token ids, which in a model is also the number of logits in one row of the output.
    pub vocabulary: usize,
    /// The limits of each data-parallel replica.
    pub limits: Limits,
    pub layout: ParallelConfig,
    /// The IR that the executable was compiled from, for the tools that check and profile it. The runtime never reads
    /// it.
    pub debug_info: Vec<u8>,
}

impl Executable {
    /// Whether both executables make the same calls on the same memory, whatever their machine code.
    pub fn has_launches_of(&self, other: &Self) -> bool {
        (&self.plans, &self.weights, &self.caches) == (&other.plans, &other.weights, &other.caches)
    }

    /// The index of the main model's smallest plan that takes a step of `rows` tokens.
    pub fn plan_for(&self, rows: usize) -> usize {
        self.plans.partition_point(|plan| plan.entry == Entry::Main && plan.max_rows < rows)
    }

    /// The index of the smallest plan of `entry` that takes a step of `rows` tokens, if any does.
    pub fn plan_of(&self, entry: Entry, rows: usize) -> Option<usize> {
        self.plans.iter().position(|plan| plan.entry == entry && plan.max_rows >= rows)
    }

    /// The limits of a step of `entry`, in a session with these `limits`.
    pub fn limits_of(&self, entry: Entry, limits: Limits) -> Limits {
        self.vision.filter(|_| entry == Entry::Vision).map_or(limits, VisionTower::limits)
    }

    /// The numbers in one output row of `entry`.
    pub fn output_width(&self, entry: Entry) -> usize {
        let logits = if self.is_block() { 0 } else { self.vocabulary };
        self.vision.filter(|_| entry == Entry::Vision).map_or(logits, |tower| tower.width)
    }

    /// Whether this is a bare block rather than a model, so that its steps give no logits.
    pub fn is_block(&self) -> bool {
        self.plans.iter().all(|plan| plan.output.is_none())
    }

    /// How many devices the layers are split over.
    pub fn devices(&self) -> usize {
        1 + self.plans[0].device_starts.len()
    }

    /// The machine code that a CPU runs: all of a CPU's executable, or the host's part of a GPU's.
    pub fn cpu_code(&self) -> Option<&CpuCode> {
        match &self.code {
            Code::Cpu(code) => Some(code),
            Code::Cuda(code) => code.host.as_ref(),
        }
    }

    /// Whether a CPU runs this launch.
    pub fn is_on_cpu(&self, plan: &Plan, launch: usize) -> bool {
        matches!(self.code, Code::Cpu(_)) || plan.is_on_host(launch)
    }

    /// The calls of `plan` that a CPU runs.
    pub fn cpu_calls<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a Call> + Clone {
        plan.launches
            .iter()
            .enumerate()
            .filter(|&(launch, _)| self.is_on_cpu(plan, launch))
            .flat_map(|(_, calls)| calls)
    }
}

/// A KV cache: what a sequence keeps from one step for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cache {
    /// A paged cache, with `page_bytes` for every [`crate::PAGE_POSITIONS`] positions. All paged caches share page
    /// numbers.
    Paged { page_bytes: usize },
    /// A sliding-window cache. It holds the latest `positions` entries of each of `max_batch` slots: position `p` of
    /// the sequence in slot `s` is entry `s · positions + p % positions`.
    ///
    /// A step reads back at most `window - 1` positions before its first token, so `positions` is at least
    /// `window - 1 + max_rows`. Kernels read only entries that their sequence wrote, so slots are never cleared.
    ///
    /// With a window of 1, it hands tensors from one entry point to another. It may then be shorter than a step.
    Ring { entry_bytes: usize, positions: usize, window: usize },
}
