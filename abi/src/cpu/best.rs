//! The primitives of a streaming top-k, which keeps the `k` best of more scores than are worth storing.
//!
//! The highest scores win, and ties go to the lower id. NaN counts as -∞, and -0 as +0.

/// The size of the state that [`BestBegin`] sets up: a multiple of 64.
pub const fn best_state_bytes(k: usize) -> usize {
    64 + 12 * (2 * k + 64).next_multiple_of(16)
}

/// Starts a streaming top-k, with nothing kept.
#[repr(C)]
#[derive(Debug)]
pub struct BestBegin {
    /// A buffer of [`best_state_bytes`], aligned to 64. Its layout is private to the primitives.
    pub state: *mut u8,
    /// How many ids to keep: at least one.
    pub k: usize,
}

/// Offers the ids `first..first + count`, which are higher than all those offered before.
#[repr(C)]
#[derive(Debug)]
pub struct BestOffer {
    pub state: *mut u8,
    pub scores: *const f32,
    /// The number of scores, which may be zero.
    pub count: usize,
    pub first: usize,
}

/// Writes the kept ids in ascending order, and then zeros up to `k`.
#[repr(C)]
#[derive(Debug)]
pub struct BestEnd {
    pub state: *mut u8,
    pub output: *mut u32,
}
