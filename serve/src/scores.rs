//! Keeps the log-probabilities of prompts, so that a prompt that is scored can use the prefix cache.
//!
//! That cache holds no logits, so by itself it spares such a prompt nothing. A harness scores each choice of a question
//! after the same text, and each question after the same examples.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;

use dsc_engine::Logprobs;

/// Scores are kept in runs as long as a page of the KV cache, which is as finely as a prefix can be reused.
const PAGE_TOKENS: usize = 64;
/// That is a quarter of a million tokens, which take 16 MiB with one alternative each and 56 MiB with twenty.
const MOST_PAGES: usize = 4096;

type Page = Arc<[Logprobs]>;

/// Whole pages of scores, each under a hash of all that it depends on. The oldest makes room.
#[derive(Default)]
pub(crate) struct ScoreCache {
    pages: HashMap<blake3::Hash, Page>,
    order: VecDeque<blake3::Hash>,
}

/// How far one prompt has been scored.
pub(crate) struct PromptScores {
    /// The name of each whole page. The first token has no score, so a page ends one token after that of the KV cache.
    names: Vec<blake3::Hash>,
    /// How many pages are done.
    done: usize,
    /// The pages that came from the cache, until they have been reported.
    recalled: Vec<Page>,
    /// The scores of the page after those that are done.
    open: Vec<Logprobs>,
}

impl PromptScores {
    /// `salt` is that of the request's prefix cache, so that scores too are shared only with those who share that.
    pub(crate) fn new(prompt: &[u32], alternatives: usize, salt: &[u8; 32]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(salt);
        hasher.update(&alternatives.to_le_bytes()).update(&prompt[0].to_le_bytes());
        let name = |page: &[u32; PAGE_TOKENS]| hasher.update(page.map(u32::to_le_bytes).as_flattened()).finalize();
        let names = prompt[1..].as_chunks().0.iter().map(name).collect();
        Self { names, done: 0, recalled: Vec::new(), open: Vec::new() }
    }

    /// Takes the pages that `cache` has from the start on, and says how many tokens they score.
    pub(crate) fn recall(&mut self, cache: &ScoreCache) -> usize {
        self.recalled = self.names.iter().map_while(|name| cache.pages.get(name).cloned()).collect();
        self.done = self.recalled.len();
        self.done * PAGE_TOKENS
    }

    pub(crate) fn take_recalled(&mut self) -> Vec<Page> {
        mem::take(&mut self.recalled)
    }

    /// Whether this prompt is yet to score the very page that `other` needs next.
    pub(crate) fn leads(&self, other: &Self) -> bool {
        self.done <= other.done
            && other.names.get(other.done).is_some_and(|next| self.names.get(other.done) == Some(next))
    }

    /// Adds the score of the next token, and gives `cache` any page that this completes.
    pub(crate) fn push(&mut self, logprobs: &Logprobs, cache: &mut ScoreCache) {
        self.open.push(logprobs.clone());
        if self.open.len() == PAGE_TOKENS {
            cache.insert(self.names[self.done], mem::take(&mut self.open).into());
            self.done += 1;
        }
    }
}

impl ScoreCache {
    fn insert(&mut self, name: blake3::Hash, page: Page) {
        if self.pages.insert(name, page).is_none() {
            self.order.push_back(name);
        }
        if self.order.len() > MOST_PAGES {
            self.pages.remove(&self.order.pop_front().expect("there are too many pages"));
        }
    }
}
