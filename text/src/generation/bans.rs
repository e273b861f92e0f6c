//! The keys of `generation_config.json` that rule some tokens out, with the meaning that transformers gives them.

use serde_json::Value;

use super::{token_ids, whole_number};
use crate::Error;
use crate::files::ConfigFile;

/// Rules that keep tokens from being drawn. Each field has the name of its key. The default bans nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bans {
    /// The length of the runs of tokens that may not appear twice in the prompt and the reply. 0 turns that off.
    no_repeat_ngram_size: usize,
    /// The fewest tokens of the prompt and the reply together.
    min_length: usize,
    /// The fewest tokens of the reply, which takes the place of `min_length`.
    min_new_tokens: Option<usize>,
    /// The tokens that are never drawn.
    suppress_tokens: Vec<u32>,
    /// The tokens that may not start a reply.
    begin_suppress_tokens: Vec<u32>,
    /// The sequences of tokens that may not be completed.
    bad_words_ids: Vec<Vec<u32>>,
}

impl Bans {
    pub(super) fn read(file: &ConfigFile) -> Result<Self, Error> {
        let count = |key| file.read(key, "a whole number", |value| Some(whole_number(value)? as usize));
        let tokens = |key| file.read(key, "a list of token ids", token_ids).map(Option::unwrap_or_default);
        let words = |value: &Value| value.as_array()?.iter().map(token_ids).collect();
        Ok(Self {
            no_repeat_ngram_size: count("no_repeat_ngram_size")?.unwrap_or(0),
            min_length: count("min_length")?.unwrap_or(0),
            min_new_tokens: count("min_new_tokens")?,
            suppress_tokens: tokens("suppress_tokens")?,
            begin_suppress_tokens: tokens("begin_suppress_tokens")?,
            bad_words_ids: file.read("bad_words_ids", "a list of lists of token ids", words)?.unwrap_or_default(),
        })
    }

    /// The ids that may not follow `tokens`, which are a prompt of `prompt_length` and its reply so far. They are in no
    /// order, may repeat, and may lie outside the vocabulary.
    pub fn after(&self, tokens: &[u32], prompt_length: usize, end_tokens: &[u32]) -> Vec<u32> {
        let mut banned = self.suppress_tokens.clone();
        if tokens.len() == prompt_length {
            banned.extend(&self.begin_suppress_tokens);
        }
        if tokens.len() < self.min_new_tokens.map_or(self.min_length, |least| prompt_length + least) {
            banned.extend(end_tokens);
        }
        // transformers does not take an end token alone for a bad word, since no reply could then end.
        let words = self.bad_words_ids.iter().filter(|word| !matches!(word[..], [only] if end_tokens.contains(&only)));
        let ngrams = (self.no_repeat_ngram_size > 0).then(|| tokens.windows(self.no_repeat_ngram_size));
        let sequences = words.map(Vec::as_slice).chain(ngrams.into_iter().flatten()).filter_map(<[u32]>::split_last);
        banned.extend(sequences.filter(|(_, start)| tokens.ends_with(start)).map(|(last, _)| last));
        banned
    }
}
