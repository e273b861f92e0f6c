//! Lookup (n-gram) drafting: finds the longest earlier occurrence of a reply's last tokens, and guesses what followed
//! it.
//!
//! Such a guess costs nothing to make, so one is judged for every token, whether it was verified or not.

use std::collections::HashMap;

use super::acceptance::Rate;

/// The fewest tokens that have to match. They are the key of the index.
const SHORTEST: usize = 2;
/// The most occurrences of a key that are compared, the latest first.
const MOST_OCCURRENCES: usize = 64;
/// The most tokens that are compared. A longer match says no more.
const LONGEST: usize = 32;

/// The classes of match by length. Each has its shortest length, and the prior chance that its next token is accepted.
const CLASSES: [(usize, f64); 7] =
    [(SHORTEST, 0.3), (3, 0.45), (4, 0.55), (5, 0.65), (8, 0.8), (14, 0.9), (LONGEST, 0.95)];

/// An index of one request's tokens, and how well its matches have done.
#[derive(Default)]
pub(super) struct Lookup {
    /// The end of the latest occurrence of each key.
    latest: HashMap<[u32; SHORTEST], usize>,
    /// The end of the previous occurrence of the key that ends with each token.
    previous: Vec<Option<usize>>,
    /// The best match for the end of the tokens that have been read.
    found: Option<Match>,
    rates: [Rate; CLASSES.len()],
}

/// An earlier occurrence of the last `len` tokens.
#[derive(Clone, Copy)]
struct Match {
    end: usize,
    len: usize,
}

impl Lookup {
    /// Indexes the tokens that are new since the last call. The first `prompt_length` are the prompt.
    pub(super) fn read(&mut self, tokens: &[u32], prompt_length: usize) {
        for end in self.previous.len() + 1..=tokens.len() {
            if let Some(Match { end: next, len }) = self.found {
                let is_hit = tokens[next] == tokens[end - 1];
                self.rates[class(len)].add(is_hit, 1.0);
                // A match that goes on is still the longest.
                self.found = is_hit.then_some(Match { end: next + 1, len: len + 1 });
            }
            self.previous.push(tokens[..end].last_chunk().and_then(|&key| self.latest.insert(key, end)));
            if end >= prompt_length && self.found.is_none() {
                self.found = self.search(&tokens[..end]);
            }
        }
    }

    /// Up to `count` guesses after `tokens`, which have all been read.
    pub(super) fn guesses(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        // A match that reaches the end of the tokens goes on into its own guesses, so they repeat.
        self.found.map_or_else(Vec::new, |found| tokens[found.end..].iter().copied().cycle().take(count).collect())
    }

    /// The chance that each of `count` guesses is accepted if all before it are.
    pub(super) fn chances(&self, count: usize) -> Vec<f64> {
        let chance = |class: usize| self.rates[class].get(CLASSES[class].1);
        self.found.map_or_else(Vec::new, |found| (found.len..found.len + count).map(class).map(chance).collect())
    }

    fn search(&self, tokens: &[u32]) -> Option<Match> {
        let ends = std::iter::successors(self.previous[tokens.len() - 1], |&end| self.previous[end - 1]);
        let measure = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            Match { end, len: pairs.take(LONGEST).take_while(|(earlier, last)| earlier == last).count() }
        };
        ends.take(MOST_OCCURRENCES).map(measure).max_by_key(|found| (found.len, found.end))
    }
}

fn class(len: usize) -> usize {
    CLASSES.partition_point(|&(fewest, _)| fewest <= len) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, prompt_length: usize) -> (Lookup, Vec<u32>) {
        let (mut lookup, tokens) = (Lookup::default(), Vec::from_iter(text.bytes().map(u32::from)));
        lookup.read(&tokens, prompt_length);
        (lookup, tokens)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        for (text, expected) in [("abc12 xbc34 abc", "12 "), ("ab12 ab34 -ab", "34 "), ("xabab", "aba"), ("abcb", "")] {
            let (lookup, tokens) = read(text, text.len());
            assert_eq!(lookup.guesses(&tokens, 3), Vec::from_iter(expected.bytes().map(u32::from)), "{text}");
        }
    }

    #[test]
    fn chances_follow_the_reply_and_not_the_prompt() {
        let misleading = "ab1ab2ab3ab4ab5ab6ab7ab8ab";
        assert_eq!(read(misleading, misleading.len()).0.chances(1), [Rate::default().get(CLASSES[0].1)]);
        assert!(read(misleading, 1).0.chances(1)[0] < 0.1);
        assert!(read(&"the same again, ".repeat(5), 16).0.chances(8).iter().all(|&chance| chance > 0.97));
    }
}
