//! Takes a block or a kernel out of its model, and times it alone.
//!
//! A kernel runs within its block, so its inputs are fresh from the kernels before it and its routing is real. Copies of the
//! block with weights of their own take turns, so that weights come from memory, as they do in a step.

mod rig;
mod subject;

pub(crate) use self::rig::cold;
pub use self::rig::{Rig, Shape, Timing};
pub(crate) use self::subject::label_in_layer;
pub use self::subject::{Choice, Subject};
