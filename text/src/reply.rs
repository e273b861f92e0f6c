//! Turns generated ids into text as they arrive.

mod anywhere;
mod calls;
mod detokenizer;
mod json;
mod message;
mod parser;
mod stops;

use self::anywhere::HeldTokens;
use self::calls::EndCause;
use self::detokenizer::Detokenizer;
pub use self::message::{Delta, Message, ToolCall};
use self::parser::Parser;
pub use self::parser::Phase;
use self::stops::StopFilter;
use crate::markup::ToolFormat;
use crate::{Error, Tokenizer};

/// An incremental detokenizer and parser for one reply.
///
/// The pieces' texts concatenate to [`Tokenizer::decode`] of all the ids, cut before the first stop string to be
/// completed in the content. Text is held back while it may yet turn out to be part of a character or of a stop string.
/// The pieces' deltas add up to the [`Message`] that this text holds, and are whole only after
/// [`finish`](Self::finish).
#[derive(Debug)]
pub struct ReplyStream {
    detokenizer: Detokenizer,
    stops: StopFilter,
    parser: Parser,
    /// The tokens that are held back from the parser, if stop strings count in all of the text.
    held: Option<HeldTokens>,
}

/// The part of a reply that one more token has made final.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// The text, including any markup. It may be empty.
    pub text: String,
    /// The additions to the message. They lag behind `text` while it may yet turn out to be markup.
    pub deltas: Vec<Delta>,
    /// The stop string that has just ended the reply, after which no more text will come.
    pub stop: Option<String>,
}

impl ReplyStream {
    /// Starts a reply to `prompt` that ends before any of `stops`, none of which may be empty.
    ///
    /// It reads tool calls if the model marks them with control tokens, which cannot be mistaken.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], stops: &[String]) -> Result<Self, Error> {
        Self::reading_calls(tokenizer, prompt, stops, !tokenizer.tool_format().is_some_and(ToolFormat::is_json))
    }

    /// Like [`Self::new`], for a caller who knows whether the prompt offers tools.
    pub fn reading_calls(
        tokenizer: &Tokenizer,
        prompt: &[u32],
        stops: &[String],
        reads_calls: bool,
    ) -> Result<Self, Error> {
        let format = tokenizer.tool_format().filter(|_| reads_calls);
        Self::with(Parser::new(tokenizer, prompt, format)?, stops)
    }

    /// Like [`Self::new`], but all of the text is content, markup included.
    pub fn verbatim(stops: &[String]) -> Result<Self, Error> {
        Self::with(Parser::verbatim(), stops)
    }

    fn with(parser: Parser, stops: &[String]) -> Result<Self, Error> {
        Ok(Self { detokenizer: Detokenizer::default(), stops: StopFilter::new(stops)?, parser, held: None })
    }

    /// Makes stop strings count in reasoning, tool calls and markup too.
    pub fn stopping_anywhere(self) -> Self {
        Self { held: Some(HeldTokens::default()), ..self }
    }

    /// The part of the reply that the next token falls in.
    pub fn phase(&self) -> Phase {
        self.parser.phase()
    }

    /// Adds a token. Special tokens, and ids that the tokenizer lacks, have no text.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Result<Piece, Error> {
        let (text, before) = (self.detokenizer.push(tokenizer, id)?, self.phase());
        if let Some(held) = &mut self.held {
            return Ok(held.push(id, text, &self.stops, &mut self.parser));
        }
        let deltas = self.parser.push_token(id, &text);
        Ok(self.stops.push(&text, [before, self.parser.phase()].contains(&Phase::Reasoning), deltas))
    }

    /// Notes that the model has ended the reply itself. A call that is still open then only lacks its closing markup,
    /// and counts as whole.
    pub fn push_end_token(&mut self) {
        self.parser.ending = EndCause::EndToken;
    }

    /// Gives out what was held back. An unfinished character becomes U+FFFD.
    pub fn finish(self, tokenizer: &Tokenizer) -> Result<Piece, Error> {
        let text = self.detokenizer.finish(tokenizer)?;
        Ok(match self.held {
            Some(held) => held.finish(&text, &self.stops, self.parser),
            None => self.stops.finish(&text, self.parser.finish(&text)),
        })
    }
}
