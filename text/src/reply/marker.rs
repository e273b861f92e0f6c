//! The control tokens that give a reply its structure.

use deepseek_recipe_core::special_tokens::SpecialToken;

use crate::recipe::v3::{CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEPARATOR};
use crate::tools::ToolFormat;
use crate::tools::listed::OPEN_LIST;

/// A token that gives a reply its structure. The same letters, written with other tokens, are mere text.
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
    pub(super) fn of(format: Option<ToolFormat>) -> impl Iterator<Item = Self> {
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
