//! What the compiler and the runtime of dsc have to agree on.
//!
//! This crate depends on no other of the workspace, so both sides use the same types and neither has to build the
//! other. It holds how numbers are stored ([`Format`], [`encoding`], [`Packing`]), how a weight is found in a
//! checkpoint ([`WeightRef`]), what a step ranges over ([`TokenDim`], [`Limits`], [`ParallelConfig`]), the compiled
//! model ([`executable`]), the protocol of a vision tower ([`vision`]), the calling convention of CPU kernels ([`cpu`])
//! and the rules of NVIDIA's platform ([`cuda`]).

pub mod cpu;
pub mod cuda;
pub mod encoding;
mod entry;
pub mod executable;
mod format;
mod limits;
mod packing;
mod parallel;
mod placement;
mod reference;
mod tokens;
mod view;
pub mod vision;

pub use encoding::{Dtype, Encoding};
pub use entry::{Entry, MAX_GUESSES, NativeDrafter};
pub use format::{Format, Packings};
pub use limits::{Limits, PAGE_POSITIONS, Pools};
pub use packing::{Packing, PlaneShape};
pub use parallel::{Collective, MAX_RANKS, ParallelConfig};
pub use placement::{ExpertBudget, MAX_SPLIT_DEVICES, Side, Split, parse_bytes};
pub use reference::{Slice, WeightRef};
pub use tokens::{LocalDim, TokenDim};
pub use view::{PlaneBytes, TensorView};
