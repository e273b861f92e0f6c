//! What a compiler hands to the runtime: code, launch lists, a memory plan and a weight table.
//!
//! An artifact encodes these types by position, so adding or moving a field or a variant needs a new format version.

mod code;
mod plan;
mod weight;

use serde::{Deserialize, Serialize};

pub use self::code::{Chip, Code, CpuCode, CpuKernel, CudaCode, CudaEstimate, CudaFunction, CudaLaunch};
pub use self::plan::{Argument, Blocks, Call, Field, Plan, Space};
pub use self::weight::{Element, Part, Role, Weight};
pub use crate::transfer::{Exchange, Filled, Transfer};

/// One compiled model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Executable {
    pub code: Code,
    /// The name of each distinct kernel.
    pub kernels: Vec<String>,
    pub weights: Vec<Weight>,
    /// Indices into `weights`.
    pub stacks: Vec<Vec<usize>>,
    /// Raw words. A 64-bit integer is two, low word first.
    pub constants: Vec<Vec<u32>>,
    pub caches: Vec<Cache>,
    /// In order of `max_rows`. The first is for one token, and the last takes the largest step.
    pub plans: Vec<Plan>,
    /// The size of the one arena that all plans use.
    pub arena_bytes: usize,
    /// Logits in one row of the output.
    pub vocabulary: usize,
    /// For each group of ranks.
    pub limits: Limits,
    pub layout: Layout,
}

impl Executable {
    /// Whether the two make the same calls on the same memory, whatever their code.
    pub fn has_launches_of(&self, other: &Self) -> bool {
        (&self.plans, &self.weights, &self.caches) == (&other.plans, &other.weights, &other.caches)
    }

    /// The number of the smallest plan that takes a step of `rows` tokens.
    pub fn plan_for(&self, rows: usize) -> usize {
        self.plans.partition_point(|plan| plan.max_rows < rows)
    }

    /// All of a CPU's code, or that of a GPU's host.
    pub(crate) fn cpu_code(&self) -> Option<&CpuCode> {
        match &self.code {
            Code::Cpu(code) => Some(code),
            Code::Cuda(code) => code.host.as_ref(),
        }
    }

    /// Whether a CPU runs this launch.
    pub(crate) fn is_on_cpu(&self, plan: &Plan, launch: usize) -> bool {
        matches!(self.code, Code::Cpu(_)) || plan.is_on_host(launch)
    }

    /// The calls of `plan` that a CPU runs.
    pub(crate) fn cpu_calls<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a Call> + Clone {
        plan.launches
            .iter()
            .enumerate()
            .filter(|&(launch, _)| self.is_on_cpu(plan, launch))
            .flat_map(|(_, calls)| calls)
    }
}

/// `dp` groups of `tp` consecutive ranks, all of which run the same code. Each group has sequences of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub tp: usize,
    pub dp: usize,
    /// One, or all ranks, if they share experts out.
    pub ep: usize,
}

impl Layout {
    pub const SINGLE: Self = Self { tp: 1, dp: 1, ep: 1 };

    pub fn ranks(self) -> usize {
        self.tp.saturating_mul(self.dp)
    }
}

/// The sizes that memory is planned for. Each is at least one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Positions in one sequence.
    pub max_context: usize,
    /// Sequences in flight.
    pub max_batch: usize,
    /// Tokens in one step, over all its sequences.
    pub max_rows: usize,
    /// Rows of logits from one step.
    pub max_wanted: usize,
}

impl Limits {
    /// Each limit under the name that users know it by.
    pub(crate) fn by_name(self) -> [(&'static str, usize); 4] {
        [
            ("--max-context", self.max_context),
            ("--max-batch", self.max_batch),
            ("--prefill-chunk", self.max_rows),
            ("the limit on rows of logits", self.max_wanted),
        ]
    }
}

/// What a sequence keeps from one step for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cache {
    /// Holds `page_bytes` for every [`crate::abi::PAGE_POSITIONS`] positions. All paged caches share page numbers.
    Paged { page_bytes: usize },
    /// Holds the latest `positions` entries of each of `max_batch` slots: position `p` of the sequence in slot `s` is
    /// entry `s · positions + p % positions`.
    ///
    /// A step reads back at most `window - 1` positions before its first token, so `positions` is at least
    /// `window - 1 + max_rows`. Kernels read only entries that their sequence wrote, so slots are never cleared.
    Ring { entry_bytes: usize, positions: usize, window: usize },
}
