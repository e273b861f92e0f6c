//! The session's support for a drafter: its own position in each sequence, and access to the rings through which entry
//! points pass tensors.

use std::iter;
use std::ops::Range;

use dsc_abi::Entry;
use dsc_abi::executable::Cache;

use super::Session;
use crate::error::{Error, Result};
use crate::kv::{Move, SequenceId};

/// One sequence's slot in a named ring.
struct Slot {
    cache: usize,
    /// The slot's range of bytes in the ring's pool.
    bytes: Range<usize>,
    entry_bytes: usize,
}

impl Slot {
    /// Where the entry for `position` lies within the slot.
    fn offset(&self, position: usize) -> usize {
        position * self.entry_bytes % self.bytes.len()
    }
}

/// These methods panic if a sequence is not open in the session.
impl Session {
    /// The position at which the drafter's next step for a sequence starts. Steps of the main model leave it behind.
    pub fn draft_position(&self, sequence: SequenceId) -> usize {
        self.kv_managers[sequence.group()].start(sequence, Entry::Draft)
    }

    /// Moves the drafter to the end of a sequence. That drops whatever it has written past the end, and frees the pages.
    pub fn end_draft(&mut self, sequence: SequenceId) {
        self.kv_managers[sequence.group()].end_draft(sequence);
    }

    /// Copies a sequence's entry for a position of one named ring to a position of another, on the device.
    pub fn copy_entry(&mut self, sequence: SequenceId, from: (&str, usize), to: (&str, usize)) -> Result<()> {
        let (source, target) = (self.slot(from.0, sequence)?, self.slot(to.0, sequence)?);
        let (from, to) = (source.bytes.start + source.offset(from.1), target.bytes.start + target.offset(to.1));
        let from = from..from + source.entry_bytes.min(target.entry_bytes);
        self.copy(sequence.group(), iter::once(Move { from_cache: source.cache, from, to_cache: target.cache, to }))
    }

    /// A sequence's entries for some `positions` of a named ring of f32. The whole slot comes to the host, so the ring
    /// should be small.
    pub fn read_entries(&mut self, sequence: SequenceId, ring: &str, positions: Range<usize>) -> Result<Vec<f32>> {
        let slot = self.slot(ring, sequence)?;
        let read = match &self.peers {
            Some(peers) if sequence.group() > 0 => peers.read(sequence.group(), slot.cache, slot.bytes.clone()),
            _ => self.backend.read(slot.cache, slot.bytes.clone()),
        };
        let bytes = self.propagate_failure(read)?;
        let entries = positions.map(|position| &bytes[slot.offset(position)..][..slot.entry_bytes]);
        Ok(entries.flat_map(|entry| entry.as_chunks().0).map(|&number| f32::from_le_bytes(number)).collect())
    }

    fn slot(&self, name: &str, sequence: SequenceId) -> Result<Slot> {
        match self.executable.cache_names.get(name).map(|&cache| (cache, self.executable.caches[cache])) {
            Some((cache, Cache::Ring { entry_bytes, positions, .. })) => {
                let (slot, len) = (self.kv_managers[sequence.group()].slot(sequence), positions * entry_bytes);
                Ok(Slot { cache, bytes: slot * len..(slot + 1) * len, entry_bytes })
            }
            _ => Err(Error::UnknownRing { name: name.to_owned() }),
        }
    }
}
