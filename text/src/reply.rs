//! Turns generated ids into text as they arrive.

mod calls;
mod detokenizer;
mod message;
mod parser;
mod splitter;
mod stops;

use self::detokenizer::Detokenizer;
pub use self::message::{Delta, Message, ToolCall};
pub(crate) use self::parser::Marker;
use self::splitter::Splitter;
pub(crate) use self::splitter::Stage;
use self::stops::Passed;
pub(crate) use self::stops::StopFilter;
use crate::tools::ToolFormat;
use crate::{Error, Tokenizer};

/// One reply, piece by piece.
///
/// The pieces' texts concatenate to [`Tokenizer::decode`] of all the ids, cut before the first stop string to be
/// completed. Text is held back while it may yet turn out to be part of a character or of a stop string. The pieces'
/// deltas add up to the [`Message`] that this text holds, and are whole only after [`finish`](Self::finish).
#[derive(Debug)]
pub struct ReplyStream<'a> {
    detokenizer: Detokenizer<'a>,
    stops: StopFilter,
    splitter: Splitter,
}

/// The part of a reply that one more token has made final.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The text, including any markup. It may be empty.
    pub text: String,
    /// The additions to the message. They lag behind `text` while it may yet turn out to be markup.
    pub deltas: Vec<Delta>,
    /// A stop string has ended the reply, and no more text will come.
    pub stopped: bool,
}

impl<'a> ReplyStream<'a> {
    /// Starts a reply to `prompt` that ends before any of `stops`, none of which may be empty.
    ///
    /// It reads tool calls if the model marks them with control tokens, which cannot be mistaken.
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32], stops: &[String]) -> Result<Self, Error> {
        Self::reading_calls(tokenizer, prompt, stops, !tokenizer.tool_format().is_some_and(ToolFormat::is_json))
    }

    /// Like [`Self::new`], for a caller who knows whether the prompt offers tools.
    pub fn reading_calls(
        tokenizer: &'a Tokenizer,
        prompt: &[u32],
        stops: &[String],
        reads_calls: bool,
    ) -> Result<Self, Error> {
        let format = tokenizer.tool_format().filter(|_| reads_calls);
        let (stops, splitter) = (StopFilter::new(stops)?, Splitter::new(tokenizer, prompt, format)?);
        Ok(Self { detokenizer: Detokenizer::new(tokenizer), stops, splitter })
    }

    /// The part of the reply that the next token falls in, if no stop string holds text back.
    pub(crate) fn stage(&self) -> Stage {
        self.splitter.stage()
    }

    /// Adds a token. Special tokens, and ids that the tokenizer lacks, have no text.
    pub fn push(&mut self, id: u32) -> Result<Piece, Error> {
        let decoded = self.detokenizer.push(id)?;
        self.splitter.push_token(id, &decoded);
        let Passed { text, stopped } = self.stops.push(&decoded);
        Ok(Piece { deltas: self.splitter.release(text.len()), text, stopped })
    }

    /// Gives out what was held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> Result<Piece, Error> {
        let decoded = self.detokenizer.finish()?;
        self.splitter.push_text(&decoded);
        let Passed { text, stopped } = self.stops.finish(&decoded);
        let mut deltas = self.splitter.release(text.len());
        deltas.extend(self.splitter.finish());
        Ok(Piece { text, deltas, stopped })
    }
}
