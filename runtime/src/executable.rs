//! What a compiler hands to the runtime: code, launch lists, a memory plan and a weight table.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use crate::abi::Primitive;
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

impl Executable {
    /// Whether the two make the same calls on the same memory, whatever their code.
    pub fn has_launches_of(&self, other: &Self) -> bool {
        (&self.plans, &self.weights, &self.caches) == (&other.plans, &other.weights, &other.caches)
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

/// The kernels, for one kind of device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    Cpu(CpuCode),
    Cuda(CudaCode),
}

/// Machine code for a CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuCode {
    /// The instruction set, as `std::env::consts::ARCH` spells it.
    pub architecture: String,
    /// The CPU features that the code needs, as `is_x86_feature_detected!` spells them.
    pub features: Vec<String>,
    /// The table through which the code calls primitives.
    pub imports: Vec<Primitive>,
    /// Whether those have to be [invariant](crate::primitives::resolve_invariant).
    pub invariant: bool,
    /// For each of [`Executable::kernels`]. A GPU's host has no code for those that it never runs.
    pub kernels: Vec<CpuKernel>,
}

/// Cubins, and how to launch them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaCode {
    /// In ascending order.
    pub chips: Vec<Chip>,
    pub functions: Vec<CudaFunction>,
    /// For each launch of each plan, but those of the host. One CUDA launch runs all the calls of a plan's launch.
    pub launches: Vec<Vec<CudaLaunch>>,
    /// If any plan has launches for the host.
    pub host: Option<CpuCode>,
    /// The module with the functions that the runtime launches by name, such as the choice of a token.
    pub support_module: usize,
    /// The size of [`Argument::Scratch`].
    pub scratch_bytes: usize,
    /// For each kernel of each plan, at its first call. Nothing that runs depends on them.
    pub estimates: Vec<CudaEstimate>,
}

/// What the compiler expects of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaEstimate {
    pub plan: usize,
    pub kernel: usize,
    pub blocks: u32,
    /// These two are the launch's, and so the most that any of its calls needs.
    pub registers: u32,
    pub shared_bytes: u32,
    /// The least that a typical step reads of weights and caches, and its work on them.
    pub bytes: u64,
    pub multiply_adds: u64,
}

/// The code for one compute capability.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chip {
    /// 90 for sm_90.
    pub sm: u16,
    /// A cubin for each module. All chips have the same modules.
    pub modules: Vec<Vec<u8>>,
}

/// An entry point. Grids and blocks have one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaFunction {
    pub name: String,
    pub module: usize,
    pub threads: u32,
    /// Dynamic shared memory, which may be over the 48 KB that need no opting in.
    pub shared_bytes: u32,
}

/// A launch that is the same in every step: the function reads row counts from the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaLaunch {
    pub function: usize,
    /// For each call, how many blocks of the grid are its own. They come in that order.
    pub blocks: Vec<u32>,
    /// Of 64 bits each. Every weight, constant, pool and table starts at a multiple of 64.
    pub arguments: Vec<Argument>,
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

/// Position-independent code with the signature [`crate::abi::KernelFn`]. It must be loaded at a multiple of 64.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuKernel {
    pub code: Vec<u8>,
    /// Per thread.
    pub scratch_bytes: usize,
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

/// A tensor that kernels read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    pub name: String,
    pub element: Element,
    /// That of the whole tensor, in elements, however many of them share a byte.
    pub shape: Vec<usize>,
    pub role: Role,
    pub part: Part,
}

/// What each rank holds of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Whole,
    /// Rank `r` has the part `r % parts` along this axis.
    Cut {
        axis: usize,
        parts: usize,
    },
    /// Only this rank has it. The stacks of the others go without.
    Owner(usize),
    /// Each is supplied with its own number, as an i32.
    Number,
}

/// How the elements of a weight are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    F32,
    F16,
    Bf16,
    E4M3,
    /// Two in a byte along the last axis, low bits first. Checkpoints declare these bytes as `I8` or `U8`.
    E2M1,
    /// A power of two.
    E8M0,
    I32,
    I64,
    /// The codes of a matrix that is [`crate::abi::Quantized`]. Its shape includes the padding.
    Q8,
    Q4,
}

/// Where a weight comes from and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Plain,
    /// Read by rows that tokens choose, so most of it may never be read.
    Table,
    /// The scales of the weight with this index. Their blocks follow from the two shapes.
    Scales(usize),
    /// Not in the checkpoint: whoever binds the weights gives its bytes.
    Supplied,
}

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
    pub fn is_on_host(&self, launch: usize) -> bool {
        self.host_launches.binary_search(&launch).is_ok()
    }

    /// Where a launch of the device is among [`CudaCode::launches`].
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

/// An address that a kernel is given. Indices refer to the lists of the [`Executable`].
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
