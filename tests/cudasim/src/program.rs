//! A kernel in the form that the machine runs: every operand, constants included, is a slot of the register file.

use std::ops::Range;
use std::sync::Arc;

use crate::lanes::Compute;
pub(crate) use crate::lanes::{Slot, Slots};
use crate::ptx::{Space, Type};

/// Where shared memory appears among generic addresses.
pub(crate) const SHARED_WINDOW: u64 = 1 << 32;
/// Where local memory appears among generic addresses.
pub(crate) const LOCAL_WINDOW: u64 = 2 << 32;
/// The distance between shared variables' addresses. It is so great that no overrun of one lands in another.
pub(crate) const SHARED_STRIDE: u64 = 1 << 22;

/// A decoded kernel.
pub(crate) struct Program {
    pub name: String,
    /// The module's PTX, for quoting in faults.
    pub text: Arc<str>,
    pub param_bytes: Vec<usize>,
    pub max_threads: Option<u32>,
    pub code: Vec<Instruction>,
    /// What the first slots hold. No instruction writes to them.
    pub inputs: Vec<Input>,
    pub slots: usize,
    /// The bytes of each shared variable. Variable `i` has the shared address `(i + 2) * SHARED_STRIDE`, and dynamic
    /// shared memory is at `SHARED_STRIDE`.
    pub shared_variables: Vec<Range<usize>>,
    pub static_shared_bytes: usize,
    pub local_bytes: usize,
}

impl Program {
    /// A line of the PTX with its number, for a message.
    pub(crate) fn quote(&self, line: u32) -> String {
        let words: Vec<_> = self.text.lines().nth(line as usize - 1).unwrap_or("").split_whitespace().collect();
        format!("PTX line {line} `{}`", words.join(" "))
    }
}

/// A value that a kernel only reads: a constant, a parameter or a special register.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Input {
    Constant(u64),
    /// The bytes of a parameter from an offset on.
    Param {
        index: usize,
        offset: usize,
    },
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    LowerLanes,
    DynamicSharedBytes,
}

pub(crate) struct Instruction {
    pub action: Action,
    pub slots: Slots,
    /// The slots of an instruction on matrices, which has too many for `slots`.
    pub many_slots: Vec<Slot>,
    /// How many of the slots are results.
    pub results: u8,
    /// A predicate, and the value that it must have.
    pub guard: Option<(Slot, bool)>,
    pub line: u32,
}

/// The effect of an instruction. Where the order of its slots is not obvious, the variant gives it.
pub(crate) enum Action {
    Compute(Compute),
    /// An `fma` on f32, which is computed like any other instruction but also counted.
    MultiplyAdd(Compute),
    /// A load, whose slots are the elements and then the address.
    Load(Access),
    /// A store, whose slots are the address and then the elements.
    Store(Access),
    /// An atomic, whose slots are the old value, the address and two operands. The function takes the old value and the
    /// operands.
    Atomic(Access, fn(u64, u64, u64) -> u64),
    /// A `cp.async`, whose slots are both addresses and the number of bytes that are read.
    CopyAsync {
        to: Access,
        from: Access,
    },
    /// A bulk prefetch, whose slots are the address and the number of bytes to bring into the L2 cache.
    Prefetch(Access),
    /// A fence whose scope is the device or wider.
    Fence {
        acquires: bool,
        releases: bool,
    },
    /// `griddepcontrol.wait`.
    GridWait,
    /// `griddepcontrol.launch_dependents`.
    GridTrigger,
    ActiveLanes,
    WarpWide(WarpWide),
    Branch(usize),
    Exit,
    Trap,
    /// A block barrier. With a tally, its slots are the result and the predicate.
    Barrier(Option<Tally>),
    /// `barrier.sync` without `.aligned`, which warps may reach at different instructions.
    LooseBarrier,
    /// A collective of some lanes. The slot at this index holds the mask of those that take part.
    Collective(Collective, usize),
}

/// An instruction for which a lane waits for all others of its warp.
#[derive(Clone, Copy)]
pub(crate) enum WarpWide {
    /// `ldmatrix`, whose slots are a result for each matrix and then the address of a row.
    LoadMatrices {
        rows: Access,
        count: usize,
        is_transposed: bool,
    },
    /// `stmatrix`, whose slots are each matrix and then the address of a row.
    StoreMatrices {
        rows: Access,
        count: usize,
        is_transposed: bool,
    },
    /// `movmatrix`, whose slots are the result and an 8 x 8 matrix.
    Transpose,
    /// `mma`, whose slots are four results, four of the left matrix, two of the right, and four to add. A depth of 8 is
    /// padded with zeros.
    Multiply {
        ty: Type,
        depth: u64,
    },
    /// `wgmma`, whose slots are the sums, four of the left matrix or its descriptor, the right matrix's descriptor, and
    /// whether the sums are added to.
    MultiplyAsync(Wgmma),
    RegisterFence,
    ProxyFence,
    Commit(Queue),
    /// A wait until no more than so many groups are left in a queue.
    Wait(Queue, u64),
}

/// The form of a warpgroup's product of 64 rows and a depth of 16.
#[derive(Clone, Copy)]
pub(crate) struct Wgmma {
    pub ty: Type,
    pub columns: usize,
    pub is_negated: bool,
    /// Whether the left operand is transposed, and whether the right one is.
    pub is_transposed: [bool; 2],
}

/// A kind of asynchronous work, which is committed and waited for in groups.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Copies,
    Products,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub space: Space,
    pub ty: Type,
    pub elements: usize,
    pub offset: u64,
    pub order: Order,
}

/// What the memory model promises of an access to global memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Weak,
    /// A load through the read-only cache, which no write reaches.
    ReadOnly,
    /// The access is atomic with the like accesses of its own block.
    Block,
    /// The access is atomic with the like accesses of the whole device.
    Device {
        acquires: bool,
        releases: bool,
    },
}

impl Access {
    pub(crate) const fn words(space: Space, elements: usize, offset: u64) -> Self {
        Self { space, ty: Type::U32, elements, offset, order: Order::Weak }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.ty.bytes() * self.elements
    }
}

/// What the threads at a barrier or a vote learn of each other's predicates.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    Count,
    All,
    Any,
}

impl Tally {
    pub(crate) fn of(self, ayes: u32, voters: u32) -> u32 {
        match self {
            Self::Count => ayes,
            Self::All => (ayes == voters).into(),
            Self::Any => (ayes > 0).into(),
        }
    }
}

/// An instruction for which lanes of a warp wait for each other.
#[derive(Clone, Copy)]
pub(crate) enum Collective {
    Barrier,
    /// A shuffle, whose slots are the result, whether the source lane was in range, the value, the lane or distance,
    /// and the segment.
    Shuffle(Shuffle),
    Ballot,
    Vote(Tally),
    Match,
    /// An election, whose slots are the chosen lane and whether it is this one.
    Elect,
    Reduce(fn(u64, u64, u64) -> u64),
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}
