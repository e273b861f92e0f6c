//! Moves messages to where a chat format can write them, so that none is lost or misread.

use std::collections::HashMap;
use std::mem;

use serde_json::{Value, json};

use super::prefill::REASONING_KEYS;
use super::{Conversation, GAP};

/// The text that stands in for the result of a call that the client has not answered.
const NO_RESULT: &str = "[no result]";

/// A system message as a user's text, for a format that has no place for one after the start. Moving it to the start
/// instead would take it out of its context, and change the whole prompt that the prefix cache holds.
pub(crate) fn as_reminder(text: &str) -> String {
    format!("<system-reminder>\n{text}\n</system-reminder>")
}

impl Conversation {
    /// Puts a result for each call right after the calls, and in their order, since few formats write a call's id.
    pub(crate) fn order_results(&mut self) {
        let mut messages = with_whole_answers(mem::take(&mut self.messages));
        name_late_results(&mut messages);
        let mut turns = messages.chunk_by(|_, next| next["role"] != "assistant").peekable();
        while let Some(turn) = turns.next() {
            let goes_on = turn.len() > 1 || turns.peek().is_some();
            let Some(calls) = turn[0]["tool_calls"].as_array().filter(|_| goes_on) else {
                self.messages.extend_from_slice(turn);
                continue;
            };
            let (results, others): (Vec<_>, Vec<_>) = turn[1..].iter().partition(|message| message["role"] == "tool");
            self.messages.push(turn[0].clone());
            self.messages.extend(in_order_of(calls, &results));
            self.messages.extend(others.into_iter().cloned());
        }
    }

    /// Leaves at most one system message, at the start. Those that open the conversation are joined, and each later one
    /// becomes a [reminder](as_reminder).
    pub(crate) fn fold_system_messages(&mut self) {
        let opening = self.messages.iter().take_while(|message| message["role"] == "system").count();
        let mut folded: Vec<Value> = Vec::new();
        let mut follows_system = false;
        for (index, mut message) in mem::take(&mut self.messages).into_iter().enumerate() {
            let is_system = message["role"] == "system";
            if is_system && index >= opening {
                let Some(text) = message["content"].as_str().filter(|text| !text.is_empty()) else { continue };
                message = json!({"role": "user", "content": as_reminder(text)});
            }
            // Some templates refuse two of the user's turns in a row, so a reminder joins its neighbours.
            match folded.last_mut().filter(|last| (is_system || follows_system) && last["role"] == message["role"]) {
                Some(last) => append_text(last, &message),
                None => folded.push(message),
            }
            follows_system = is_system;
        }
        self.messages = folded;
    }

    /// Makes the user's and the assistant's turns alternate as far as joining neighbours can, with no system message.
    pub(crate) fn alternate_turns(&mut self) {
        self.fold_system_messages();
        for mut message in mem::take(&mut self.messages) {
            if message["role"] == "system" {
                message["role"] = "user".into();
            }
            let is_plain = |message: &Value| message["role"] != "tool" && message.get("tool_calls").is_none();
            let joins = |last: &&mut Value| last["role"] == message["role"] && is_plain(last) && is_plain(&message);
            match self.messages.last_mut().filter(joins) {
                Some(last) => append_text(last, &message),
                None => self.messages.push(message),
            }
        }
    }
}

/// Joins the messages over which a client has spread the calls of one answer. Otherwise the first calls would seem to
/// have no results, and the last would get them all.
fn with_whole_answers(messages: Vec<Value>) -> Vec<Value> {
    let (mut joined, mut answers_in_a_row) = (Vec::<Value>::new(), 0);
    for message in messages {
        if message["role"] == "tool" {
            let run = joined.len() - answers_in_a_row;
            if let Some(first) = joined[run..].iter().position(|answer| answer.get("tool_calls").is_some()) {
                let later = joined.split_off(run + first + 1);
                later.into_iter().for_each(|next| append_answer(&mut joined[run + first], next));
            }
        }
        answers_in_a_row = if message["role"] == "assistant" { answers_in_a_row + 1 } else { 0 };
        joined.push(message);
    }
    joined
}

/// Makes a user's message of each result that comes only after a further answer, and has it say which call it is for.
/// If it stayed a tool's message, the model would take it for the result of a later call.
fn name_late_results(messages: &mut [Value]) {
    // This maps the id of each call that has no result yet to the number of its answer and the name of its tool.
    let (mut unanswered, mut answers) = (HashMap::<String, (usize, String)>::new(), 0);
    for message in messages {
        answers += usize::from(message["role"] == "assistant");
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            let name = call["function"]["name"].as_str().unwrap_or_default();
            unanswered.extend(call["id"].as_str().map(|id| (id.into(), (answers, name.into()))));
        }
        let call =
            message["tool_call_id"].as_str().filter(|_| message["role"] == "tool").and_then(|id| unanswered.remove(id));
        if let Some((_, name)) = call.filter(|&(answer, _)| answer < answers) {
            let heading = format!("[result of an earlier call of {name}]");
            let content: Value = match message["content"].take() {
                Value::Array(parts) => std::iter::once(heading.into()).chain(parts).collect(),
                text => format!("{heading}\n{}", text.as_str().unwrap_or_default()).into(),
            };
            *message = json!({"role": "user", "content": content});
        }
    }
}

fn append_answer(answer: &mut Value, mut next: Value) {
    for key in ["content"].into_iter().chain(REASONING_KEYS) {
        let Some(more) = next[key].as_str().filter(|more| !more.is_empty()) else { continue };
        match &mut answer[key] {
            Value::String(text) if !text.is_empty() => text.extend([GAP, more]),
            none => *none = more.into(),
        }
    }
    if let (Value::Array(calls), Value::Array(more)) = (&mut answer["tool_calls"], next["tool_calls"].take()) {
        calls.extend(more);
    }
}

/// The `results` in the order of their `calls`, and a note for each call that has none. Results whose ids do not say
/// which call they answer go to the calls that are left, in their order.
fn in_order_of(calls: &[Value], results: &[&Value]) -> Vec<Value> {
    let places: HashMap<&str, usize> =
        calls.iter().enumerate().filter_map(|(place, call)| Some((call["id"].as_str()?, place))).collect();
    let place = |result: &Value| places.get(result["tool_call_id"].as_str()?).filter(|_| places.len() == calls.len());
    let (mut slots, mut unplaced) = (vec![Vec::new(); calls.len()], Vec::new());
    for &result in results {
        place(result).map_or(&mut unplaced, |&place| &mut slots[place]).push(result.clone());
    }
    let mut unplaced = unplaced.into_iter();
    slots.iter_mut().filter(|slot| slot.is_empty()).for_each(|slot| slot.extend(unplaced.next()));
    for (slot, call) in slots.iter_mut().zip(calls).filter(|(slot, _)| slot.is_empty()) {
        slot.push(json!({"role": "tool", "tool_call_id": call["id"], "content": NO_RESULT}));
    }
    slots.into_iter().flatten().chain(unplaced).collect()
}

fn append_text(message: &mut Value, next: &Value) {
    if let Value::String(text) = &mut message["content"] {
        text.extend([GAP, next["content"].as_str().unwrap_or_default()]);
    }
}
