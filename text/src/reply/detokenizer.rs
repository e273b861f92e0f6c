//! Decodes ids one at a time, in constant time each.
//!
//! A token's text depends on its neighbours: it may finish a character, or lose its leading space for being
//! first. So each token is decoded after a few earlier ones, and only the growth is given out. The library's own
//! `DecodeStream` cannot be flushed, and it withholds the whole of a token that ends within a character, which
//! would make stop strings late.

use std::char::REPLACEMENT_CHARACTER;

use crate::{Error, Tokenizer};

/// Enough tokens to hold any character, even at one byte each.
const CONTEXT_TOKENS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Detokenizer {
    /// The latest tokens that have text.
    window: Vec<u32>,
    /// How many bytes of the window's text have been given out.
    given: usize,
}

impl Detokenizer {
    /// The text that `id` makes final.
    pub(super) fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<String, Error> {
        let Some(spelling) = tokenizer.visible_spelling(id) else { return Ok(String::new()) };
        self.window.push(id);
        // SentencePiece's byte tokens decode as a run, in which one bad byte spoils the good ones before it.
        if is_byte_token(&spelling) {
            return Ok(String::new());
        }
        let mut text = self.pending_text(tokenizer)?;
        // A final U+FFFD may be the start of a character that the next token finishes.
        let held = if text.ends_with(REPLACEMENT_CHARACTER) { REPLACEMENT_CHARACTER.len_utf8() } else { 0 };
        text.truncate(text.len() - held);
        self.window.drain(..self.window.len().saturating_sub(CONTEXT_TOKENS));
        self.given = tokenizer.decode(&self.window)?.len().saturating_sub(held);
        Ok(text)
    }

    pub(super) fn finish(self, tokenizer: &Tokenizer) -> Result<String, Error> {
        self.pending_text(tokenizer)
    }

    fn pending_text(&self, tokenizer: &Tokenizer) -> Result<String, Error> {
        let mut text = tokenizer.decode(&self.window)?;
        Ok(text.split_off(text.ceil_char_boundary(self.given)))
    }
}

fn is_byte_token(spelling: &str) -> bool {
    matches!(spelling.as_bytes(), [b'<', b'0', b'x', _, _, b'>'])
}
