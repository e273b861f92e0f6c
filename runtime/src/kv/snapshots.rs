//! Snapshots, which are copies of the sliding windows in a sequence's rings. Another sequence with the same tokens can
//! go on from one.
//!
//! They lie in each ring's pool, after the sequences' slots.

use std::ops::Range;

use dsc_abi::executable::Cache;

use super::pages::BlockHash;

/// Records which prefix's snapshot each place holds. There are few places, so they are searched linearly.
pub(crate) struct Snapshots {
    places: Vec<Place>,
    uses: u64,
}

#[derive(Clone, Copy, Default)]
struct Place {
    hash: Option<BlockHash>,
    last_use: u64,
}

impl Snapshots {
    pub(crate) fn new(count: usize) -> Self {
        Self { places: vec![Place::default(); count], uses: 0 }
    }

    pub(crate) fn find(&self, hash: BlockHash) -> Option<usize> {
        self.places.iter().position(|place| place.hash == Some(hash))
    }

    /// Evicts the least recently used snapshot and returns its place, unless there are no places.
    pub(crate) fn vacate(&mut self) -> Option<usize> {
        let oldest = (0..self.places.len()).min_by_key(|&place| self.places[place].last_use)?;
        self.places[oldest] = Place::default();
        Some(oldest)
    }

    pub(crate) fn record_use(&mut self, place: usize, hash: BlockHash) {
        self.uses += 1;
        self.places[place] = Place { hash: Some(hash), last_use: self.uses };
    }

    pub(crate) fn forget(&mut self, hash: BlockHash) {
        if let Some(place) = self.find(hash) {
            self.places[place] = Place::default();
        }
    }
}

/// A range of bytes to copy within the pool of one KV cache, or from one pool to another.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Move {
    pub(crate) from_cache: usize,
    pub(crate) from: Range<usize>,
    pub(crate) to_cache: usize,
    pub(crate) to: usize,
}

impl Move {
    pub(crate) fn reversed(self) -> Self {
        let Self { from_cache, from, to_cache, to } = self;
        Self { from_cache: to_cache, from: to..to + from.len(), to_cache: from_cache, to: from.start }
    }
}

/// The copies that take a snapshot. They save the sliding windows before position `length` from the rings of `slot` to
/// the snapshot's `place`. `slots` is the number of sequences' slots, which come first in a pool.
pub(crate) fn moves(
    caches: &[Cache],
    slots: usize,
    slot: usize,
    place: usize,
    length: usize,
) -> impl Iterator<Item = Move> {
    let of_ring = move |(cache, &kind): (usize, &Cache)| {
        let Cache::Ring { entry_bytes, positions, window } = kind else { return None };
        let count = length.min(window - 1);
        let (first, saved) = ((length - count) % positions, slots * positions + place * (window - 1));
        let before_wrap = count.min(positions - first);
        Some([(first, saved, before_wrap), (0, saved + before_wrap, count - before_wrap)].map(|(from, to, count)| {
            let from = (slot * positions + from) * entry_bytes;
            Move { from_cache: cache, from: from..from + count * entry_bytes, to_cache: cache, to: to * entry_bytes }
        }))
    };
    caches.iter().enumerate().filter_map(of_ring).flatten().filter(|part| !part.from.is_empty())
}
