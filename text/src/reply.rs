//! Turns generated ids into text as they arrive.

mod detokenizer;
mod stops;

use self::detokenizer::Detokenizer;
use self::stops::StopFilter;
use crate::{Error, Tokenizer};

/// The text of one reply, piece by piece.
///
/// The pieces concatenate to [`Tokenizer::decode`] of all the ids, cut before the first stop string to be
/// completed. Text is held back while it may yet turn out to be part of a character or of a stop string.
#[derive(Debug)]
pub struct ReplyStream<'a> {
    detokenizer: Detokenizer<'a>,
    stops: StopFilter,
}

/// Text that has become final.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// May be empty.
    pub text: String,
    /// A stop string has ended the reply, and no more text will come.
    pub stopped: bool,
}

impl<'a> ReplyStream<'a> {
    /// Starts a reply that ends before any of `stops`, none of which may be empty.
    pub fn new(tokenizer: &'a Tokenizer, stops: &[String]) -> Result<Self, Error> {
        Ok(Self { detokenizer: Detokenizer::new(tokenizer), stops: StopFilter::new(stops)? })
    }

    /// Adds a token. Special tokens, and ids that the tokenizer lacks, have no text.
    pub fn push(&mut self, id: u32) -> Result<Piece, Error> {
        Ok(self.stops.push(&self.detokenizer.push(id)?))
    }

    /// Gives out what was held back. An unfinished character becomes U+FFFD.
    pub fn finish(self) -> Result<Piece, Error> {
        Ok(self.stops.finish(&self.detokenizer.finish()?))
    }
}
