//! Reads what a request asks about thinking, and adapts that to what the model's chat format supports.

use dsc_text::{Conversation, Effort, Thinking, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

/// The thinking that a request asks for. Agents send the same setting to every model, so it is never refused, and
/// applies only as far as the model supports it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ThinkingRequest {
    #[default]
    Usual,
    Off,
    On,
    /// The effort `medium`, whose number differs from model to model.
    Medium,
    With(Effort),
}

/// The thinking settings that a chat format supports.
pub(crate) struct ThinkingSupport {
    can_stop_thinking: bool,
    can_think: bool,
    has_efforts: bool,
    has_numeric_efforts: bool,
    medium: Effort,
}

/// The object under the key `thinking`.
#[derive(Clone, Copy, Deserialize)]
#[serde(expecting = "an object")]
pub(crate) struct ThinkingField {
    r#type: Option<Mode>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum Mode {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

/// An object with an `effort`: OpenAI's `reasoning`, or Anthropic's `output_config`.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub(crate) struct EffortSetting {
    pub(crate) effort: Option<EffortField>,
}

/// A reasoning effort, by name or as a number.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct EffortField(ThinkingRequest);

impl TryFrom<Value> for EffortField {
    type Error = &'static str;

    fn try_from(level: Value) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "none, minimal, low, medium, high, xhigh, max, ultra, or 1 to 100";
        Ok(Self(match level.as_str() {
            Some("none") => ThinkingRequest::Off,
            Some("minimal" | "low") => ThinkingRequest::With(Effort::LOW),
            Some("medium") => ThinkingRequest::Medium,
            Some("high" | "xhigh") => ThinkingRequest::With(Effort::HIGH),
            Some("max" | "ultra") => ThinkingRequest::With(Effort::MAX),
            _ => ThinkingRequest::With(level.to_string().parse().map_err(|_| EXPECTED)?),
        }))
    }
}

impl ThinkingRequest {
    /// Combines `thinking` with an effort. An effort alone turns thinking on.
    pub(crate) fn new(thinking: Option<ThinkingField>, effort: Option<EffortField>) -> Self {
        let level = effort.map(|EffortField(level)| level);
        match thinking.and_then(|thinking| thinking.r#type) {
            None => level.unwrap_or_default(),
            Some(Mode::Enabled | Mode::Adaptive) => level.unwrap_or(Self::On),
            // Anthropic too falls back to `disabled` for a model that cannot think between tools alone.
            Some(Mode::Disabled | Mode::BetweenTools) => Self::Off,
        }
    }
}

impl ThinkingSupport {
    /// Finds out by rendering a short conversation with each setting. A checkpoint may have another template for
    /// conversations that `offer_tools`.
    pub(crate) fn probe(tokenizer: &Tokenizer, offer_tools: bool) -> Self {
        let supports = |thinking| {
            let function = json!({"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}});
            let tools = Vec::from_iter(offer_tools.then(|| json!({"type": "function", "function": function})));
            Conversation::from_request(vec![json!({"role": "user", "content": "Hi"})], tools).is_ok_and(|mut probe| {
                probe.set_thinking(thinking);
                tokenizer.render_chat(&probe).is_ok()
            })
        };
        Self {
            can_stop_thinking: supports(Thinking::Off),
            can_think: supports(Thinking::On),
            has_efforts: supports(Thinking::With(Effort::HIGH)),
            has_numeric_efforts: "1".parse().is_ok_and(|score| supports(Thinking::With(score))),
            medium: dsc_text::medium_effort(tokenizer),
        }
    }

    /// The supported setting that is nearest to the one `asked` for.
    pub(crate) fn nearest(&self, asked: ThinkingRequest) -> Thinking {
        match asked {
            ThinkingRequest::Medium => self.nearest(ThinkingRequest::With(self.medium)),
            ThinkingRequest::With(effort) if self.has_numeric_efforts => Thinking::With(effort),
            ThinkingRequest::With(effort @ (Effort::LOW | Effort::HIGH | Effort::MAX)) if self.has_efforts => {
                Thinking::With(effort)
            }
            ThinkingRequest::With(_) | ThinkingRequest::On if self.can_think => Thinking::On,
            ThinkingRequest::Off if self.can_stop_thinking => Thinking::Off,
            _ => Thinking::Usual,
        }
    }
}
