//! Which sequences are open, how long each is, and which cache pages it holds.
//!
//! A step reserves pages, writes past the committed lengths, and then either commits or releases, so it happens whole
//! or not at all. The pool has enough pages for every sequence to fill its context.

use std::sync::atomic::{AtomicU64, Ordering};

use super::history::History;
use crate::abi::PAGE_POSITIONS;
use crate::error::{Error, Result};
use crate::executable::Limits;
use crate::region::{Paging, Region};

const NOT_OPEN: &str = "the sequence is closed, or belongs to another session";

/// An open sequence of one [`crate::Session`]. No two that a process opens are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId {
    slot: usize,
    serial: u64,
}

/// When a sequence's page numbers are settled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Allotment {
    /// As it grows.
    OnDemand,
    /// From the start: each slot has its own stretch of the pool, so a device's copy of the table never goes stale.
    Fixed,
}

pub(crate) struct Ledger {
    slots: Vec<Option<Sequence>>,
    /// One for each slot.
    histories: Vec<History>,
    pages_per_sequence: usize,
    /// What kernels know as [`crate::executable::Argument::Pages`]: a stretch of page numbers for each slot.
    page_table: Region<u32>,
    /// The last is taken next, so that memory which has been touched is used again first.
    free_pages: Vec<u32>,
    allotment: Allotment,
}

#[derive(Clone, Copy)]
struct Sequence {
    serial: u64,
    length: usize,
    /// During a step, this may be more than `length` needs.
    pages: usize,
}

impl Ledger {
    pub(super) fn new(limits: Limits, allotment: Allotment) -> Result<Self> {
        let mut page_table = Region::new(limits.pages(), Paging::Small, "the page table")?;
        let mut free_pages: Vec<u32> = (0..limits.pages() as u32).rev().collect();
        if allotment == Allotment::Fixed {
            page_table.fill_with(|| free_pages.pop().expect("there is a page for each entry"));
        }
        Ok(Self {
            slots: vec![None; limits.max_batch],
            histories: (0..limits.max_batch).map(|_| History::new()).collect(),
            pages_per_sequence: limits.pages_per_sequence(),
            page_table,
            free_pages,
            allotment,
        })
    }

    /// A ledger with one sequence, which is taken to hold `length` tokens and has pages for a whole context.
    pub(crate) fn imagined(limits: Limits, length: usize) -> Result<(Self, SequenceId)> {
        let mut ledger = Self::new(limits, Allotment::Fixed)?;
        let id = ledger.open()?;
        ledger.resize(id, length, limits.max_context);
        Ok((ledger, id))
    }

    pub(super) fn open(&mut self) -> Result<SequenceId> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let Some(slot) = self.slots.iter().position(Option::is_none) else {
            return Err(Error::TooManySequences { sequences: self.slots.len() + 1, limit: self.slots.len() });
        };
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        self.slots[slot] = Some(Sequence { serial, length: 0, pages: 0 });
        Ok(SequenceId { slot, serial })
    }

    pub(super) fn close(&mut self, id: SequenceId) {
        self.truncate(id, 0);
        self.slots[id.slot] = None;
    }

    /// Every other method that takes an id panics unless this holds.
    pub(super) fn is_open(&self, id: SequenceId) -> bool {
        self.find(id).is_some()
    }

    pub(super) fn length(&self, id: SequenceId) -> usize {
        self.sequence(id).length
    }

    pub(super) fn slot(&self, id: SequenceId) -> usize {
        assert!(self.is_open(id), "{NOT_OPEN}");
        id.slot
    }

    pub(super) fn history(&self, id: SequenceId) -> &History {
        &self.histories[self.slot(id)]
    }

    pub(super) fn history_mut(&mut self, id: SequenceId) -> &mut History {
        let slot = self.slot(id);
        &mut self.histories[slot]
    }

    /// Whether the sequence can go on from there is for its [`History`] to say beforehand.
    pub(super) fn truncate(&mut self, id: SequenceId, length: usize) {
        let length = length.min(self.length(id));
        self.history_mut(id).cut_back(length);
        self.resize(id, length, length);
    }

    /// Takes pages for `added` more positions, which must fit in the context.
    pub(super) fn reserve(&mut self, id: SequenceId, added: usize) {
        let length = self.length(id);
        self.history_mut(id).record_writes(length + added);
        self.resize(id, length, length + added);
    }

    /// Counts `added` of the reserved positions as written, and gives back the pages of the rest.
    pub(super) fn commit(&mut self, id: SequenceId, added: usize) {
        let length = self.length(id) + added;
        self.resize(id, length, length);
    }

    /// Where the sequence's page numbers start in the page table.
    pub(super) fn first_page(&self, id: SequenceId) -> usize {
        id.slot * self.pages_per_sequence
    }

    /// The sequence's page numbers, in order of position.
    pub(super) fn pages(&self, id: SequenceId) -> &[u32] {
        &self.page_table[self.first_page(id)..][..self.sequence(id).pages]
    }

    /// The pages of all open sequences.
    pub(crate) fn held_pages(&self) -> impl Iterator<Item = u32> {
        let stretches = self.slots.iter().zip(self.page_table.chunks(self.pages_per_sequence));
        stretches.flat_map(|(slot, pages)| &pages[..slot.map_or(0, |sequence| sequence.pages)]).copied()
    }

    /// The slots of all open sequences.
    pub(crate) fn held_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(|&slot| self.slots[slot].is_some())
    }

    pub(crate) fn page_table(&self) -> &Region<u32> {
        &self.page_table
    }

    fn resize(&mut self, id: SequenceId, length: usize, capacity: usize) {
        let (held, pages, first) = (self.sequence(id).pages, capacity.div_ceil(PAGE_POSITIONS), self.first_page(id));
        let table = &mut self.page_table[first..][..self.pages_per_sequence];
        match self.allotment {
            Allotment::OnDemand if pages > held => {
                table[held..pages].fill_with(|| self.free_pages.pop().expect("the pool has pages for every context"));
            }
            Allotment::OnDemand => self.free_pages.extend(table[pages..held].iter().rev()),
            Allotment::Fixed => {}
        }
        self.slots[id.slot] = Some(Sequence { serial: id.serial, length, pages });
    }

    fn find(&self, id: SequenceId) -> Option<Sequence> {
        self.slots.get(id.slot)?.filter(|sequence| sequence.serial == id.serial)
    }

    fn sequence(&self, id: SequenceId) -> Sequence {
        self.find(id).expect(NOT_OPEN)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const LIMITS: Limits = Limits { max_context: 200, max_batch: 3, max_rows: 1, max_wanted: 1 };

    #[test]
    fn closed_and_foreign_ids_are_detected() {
        let (mut ledger, mut other) =
            (Ledger::new(LIMITS, Allotment::OnDemand).unwrap(), Ledger::new(LIMITS, Allotment::OnDemand).unwrap());
        let ids = [(); 3].map(|()| ledger.open().unwrap());
        assert!(matches!(ledger.open(), Err(Error::TooManySequences { sequences: 4, limit: 3 })));
        ledger.close(ids[1]);
        let successor = ledger.open().unwrap();
        assert!(ledger.is_open(successor) && !ledger.is_open(ids[1]) && !ledger.is_open(other.open().unwrap()));
    }

    #[test]
    fn pages_are_never_shared_lost_or_moved() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut ledger = Ledger::new(LIMITS, Allotment::OnDemand).unwrap();
        let mut sequences = [(); 3].map(|()| (ledger.open().unwrap(), 0));
        for _ in 0..2000 {
            let (id, length) = &mut sequences[random.random_range(0..3)];
            let before = ledger.pages(*id).to_vec();
            match random.random_range(0..6) {
                0 => {
                    ledger.close(*id);
                    (*id, *length) = (ledger.open().unwrap(), 0);
                }
                1 => {
                    let kept = random.random_range(0..=LIMITS.max_context);
                    ledger.truncate(*id, kept);
                    *length = kept.min(*length);
                }
                choice => {
                    let added = random.random_range(0..=LIMITS.max_context - *length);
                    ledger.reserve(*id, added);
                    assert_eq!(ledger.pages(*id).len(), (*length + added).div_ceil(PAGE_POSITIONS));
                    let committed = if choice == 2 { 0 } else { added };
                    ledger.commit(*id, committed);
                    *length += committed;
                }
            }
            assert_eq!((ledger.length(*id), ledger.pages(*id).len()), (*length, length.div_ceil(PAGE_POSITIONS)));
            assert!(ledger.pages(*id).iter().zip(&before).all(|(now, before)| now == before));
            let mut all = ledger.free_pages.clone();
            all.extend(sequences.iter().flat_map(|&(id, _)| ledger.pages(id)));
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..12));
        }
    }
}
