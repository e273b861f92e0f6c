//! The bookkeeping of the KV cache: sequences, their pages and the snapshots of their rings. Nothing here touches a
//! device.

mod batch;
mod history;
mod manager;
mod pages;
mod sequence;
pub(crate) mod snapshots;

pub(crate) use self::batch::Batch;
pub(crate) use self::manager::{KvCacheManager, PagePolicy};
pub(crate) use self::pages::BlockHash;
pub use self::sequence::{Segment, SequenceId};
pub(crate) use self::snapshots::{Move, Snapshots};
