//! Reads the calls of DeepSeek-V3, R1 and V3.1: a name and JSON between control tokens.

use std::mem;

use super::{EndCause, Exit};
use crate::markup::{Marker, SectionForm};
use crate::reply::Delta;
use crate::reply::json::{self, Repairer};
use crate::reply::message::Deltas;

/// The word that V3 writes before a call's separator, where V3.1 has the name.
const KIND: &str = "function";

#[derive(Debug)]
pub(in crate::reply) struct Sections {
    form: SectionForm,
    state: State,
    /// The text that has been read in this state, and not yet given out.
    held: String,
}

#[derive(Debug)]
enum State {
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
    Object(Repairer),
    AfterObject,
}

impl Sections {
    pub(super) fn new(form: SectionForm, opener: Marker) -> Self {
        Self {
            form,
            state: if opener == Marker::CallBegin { State::Head } else { State::Between },
            held: String::new(),
        }
    }

    pub(super) fn push(&mut self, character: char, deltas: &mut Deltas) -> Option<Exit> {
        match &mut self.state {
            State::Name { .. } if self.held.is_empty() && character.is_whitespace() => {}
            State::Name { .. } if matches!(character, '\n' | '`' | '{' | '"') => {
                self.end_name(deltas);
                self.push(character, deltas);
            }
            // The separator is missing.
            State::Head if matches!(character, '`' | '{') => {
                self.end_name(deltas);
                self.push(character, deltas);
            }
            State::BeforeObject if character == '{' && json::may_lead_to_json(&self.held) => {
                (self.state, self.held) = (State::Object(Repairer::default()), String::new());
                self.push(character, deltas);
            }
            State::Object(repairer) => {
                let is_closed = repairer.push(character);
                deltas.push_arguments(repairer.take());
                if is_closed {
                    self.state = State::AfterObject;
                }
            }
            State::Between | State::Head | State::Name { .. } | State::BeforeObject | State::AfterObject => {
                self.held.push(character);
            }
        }
        None
    }

    pub(super) fn push_marker(&mut self, marker: Marker, deltas: &mut Deltas) -> Option<Exit> {
        match (marker, &self.state) {
            (Marker::Separator, State::Between | State::Head) => {
                let head = mem::take(&mut self.held).trim().to_owned();
                let is_named = self.form == SectionForm::Bare && !matches!(&*head, "" | KIND);
                self.state = State::Name { head };
                if is_named {
                    self.end_name(deltas);
                }
            }
            (Marker::Separator, State::Name { .. }) => self.end_name(deltas),
            (Marker::Separator, _) => {}
            (Marker::CallsEnd, _) => {
                self.end_call(deltas);
                return Some(Exit::before(mem::take(&mut self.held).trim()));
            }
            _ => {
                self.end_call(deltas);
                deltas.push(Delta::Content(mem::take(&mut self.held).trim().into()));
                self.state = if marker == Marker::CallBegin { State::Head } else { State::Between };
            }
        }
        None
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(&self.state, State::Object(repairer) if repairer.is_in_string())
    }

    pub(super) fn finish(mut self, ending: EndCause, deltas: &mut Deltas) -> Exit {
        match (&self.state, ending) {
            (State::Between | State::AfterObject, _) | (_, EndCause::EndToken) => self.end_call(deltas),
            (_, EndCause::CutOff) => self.held.clear(),
        }
        Exit::before(self.held)
    }

    fn end_name(&mut self, deltas: &mut Deltas) {
        let held = mem::take(&mut self.held);
        let name = match &self.state {
            State::Name { head } if held.is_empty() => head,
            State::Head => held.split_whitespace().next_back().unwrap_or_default(),
            _ => held.trim(),
        };
        deltas.push(Delta::ToolCall(name.into()));
        self.state = State::BeforeObject;
    }

    /// Ends the call that is open, if one is. What is held afterwards is prose.
    fn end_call(&mut self, deltas: &mut Deltas) {
        match &mut self.state {
            State::Between => return,
            State::Head if self.held.trim().is_empty() => {}
            State::Head | State::Name { .. } => {
                self.end_name(deltas);
                deltas.push_arguments("{}");
            }
            State::BeforeObject => deltas.push_arguments(json::arguments(&self.held)),
            State::Object(repairer) => {
                repairer.close();
                deltas.push_arguments(repairer.take());
            }
            State::AfterObject if self.held.chars().all(json::is_surplus) => {}
            State::AfterObject => deltas.push_arguments(self.held.trim_end_matches(['`', '\n'])),
        }
        (self.state, self.held) = (State::Between, String::new());
    }
}
