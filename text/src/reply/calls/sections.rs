//! Reads the calls of DeepSeek-V3, R1 and V3.1: a name and JSON between control tokens.

use std::mem;

use super::Exit;
use crate::reply::json::{self, Mender};
use crate::reply::message::Deltas;
use crate::reply::parser::Ending;
use crate::reply::{Delta, Marker};
use crate::tools::SectionForm;

/// What V3 writes before a call's separator, where V3.1 has the name.
const KIND: &str = "function";

#[derive(Debug)]
pub(in crate::reply) struct Sections {
    form: SectionForm,
    place: Place,
    /// The text that has been read in this place, and not yet given out.
    held: String,
}

#[derive(Debug)]
enum Place {
    /// No call is open. Text here is prose, unless a separator shows it to be the head of a call that lacks its token.
    Between,
    /// The reader is before a call's separator.
    Head,
    /// The reader is past the separator. If no name comes before the arguments, `head` was the name.
    Name {
        head: String,
    },
    /// The reader is past the name, and before the first brace. Arguments that begin otherwise are held to their end.
    BeforeObject,
    Object(Mender),
    AfterObject,
}

impl Sections {
    pub(super) fn new(form: SectionForm, opener: Marker) -> Self {
        Self {
            form,
            place: if opener == Marker::CallBegin { Place::Head } else { Place::Between },
            held: String::new(),
        }
    }

    pub(super) fn push(&mut self, letter: char, deltas: &mut Deltas) -> Option<Exit> {
        match &mut self.place {
            Place::Name { .. } if self.held.is_empty() && letter.is_whitespace() => {}
            Place::Name { .. } if matches!(letter, '\n' | '`' | '{' | '"') => {
                self.end_name(deltas);
                self.push(letter, deltas);
            }
            // The separator is missing.
            Place::Head if matches!(letter, '`' | '{') => {
                self.end_name(deltas);
                self.push(letter, deltas);
            }
            Place::BeforeObject if letter == '{' && json::may_lead_to_json(&self.held) => {
                (self.place, self.held) = (Place::Object(Mender::default()), String::new());
                self.push(letter, deltas);
            }
            Place::Object(mender) => {
                let is_closed = mender.push(letter);
                deltas.push_arguments(mender.take());
                if is_closed {
                    self.place = Place::AfterObject;
                }
            }
            Place::Between | Place::Head | Place::Name { .. } | Place::BeforeObject | Place::AfterObject => {
                self.held.push(letter);
            }
        }
        None
    }

    pub(super) fn push_marker(&mut self, marker: Marker, deltas: &mut Deltas) -> Option<Exit> {
        match (marker, &self.place) {
            (Marker::Separator, Place::Between | Place::Head) => {
                let head = mem::take(&mut self.held).trim().to_owned();
                let is_named = self.form == SectionForm::Bare && !matches!(&*head, "" | KIND);
                self.place = Place::Name { head };
                if is_named {
                    self.end_name(deltas);
                }
            }
            (Marker::Separator, Place::Name { .. }) => self.end_name(deltas),
            (Marker::Separator, _) => {}
            (Marker::CallsEnd, _) => {
                self.end_call(deltas);
                return Some(Exit::before(mem::take(&mut self.held).trim()));
            }
            _ => {
                self.end_call(deltas);
                deltas.push(Delta::Content(mem::take(&mut self.held).trim().into()));
                self.place = if marker == Marker::CallBegin { Place::Head } else { Place::Between };
            }
        }
        None
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(&self.place, Place::Object(mender) if mender.is_in_string())
    }

    pub(super) fn finish(mut self, ending: Ending, deltas: &mut Deltas) -> Exit {
        match (&self.place, ending) {
            (Place::Between | Place::AfterObject, _) | (_, Ending::EndToken) => self.end_call(deltas),
            (_, Ending::CutOff) => self.held.clear(),
        }
        Exit::before(self.held)
    }

    fn end_name(&mut self, deltas: &mut Deltas) {
        let held = mem::take(&mut self.held);
        let name = match &self.place {
            Place::Name { head } if held.is_empty() => head,
            Place::Head => held.split_whitespace().next_back().unwrap_or_default(),
            _ => held.trim(),
        };
        deltas.push(Delta::ToolCall(name.into()));
        self.place = Place::BeforeObject;
    }

    /// Ends the call that is open, if one is. What is held afterwards is prose.
    fn end_call(&mut self, deltas: &mut Deltas) {
        match &mut self.place {
            Place::Between => return,
            Place::Head if self.held.trim().is_empty() => {}
            Place::Head | Place::Name { .. } => {
                self.end_name(deltas);
                deltas.push_arguments("{}");
            }
            Place::BeforeObject => deltas.push_arguments(json::arguments(&self.held)),
            Place::Object(mender) => {
                mender.close();
                deltas.push_arguments(mender.take());
            }
            Place::AfterObject if self.held.chars().all(json::is_surplus) => {}
            Place::AfterObject => deltas.push_arguments(self.held.trim_end_matches(['`', '\n'])),
        }
        (self.place, self.held) = (Place::Between, String::new());
    }
}
