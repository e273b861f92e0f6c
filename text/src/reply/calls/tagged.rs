//! Reads the JSON after `<tool_call>`: an object with a name and arguments, or a list of such objects.
//!
//! A call is given out whole, as its name may come last. Plain text opens it, so it may also prove to be no call.

use std::mem;

use super::{EndCause, Exit};
use crate::markup::CLOSE_TAG;
use crate::reply::Delta;
use crate::reply::json::{self, Repairer};
use crate::reply::message::Deltas;

#[derive(Debug)]
pub(in crate::reply) struct Tagged {
    state: State,
    /// The text from the opening tag to the end of the JSON, until that has proved to be a call.
    written: String,
    /// The text that has been read before or after the JSON.
    around: String,
}

#[derive(Debug)]
enum State {
    BeforeJson,
    Json(Repairer),
    AfterJson,
}

impl Tagged {
    pub(super) fn new(opening: String) -> Self {
        Self { state: State::BeforeJson, written: opening, around: String::new() }
    }

    pub(super) fn push(&mut self, character: char, deltas: &mut Deltas) -> Option<Exit> {
        match &mut self.state {
            State::BeforeJson if matches!(character, '{' | '[') => self.begin_json(character, deltas),
            State::BeforeJson => {
                self.around.push(character);
                (!character.is_whitespace() && !json::may_lead_to_json(&self.around)).then(|| self.exit())
            }
            // The closing tag has come before the last brace.
            State::Json(repairer) if character == '<' && !repairer.is_in_string() => {
                repairer.close();
                self.around.push(character);
                self.end_json(deltas)
            }
            State::Json(repairer) => {
                self.written.push(character);
                if repairer.push(character) { self.end_json(deltas) } else { None }
            }
            // Several calls may share one pair of tags.
            State::AfterJson if character == '{' && tail(&self.around).is_empty() => self.begin_json(character, deltas),
            State::AfterJson => {
                self.around.push(character);
                match tail(&self.around) {
                    CLOSE_TAG => Some(Exit::default()),
                    tail if CLOSE_TAG.starts_with(tail) => None,
                    tail if tail.starts_with('<') => Some(Exit::before(tail)),
                    _ => Some(self.exit()),
                }
            }
        }
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(&self.state, State::Json(repairer) if repairer.is_in_string())
    }

    pub(super) fn finish(mut self, ending: EndCause, deltas: &mut Deltas) -> Exit {
        match &mut self.state {
            State::Json(repairer) if ending == EndCause::EndToken => {
                repairer.close();
                self.end_json(deltas).unwrap_or_default()
            }
            State::BeforeJson | State::Json(_) => self.exit(),
            State::AfterJson => Exit::default(),
        }
    }

    fn begin_json(&mut self, bracket: char, deltas: &mut Deltas) -> Option<Exit> {
        self.written += &mem::take(&mut self.around);
        self.state = State::Json(Repairer::default());
        self.push(bracket, deltas)
    }

    fn end_json(&mut self, deltas: &mut Deltas) -> Option<Exit> {
        let State::Json(mut repairer) = mem::replace(&mut self.state, State::AfterJson) else { return None };
        let Some(calls) = read_calls(&repairer.take()) else { return Some(self.exit()) };
        calls.into_iter().flatten().for_each(|delta| deltas.push(delta));
        self.written.clear();
        None
    }

    fn exit(&mut self) -> Exit {
        Exit { no_call: mem::take(&mut self.written), unread: mem::take(&mut self.around) }
    }
}

/// The text `after_json`, without a closing fence and the like.
fn tail(after_json: &str) -> &str {
    after_json.trim_start_matches(|character| json::is_surplus(character) || character == ',')
}

/// The calls that repaired JSON stands for, if it is nothing but calls, and at least one.
fn read_calls(json: &str) -> Option<Vec<[Delta; 2]>> {
    match json.starts_with('[') {
        _ if !json::is_valid(json) || json == "[]" => None,
        true => json::items(json).map(read_call).collect(),
        false => read_call(json).map(|call| vec![call]),
    }
}

fn read_call(call: &str) -> Option<[Delta; 2]> {
    let mut members = Some(call).filter(|call| call.starts_with('{')).map(json::members)?;
    // Models also slip into the form in which OpenAI's API reports a call.
    if !members.iter().any(|&(key, _)| key == r#""name""#) {
        members = json::members(take(&mut members, r#""function""#).filter(|inner| inner.starts_with('{'))?);
    }
    let name = serde_json::from_str(take(&mut members, r#""name""#)?).ok()?;
    let is_label = |&(key, _): &(&str, &str)| matches!(key, r#""id""# | r#""type""#);
    let stated = match members.iter().copied().filter(|member| !is_label(member)).collect::<Vec<_>>()[..] {
        // These are Llama's word for the arguments, and Anthropic's.
        [(key @ (r#""parameters""# | r#""input""#), value)]
            if value.starts_with('{') && is_labelled_as_call(&members) =>
        {
            take(&mut members, key)
        }
        _ => take(&mut members, r#""arguments""#),
    };
    if stated.is_some() {
        members.retain(|member| !is_label(member));
    }
    // Any other members are arguments that the model has written beside the name.
    let stated = stated.unwrap_or("{}");
    let stated = json::arguments(&serde_json::from_str(stated).unwrap_or_else(|_| stated.to_owned()));
    let arguments = match stated.starts_with('{') && json::is_valid(&stated) {
        true => {
            let all = json::members(&stated).into_iter().chain(members).map(|(key, value)| format!("{key}: {value}"));
            format!("{{{}}}", all.collect::<Vec<_>>().join(", "))
        }
        false => stated,
    };
    Some([Delta::ToolCall(name), Delta::Arguments(arguments)])
}

/// Whether what stands beside the one other member is an API's label for a call. Otherwise `id` and `type` may be
/// arguments.
fn is_labelled_as_call(members: &[(&str, &str)]) -> bool {
    members.len() == 1
        || members.iter().any(|member| matches!(*member, (r#""type""#, r#""function""# | r#""tool_use""#)))
}

/// Removes the member with this `key`, and gives its value.
fn take<'a>(members: &mut Vec<(&str, &'a str)>, key: &str) -> Option<&'a str> {
    members.iter().position(|&(found, _)| found == key).map(|index| members.remove(index).1)
}
