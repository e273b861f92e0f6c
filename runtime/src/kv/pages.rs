//! The pool of KV cache pages, which tracks how many sequences hold each and which prefix of tokens it was filled for.
//!
//! A page that has a block hash ([`BlockHash`]) is never written again, so any number of sequences may hold it. When
//! none does, it is idle: the prefix cache can still find it, until it is evicted as the least recently used.

use std::collections::HashMap;

/// A block hash, which identifies all the tokens of a sequence up to the end of one of its pages. The default is the
/// hash of no tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash(u128);

impl BlockHash {
    /// The block hash of the next page, which has these tokens. The hash is cryptographic, so that no client can craft
    /// a prompt that hits another's pages.
    pub(crate) fn then(self, tokens: &[u32]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.0.to_le_bytes());
        for token in tokens {
            hasher.update(&token.to_le_bytes());
        }
        let half = *hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes");
        Self(u128::from_le_bytes(half).max(1))
    }
}

/// The allocator of KV cache pages, which also finds them by block hash. Only registering a hash allocates memory.
pub(crate) struct PagePool {
    holders: Vec<u32>,
    /// The bits of each page's block hash, or 0 if it has none. Untouched zeros take no memory.
    hashes: Vec<u128>,
    by_hash: HashMap<BlockHash, u32>,
    /// The free pages that have no block hash. The last is taken next, so that memory which has been touched is reused
    /// first.
    blank: Vec<u32>,
    /// The idle pages in LRU order, as a circular list of each page's older and newer neighbours. The last entry is a
    /// sentinel.
    neighbours: Vec<[u32; 2]>,
    idle: usize,
}

const OLDER: usize = 0;
const NEWER: usize = 1;

impl PagePool {
    pub(crate) fn new(count: usize) -> Self {
        let mut neighbours = vec![[0; 2]; count + 1];
        neighbours[count] = [count as u32; 2];
        let blank = (0..count as u32).rev().collect();
        Self { holders: vec![0; count], hashes: vec![0; count], by_hash: HashMap::new(), blank, neighbours, idle: 0 }
    }

    /// The number of pages that no sequence holds.
    pub(crate) fn free(&self) -> usize {
        self.blank.len() + self.idle
    }

    pub(crate) fn idle(&self) -> usize {
        self.idle
    }

    /// Allocates a page to write, evicting the oldest idle page if none is blank. There must be a free page.
    pub(crate) fn take(&mut self) -> u32 {
        let page = self.blank.pop().unwrap_or_else(|| {
            assert!(self.idle > 0, "a step is checked against the free pages");
            let oldest = self.neighbours[self.holders.len()][NEWER];
            self.forget(oldest);
            oldest
        });
        self.holders[page as usize] = 1;
        page
    }

    pub(crate) fn find(&self, hash: BlockHash) -> Option<u32> {
        self.by_hash.get(&hash).copied()
    }

    /// Adds a holder to a page that has a block hash.
    pub(crate) fn share(&mut self, page: u32) {
        if !self.is_held(page) {
            self.wake(page);
        }
        self.holders[page as usize] += 1;
    }

    pub(crate) fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        match (self.is_held(page), self.has_hash(page)) {
            (true, _) => {}
            (false, false) => self.blank.push(page),
            (false, true) => {
                let end = self.holders.len() as u32;
                let newest = self.neighbours[end as usize][OLDER];
                self.link(newest, page);
                self.link(page, end);
                self.idle += 1;
            }
        }
    }

    /// Registers a full, held page under a block hash, unless it has a hash already or another held page has this one.
    pub(crate) fn register(&mut self, page: u32, hash: BlockHash) {
        // An idle page with the same hash would be evicted first, and leave a gap before the pages that follow this
        // one.
        if let Some(twin) = self.find(hash).filter(|&twin| !self.is_held(twin) && !self.has_hash(page)) {
            self.forget(twin);
            self.blank.push(twin);
        }
        if !self.has_hash(page) && *self.by_hash.entry(hash).or_insert(page) == page {
            self.hashes[page as usize] = hash.0;
        }
    }

    pub(crate) fn has_hash(&self, page: u32) -> bool {
        self.hashes[page as usize] != 0
    }

    pub(crate) fn is_held(&self, page: u32) -> bool {
        self.holders[page as usize] > 0
    }

    fn forget(&mut self, idle: u32) {
        self.wake(idle);
        self.by_hash.remove(&BlockHash(std::mem::take(&mut self.hashes[idle as usize])));
    }

    fn wake(&mut self, page: u32) {
        let [older, newer] = self.neighbours[page as usize];
        self.link(older, newer);
        self.idle -= 1;
    }

    fn link(&mut self, older: u32, newer: u32) {
        self.neighbours[older as usize][NEWER] = newer;
        self.neighbours[newer as usize][OLDER] = older;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_hash_depends_on_every_earlier_token() {
        let hash = |first, second| BlockHash::default().then(&[first]).then(&[second]);
        assert_eq!(hash(1, 2), hash(1, 2));
        assert!(hash(1, 2) != hash(3, 2) && hash(1, 2) != hash(1, 3) && hash(1, 2) != hash(2, 1));
    }

    #[test]
    fn blank_pages_are_taken_first_and_then_the_longest_idle() {
        let mut pages = PagePool::new(4);
        let hashes = [1, 2, 3].map(|token| BlockHash::default().then(&[token]));
        let [a, b, c, blank] = [(); 4].map(|()| pages.take());
        [a, b, c].into_iter().zip(hashes).for_each(|(page, hash)| pages.register(page, hash));
        pages.register(blank, hashes[0]);
        [a, b, blank, c].into_iter().for_each(|page| pages.release(page));
        pages.share(a);
        pages.release(a);
        assert_eq!((pages.free(), pages.idle()), (4, 3));
        assert_eq!([(); 3].map(|()| pages.take()), [blank, b, c]);
        assert_eq!(hashes.map(|hash| pages.find(hash)), [Some(a), None, None]);
    }
}
