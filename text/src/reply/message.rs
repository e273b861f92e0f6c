//! The parsed form of a reply, without its markup, and the deltas that build it up.

/// A reply's reasoning, its answer, and the tools that it calls.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// The text that the model wrote before it answered, if it thinks.
    pub reasoning: String,
    /// The answer.
    pub content: String,
    /// The tool calls, in the order in which they were written.
    pub tool_calls: Vec<ToolCall>,
}

/// A model's request to run a tool.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The name of the tool, which need not be one that was offered.
    pub name: String,
    /// The arguments. They are meant to be a JSON object, but are not checked: the model may err, or be cut off.
    pub arguments: String,
}

/// An addition to a [`Message`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Delta {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A call of the tool with this name begins.
    ToolCall(String),
    /// More of the arguments of the latest call.
    Arguments(String),
}

/// Deltas in which neighbours of one kind are joined, and none is empty.
#[derive(Debug, Default)]
pub(super) struct Deltas(pub(super) Vec<Delta>);

impl Deltas {
    pub(super) fn push(&mut self, delta: Delta) {
        match (self.0.last_mut(), delta) {
            (Some(Delta::Reasoning(earlier)), Delta::Reasoning(text))
            | (Some(Delta::Content(earlier)), Delta::Content(text))
            | (Some(Delta::Arguments(earlier)), Delta::Arguments(text)) => *earlier += &text,
            (_, Delta::Reasoning(text) | Delta::Content(text) | Delta::Arguments(text)) if text.is_empty() => {}
            (_, delta) => self.0.push(delta),
        }
    }

    pub(super) fn push_arguments(&mut self, text: impl Into<String>) {
        self.push(Delta::Arguments(text.into()));
    }
}

impl<'a> Extend<&'a Delta> for Message {
    fn extend<I: IntoIterator<Item = &'a Delta>>(&mut self, deltas: I) {
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) => self.reasoning += text,
                Delta::Content(text) => self.content += text,
                Delta::ToolCall(name) => {
                    self.tool_calls.push(ToolCall { name: name.clone(), arguments: String::new() })
                }
                Delta::Arguments(text) => {
                    if let Some(call) = self.tool_calls.last_mut() {
                        call.arguments += text;
                    }
                }
            }
        }
    }
}
