//! What a request asks about thinking, and what a model can make of that.

use dsc_text::{Conversation, Effort, Thinking, Tokenizer};
use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;

/// Agents send their settings for thinking to every model, so these apply only as far as a model can heed them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Wish {
    #[default]
    Usual,
    Off,
    On,
    /// The effort that this stands for differs from model to model.
    Medium,
    With(Effort),
}

/// The wishes that a chat format can heed.
pub(crate) struct Switches {
    can_stop_thinking: bool,
    can_think: bool,
    has_efforts: bool,
    has_scores: bool,
    medium: Effort,
}

impl Wish {
    /// Reads `thinking: {"type": ...}` and an effort. An effort alone turns thinking on.
    pub(crate) fn read(switch: &Field, effort: &Field) -> Result<Self> {
        let kind = switch.clone().object()?.get("type");
        let level = |level: &Value| match level.as_str() {
            Some("none") => Some(Self::Off),
            Some("minimal" | "low") => Some(Self::With(Effort::LOW)),
            Some("medium") => Some(Self::Medium),
            Some("high" | "xhigh") => Some(Self::With(Effort::HIGH)),
            Some("max" | "ultra") => Some(Self::With(Effort::MAX)),
            _ => level.to_string().parse().ok().map(Self::With),
        };
        let level = effort.read("none, minimal, low, medium, high, xhigh, max, ultra, or 1 to 100", level)?;
        match kind.text()? {
            None => Ok(level.unwrap_or_default()),
            Some("enabled" | "adaptive") => Ok(level.unwrap_or(Self::On)),
            // Anthropic too falls back to `disabled` for a model that cannot think between tools alone.
            Some("disabled" | "between_tools") => Ok(Self::Off),
            Some(_) => Err(kind.bad("enabled, adaptive, between_tools or disabled")),
        }
    }
}

impl Switches {
    /// Tries each wish. A checkpoint may have another template for conversations that `offer_tools`.
    pub(crate) fn probe(tokenizer: &Tokenizer, offer_tools: bool) -> Self {
        let heeds = |thinking| {
            let function = json!({"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}});
            let tools = Vec::from_iter(offer_tools.then(|| json!({"type": "function", "function": function})));
            Conversation::from_request(vec![json!({"role": "user", "content": "Hi"})], tools).is_ok_and(|mut probe| {
                probe.set_thinking(thinking);
                tokenizer.render_chat(&probe).is_ok()
            })
        };
        Self {
            can_stop_thinking: heeds(Thinking::Off),
            can_think: heeds(Thinking::On),
            has_efforts: heeds(Thinking::With(Effort::HIGH)),
            has_scores: "1".parse().is_ok_and(|score| heeds(Thinking::With(score))),
            medium: dsc_text::medium_effort(tokenizer),
        }
    }

    /// The nearest to `wish` that the format can do.
    pub(crate) fn grant(&self, wish: Wish) -> Thinking {
        match wish {
            Wish::Medium => self.grant(Wish::With(self.medium)),
            Wish::With(effort) if self.has_scores => Thinking::With(effort),
            Wish::With(effort @ (Effort::LOW | Effort::HIGH | Effort::MAX)) if self.has_efforts => {
                Thinking::With(effort)
            }
            Wish::With(_) | Wish::On if self.can_think => Thinking::On,
            Wish::Off if self.can_stop_thinking => Thinking::Off,
            _ => Thinking::Usual,
        }
    }
}
