//! Caches the log-probabilities (scores) of prompts, so that a prompt that is scored can use the prefix cache.
//!
//! The prefix cache holds no logits, so by itself it spares such a prompt nothing. An evaluation harness scores each
//! choice of a question after the same text, and each question after the same examples.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;

use dsc_engine::{Logprobs, PAGE_POSITIONS};

/// The most pages in the cache. They hold a quarter of a million tokens, which take 16 MiB with one alternative each
/// and 56 MiB with twenty.
const MOST_PAGES: usize = 4096;

/// The scores of as many tokens as a page of the KV cache has, which is as finely as a prefix can be reused.
type Page = Arc<[Logprobs]>;

/// A cache of whole pages of scores, each under a hash of all that it depends on. The oldest page is evicted first.
#[derive(Default)]
pub(crate) struct ScoreCache {
    pages: HashMap<blake3::Hash, Page>,
    order: VecDeque<blake3::Hash>,
}

/// How far one prompt has been scored.
pub(crate) struct PromptScores {
    /// The hash of each whole page. The first token has no score, so a page ends one token after that of the KV cache.
    hashes: Vec<blake3::Hash>,
    /// How many pages are done.
    done: usize,
    /// The pages that came from the cache, until they have been reported.
    recalled: Vec<Page>,
    /// The scores of the page after those that are done.
    open: Vec<Logprobs>,
}

impl PromptScores {
    /// Hashes the pages of `prompt`. `salt` is that of the request's prefix cache, so that scores are shared only where
    /// prefixes are.
    pub(crate) fn new(prompt: &[u32], alternatives: usize, salt: &[u8; 32]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(salt);
        hasher.update(&alternatives.to_le_bytes()).update(&prompt[0].to_le_bytes());
        let hash = |page: &[u32; PAGE_POSITIONS]| hasher.update(page.map(u32::to_le_bytes).as_flattened()).finalize();
        let hashes = prompt[1..].as_chunks().0.iter().map(hash).collect();
        Self { hashes, done: 0, recalled: Vec::new(), open: Vec::new() }
    }

    /// Takes the pages that `cache` has from the start on, and says how many tokens they score.
    pub(crate) fn recall(&mut self, cache: &ScoreCache) -> usize {
        self.recalled = self.hashes.iter().map_while(|hash| cache.pages.get(hash).cloned()).collect();
        self.done = self.recalled.len();
        self.done * PAGE_POSITIONS
    }

    pub(crate) fn take_recalled(&mut self) -> Vec<Page> {
        mem::take(&mut self.recalled)
    }

    /// Whether this prompt is yet to score the very page that `other` needs next.
    pub(crate) fn leads(&self, other: &Self) -> bool {
        self.done <= other.done
            && other.hashes.get(other.done).is_some_and(|next| self.hashes.get(other.done) == Some(next))
    }

    /// Adds the score of the next token, and gives `cache` any page that this completes.
    pub(crate) fn push(&mut self, logprobs: &Logprobs, cache: &mut ScoreCache) {
        self.open.push(logprobs.clone());
        if self.open.len() == PAGE_POSITIONS {
            cache.insert(self.hashes[self.done], mem::take(&mut self.open).into());
            self.done += 1;
        }
    }
}

impl ScoreCache {
    fn insert(&mut self, hash: blake3::Hash, page: Page) {
        if self.pages.insert(hash, page).is_none() {
            self.order.push_back(hash);
        }
        if self.order.len() > MOST_PAGES {
            self.pages.remove(&self.order.pop_front().expect("there are too many pages"));
        }
    }
}
