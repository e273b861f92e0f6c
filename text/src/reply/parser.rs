//! Splits a reply into reasoning, content and tool calls. The prompt's last tokens say which of them comes first.
//!
//! The parser sees only letters and [markers](Marker), one at a time, so it does not matter how the text is cut into
//! tokens. It reads the prose itself, and hands each stretch of calls to a [`CallReader`].

use std::mem;

use super::calls::{CallReader, Exit};
use super::message::Deltas;
use super::{Delta, Marker};
use crate::tools::ToolFormat;
use crate::tools::tagged::OPEN;
use crate::{Error, Tokenizer};

#[derive(Debug, Default)]
pub(super) struct Parser {
    /// The ids of the markers that the vocabulary has.
    markers: Vec<(u32, Marker)>,
    /// The form of the calls, if they are read.
    format: Option<ToolFormat>,
    place: Place,
    /// Whether line feeds are dropped, as they are at the start of the reasoning and of the answer after it.
    is_at_start: bool,
    /// The prose that may yet turn out to lead up to a call or to `</think>`: white space, and the start of a tag.
    held: String,
    /// Whether there has been nothing but white space since the last call.
    follows_call: bool,
    reader: Option<CallReader>,
    draft: Option<Draft>,
    pub(super) ending: Ending,
    deltas: Deltas,
}

/// What a reply's next token will be part of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The next token starts the answer, unless it is `<think>`.
    Undecided,
    Reasoning,
    Answer,
}

/// Why a reply, or a stretch of calls in it, has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Ending {
    /// A limit ended it. A call that is open stays so, lest it be taken for a whole one.
    #[default]
    CutOff,
    /// The model ended it, so what is open has only lost its closing markup.
    EndToken,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    /// Nothing has been read, and the model may yet begin with a `<think>` of its own.
    Undecided,
    Reasoning,
    /// This is the answer of a model that reasons, in which a further `</think>` is dropped.
    AfterReasoning,
    /// This is an answer that no reasoning came before, in which `</think>` is text.
    #[default]
    Answer,
}

/// Calls in plain tags within the reasoning. Models try calls out there, so these count only if the reply ends with them.
#[derive(Debug, Default)]
struct Draft {
    /// All that has been read since the first of the calls began.
    text: String,
    calls: Deltas,
}

impl Parser {
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[u32], format: Option<ToolFormat>) -> Result<Self, Error> {
        let with_id = |marker: Marker| Some((tokenizer.added_token_id(marker.spelling())?, marker));
        let markers = Marker::of(format).filter_map(with_id).collect();
        let mut parser = Self { markers, format, place: Place::Undecided, ..Self::default() };

        let opened = |(index, &id)| match parser.marker(id)? {
            Marker::Think => Some((index, Place::Reasoning)),
            Marker::EndThink => Some((index, Place::AfterReasoning)),
            _ => None,
        };
        if let Some((index, place)) = prompt.iter().enumerate().rev().find_map(opened) {
            // A special token has no text, but it ends the turn in which the marker stands.
            let rest = &prompt[index + 1..];
            let is_same_turn =
                rest.iter().all(|&id| tokenizer.visible_spelling(id).is_some() && !tokenizer.is_control(id));
            let is_fresh = is_same_turn && tokenizer.decode(rest)?.trim().is_empty();
            // An earlier answer can leave a marker open, so with a template only one in the last turn counts.
            if is_same_turn || tokenizer.uses_recipe() {
                (parser.place, parser.is_at_start) = (place, is_fresh);
            }
        }
        Ok(parser)
    }

    /// A parser for which all text is content, markup included.
    pub(super) fn verbatim() -> Self {
        Self::default()
    }

    pub(super) fn stage(&self) -> Stage {
        match self.place {
            Place::Undecided => Stage::Undecided,
            Place::Reasoning => Stage::Reasoning,
            Place::AfterReasoning | Place::Answer => Stage::Answer,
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
        match self.draft.take_if(|_| is_blank && self.ending == Ending::EndToken) {
            Some(draft) => self.deltas.0.extend(draft.calls.0),
            None if is_blank && self.draft.is_none() => {}
            None => self.release(self.held.len()),
        }
        self.deltas.0
    }

    fn marker(&self, id: u32) -> Option<Marker> {
        self.markers.iter().find(|&&(known, _)| known == id).map(|&(_, marker)| marker)
    }

    fn push_text(&mut self, text: &str) {
        text.chars().for_each(|letter| self.push_letter(letter));
    }

    fn push_letter(&mut self, letter: char) {
        self.draft.iter_mut().for_each(|draft| draft.text.push(letter));
        let Some(reader) = &mut self.reader else { return self.push_prose(letter) };
        let calls = self.draft.as_mut().map_or(&mut self.deltas, |draft| &mut draft.calls);
        if let Some(exit) = reader.push(letter, calls) {
            self.leave_calls(exit);
        }
    }

    fn push_marker(&mut self, marker: Marker, text: &str) {
        let is_about_reasoning = matches!(marker, Marker::Think | Marker::EndThink);
        match &mut self.reader {
            _ if marker == Marker::OpenList => return self.push_text(OPEN),
            None => {}
            Some(reader) if !is_about_reasoning => {
                if let Some(exit) = reader.push_marker(marker, &mut self.deltas) {
                    self.leave_calls(exit);
                }
                return;
            }
            Some(reader) if reader.is_in_string() && self.draft.is_none() => return self.push_text(marker.spelling()),
            Some(_) => self.end_calls(Ending::EndToken),
        }
        match (marker, self.place, self.format) {
            (Marker::Think, Place::Undecided, _) => (self.place, self.is_at_start) = (Place::Reasoning, true),
            (Marker::EndThink, Place::Reasoning, _) => {
                if let Some(draft) = self.draft.take() {
                    (self.held, self.follows_call) = (draft.text, false);
                }
                self.held.truncate(self.held.trim_end_matches('\n').len());
                self.release(self.held.len());
                (self.place, self.is_at_start) = (Place::AfterReasoning, true);
            }
            (Marker::EndThink, Place::AfterReasoning, _) => {}
            (Marker::Dsml, ..) if self.held.ends_with('<') => self.begin_calls(CallReader::dsml()),
            (Marker::CallsBegin | Marker::CallBegin, _, Some(ToolFormat::Sections(form))) => {
                self.begin_calls(CallReader::sections(form, marker));
            }
            _ => self.push_text(text),
        }
    }

    fn push_prose(&mut self, letter: char) {
        self.decide();
        self.is_at_start &= letter == '\n';
        if self.is_at_start {
            return;
        }
        let is_blank = |letter: char| letter == '\n' || self.follows_call && letter.is_whitespace();
        let goes_on_blank = is_blank(letter) && self.held.ends_with(is_blank);
        self.held.push(letter);
        let opener = match self.format {
            _ if goes_on_blank => return,
            Some(ToolFormat::Dsml(_)) => "<",
            Some(ToolFormat::Tagged | ToolFormat::Listed) => OPEN,
            Some(ToolFormat::Sections(_)) => "",
            None if self.place == Place::Reasoning => "",
            None => return self.release(self.held.len()),
        };
        let tag = self.held.rfind('<').filter(|&start| opener.starts_with(&self.held[start..]));
        let (before, tag) = self.held.split_at(tag.unwrap_or(self.held.len()));
        let is_open = tag == OPEN;
        if !(self.follows_call && before.trim().is_empty()) {
            let certain = before.trim_end_matches('\n').len();
            if certain > 0 {
                self.release(certain);
            }
        }
        if is_open {
            if self.place == Place::Reasoning && self.draft.is_none() {
                self.draft = Some(Draft { text: self.held.clone(), calls: Deltas::default() });
            }
            self.reader = Some(CallReader::tagged(mem::take(&mut self.held)));
        }
    }

    /// Notes that the reply has not begun with `<think>`.
    fn decide(&mut self) {
        if self.place == Place::Undecided {
            self.place = Place::Answer;
        }
    }

    /// Gives out the first `length` bytes of the held prose. Prose after a draft shows that to be reasoning too.
    fn release(&mut self, length: usize) {
        let mut text: String = self.held.drain(..length).collect();
        if let Some(draft) = self.draft.take() {
            text = draft.text;
            text.truncate(text.len() - self.held.len());
        }
        self.follows_call = false;
        self.deltas.push(if self.place == Place::Reasoning { Delta::Reasoning(text) } else { Delta::Content(text) });
    }

    /// Starts to read calls that a marker opens. What was held back before it is their markup.
    fn begin_calls(&mut self, reader: CallReader) {
        self.decide();
        self.held.clear();
        (self.reader, self.is_at_start) = (Some(reader), false);
    }

    fn end_calls(&mut self, ending: Ending) {
        // What a reader leaves may open further calls.
        while let Some(reader) = self.reader.take() {
            let calls = self.draft.as_mut().map_or(&mut self.deltas, |draft| &mut draft.calls);
            let exit = reader.finish(ending, calls);
            self.leave_calls(exit);
        }
    }

    fn leave_calls(&mut self, Exit { no_call, unread }: Exit) {
        (self.reader, self.follows_call) = (None, true);
        if let Some(draft) = &mut self.draft {
            draft.text.truncate(draft.text.len() - unread.len());
        }
        if !no_call.is_empty() {
            self.held = no_call;
            self.release(self.held.len());
        }
        self.push_text(&unread);
    }
}
