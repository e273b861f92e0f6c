//! The memory that kernels write, and views of it for when they are not running.

use super::ledger::{Ledger, SequenceId};
use crate::abi::PAGE_POSITIONS;
use crate::error::{Error, Result};
use crate::executable::{Executable, Limits};
use crate::region::{Paging, Region};

pub(crate) struct Buffers {
    pub(crate) arena: Region<u8>,
    /// One for each cache.
    pub(crate) pools: Vec<Region<u8>>,
}

impl Buffers {
    pub(super) fn new(executable: &Executable, limits: Limits) -> Result<Self> {
        let pool = |&position_bytes| Region::new(limits.pool_bytes(position_bytes), Paging::Small, "a cache");
        Ok(Self {
            arena: Region::new(executable.arena_bytes, Paging::Huge, "the arena")?,
            pools: executable.caches.iter().map(pool).collect::<Result<_>>()?,
        })
    }

    /// `len` numbers from an aligned `offset` in the arena.
    pub(super) fn floats(&self, offset: usize, len: usize) -> &[f32] {
        // SAFETY: any bits are an f32.
        let (_, floats, _) = unsafe { self.arena.align_to::<f32>() };
        &floats[offset / size_of::<f32>()..][..len]
    }
}

/// Refuses logits that hold an infinity or a NaN.
pub(super) fn check_finite(logits: &[f32], vocabulary: usize) -> Result<()> {
    // With no early exit, this scan is vectorised.
    if logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return Ok(());
    }
    let first = logits.iter().position(|logit| !logit.is_finite()).expect("the scan found one");
    Err(Error::NonFiniteLogits { token: first % vocabulary, value: logits[first] })
}

/// A session's memory between two launches. For CUDA it is a copy.
pub struct Memory<'a> {
    pub(super) executable: &'a Executable,
    pub(super) buffers: &'a Buffers,
    pub(super) ledger: &'a Ledger,
}

impl<'a> Memory<'a> {
    /// The whole arena, aligned to 64.
    pub fn arena(&self) -> &'a [u8] {
        &self.buffers.arena
    }

    /// The whole page of `cache` that holds a position, which may be one that this step adds.
    ///
    /// # Panics
    /// If there is no such cache, the sequence is not open, or it has no page there.
    pub fn page(&self, cache: usize, sequence: SequenceId, position: usize) -> &'a [u8] {
        let page = self.ledger.pages(sequence)[position / PAGE_POSITIONS] as usize;
        let page_bytes = PAGE_POSITIONS * self.executable.caches[cache];
        &self.buffers.pools[cache][page * page_bytes..][..page_bytes]
    }
}
