//! The KV cache manager: which sequences are open, how long each is, and which KV cache pages it holds.
//!
//! A step reserves pages, writes past the committed lengths, and then either commits or releases, so it happens whole
//! or not at all. Sequences share only full pages, which no step writes.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use dsc_abi::{Entry, Limits, PAGE_POSITIONS};

use super::history::History;
use super::pages::{BlockHash, PagePool};
use super::sequence::{Segment, SequenceId};
use crate::error::{Error, Result};
use crate::images::Span;
use crate::region::{Paging, Region};

const NOT_OPEN: &str = "the sequence is closed, or belongs to another session";

/// The rule for when a sequence is given its KV cache pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PagePolicy {
    /// A sequence takes pages as it grows, from a pool of this size.
    OnDemand { pages: usize },
    /// Each slot has its own range of the pool from the start, so a device's copy of the page table never goes stale.
    Fixed,
}

/// Tracks which KV cache pages each sequence holds. Each group (data-parallel replica) has one.
pub(crate) struct KvCacheManager {
    group: usize,
    slots: Vec<Option<Sequence>>,
    /// The history of the sequence in each slot.
    histories: Vec<History>,
    /// The images of the sequence in each slot.
    images: Vec<Vec<Span>>,
    pages_per_sequence: usize,
    /// The page table, which kernels read as [`dsc_abi::executable::Argument::Pages`]. Each slot has
    /// `pages_per_sequence` entries.
    page_table: Region<u32>,
    pool: PagePool,
    policy: PagePolicy,
}

/// The state of one open sequence.
#[derive(Clone, Copy, Default)]
struct Sequence {
    serial: u64,
    length: usize,
    /// The position at which the drafter's next step starts. It is past `length` only while a draft is being made.
    drafted: usize,
    /// How many pages the sequence holds. During a step or a draft, this may be more than `length` needs.
    pages: usize,
    /// How many of its page numbers have been sent to the device's copy of the page table.
    sent: usize,
    /// How many of its pages have been offered to the prefix cache, and the block hash of the last.
    published: (usize, BlockHash),
    /// The block hash of the sequence's latest snapshot, if that is transient and so is to be replaced by its next.
    transient: Option<BlockHash>,
}

impl Sequence {
    fn start(self, entry: Entry) -> usize {
        if entry == Entry::Main { self.length } else { self.drafted }
    }
}

impl KvCacheManager {
    pub(crate) fn new(limits: Limits, policy: PagePolicy) -> Result<Self> {
        Self::of_group(0, limits, policy)
    }

    pub(crate) fn of_group(group: usize, limits: Limits, policy: PagePolicy) -> Result<Self> {
        let mut page_table = Region::new(limits.pages(), Paging::Small, "the page table")?;
        let pool = match policy {
            PagePolicy::OnDemand { pages } => PagePool::new(pages),
            PagePolicy::Fixed => {
                page_table.iter_mut().zip(0..).for_each(|(entry, page)| *entry = page);
                PagePool::new(limits.pages())
            }
        };
        Ok(Self {
            group,
            slots: vec![None; limits.max_batch],
            histories: (0..limits.max_batch).map(|_| History::new()).collect(),
            images: vec![Vec::new(); limits.max_batch],
            pages_per_sequence: limits.pages_per_sequence(),
            page_table,
            pool,
            policy,
        })
    }

    /// Makes a manager for a synthetic step. Its one sequence counts as holding `length` tokens, and has pages for a
    /// whole context.
    pub(crate) fn synthetic(limits: Limits, length: usize) -> Result<(Self, SequenceId)> {
        let mut kv_manager = Self::new(limits, PagePolicy::Fixed)?;
        let id = kv_manager.open()?;
        kv_manager.resize(id, length, limits.max_context);
        Ok((kv_manager, id))
    }

    pub(crate) fn open(&mut self) -> Result<SequenceId> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let Some(slot) = self.slots.iter().position(Option::is_none) else {
            return Err(Error::TooManySequences { sequences: self.slots.len() + 1, limit: self.slots.len() });
        };
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        self.slots[slot] = Some(Sequence { serial, ..Sequence::default() });
        Ok(SequenceId { group: self.group, slot, serial })
    }

    pub(crate) fn close(&mut self, id: SequenceId) {
        self.truncate(id, 0);
        self.images[id.slot].clear();
        self.slots[id.slot] = None;
    }

    /// Whether the sequence is open here. Every other method that takes an id panics unless this holds.
    pub(crate) fn is_open(&self, id: SequenceId) -> bool {
        self.find(id).is_some()
    }

    pub(crate) fn length(&self, id: SequenceId) -> usize {
        self.sequence(id).length
    }

    /// The position at which the sequence's next step of `entry` starts.
    pub(crate) fn start(&self, id: SequenceId, entry: Entry) -> usize {
        self.sequence(id).start(entry)
    }

    pub(crate) fn slot(&self, id: SequenceId) -> usize {
        assert!(self.is_open(id), "{NOT_OPEN}");
        id.slot
    }

    pub(crate) fn images(&self, id: SequenceId) -> &[Span] {
        &self.images[self.slot(id)]
    }

    pub(crate) fn place_images(&mut self, id: SequenceId, spans: Vec<Span>) {
        let slot = self.slot(id);
        self.images[slot] = spans;
    }

    pub(crate) fn history(&self, id: SequenceId) -> &History {
        &self.histories[self.slot(id)]
    }

    pub(crate) fn history_mut(&mut self, id: SequenceId) -> &mut History {
        let slot = self.slot(id);
        &mut self.histories[slot]
    }

    /// Refuses to truncate to a `length` after which the next token would be written to a page that others may hold.
    pub(crate) fn check_cut(&self, id: SequenceId, length: usize) -> Result<()> {
        match !length.is_multiple_of(PAGE_POSITIONS) && self.pool.has_hash(self.pages(id)[length / PAGE_POSITIONS]) {
            true => Err(Error::SharedPage { length }),
            false => Ok(()),
        }
    }

    /// Shortens a sequence to `length`. The caller must first ask [`Self::check_cut`] and the sequence's [`History`]
    /// whether it can go on from there.
    pub(crate) fn truncate(&mut self, id: SequenceId, length: usize) {
        let length = length.min(self.length(id));
        self.history_mut(id).cut_back(length);
        self.resize(id, length, length);
        let Sequence { published, drafted, .. } = self.sequence_mut(id);
        *drafted = length.min(*drafted);
        if length < published.0 * PAGE_POSITIONS {
            *published = Default::default();
        }
    }

    /// Moves the drafter to the sequence's end, and frees the pages that it has taken past that.
    pub(crate) fn end_draft(&mut self, id: SequenceId) {
        let length = self.length(id);
        self.resize(id, length, length);
        self.sequence_mut(id).drafted = length;
    }

    /// Starts an empty sequence with its first `pages` from the prefix cache, which are found by the block hashes of
    /// their `keys`.
    pub(crate) fn adopt<'k>(&mut self, id: SequenceId, pages: usize, keys: impl Iterator<Item = &'k [u32]>) {
        let (first, length) = (self.first_page(id), pages * PAGE_POSITIONS);
        let mut hash = BlockHash::default();
        for (entry, tokens) in self.page_table[first..][..pages].iter_mut().zip(keys) {
            hash = hash.then(tokens);
            *entry = self.pool.find(hash).expect("the tokens have been looked up");
            self.pool.share(*entry);
        }
        let sequence = self.sequence_mut(id);
        *sequence = Sequence { length, drafted: length, pages, published: (pages, hash), ..*sequence };
    }

    /// Registers the sequence's full pages under the block hashes of their `keys`. If any of them is new, returns
    /// the position at which the last ends, and its hash.
    pub(crate) fn publish<'k>(
        &mut self,
        id: SequenceId,
        keys: impl Iterator<Item = &'k [u32]>,
    ) -> Option<(usize, BlockHash)> {
        let Sequence { length, published: (published, mut hash), .. } = self.sequence(id);
        let mut newest = None;
        for (nth, tokens) in (published..length / PAGE_POSITIONS).zip(keys.skip(published)) {
            hash = hash.then(tokens);
            self.pool.register(self.pages(id)[nth], hash);
            (self.sequence_mut(id).published, newest) = ((nth + 1, hash), Some(((nth + 1) * PAGE_POSITIONS, hash)));
        }
        newest
    }

    pub(crate) fn replace_transient(&mut self, id: SequenceId, snapshot: Option<BlockHash>) -> Option<BlockHash> {
        std::mem::replace(&mut self.sequence_mut(id).transient, snapshot)
    }

    pub(crate) fn pool(&self) -> &PagePool {
        &self.pool
    }

    /// Refuses segments of open sequences that need more pages than are free.
    pub(crate) fn check_pages(&self, entry: Entry, segments: &[Segment<'_>]) -> Result<()> {
        let missing = |segment: &Segment<'_>| {
            let sequence = self.sequence(segment.sequence);
            (sequence.start(entry) + segment.tokens.len()).div_ceil(PAGE_POSITIONS).saturating_sub(sequence.pages)
        };
        let own = segments.iter().filter(|segment| segment.sequence.group == self.group);
        let (needed, free) = (own.map(missing).sum(), self.pool.free());
        if needed > free { Err(Error::OutOfPages { needed, free }) } else { Ok(()) }
    }

    /// Takes pages for `added` more positions, which must fit in the context and the pool.
    pub(crate) fn reserve(&mut self, id: SequenceId, added: usize) {
        let length = self.length(id);
        self.history_mut(id).record_writes(length + added);
        self.resize(id, length, length + added);
    }

    /// Counts `added` of the reserved positions as written, and gives back the pages of the rest.
    pub(crate) fn commit(&mut self, id: SequenceId, added: usize) {
        let length = self.length(id) + added;
        self.resize(id, length, length);
    }

    /// Like [`Self::reserve`], for a step of the drafter. The pages are held until the draft ends.
    pub(crate) fn reserve_draft(&mut self, id: SequenceId, added: usize) {
        let Sequence { length, drafted, pages, .. } = self.sequence(id);
        self.history_mut(id).record_writes(drafted + added);
        self.resize(id, length, (drafted + added).max(pages * PAGE_POSITIONS));
    }

    /// Moves the drafter on by `added` of the reserved positions.
    pub(crate) fn commit_draft(&mut self, id: SequenceId, added: usize) {
        self.sequence_mut(id).drafted += added;
    }

    /// Where the sequence's page numbers start in the page table.
    pub(crate) fn first_page(&self, id: SequenceId) -> usize {
        id.slot * self.pages_per_sequence
    }

    /// The sequence's page numbers, in order of position.
    pub(crate) fn pages(&self, id: SequenceId) -> &[u32] {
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

    /// The ranges of the page table that have changed since [`Self::record_sent`].
    pub(crate) fn unsent_pages(&self) -> impl Iterator<Item = Range<usize>> {
        let firsts = (0..).step_by(self.pages_per_sequence).take_while(|_| self.policy != PagePolicy::Fixed);
        let unsent = |(first, slot): (usize, &Option<Sequence>)| slot.map(|held| first + held.sent..first + held.pages);
        firsts.zip(&self.slots).filter_map(unsent).filter(|entries| !entries.is_empty())
    }

    /// Stores page numbers that a follower has received from rank 0, which alone assigns them.
    pub(crate) fn copy_pages(&mut self, start: usize, pages: &[u32]) {
        self.page_table[start..][..pages.len()].copy_from_slice(pages);
    }

    pub(crate) fn record_sent(&mut self) {
        self.slots.iter_mut().flatten().for_each(|sequence| sequence.sent = sequence.pages);
    }

    fn resize(&mut self, id: SequenceId, length: usize, capacity: usize) {
        let (held, pages, first) = (self.sequence(id).pages, capacity.div_ceil(PAGE_POSITIONS), self.first_page(id));
        let table = &mut self.page_table[first..][..self.pages_per_sequence];
        match self.policy {
            PagePolicy::OnDemand { .. } if pages > held => table[held..pages].fill_with(|| self.pool.take()),
            // The last page is released first, so that the prefix cache evicts the end of a prefix before its start.
            PagePolicy::OnDemand { .. } => table[pages..held].iter().rev().for_each(|&page| self.pool.release(page)),
            PagePolicy::Fixed => {}
        }
        let sequence = self.sequence_mut(id);
        (sequence.length, sequence.pages, sequence.sent) = (length, pages, sequence.sent.min(pages));
    }

    fn find(&self, id: SequenceId) -> Option<Sequence> {
        self.slots.get(id.slot)?.filter(|sequence| sequence.serial == id.serial)
    }

    fn sequence_mut(&mut self, id: SequenceId) -> &mut Sequence {
        self.slots[id.slot].as_mut().filter(|sequence| sequence.serial == id.serial).expect(NOT_OPEN)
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

    const LIMITS: Limits = Limits { max_context: 200, max_batch: 3, max_rows: 1, max_outputs: 1 };
    const POOL: PagePolicy = PagePolicy::OnDemand { pages: 12 };

    #[test]
    fn closed_and_foreign_ids_are_detected() {
        let (mut kv_manager, mut other) =
            (KvCacheManager::new(LIMITS, POOL).unwrap(), KvCacheManager::new(LIMITS, POOL).unwrap());
        let ids = [(); 3].map(|()| kv_manager.open().unwrap());
        assert!(matches!(kv_manager.open(), Err(Error::TooManySequences { sequences: 4, limit: 3 })));
        kv_manager.close(ids[1]);
        let successor = kv_manager.open().unwrap();
        assert!(
            kv_manager.is_open(successor) && !kv_manager.is_open(ids[1]) && !kv_manager.is_open(other.open().unwrap())
        );
    }

    #[test]
    fn pages_are_never_shared_lost_or_moved() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut kv_manager = KvCacheManager::new(LIMITS, POOL).unwrap();
        let mut sequences = [(); 3].map(|()| (kv_manager.open().unwrap(), 0));
        for _ in 0..2000 {
            let (id, length) = &mut sequences[random.random_range(0..3)];
            let before = kv_manager.pages(*id).to_vec();
            match random.random_range(0..6) {
                0 => {
                    kv_manager.close(*id);
                    (*id, *length) = (kv_manager.open().unwrap(), 0);
                }
                1 => {
                    let kept = random.random_range(0..=LIMITS.max_context);
                    kv_manager.truncate(*id, kept);
                    *length = kept.min(*length);
                }
                choice => {
                    let added = random.random_range(0..=LIMITS.max_context - *length);
                    kv_manager.reserve(*id, added);
                    assert_eq!(kv_manager.pages(*id).len(), (*length + added).div_ceil(PAGE_POSITIONS));
                    let committed = if choice == 2 { 0 } else { added };
                    kv_manager.commit(*id, committed);
                    *length += committed;
                }
            }
            assert_eq!(
                (kv_manager.length(*id), kv_manager.pages(*id).len()),
                (*length, length.div_ceil(PAGE_POSITIONS))
            );
            assert!(kv_manager.pages(*id).iter().zip(&before).all(|(now, before)| now == before));
            let free: Vec<u32> = (0..kv_manager.pool.free()).map(|_| kv_manager.pool.take()).collect();
            free.iter().rev().for_each(|&page| kv_manager.pool.release(page));
            let mut all = free;
            all.extend(sequences.iter().flat_map(|&(id, _)| kv_manager.pages(id)));
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..12));
        }
    }
}
