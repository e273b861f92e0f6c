//! Reads the calls of DeepSeek-V3.2, V4 and V4.1: elements whose names start with the DSML token.
//!
//! Beside the usual slips, models write a JSON object in place of the parameters, name an element or an attribute after
//! its parameter, or leave out an attribute or the token in a tag.

use std::{iter, mem};

use serde_json::Value;

use super::{EndCause, Exit};
use crate::markup::Marker;
use crate::reply::message::Deltas;
use crate::reply::{Delta, json};

/// The bytes at the end of a string that are held back, beside the length of its element's name. They may be a closing
/// tag that lacks its token.
const HELD_BYTES: usize = "</ >\n</".len();

/// A parser that turns DSML elements into calls with JSON arguments.
#[derive(Debug)]
pub(in crate::reply) struct Dsml {
    state: State,
    /// The text that has been read in this state, and not yet given out.
    held: String,
    /// The rest of a value, until the tag after it shows whether the value was closed as it should be.
    ended_value: Option<(Kind, String)>,
    /// The element of the latest value.
    element: String,
    /// Whether that element was opened with no DSML token, so that a closing tag with none ends it too.
    is_plain: bool,
    /// Text within the open call that is no argument. It follows the call as content, unless the call is left open: a
    /// client would take a call for whole if anything came after it.
    prose: String,
    /// Whether the element that encloses all calls has been opened.
    in_block: bool,
    /// How many arguments of the open call have been given out, if a call is open.
    arguments: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    BetweenTags,
    Tag {
        is_closing: bool,
        has_token: bool,
        in_quotes: bool,
    },
    /// The reader is in text within a call that belongs to no parameter.
    Body,
    Value(Kind),
}

/// The type that a parameter's `string` attribute gives its value. Only a string is streamed before it is whole.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    String,
    Json,
    Unstated,
}

impl Dsml {
    pub(super) fn new() -> Self {
        Self {
            state: State::Tag { is_closing: false, has_token: true, in_quotes: false },
            held: String::new(),
            ended_value: None,
            element: String::new(),
            is_plain: false,
            prose: String::new(),
            in_block: false,
            arguments: None,
        }
    }

    pub(super) fn push(&mut self, character: char, deltas: &mut Deltas) -> Option<Exit> {
        match &mut self.state {
            // A tag counts here even if the model has forgotten its DSML token.
            State::BetweenTags if character == '<' => self.begin_tag(false, false),
            State::BetweenTags if character.is_whitespace() => self.held.push(character),
            State::BetweenTags if self.arguments.is_none() => {
                return Some(Exit::before(format!("{}{character}", self.held)));
            }
            State::BetweenTags => (self.state, self.held) = (State::Body, character.into()),
            State::Tag { is_closing, .. } if character == '/' && self.held.is_empty() => *is_closing = true,
            &mut State::Tag { is_closing, has_token, in_quotes: false } if matches!(character, '>' | '<') => {
                let (is_over, unread) =
                    (self.end_tag(is_closing, has_token, deltas), (character == '<').then_some(character));
                if is_over {
                    return Some(Exit::before(String::from_iter(unread)));
                }
                return self.push(unread?, deltas);
            }
            State::Tag { in_quotes, .. } => {
                // A quote that is never closed must not swallow the lines after it.
                *in_quotes = *in_quotes != (character == '"') && character != '\n';
                self.held.push(character);
            }
            State::Body => self.held.push(character),
            &mut State::Value(kind) => self.push_value(kind, character, deltas),
        }
        None
    }

    /// Reads the DSML token.
    pub(super) fn push_marker(&mut self, deltas: &mut Deltas) -> Option<Exit> {
        let opener = ["</", "<"].into_iter().find(|opener| self.held.ends_with(opener));
        match (self.state, opener) {
            (State::BetweenTags, _) => {}
            (State::Tag { is_closing, in_quotes, .. }, _) => {
                self.state = State::Tag { is_closing, has_token: true, in_quotes };
            }
            (State::Body | State::Value(_), None) => {
                return Marker::Dsml.spelling().chars().find_map(|character| self.push(character, deltas));
            }
            (state, Some(opener)) => {
                self.held.truncate(self.held.len() - opener.len());
                match state {
                    State::Value(kind) => self.ended_value = Some((kind, mem::take(&mut self.held))),
                    _ => self.end_body(opener == "</", deltas),
                }
                self.begin_tag(opener == "</", true);
            }
        }
        None
    }

    pub(super) fn is_in_value(&self) -> bool {
        matches!(self.state, State::Body | State::Value(_))
    }

    pub(super) fn finish(mut self, ending: EndCause, deltas: &mut Deltas) -> Exit {
        match self.state {
            State::Value(kind) => self.ended_value = Some((kind, mem::take(&mut self.held))),
            State::Body if ending == EndCause::EndToken => self.end_body(true, deltas),
            State::Body if self.arguments == Some(0) => deltas.push_arguments(self.held.trim()),
            State::Body | State::BetweenTags | State::Tag { .. } => {}
        }
        // Nothing says where a value that is still open was meant to end.
        if ending == EndCause::EndToken && (!matches!(self.state, State::Value(_)) || self.has_plain_closing_tag()) {
            self.end_value(false, deltas);
            self.end_call(deltas);
        } else if let Some((kind, rest)) = self.ended_value {
            deltas.push_arguments(if kind == Kind::String { json::escape(&rest) } else { rest });
        }
        Exit::default()
    }

    fn push_value(&mut self, kind: Kind, character: char, deltas: &mut Deltas) {
        self.held.push(character);
        if let Some(value) = without_closing_tag(&self.held, &self.element).filter(|_| self.is_plain) {
            (self.ended_value, self.state) = (Some((kind, value.into())), State::BetweenTags);
            self.held.clear();
            self.end_value(true, deltas);
        } else if kind == Kind::String {
            let certain = self.held.len().saturating_sub(HELD_BYTES + self.element.len());
            deltas.push_arguments(json::escape(self.held.drain(..self.held.floor_char_boundary(certain)).as_str()));
        }
    }

    fn has_plain_closing_tag(&self) -> bool {
        self.ended_value.as_ref().is_some_and(|(_, rest)| without_closing_tag(rest.trim_end(), &self.element).is_some())
    }

    fn begin_tag(&mut self, is_closing: bool, has_token: bool) {
        self.state = State::Tag { is_closing, has_token, in_quotes: false };
        self.held.clear();
    }

    /// Acts on the tag that has been read, and says whether it ends the calls.
    fn end_tag(&mut self, is_closing: bool, has_token: bool, deltas: &mut Deltas) -> bool {
        let tag = mem::take(&mut self.held);
        let (element, rest) = tag.trim().split_once(char::is_whitespace).unwrap_or((tag.trim(), ""));
        let attribute = |wanted| attributes(rest).find_map(|(key, value)| (key == wanted).then_some(value));
        let closes_value =
            is_closing && (element == "parameter" || self.ended_value.is_some() && element == self.element);
        self.state = State::BetweenTags;
        self.end_value(closes_value, deltas);
        match (element, is_closing) {
            _ if closes_value => {}
            // These only wrap a call's arguments.
            ("arguments" | "parameters", _) if attribute("name").is_none() => {}
            ("invoke", false) => {
                self.end_call(deltas);
                deltas.push(Delta::ToolCall(attribute("name").unwrap_or_default().into()));
                self.arguments = Some(0);
                for (key, value) in attributes(rest).filter(|(key, _)| !matches!(*key, "name" | "string")) {
                    self.begin_argument(&Value::from(key).to_string(), deltas);
                    self.ended_value = Some((Kind::Unstated, value.into()));
                    self.end_value(true, deltas);
                }
            }
            (_, false) if self.arguments.is_some() && !element.is_empty() && !element.ends_with("calls") => {
                self.begin_argument(&Value::from(attribute("name").unwrap_or(element)).to_string(), deltas);
                (self.element, self.is_plain) = (element.into(), !has_token);
                self.state = State::Value(match attribute("string") {
                    Some("true") => Kind::String,
                    Some("false") => Kind::Json,
                    _ => Kind::Unstated,
                });
                if self.state == State::Value(Kind::String) {
                    deltas.push_arguments("\"");
                }
            }
            (_, false) => self.in_block = true,
            (_, true) => {
                self.end_call(deltas);
                return !self.in_block || element.ends_with("calls");
            }
        }
        false
    }

    /// Gives out the rest of a value. Unless that `is_closed`, it ends with the markup before the next tag.
    fn end_value(&mut self, is_closed: bool, deltas: &mut Deltas) {
        let Some((kind, rest)) = self.ended_value.take() else { return };
        let line = rest.strip_suffix('\n').unwrap_or(&rest);
        let rest = if is_closed { &rest } else { without_closing_tag(line, &self.element).unwrap_or(line) };
        deltas.push_arguments(match kind {
            Kind::String => json::escape(rest) + "\"",
            Kind::Unstated if !json::is_valid(rest) => Value::from(rest).to_string(),
            Kind::Json | Kind::Unstated => json::repair(rest).unwrap_or_else(|| Value::from(rest).to_string()),
        });
    }

    /// Takes the members of a JSON object for arguments. Other text is given out as it is if it is all of the call,
    /// and else is kept as prose.
    fn end_body(&mut self, is_last: bool, deltas: &mut Deltas) {
        let body = mem::take(&mut self.held);
        let within_prose = || json::repair_object(body.get(body.find('{')?..=body.rfind('}')?)?);
        match json::repair_object(&body).or_else(within_prose) {
            Some(object) => json::members(&object).into_iter().for_each(|(key, value)| {
                self.begin_argument(key, deltas);
                deltas.push_arguments(value);
            }),
            None if is_last && self.arguments == Some(0) => {
                deltas.push_arguments(json::arguments(&body));
                self.arguments = None;
            }
            None if body.chars().all(json::is_surplus) => {}
            None => self.prose += &body,
        }
    }

    fn begin_argument(&mut self, quoted_key: &str, deltas: &mut Deltas) {
        let count = self.arguments.get_or_insert(0);
        deltas.push_arguments(format!("{}{quoted_key}: ", if *count == 0 { "{" } else { ", " }));
        *count += 1;
    }

    fn end_call(&mut self, deltas: &mut Deltas) {
        if let Some(count) = self.arguments.take() {
            deltas.push_arguments(if count == 0 { "{}" } else { "}" });
        }
        deltas.push(Delta::Content(mem::take(&mut self.prose).trim().into()));
    }
}

/// `value` without the closing tag that it ends with, if the model has written that with no DSML token.
fn without_closing_tag<'a>(value: &'a str, element: &str) -> Option<&'a str> {
    value.strip_suffix('>')?.strip_suffix(element)?.trim_end_matches(' ').strip_suffix("</")
}

/// The keys and values in the `text` after a tag's name. A value may be in either kind of quotes or in none.
fn attributes(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    iter::from_fn(move || {
        let (key, rest) = text.split_once('=')?;
        let rest = rest.trim_start();
        let (rest, end) = match rest.chars().next()? {
            quote @ ('"' | '\'') => (&rest[1..], quote),
            _ => (rest, ' '),
        };
        let value;
        (value, text) = rest.split_once(end).unwrap_or((rest, ""));
        Some((key.trim(), value))
    })
}
