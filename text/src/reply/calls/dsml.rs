//! Reads the calls of DeepSeek-V3.2, V4 and V4.1: elements whose names start with the DSML token.
//!
//! Beside the usual slips, models write a JSON object in place of the parameters, or leave out an attribute or the
//! token in a tag.

use std::mem;

use serde_json::Value;

use super::Exit;
use crate::reply::message::Deltas;
use crate::reply::parser::Ending;
use crate::reply::{Delta, Marker, json};

/// The end of a string is held back by this much, since it may be a closing tag that lacks its token.
const HELD_BYTES: usize = "</ parameter>\n</".len();

#[derive(Debug)]
pub(in crate::reply) struct Dsml {
    place: Place,
    /// The text that has been read in this place, and not yet given out.
    held: String,
    /// The rest of a value, until the tag after it shows whether the value was closed as it should be.
    ended_value: Option<(Kind, String)>,
    in_block: bool,
    /// How many arguments of the open call have been given out, if a call is open.
    arguments: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    BetweenTags,
    Tag {
        is_closing: bool,
        in_quotes: bool,
    },
    /// This is text within a call that is in no parameter.
    Body,
    Value(Kind),
}

/// What a parameter's `string` attribute says of its value. Only a string is given out before it is whole.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    String,
    Json,
    Unstated,
}

impl Dsml {
    pub(super) fn new() -> Self {
        let place = Place::Tag { is_closing: false, in_quotes: false };
        Self { place, held: String::new(), ended_value: None, in_block: false, arguments: None }
    }

    pub(super) fn push(&mut self, letter: char, deltas: &mut Deltas) -> Option<Exit> {
        match &mut self.place {
            // A tag counts here even if the model has forgotten its DSML token.
            Place::BetweenTags if letter == '<' => self.begin_tag(false),
            Place::BetweenTags if letter.is_whitespace() => self.held.push(letter),
            Place::BetweenTags if self.arguments.is_none() => {
                return Some(Exit::before(format!("{}{letter}", self.held)));
            }
            Place::BetweenTags => (self.place, self.held) = (Place::Body, letter.into()),
            Place::Tag { is_closing, .. } if letter == '/' && self.held.is_empty() => *is_closing = true,
            &mut Place::Tag { is_closing, in_quotes: false } if matches!(letter, '>' | '<') => {
                let (is_over, unread) = (self.end_tag(is_closing, deltas), (letter == '<').then_some(letter));
                if is_over {
                    return Some(Exit::before(String::from_iter(unread)));
                }
                return self.push(unread?, deltas);
            }
            Place::Tag { in_quotes, .. } => {
                // A quote that is never closed must not swallow the lines after it.
                *in_quotes = *in_quotes != (letter == '"') && letter != '\n';
                self.held.push(letter);
            }
            Place::Body | Place::Value(Kind::Json | Kind::Unstated) => self.held.push(letter),
            Place::Value(Kind::String) => {
                self.held.push(letter);
                let certain = self.held.floor_char_boundary(self.held.len().saturating_sub(HELD_BYTES));
                deltas.push_arguments(json::escape(self.held.drain(..certain).as_str()));
            }
        }
        None
    }

    /// Reads the DSML token.
    pub(super) fn push_marker(&mut self, deltas: &mut Deltas) -> Option<Exit> {
        let opener = ["</", "<"].into_iter().find(|opener| self.held.ends_with(opener));
        match (self.place, opener) {
            (Place::BetweenTags | Place::Tag { .. }, _) => {}
            (Place::Body | Place::Value(_), None) => {
                return Marker::Dsml.spelling().chars().find_map(|letter| self.push(letter, deltas));
            }
            (place, Some(opener)) => {
                self.held.truncate(self.held.len() - opener.len());
                match place {
                    Place::Value(kind) => self.ended_value = Some((kind, mem::take(&mut self.held))),
                    _ => self.end_body(opener == "</", deltas),
                }
                self.begin_tag(opener == "</");
            }
        }
        None
    }

    pub(super) fn is_in_value(&self) -> bool {
        matches!(self.place, Place::Body | Place::Value(_))
    }

    pub(super) fn finish(mut self, ending: Ending, deltas: &mut Deltas) -> Exit {
        match self.place {
            Place::Value(kind) => self.ended_value = Some((kind, mem::take(&mut self.held))),
            Place::Body if ending == Ending::EndToken => self.end_body(true, deltas),
            Place::Body if self.arguments == Some(0) => deltas.push_arguments(self.held.trim()),
            Place::Body | Place::BetweenTags | Place::Tag { .. } => {}
        }
        // Nothing says where a value that is still open was meant to end.
        if ending == Ending::EndToken && (!matches!(self.place, Place::Value(_)) || self.has_plain_closing_tag()) {
            self.end_value(false, deltas);
            self.end_call(deltas);
        } else if let Some((kind, rest)) = self.ended_value {
            deltas.push_arguments(if kind == Kind::String { json::escape(&rest) } else { rest });
        }
        Exit::default()
    }

    fn has_plain_closing_tag(&self) -> bool {
        self.ended_value.as_ref().is_some_and(|(_, rest)| without_closing_tag(rest.trim_end()).is_some())
    }

    fn begin_tag(&mut self, is_closing: bool) {
        self.place = Place::Tag { is_closing, in_quotes: false };
        self.held.clear();
    }

    /// Acts on the tag that has been read, and says whether it ends the calls.
    fn end_tag(&mut self, is_closing: bool, deltas: &mut Deltas) -> bool {
        let tag = mem::take(&mut self.held);
        let (element, attributes) = tag.trim().split_once(char::is_whitespace).unwrap_or((tag.trim(), ""));
        let attribute = |wanted| attribute(attributes, wanted);
        self.place = Place::BetweenTags;
        self.end_value(is_closing && element == "parameter", deltas);
        match (element, is_closing) {
            ("parameter", false) if self.arguments.is_some() => {
                self.begin_argument(&Value::from(attribute("name").unwrap_or_default()).to_string(), deltas);
                self.place = Place::Value(match attribute("string") {
                    Some("true") => Kind::String,
                    Some("false") => Kind::Json,
                    _ => Kind::Unstated,
                });
                if self.place == Place::Value(Kind::String) {
                    deltas.push_arguments("\"");
                }
            }
            ("invoke", false) => {
                self.end_call(deltas);
                deltas.push(Delta::ToolCall(attribute("name").unwrap_or_default().into()));
                self.arguments = Some(0);
            }
            ("parameter", true) => {}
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
        let rest = if is_closed { &rest } else { without_closing_tag(line).unwrap_or(line) };
        deltas.push_arguments(match kind {
            Kind::String => json::escape(rest) + "\"",
            Kind::Unstated if !json::is_valid(rest) => Value::from(rest).to_string(),
            Kind::Json | Kind::Unstated => json::mend(rest).unwrap_or_else(|| Value::from(rest).to_string()),
        });
    }

    /// Takes the members of a JSON object for arguments. Other text is given out as it is, if it is all of the call.
    fn end_body(&mut self, is_last: bool, deltas: &mut Deltas) {
        let body = mem::take(&mut self.held);
        let within_prose = || json::mend_object(body.get(body.find('{')?..=body.rfind('}')?)?);
        match json::mend_object(&body).or_else(within_prose) {
            Some(object) => json::members(&object).into_iter().for_each(|(key, value)| {
                self.begin_argument(key, deltas);
                deltas.push_arguments(value);
            }),
            None if is_last && self.arguments == Some(0) => {
                deltas.push_arguments(json::arguments(&body));
                self.arguments = None;
            }
            None => {}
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
    }
}

/// `value` without the closing tag that it ends with, if the model has written that with no DSML token.
fn without_closing_tag(value: &str) -> Option<&str> {
    value.strip_suffix("parameter>")?.trim_end_matches(' ').strip_suffix("</")
}

/// The value of the `wanted` one among a tag's `attributes`, which may be in either kind of quotes or in none.
fn attribute<'a>(mut attributes: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (key, rest) = attributes.split_once('=')?;
        let rest = rest.trim_start();
        let (rest, end) = match rest.chars().next()? {
            quote @ ('"' | '\'') => (&rest[1..], quote),
            _ => (rest, ' '),
        };
        let (value, rest) = rest.split_once(end).unwrap_or((rest, ""));
        if key.trim() == wanted {
            return Some(value);
        }
        attributes = rest;
    }
}
