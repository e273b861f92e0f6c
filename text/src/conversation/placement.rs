//! Moves messages to where a chat format can write them, so that none is lost or misread.

use std::collections::HashMap;
use std::mem;

use serde_json::{Value, json};

use super::Conversation;

/// What stands in for the result of a call that the client has not answered.
const NO_RESULT: &str = "[no result]";

/// A system message as a user's text, for a format that has no place for one after the start. Moving it to the start
/// instead would take it out of its context, and change the whole prompt that the prefix cache holds.
pub(crate) fn as_reminder(text: &str) -> String {
    format!("<system-reminder>\n{text}\n</system-reminder>")
}

impl Conversation {
    /// Puts a result for each call right after the calls, and in their order, since few formats write a call's id.
    pub(crate) fn order_results(&mut self) {
        let messages = mem::take(&mut self.messages);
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

/// The `results` in the order of their `calls`, and a note for each call that has none. If the ids do not say which call
/// each result answers, only their order can, so they keep that.
fn in_order_of(calls: &[Value], results: &[&Value]) -> Vec<Value> {
    let places: HashMap<&str, usize> =
        calls.iter().enumerate().filter_map(|(place, call)| Some((call["id"].as_str()?, place))).collect();
    let place = |result: &&Value| places.get(result["tool_call_id"].as_str()?).copied();
    let known = results.iter().map(place).collect::<Option<Vec<_>>>().filter(|_| places.len() == calls.len());
    let mut slots = vec![Vec::new(); calls.len()];
    for (index, &result) in results.iter().enumerate() {
        slots[known.as_ref().map_or(index.min(calls.len() - 1), |known| known[index])].push(result.clone());
    }
    for (slot, call) in slots.iter_mut().zip(calls).filter(|(slot, _)| slot.is_empty()) {
        slot.push(json!({"role": "tool", "tool_call_id": call["id"], "content": NO_RESULT}));
    }
    slots.concat()
}

fn append_text(message: &mut Value, next: &Value) {
    let texts = [&*message, next].map(|it| it["content"].as_str().unwrap_or_default());
    message["content"] = texts.join("\n\n").into();
}
