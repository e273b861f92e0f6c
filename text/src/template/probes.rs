//! Finds out what a template does by rendering small conversations with it, since its source is any program.

use minijinja::context;
use serde_json::{Value, json};

use super::{ChatTemplate, thinking_switch};
use crate::{Conversation, Error};

/// The parts of earlier tool calls that a template writes.
#[derive(Clone, Copy)]
pub(crate) struct ToolHistory {
    pub(crate) has_calls: bool,
    pub(crate) has_results: bool,
    /// Whether it writes arguments that are JSON text as they are. Otherwise it expects objects.
    pub(crate) takes_text: bool,
}

impl ToolHistory {
    pub(crate) const UNWRITTEN: Self = Self { has_calls: false, has_results: false, takes_text: false };
    const WRITTEN: Self = Self { has_calls: true, has_results: true, takes_text: false };
}

impl ChatTemplate {
    pub(crate) fn tool_history(&self, conversation: &Conversation) -> ToolHistory {
        const ARGUMENTS: &str = r#"{"probe_key": 1}"#;
        if !conversation.has_used_tools() {
            return ToolHistory::WRITTEN;
        }
        let render = |arguments: Value| {
            let call =
                json!({"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": arguments}});
            let messages = vec![
                question(),
                json!({"role": "assistant", "content": "", "tool_calls": [call]}),
                json!({"role": "tool", "tool_call_id": "probe0001", "name": "f", "content": "probe_result"}),
            ];
            self.render_with(&probe(messages, conversation), context! {}).ok()
        };
        let with_text = render(ARGUMENTS.into()).filter(|prompt| prompt.contains(ARGUMENTS));
        let takes_text = with_text.is_some();
        // If the template fails on both, it will say why when it gets the real conversation.
        with_text.or_else(|| render(json!({"probe_key": 1}))).map_or(ToolHistory::WRITTEN, |prompt| ToolHistory {
            has_calls: prompt.contains("probe_key"),
            has_results: prompt.contains("probe_result"),
            takes_text,
        })
    }

    /// Whether the template writes each system message in its place.
    pub(super) fn keeps_system_messages(&self, conversation: &Conversation) -> bool {
        const ROLES: [&str; 6] = ["system", "system", "user", "assistant", "system", "user"];
        let text = |index| format!("message-{index}");
        let messages = ROLES.iter().enumerate().map(|(index, role)| json!({"role": role, "content": text(index)}));
        self.render_with(&probe(messages.collect(), conversation), context! {}).is_ok_and(|prompt| {
            let places: Option<Vec<_>> = (0..ROLES.len()).map(|index| prompt.find(&text(index))).collect();
            places.is_some_and(|places| places.is_sorted())
        })
    }

    /// Whether the template has a switch for thinking, or has none and is `on` already. The conversation itself may not
    /// show that, as V3.1's switch changes nothing after a tool's result.
    pub(super) fn heeds_thinking(&self, conversation: &Conversation, on: bool) -> Result<bool, Error> {
        let probe = probe(vec![question()], conversation);
        let prompt = self.render_with(&probe, thinking_switch(on))?;
        let has_switch = !self.render_with(&probe, thinking_switch(!on)).is_ok_and(|other| other == prompt);
        let always_thinks = self.knows_reasoning() && !prompt.trim_end().ends_with("</think>");
        Ok(has_switch || on == always_thinks)
    }

    /// The text that `add_generation_prompt` adds after a question.
    pub(super) fn header(&self, conversation: &Conversation, variables: minijinja::Value) -> String {
        let probe = probe(vec![question()], conversation);
        let [with, without] = [true, false].map(|add_generation_prompt| {
            self.render_with(&probe, context! { add_generation_prompt, ..variables.clone() }).ok()
        });
        with.zip(without).and_then(|(with, without)| with.strip_prefix(&without).map(String::from)).unwrap_or_default()
    }
}

/// A conversation of `messages` that gets the same template as `like`.
fn probe(messages: Vec<Value>, like: &Conversation) -> Conversation {
    Conversation::new(messages, like.tools.iter().take(1).cloned().collect())
}

fn question() -> Value {
    json!({"role": "user", "content": "Hi"})
}
