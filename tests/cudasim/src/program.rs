//! A kernel in the form that the machine runs: every operand, constants included, is a slot of the register file.

use std::ops::Range;
use std::sync::Arc;

use crate::machine::lanes::Compute;
use crate::ptx::{Space, Type};

/// Where shared memory appears among generic addresses.
pub(crate) const SHARED_WINDOW: u64 = 1 << 32;
/// Where local memory appears among generic addresses.
pub(crate) const LOCAL_WINDOW: u64 = 2 << 32;
/// The distance between shared variables' addresses. It is so great that no overrun of one lands in another.
pub(crate) const SHARED_STRIDE: u64 = 1 << 22;

pub(crate) type Slot = u32;
/// An instruction's results and then its sources. Those that it does not have are slot 0.
pub(crate) type Slots = [Slot; 9];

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
    /// Variable `i` has the shared address `(i + 2) * SHARED_STRIDE`. Dynamic shared memory is at `SHARED_STRIDE`.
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
    /// In place of `slots`, for an instruction on matrices.
    pub many_slots: Vec<Slot>,
    /// How many of the slots are results.
    pub results: u8,
    /// A predicate, and the value that it must have.
    pub guard: Option<(Slot, bool)>,
    pub line: u32,
}

pub(crate) enum Action {
    Compute(Compute),
    /// The same, but counted.
    MultiplyAdd(Compute),
    /// Slots: the elements, the address.
    Load(Access),
    /// Slots: the address, the elements.
    Store(Access),
    /// Slots: the old value, the address, two operands. The function takes the old value and the operands.
    Atomic(Access, fn(u64, u64, u64) -> u64),
    /// Slots: both addresses, and how many of the bytes are read.
    CopyAsync {
        to: Access,
        from: Access,
    },
    /// Slots: the address, and how many bytes are brought into the L2 cache.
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
    Together(Together),
    Branch(usize),
    Exit,
    Trap,
    /// Slots, with a tally: its result, the predicate.
    Barrier(Option<Tally>),
    /// `barrier.sync` without `.aligned`, which warps may reach at different instructions.
    LooseBarrier,
    /// The slot at this index holds the mask of the lanes that take part.
    Collective(Collective, usize),
}

/// An instruction for which a lane waits for all others of its warp.
#[derive(Clone, Copy)]
pub(crate) enum Together {
    /// Slots: a result for each matrix, the address of a row.
    LoadMatrices {
        rows: Access,
        count: usize,
        is_transposed: bool,
    },
    /// Slots: each matrix, the address of a row.
    StoreMatrices {
        rows: Access,
        count: usize,
        is_transposed: bool,
    },
    /// Slots: the result, an 8 x 8 matrix.
    Transpose,
    /// Slots: four results, four of the left matrix, two of the right, four to add. A depth of 8 is padded with zeros.
    Multiply {
        ty: Type,
        depth: u64,
    },
    /// Slots: the sums, four of the left matrix or its descriptor, the right one's, whether the sums are added to.
    MultiplyAsync(Wgmma),
    RegisterFence,
    ProxyFence,
    Commit(Queue),
    /// Until no more than so many groups are left.
    Wait(Queue, u64),
}

/// The form of a warpgroup's product of 64 rows and a depth of 16.
#[derive(Clone, Copy)]
pub(crate) struct Wgmma {
    pub ty: Type,
    pub columns: usize,
    pub is_negated: bool,
    /// For the left operand and the right.
    pub is_transposed: [bool; 2],
}

/// Asynchronous work, which is waited for in groups.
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
    /// It is atomic with the like accesses of its own block.
    Block,
    /// It is atomic with the like accesses of the whole device.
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
    /// Slots: the result, whether the source lane was in range, the value, the lane or distance, the segment.
    Shuffle(Shuffle),
    Ballot,
    Vote(Tally),
    Match,
    /// Slots: the chosen lane, and whether it is this one.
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
