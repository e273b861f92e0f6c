//! Splits a reply into reasoning, content and tool calls. The prompt's last tokens say which of them comes first.
//!
//! Tokens are queued as they are decoded, and read only once the stop filter has let their text through.

use std::collections::VecDeque;

use deepseek_recipe::stream::ThinkingInitialStage::{ContentContinuation, ReasoningContinuation, ReasoningStart};

use super::Delta;
use super::parser::{Marker, Parser};
use crate::{Error, Tokenizer};

#[derive(Debug)]
pub(super) struct Splitter {
    /// The ids of the markers that the vocabulary has.
    markers: Vec<(u32, Marker)>,
    queue: VecDeque<Span>,
    /// How many bytes of the queue's text the stop filter has let through.
    released: usize,
    state: State,
}

/// Decoded text. A marker has none if the tokenizer calls it special.
#[derive(Debug)]
struct Span {
    text: String,
    marker: Option<Marker>,
}

#[derive(Debug)]
enum State {
    /// Nothing has been read, and the model may yet begin with a `<think>` of its own.
    Undecided,
    /// All text is content.
    Verbatim,
    Parsing(Parser),
}

impl Splitter {
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self, Error> {
        let with_id = |marker: Marker| Some((tokenizer.added_token_id(marker.spelling())?, marker));
        let markers = Marker::ALL.into_iter().filter_map(with_id).collect();
        let mut splitter = Self { markers, queue: VecDeque::new(), released: 0, state: State::Undecided };

        let marked = |(index, &id)| Some((index, splitter.marker(id).filter(|&marker| marker != Marker::Dsml)?));
        if let Some((index, marker)) = prompt.iter().enumerate().rev().find_map(marked) {
            // A special token has no text, but it ends the turn in which the marker stands.
            let rest = &prompt[index + 1..];
            let is_fresh = rest.iter().all(|&id| tokenizer.visible_spelling(id).is_some())
                && tokenizer.decode(rest)?.trim().is_empty();
            let stage = match (marker, is_fresh) {
                (Marker::Think, true) => Some(ReasoningStart),
                (Marker::Think, false) => Some(ReasoningContinuation),
                (_, true) => None,
                (_, false) => Some(ContentContinuation),
            };
            // A template cannot keep a message from spelling a marker, so there only one at the very end counts.
            if is_fresh || tokenizer.uses_recipe() {
                splitter.state = State::Parsing(Parser::new(stage, tokenizer.reads_tool_calls()));
            }
        }
        Ok(splitter)
    }

    /// Queues the `text` that decoding `id` gave, which may begin with the end of an earlier token.
    pub(super) fn push_token(&mut self, id: u32, text: &str) {
        let Some(marker) = self.marker(id) else { return self.push_text(text) };
        let earlier = text.strip_suffix(marker.spelling()).unwrap_or(text);
        self.push_text(earlier);
        self.queue.push_back(Span { text: text[earlier.len()..].into(), marker: Some(marker) });
    }

    pub(super) fn push_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.queue.push_back(Span { text: text.into(), marker: None });
        }
    }

    /// Reads the spans that `bytes` more of the queued text complete.
    pub(super) fn release(&mut self, bytes: usize) -> Vec<Delta> {
        self.released += bytes;
        let mut deltas = Vec::new();
        while self.queue.front().is_some_and(|span| span.text.len() <= self.released)
            && let Some(span) = self.queue.pop_front()
        {
            self.released -= span.text.len();
            deltas.extend(self.read(span));
        }
        deltas
    }

    /// Reads what is left of a span that a stop string cut short, and gives out what the parser held back.
    pub(super) fn finish(mut self) -> Vec<Delta> {
        let mut deltas = match self.queue.pop_front() {
            Some(cut) => self.read(Span { text: cut.text[..self.released].into(), marker: None }),
            None => Vec::new(),
        };
        if let State::Parsing(parser) = self.state {
            deltas.extend(parser.finish());
        }
        deltas
    }

    fn read(&mut self, span: Span) -> Vec<Delta> {
        match (&mut self.state, span.marker) {
            (State::Parsing(parser), Some(marker)) => parser.push_marker(marker),
            (State::Parsing(parser), None) => parser.push_text(&span.text),
            (State::Undecided, Some(Marker::Think)) => {
                self.state = State::Parsing(Parser::new(Some(ReasoningStart), false));
                Vec::new()
            }
            _ if span.text.is_empty() => Vec::new(),
            (State::Undecided | State::Verbatim, _) => {
                self.state = State::Verbatim;
                vec![Delta::Content(span.text)]
            }
        }
    }

    fn marker(&self, id: u32) -> Option<Marker> {
        self.markers.iter().find(|&&(known, _)| known == id).map(|&(_, marker)| marker)
    }
}
