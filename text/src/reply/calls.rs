//! Takes tool calls out of a reply's content, in the forms that the library's parser does not read.
//!
//! Both readers go letter by letter, so it does not matter how the text is cut.

use std::mem;

use deepseek_recipe_core::json::stringify_python_style;
use serde_json::Value;

use super::Delta;
use crate::files::one_or_many;
use crate::recipe::v3::{CALL_END, CALLS_BEGIN, SEPARATOR};
use crate::tools::tagged::{CLOSE, OPEN};

#[derive(Debug)]
pub(super) enum Calls {
    Sections(Section),
    Tagged(Tagged),
}

impl Calls {
    pub(super) fn push_text(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        for letter in text.chars() {
            match self {
                Self::Sections(section) => section.push(letter, deltas),
                Self::Tagged(tagged) => tagged.push(letter, deltas),
            }
        }
    }

    /// Reads one of the format's control tokens. The same letters, written with other tokens, are mere text.
    pub(super) fn push_token(&mut self, spelling: &str, deltas: &mut Vec<Delta>) {
        match (&mut *self, spelling) {
            (Self::Sections(section @ Section::Content), CALLS_BEGIN) => *section = Section::Between,
            (Self::Sections(Section::Content), _) => self.push_text(spelling, deltas),
            // The only such token here is the one that opens a list, as the tag does.
            (Self::Tagged(_), _) => self.push_text(OPEN, deltas),
            (Self::Sections(section), SEPARATOR) => *section = Section::Name(String::new()),
            (Self::Sections(section), _) => {
                if spelling == CALL_END && matches!(section, Section::Fence) {
                    deltas.push(Delta::Arguments("{}".into()));
                }
                *section = Section::Between;
            }
        }
    }

    /// Gives out what has turned out to be no call.
    pub(super) fn finish(self, deltas: &mut Vec<Delta>) {
        if let Self::Tagged(Tagged { held, follows_call, .. }) = self
            && !(follows_call && held.trim().is_empty())
        {
            add_content(&held, deltas);
        }
    }
}

/// The state of the parser for DeepSeek-V3's tool calls.
#[derive(Debug)]
pub(super) enum Section {
    Content,
    Between,
    Name(String),
    /// The parser is past the name, and before the arguments' first brace.
    Fence,
    /// The parser is within the arguments, and holds back what may be the closing fence.
    Arguments(String),
}

impl Section {
    fn push(&mut self, letter: char, deltas: &mut Vec<Delta>) {
        match self {
            Self::Content => add_content(letter.encode_utf8(&mut [0; 4]), deltas),
            Self::Name(name) if letter == '\n' => {
                deltas.push(Delta::ToolCall(name.trim().into()));
                *self = Self::Fence;
            }
            Self::Name(name) => name.push(letter),
            Self::Fence if letter == '{' => {
                *self = Self::Arguments(String::new());
                self.push(letter, deltas);
            }
            Self::Between | Self::Fence => {}
            Self::Arguments(held) => {
                held.push(letter);
                match deltas.last_mut() {
                    _ if letter == '`' || letter.is_whitespace() => {}
                    Some(Delta::Arguments(text)) => *text += &mem::take(held),
                    _ => deltas.push(Delta::Arguments(mem::take(held))),
                }
            }
        }
    }
}

/// A reader of `<tool_call>` tags. It gives a call out whole, as its name may come last.
#[derive(Debug, Default)]
pub(super) struct Tagged {
    /// The text that is held back: line feeds, and then what may be a call.
    held: String,
    /// Where in `held` the JSON starts, once the opening tag is whole.
    body: Option<usize>,
    in_string: bool,
    is_escaped: bool,
    follows_call: bool,
    /// Whether the tag opens a list of calls, which ends with its own bracket and not with a closing tag.
    reads_lists: bool,
    open_brackets: isize,
}

impl Tagged {
    pub(super) fn of_lists() -> Self {
        Self { reads_lists: true, ..Self::default() }
    }

    fn push(&mut self, letter: char, deltas: &mut Vec<Delta>) {
        self.held.push(letter);
        let Some(body) = self.body else { return self.look_for_tag(deltas) };
        self.in_string ^= letter == '"' && !self.is_escaped;
        self.is_escaped = letter == '\\' && !self.is_escaped;
        if self.in_string {
            return;
        }
        self.open_brackets += isize::from(letter == '[') - isize::from(letter == ']');
        let json = match self.reads_lists {
            true => Some(&self.held[body..]).filter(|_| letter == ']' && self.open_brackets == 0),
            false => self.held[body..].strip_suffix(CLOSE),
        };
        let Some(json) = json else { return };
        let parsed = serde_json::from_str::<Value>(json).unwrap_or_default();
        let calls = one_or_many(&parsed).iter().map(read_call).collect::<Option<Vec<_>>>().unwrap_or_default();
        if calls.is_empty() {
            add_content(&self.held, deltas);
        }
        *self = Self { follows_call: !calls.is_empty(), reads_lists: self.reads_lists, ..Self::default() };
        deltas.extend(calls.into_iter().flatten());
    }

    fn look_for_tag(&mut self, deltas: &mut Vec<Delta>) {
        if self.held.ends_with(OPEN) {
            self.body = Some(self.held.len());
            return;
        }
        let tag = self.held.rfind('<').filter(|&start| OPEN.starts_with(&self.held[start..]));
        let content = self.held[..tag.unwrap_or(self.held.len())].trim_end_matches('\n').len();
        self.follows_call &= content == 0;
        add_content(self.held.drain(..content).as_str(), deltas);
    }
}

fn read_call(call: &Value) -> Option<[Delta; 2]> {
    let arguments = match &call["arguments"] {
        Value::Null => "{}".into(),
        Value::String(json) => json.clone(),
        parsed => stringify_python_style(parsed),
    };
    Some([Delta::ToolCall(call["name"].as_str()?.into()), Delta::Arguments(arguments)])
}

fn add_content(text: &str, deltas: &mut Vec<Delta>) {
    match deltas.last_mut() {
        Some(Delta::Content(earlier)) => *earlier += text,
        _ if text.is_empty() => {}
        _ => deltas.push(Delta::Content(text.into())),
    }
}
