//! The contract between generated CPU code and the runtime.
//!
//! Every struct here is a run of 8-byte words, so a code generator fills one by storing its fields in order. Strides
//! count elements, not bytes. No pointer is assumed to be aligned, not even to its element: weights are used where they
//! lie in a checkpoint. Any change here needs a new artifact format version.

mod best;
mod encoded;
pub mod int16;

use serde::{Deserialize, Serialize};

pub use self::best::{BestBegin, BestEnd, BestOffer, best_state_bytes};
pub use self::encoded::{DecodeRow, DotEncoded, EncodedDot, Packed, RoundToInt8, int8_block_bytes};
use crate::Encoding;
use crate::encoding::BlockFloat;

/// Bytes of per-thread memory, aligned to 64, that a primitive may use during one call.
pub const WORKSPACE_BYTES: usize = 512 << 10;

/// The float format of a weight, a KV cache or a staged tile that a primitive reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Storage {
    F32,
    F16,
    Bf16,
}

impl Storage {
    /// Bytes in one number.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

/// A generated kernel. One call computes one tile of one block of rows.
pub type KernelFn = unsafe extern "C" fn(item: *const WorkItem);

/// A primitive. It receives the argument struct that its [`Primitive`] variant names.
pub type PrimitiveFn = unsafe extern "C" fn(arguments: *const u8);

/// The argument of a kernel: the one tile of one block of rows that it is to compute.
#[repr(C)]
#[derive(Debug)]
pub struct WorkItem {
    /// The address of each of the kernel's parameters.
    pub arguments: *const *const u8,
    /// The function for each of the artifact's imported primitives, in the order of the imports.
    pub primitives: *const PrimitiveFn,
    /// The scratch memory that holds this thread's stages, aligned to 64.
    pub scratch: *mut u8,
    /// This thread's workspace for primitives, of [`WORKSPACE_BYTES`].
    pub workspace: *mut u8,
    pub first_row: usize,
    /// The number of rows in the block: at least one.
    pub rows: usize,
    /// The expert that the rows are routed to, in a grouped matmul.
    pub group: usize,
    pub tile: usize,
    /// Zero when `scratch` still holds this block's prologue from the thread's previous call.
    pub run_prologue: usize,
}

/// A hand-written SIMD routine that generated code calls. Each variant names the struct that holds its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Primitive {
    /// [`Dot`] of f32 inputs with weights stored as `[columns, depth]`.
    Dot(Storage),
    /// [`Dot`] of bf16 inputs with bf16 weights stored as `[columns, depth]`.
    DotBf16,
    /// [`Dot`] of f32 inputs with weights stored as `[depth, columns]`.
    DotTransposed(Storage),
    /// Starts an online softmax: see [`AttendBegin`].
    AttendBegin,
    /// [`AttendTile`] over keys and values stored this way.
    AttendTile(Storage),
    /// Ends an online softmax: see [`AttendEnd`].
    AttendEnd,
    /// [`Apply`] of this function.
    Apply(Function),
    /// Finds the largest values of a row: see [`TopK`].
    TopK,
    /// Sorts top-k ids by expert: see [`SortGroups`].
    SortGroups,
    /// [`DotEncoded`] with weights of this encoding.
    DotEncoded(Encoding, EncodedDot),
    /// [`RoundToInt8`], for a matmul with weights of this encoding.
    RoundToInt8(Encoding),
    /// Decodes one row of a matrix of this encoding: see [`DecodeRow`].
    DecodeRow(Encoding),
    /// Writes the codes and scales of a [`Packed`].
    Pack(BlockFloat),
    /// Writes the numbers of a [`Packed`].
    Unpack(BlockFloat),
    /// Starts a streaming top-k: see [`BestBegin`].
    BestBegin,
    /// Adds scores to a streaming top-k: see [`BestOffer`].
    BestOffer,
    /// Ends a streaming top-k: see [`BestEnd`].
    BestEnd,
    /// Starts the next part of an online softmax: see [`AttendNextPart`].
    AttendNextPart,
    /// [`AttendBegin`] of a softmax whose products are in [`int16`].
    AttendBeginInt16,
    /// [`AttendTile`] of a softmax whose products are in [`int16`], over keys and values stored this way.
    AttendTileInt16(Storage),
    /// [`Dot`] of bf16 inputs with bf16 weights stored as `[depth, columns]`. The depth is even.
    DotBf16Transposed,
}

/// An element-wise function that is too long to emit in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Function {
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
}

/// A matmul of one tile: `output[r, c] = Σ input[r, d] · weights[c, d]`, summed in f32. Every size is at least one.
#[repr(C)]
#[derive(Debug)]
pub struct Dot {
    pub input: *const u8,
    pub input_stride: usize,
    pub weights: *const u8,
    /// The distance between the weights' stored rows.
    pub weight_stride: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How many bytes ahead to prefetch weights.
    pub prefetch: usize,
    pub workspace: *mut u8,
}

/// The most parts that one softmax can have: see [`AttendNextPart`].
pub const MOST_JOINED_PARTS: usize = 4;

/// The size of the state that [`AttendBegin`] sets up for up to `queries` queries (rows times heads) and `parts` parts.
pub const fn attend_state_bytes(queries: usize, key_width: usize, value_width: usize, parts: usize) -> usize {
    let sums = value_width.next_multiple_of(16) + 2;
    256 + 4 * queries.next_multiple_of(16) * (key_width.next_multiple_of(16) + 2 + parts * sums)
}

/// Starts a causal online softmax for `rows` consecutive positions, each with `heads` queries that share their keys.
#[repr(C)]
#[derive(Debug)]
pub struct AttendBegin {
    /// A buffer of [`attend_state_bytes`], aligned to 64. Its layout is private to the primitives.
    pub state: *mut u8,
    pub queries: *const f32,
    pub row_stride: usize,
    pub head_stride: usize,
    pub rows: usize,
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The position of the first row.
    pub position: usize,
    /// The bits of the f32 that multiplies each score.
    pub scale_bits: usize,
}

/// Adds the keys and values of between one and [`crate::PAGE_POSITIONS`] consecutive positions to an online softmax. A
/// row sees the positions up to its own, which may be none of them.
#[repr(C)]
#[derive(Debug)]
pub struct AttendTile {
    pub state: *mut u8,
    pub keys: *const u8,
    pub key_stride: usize,
    /// The first value, which may be at the same address as `keys`.
    pub values: *const u8,
    pub value_stride: usize,
    pub count: usize,
    /// The position of the first key.
    pub position: usize,
    pub workspace: *mut u8,
}

/// Saves the running sums of an online softmax, and starts new ones for the same queries. [`AttendEnd`] joins such
/// parts with the same arithmetic that combines the results of split-KV attention, so the two give the same bits.
#[repr(C)]
#[derive(Debug)]
pub struct AttendNextPart {
    pub state: *mut u8,
}

/// Writes each query's weighted mean of values: zeros if it saw no key.
#[repr(C)]
#[derive(Debug)]
pub struct AttendEnd {
    pub state: *mut u8,
    pub output: *mut f32,
    pub row_stride: usize,
    pub head_stride: usize,
    /// If not zero, each mean is followed by the logarithm of its softmax denominator: `f32::MIN` if it saw no key.
    pub with_log_sum: usize,
}

/// An element-wise function of a run of numbers: `output[i] = f(input[i])`. The two may be the same memory.
#[repr(C)]
#[derive(Debug)]
pub struct Apply {
    pub input: *const f32,
    pub output: *mut f32,
    pub len: usize,
}

/// The indices of the `k ≤ len` largest values, best first. Ties go to the lower index, and NaN counts as -∞.
#[repr(C)]
#[derive(Debug)]
pub struct TopK {
    pub values: *const f32,
    pub len: usize,
    pub k: usize,
    pub output: *mut u32,
}

/// Sorts `slots` top-k ids by group (that is, by expert), stably. An id past the last group counts as the last.
///
/// `output` receives `groups + 1` starts, then two numbers for each `i < slots`: the slot that sorts to place `i`, and
/// the place that slot `i` sorts to.
#[repr(C)]
#[derive(Debug)]
pub struct SortGroups {
    pub choices: *const u32,
    pub slots: usize,
    pub groups: usize,
    pub output: *mut u32,
}
