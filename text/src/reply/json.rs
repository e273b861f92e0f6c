//! Reads JSON as models write it, and gives it out valid and spaced as chat formats write it.
//!
//! These slips are repaired: single quotes, keys without quotes, Python's `True`, `False` and `None`, line breaks and
//! unknown escapes in strings, a comma before a closing bracket, and closing brackets that are missing at the end.
//! Numbers and strings are never parsed, so none loses a digit.

use std::mem;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::markup::FENCE;

/// A streaming repairer of one JSON value, which reads a character at a time.
#[derive(Debug, Default)]
pub(super) struct Repairer {
    /// The closing bracket of each object and array that is open.
    closers: Vec<char>,
    /// The quote of the string that is open.
    quote: Option<char>,
    follows_backslash: bool,
    /// A number, a literal or a bare key that has not ended yet.
    word: String,
    /// Whether a comma has been read, which is written only if a value follows it.
    has_pending_comma: bool,
    /// The repaired text that has not been taken.
    repaired: String,
}

impl Repairer {
    /// Reads a character, and says whether it closed the outermost bracket.
    pub(super) fn push(&mut self, character: char) -> bool {
        if let Some(quote) = self.quote {
            self.push_quoted(character, quote);
            return false;
        }
        match character {
            '"' | '\'' => {
                self.begin_value();
                self.repaired.push('"');
                self.quote = Some(character);
            }
            '{' | '[' => {
                self.begin_value();
                self.repaired.push(character);
                self.closers.push(if character == '{' { '}' } else { ']' });
            }
            '}' | ']' => {
                self.end_word();
                self.repaired.push(character);
                self.has_pending_comma = false;
                self.closers.pop();
                return self.closers.is_empty();
            }
            ',' => {
                self.end_word();
                self.has_pending_comma = true;
            }
            ':' => {
                if !self.word.is_empty() {
                    self.word = Value::from(self.word.trim_end()).to_string();
                }
                self.end_word();
                self.repaired += ": ";
            }
            _ if character.is_whitespace() && self.word.is_empty() => {}
            _ => self.word.push(character),
        }
        false
    }

    /// Closes the brackets that are open. A string that is open stays so, as nothing says where it was meant to end.
    pub(super) fn close(&mut self) {
        if !self.is_in_string() {
            self.word.truncate(self.word.trim_end_matches(is_fence_or_blank).len());
            self.end_word();
            self.repaired.extend(self.closers.drain(..).rev());
        }
    }

    pub(super) fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }

    /// Takes the text that is final.
    pub(super) fn take(&mut self) -> String {
        mem::take(&mut self.repaired)
    }

    fn push_quoted(&mut self, character: char, quote: char) {
        if mem::take(&mut self.follows_backslash) {
            match character {
                '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => return self.repaired.extend(['\\', character]),
                _ if character == quote => return self.repaired.push(character),
                // A regular expression such as `\d` means its backslash.
                _ => self.repaired += r"\\",
            }
        }
        match character {
            '\\' => self.follows_backslash = true,
            _ if character == quote => {
                self.repaired.push('"');
                self.quote = None;
            }
            '"' | '\0'..' ' => self.repaired += &escape(character.encode_utf8(&mut [0; 4])),
            _ => self.repaired.push(character),
        }
    }

    fn begin_value(&mut self) {
        self.end_word();
        self.write_pending_comma();
    }

    fn end_word(&mut self) {
        let word = mem::take(&mut self.word);
        if !word.is_empty() {
            self.write_pending_comma();
        }
        self.repaired += match word.trim_end() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
    }

    fn write_pending_comma(&mut self) {
        if mem::take(&mut self.has_pending_comma) {
            self.repaired += ", ";
        }
    }
}

/// The valid JSON that `text` was meant to be, if it is one value, perhaps within a code fence.
pub(super) fn repair(text: &str) -> Option<String> {
    let text = text.trim_start();
    let mut characters = text.strip_prefix(FENCE).unwrap_or(text).trim_start_matches('`').chars();
    let mut repairer = Repairer::default();
    if !characters.any(|character| repairer.push(character)) {
        repairer.close();
    }
    Some(repairer.take()).filter(|json| characters.all(is_surplus) && is_valid(json))
}

/// Like [`repair`], for an object, which the model may also have written within a string.
pub(super) fn repair_object(text: &str) -> Option<String> {
    let json = repair(text)?;
    let json = serde_json::from_str::<String>(&json).map_or(Some(json), |quoted| repair(&quoted))?;
    json.starts_with('{').then_some(json)
}

/// The arguments that `text` was meant to be, or else the text as it is.
pub(super) fn arguments(text: &str) -> String {
    match text.trim() {
        text if text == "null" || may_lead_to_json(text.trim_end_matches(is_fence_or_blank)) => "{}".into(),
        text => repair_object(text).unwrap_or_else(|| text.into()),
    }
}

/// Whether `text` is no more than white space and the start of a code fence.
pub(super) fn may_lead_to_json(text: &str) -> bool {
    FENCE.starts_with(text.trim())
}

/// Whether `character` says nothing after a whole value, as a closing fence or a bracket too many does.
pub(super) fn is_surplus(character: char) -> bool {
    is_fence_or_blank(character) || matches!(character, '}' | ']')
}

fn is_fence_or_blank(character: char) -> bool {
    character == '`' || character.is_whitespace()
}

pub(super) fn is_valid(json: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(json).is_ok()
}

/// `text` as it stands between the quotes of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// The texts of the items of a valid array that has been repaired, or of the keys and values of such an object.
pub(super) fn items(json: &str) -> impl Iterator<Item = &str> {
    let mut rest = &json[1..];
    std::iter::from_fn(move || {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (item, after) = rest.split_at(values.byte_offset());
        rest = after.trim_start_matches([',', ':', ' ']);
        Some(item)
    })
}

/// The texts of each key, with its quotes, and of its value, for a valid object that has been repaired.
pub(super) fn members(json: &str) -> Vec<(&str, &str)> {
    let mut items = items(json);
    std::iter::from_fn(|| items.next().zip(items.next())).collect()
}
