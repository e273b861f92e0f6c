//! Splits a reply into reasoning, content and tool calls. The prompt's last tokens say which of them comes first.
//!
//! The parser sees only characters and [markers](Marker), one at a time, so it does not matter how the text is cut into
//! tokens. It reads the prose itself, and hands each stretch of calls to a [`CallReader`].

use std::mem;

use super::Delta;
use super::calls::{CallReader, EndCause, Exit};
use super::message::Deltas;
use crate::markup::{Marker, OPEN_TAG, ToolFormat};
use crate::{Error, Tokenizer};

#[derive(Debug, Default)]
pub(super) struct Parser {
    /// The ids of the markers that the vocabulary has.
    markers: Vec<(u32, Marker)>,
    /// The form of the calls, if they are read.
    format: Option<ToolFormat>,
    state: State,
    /// Whether line feeds are dropped, as they are at the start of the reasoning and of the answer after it.
    is_at_start: bool,
    /// The prose that may yet turn out to lead up to a call or to `</think>`: white space, and the start of a tag.
    held: String,
    /// Whether there has been nothing but white space since the last call.
    follows_call: bool,
    reader: Option<CallReader>,
    tentative: Option<TentativeCalls>,
    pub(super) ending: EndCause,
    deltas: Deltas,
}

/// The part of a reply that its next token will belong to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The next token starts the answer, unless it is `<think>`.
    Undecided,
    Reasoning,
    Answer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    /// Nothing has been read, and the model may yet begin with a `<think>` of its own.
    Undecided,
    Reasoning,
    /// The parser is in an answer that follows reasoning, where a further `</think>` is dropped.
    AfterReasoning,
    /// The parser is in an answer that no reasoning came before, where `</think>` is text.
    #[default]
    Answer,
}

/// Calls in plain tags within the reasoning. Models try calls out there, so these count only if the reply ends with
/// them.
#[derive(Debug, Default)]
struct TentativeCalls {
    /// All that has been read since the first of the calls began.
    text: String,
    calls: Deltas,
}

impl Parser {
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[u32], format: Option<ToolFormat>) -> Result<Self, Error> {
        let with_id = |marker: Marker| Some((tokenizer.added_token_id(marker.spelling())?, marker));
        let markers = Marker::of(format).filter_map(with_id).collect();
        let mut parser = Self { markers, format, state: State::Undecided, ..Self::default() };

        let opened = |(index, &id)| match parser.marker(id)? {
            Marker::Think => Some((index, State::Reasoning)),
            Marker::EndThink => Some((index, State::AfterReasoning)),
            _ => None,
        };
        if let Some((index, state)) = prompt.iter().enumerate().rev().find_map(opened) {
            // A special token has no text, but it ends the turn in which the marker stands.
            let rest = &prompt[index + 1..];
            let is_same_turn =
                rest.iter().all(|&id| tokenizer.visible_spelling(id).is_some() && !tokenizer.is_control(id));
            let is_fresh = is_same_turn && tokenizer.decode(rest)?.trim().is_empty();
            // An earlier answer can leave a marker open, so with a template only one in the last turn counts.
            if is_same_turn || tokenizer.has_builtin_format() {
                (parser.state, parser.is_at_start) = (state, is_fresh);
            }
        }
        Ok(parser)
    }

    /// A parser for which all text is content, markup included.
    pub(super) fn verbatim() -> Self {
        Self::default()
    }

    pub(super) fn phase(&self) -> Phase {
        match self.state {
            State::Undecided => Phase::Undecided,
            State::Reasoning => Phase::Reasoning,
            State::AfterReasoning | State::Answer => Phase::Answer,
        }
    }

    /// Reads the `text` that decoding `id` gave, which may begin with the end of an earlier token. A marker has no text
    /// of its own if the tokenizer calls it special.
    pub(super) fn push_token(&mut self, id: u32, text: &str) -> Vec<Delta> {
        match self.marker(id) {
            None => self.push_text(text),
            Some(marker) => {
                let (earlier, own) = text.split_at(text.strip_suffix(marker.spelling()).unwrap_or(text).len());
                self.push_text(earlier);
                self.push_marker(marker, own);
            }
        }
        mem::take(&mut self.deltas).0
    }

    /// Reads the last of the text, and gives out what was held back.
    pub(super) fn finish(mut self, text: &str) -> Vec<Delta> {
        self.push_text(text);
        self.end_calls(self.ending);
        let is_blank = self.follows_call && self.held.trim().is_empty();
        match self.tentative.take_if(|_| is_blank && self.ending == EndCause::EndToken) {
            Some(tentative) => self.deltas.0.extend(tentative.calls.0),
            None if is_blank && self.tentative.is_none() => {}
            None => self.release(self.held.len()),
        }
        self.deltas.0
    }

    fn marker(&self, id: u32) -> Option<Marker> {
        self.markers.iter().find(|&&(known, _)| known == id).map(|&(_, marker)| marker)
    }

    fn push_text(&mut self, text: &str) {
        text.chars().for_each(|character| self.push_char(character));
    }

    fn push_char(&mut self, character: char) {
        self.tentative.iter_mut().for_each(|tentative| tentative.text.push(character));
        let Some(reader) = &mut self.reader else { return self.push_prose(character) };
        let calls = self.tentative.as_mut().map_or(&mut self.deltas, |tentative| &mut tentative.calls);
        if let Some(exit) = reader.push(character, calls) {
            self.leave_calls(exit);
        }
    }

    fn push_marker(&mut self, marker: Marker, text: &str) {
        let is_about_reasoning = matches!(marker, Marker::Think | Marker::EndThink);
        match &mut self.reader {
            _ if marker == Marker::OpenList => return self.push_text(OPEN_TAG),
            None => {}
            Some(reader) if !is_about_reasoning => {
                if let Some(exit) = reader.push_marker(marker, &mut self.deltas) {
                    self.leave_calls(exit);
                }
                return;
            }
            Some(reader) if reader.is_in_string() && self.tentative.is_none() => {
                return self.push_text(marker.spelling());
            }
            Some(_) => self.end_calls(EndCause::EndToken),
        }
        match (marker, self.state, self.format) {
            (Marker::Think, State::Undecided, _) => (self.state, self.is_at_start) = (State::Reasoning, true),
            (Marker::EndThink, State::Reasoning, _) => {
                if let Some(tentative) = self.tentative.take() {
                    (self.held, self.follows_call) = (tentative.text, false);
                }
                self.held.truncate(self.held.trim_end_matches('\n').len());
                self.release(self.held.len());
                (self.state, self.is_at_start) = (State::AfterReasoning, true);
            }
            (Marker::EndThink, State::AfterReasoning, _) => {}
            (Marker::Dsml, ..) if self.held.ends_with('<') => self.begin_calls(CallReader::dsml()),
            (Marker::CallsBegin | Marker::CallBegin, _, Some(ToolFormat::Sections(form))) => {
                self.begin_calls(CallReader::sections(form, marker));
            }
            _ => self.push_text(text),
        }
    }

    fn push_prose(&mut self, character: char) {
        self.decide();
        self.is_at_start &= character == '\n';
        if self.is_at_start {
            return;
        }
        let is_blank = |character: char| character == '\n' || self.follows_call && character.is_whitespace();
        let goes_on_blank = is_blank(character) && self.held.ends_with(is_blank);
        self.held.push(character);
        let opener = match self.format {
            _ if goes_on_blank => return,
            Some(ToolFormat::Dsml(_)) => "<",
            Some(ToolFormat::Tagged | ToolFormat::Listed) => OPEN_TAG,
            Some(ToolFormat::Sections(_)) => "",
            None if self.state == State::Reasoning => "",
            None => return self.release(self.held.len()),
        };
        let tag = self.held.rfind('<').filter(|&start| opener.starts_with(&self.held[start..]));
        let (before, tag) = self.held.split_at(tag.unwrap_or(self.held.len()));
        let is_open = tag == OPEN_TAG;
        if !(self.follows_call && before.trim().is_empty()) {
            let certain = before.trim_end_matches('\n').len();
            if certain > 0 {
                self.release(certain);
            }
        }
        if is_open {
            if self.state == State::Reasoning && self.tentative.is_none() {
                self.tentative = Some(TentativeCalls { text: self.held.clone(), calls: Deltas::default() });
            }
            self.reader = Some(CallReader::tagged(mem::take(&mut self.held)));
        }
    }

    /// Notes that the reply has not begun with `<think>`.
    fn decide(&mut self) {
        if self.state == State::Undecided {
            self.state = State::Answer;
        }
    }

    /// Gives out the first `length` bytes of the held prose. Prose after tentative calls shows those to be reasoning
    /// too.
    fn release(&mut self, length: usize) {
        let mut text: String = self.held.drain(..length).collect();
        if let Some(tentative) = self.tentative.take() {
            text = tentative.text;
            text.truncate(text.len() - self.held.len());
        }
        self.follows_call = false;
        self.deltas.push(if self.state == State::Reasoning { Delta::Reasoning(text) } else { Delta::Content(text) });
    }

    /// Starts to read calls that a marker opens. What was held back before it is their markup.
    fn begin_calls(&mut self, reader: CallReader) {
        self.decide();
        self.held.clear();
        (self.reader, self.is_at_start) = (Some(reader), false);
    }

    fn end_calls(&mut self, ending: EndCause) {
        // What a reader leaves may open further calls.
        while let Some(reader) = self.reader.take() {
            let calls = self.tentative.as_mut().map_or(&mut self.deltas, |tentative| &mut tentative.calls);
            let exit = reader.finish(ending, calls);
            self.leave_calls(exit);
        }
    }

    fn leave_calls(&mut self, Exit { no_call, unread }: Exit) {
        (self.reader, self.follows_call) = (None, true);
        if let Some(tentative) = &mut self.tentative {
            tentative.text.truncate(tentative.text.len() - unread.len());
        }
        if !no_call.is_empty() {
            self.held = no_call;
            self.release(self.held.len());
        }
        self.push_text(&unread);
    }
}
