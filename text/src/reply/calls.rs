//! Reads a stretch of tool calls, in whichever form the model writes them.
//!
//! Every form forgives the same slips: a missing opening or closing token or tag, a code fence around the arguments,
//! and [JSON that is not quite that](super::json). Text that cannot be read as arguments is passed on as it is, so that
//! the client sees a bad call and not one that lacks something.

mod dsml;
mod sections;
mod tagged;

use self::dsml::Dsml;
use self::sections::Sections;
use self::tagged::Tagged;
use super::message::Deltas;
use crate::markup::{Marker, SectionForm};

/// A parser for a run of tool calls, in one of the syntaxes.
#[derive(Debug)]
pub(super) enum CallReader {
    Dsml(Dsml),
    Sections(Sections),
    Tagged(Tagged),
}

/// Why a reply, or a stretch of calls in it, has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum EndCause {
    /// A limit ended it. A call that is open stays so, lest it be taken for a whole one.
    #[default]
    CutOff,
    /// The model ended it, so what is open has only lost its closing markup.
    EndToken,
}

/// The text that a reader gives back when its calls are over.
#[derive(Debug, Default)]
pub(super) struct Exit {
    /// Text that began like a call and was none.
    pub(super) no_call: String,
    /// The text after that or after the calls, which is to be read again.
    pub(super) unread: String,
}

impl Exit {
    fn before(unread: impl Into<String>) -> Self {
        Self { no_call: String::new(), unread: unread.into() }
    }
}

impl CallReader {
    /// A reader for what follows `<` and the DSML token.
    pub(super) fn dsml() -> Self {
        Self::Dsml(Dsml::new())
    }

    /// A reader for what follows `opener`, which begins either all calls or the first.
    pub(super) fn sections(form: SectionForm, opener: Marker) -> Self {
        Self::Sections(Sections::new(form, opener))
    }

    /// A reader for what follows `opening`, which ends with `<tool_call>`.
    pub(super) fn tagged(opening: String) -> Self {
        Self::Tagged(Tagged::new(opening))
    }

    pub(super) fn push(&mut self, character: char, deltas: &mut Deltas) -> Option<Exit> {
        match self {
            Self::Dsml(reader) => reader.push(character, deltas),
            Self::Sections(reader) => reader.push(character, deltas),
            Self::Tagged(reader) => reader.push(character, deltas),
        }
    }

    /// Reads one of the markers of this form of call.
    pub(super) fn push_marker(&mut self, marker: Marker, deltas: &mut Deltas) -> Option<Exit> {
        match self {
            Self::Dsml(reader) => reader.push_marker(deltas),
            Self::Sections(reader) => reader.push_marker(marker, deltas),
            Self::Tagged(_) => unreachable!("tags are plain text"),
        }
    }

    /// Whether an argument is open in which `<think>` and `</think>` are text.
    pub(super) fn is_in_string(&self) -> bool {
        match self {
            Self::Dsml(reader) => reader.is_in_value(),
            Self::Sections(reader) => reader.is_in_string(),
            Self::Tagged(reader) => reader.is_in_string(),
        }
    }

    pub(super) fn finish(self, ending: EndCause, deltas: &mut Deltas) -> Exit {
        match self {
            Self::Dsml(reader) => reader.finish(ending, deltas),
            Self::Sections(reader) => reader.finish(ending, deltas),
            Self::Tagged(reader) => reader.finish(ending, deltas),
        }
    }
}
