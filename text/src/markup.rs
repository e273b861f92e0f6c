//! The markup of prompts and replies: the control tokens and tags for reasoning, tool calls and images.
//!
//! The chat formats write it, the reply parser reads it, and grammars enforce it.

use deepseek_recipe_core::special_tokens::SpecialToken;

/// The token that stands for an image in the text of a prompt. `deepseek-recipe` has another spelling, which the
/// vocabulary lacks.
pub(crate) const IMAGE_PLACEHOLDER: &str = "<｜deepseek_image｜>";

// DeepSeek-V3, R1 and V3.1 write a tool call between these control tokens.
pub(crate) const CALLS_BEGIN: &str = "<｜tool▁calls▁begin｜>";
pub(crate) const CALL_BEGIN: &str = "<｜tool▁call▁begin｜>";
pub(crate) const SEPARATOR: &str = "<｜tool▁sep｜>";
pub(crate) const CALL_END: &str = "<｜tool▁call▁end｜>";
pub(crate) const CALLS_END: &str = "<｜tool▁calls▁end｜>";
pub(crate) const CALL_TOKENS: [&str; 5] = [CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END];
pub(crate) const FENCE: &str = "```json";

// Qwen writes a tool call between these tags.
pub(crate) const OPEN_TAG: &str = "<tool_call>";
pub(crate) const CLOSE_TAG: &str = "</tool_call>";

/// The token that opens Granite's list of calls. Granite 3.1 is apt to write the text `<tool_call>` in its place, so a
/// reply may have either.
pub(crate) const OPEN_LIST: &str = "<|tool_call|>";

/// The syntax in which a model calls tools.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ToolFormat {
    /// DeepSeek-V3.2 and later: elements whose names start with the token `｜DSML｜`.
    Dsml(DsmlNames),
    /// DeepSeek-V3, R1 and V3.1: a name and JSON between control tokens.
    Sections(SectionForm),
    /// A JSON object between `<tool_call>` tags. It is Qwen's form, and is taught to models that have none.
    Tagged,
    /// A JSON list of such objects after `<|tool_call|>` or `<tool_call>`, with no closing tag. It is Granite's form.
    Listed,
}

impl ToolFormat {
    /// Whether a call is a JSON object of its name and arguments, which plain text can open.
    pub(crate) fn is_json(self) -> bool {
        matches!(self, Self::Tagged | Self::Listed)
    }
}

/// The layout of the text between the control tokens of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SectionForm {
    /// V3 and R1 write `function`, the separator, the name, and the JSON in a code fence.
    Fenced,
    /// V3.1 and V3.2-Exp write the name, the separator and the JSON.
    Bare,
}

/// The names of the elements of DSML, the XML-like markup for tool calls. Each follows the token `｜DSML｜`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DsmlNames {
    pub(crate) calls: &'static str,
    pub(crate) invoke: &'static str,
    pub(crate) parameter: &'static str,
}

impl DsmlNames {
    pub(crate) const V32: Self = Self { calls: "function_calls", invoke: "invoke", parameter: "parameter" };
    pub(crate) const V4: Self = Self { calls: "tool_calls", ..Self::V32 };
    pub(crate) const V41: Self = Self { calls: " calls", invoke: " invoke", parameter: " parameter" };
}

/// A token that gives a reply its structure. The same characters, written with other tokens, are mere text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Marker {
    Think,
    EndThink,
    Dsml,
    CallsBegin,
    CallBegin,
    Separator,
    CallEnd,
    CallsEnd,
    OpenList,
}

impl Marker {
    /// The markers that count in a reply whose calls are in this `format`.
    pub(crate) fn of(format: Option<ToolFormat>) -> impl Iterator<Item = Self> {
        let of_calls: &[Self] = match format {
            Some(ToolFormat::Dsml(_)) => &[Self::Dsml],
            Some(ToolFormat::Sections(_)) => {
                &[Self::CallsBegin, Self::CallBegin, Self::Separator, Self::CallEnd, Self::CallsEnd]
            }
            Some(ToolFormat::Listed) => &[Self::OpenList],
            Some(ToolFormat::Tagged) | None => &[],
        };
        [Self::Think, Self::EndThink].into_iter().chain(of_calls.iter().copied())
    }

    pub(crate) fn spelling(self) -> &'static str {
        match self {
            Self::Think => SpecialToken::ThinkingStart.default_str(),
            Self::EndThink => SpecialToken::ThinkingEnd.default_str(),
            Self::Dsml => SpecialToken::Dsml.default_str(),
            Self::CallsBegin => CALLS_BEGIN,
            Self::CallBegin => CALL_BEGIN,
            Self::Separator => SEPARATOR,
            Self::CallEnd => CALL_END,
            Self::CallsEnd => CALLS_END,
            Self::OpenList => OPEN_LIST,
        }
    }
}
