//! The TOML of a `model.toml`, with the line of every key, so that errors can point at it.

use std::ops::Range;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::overrides::SET_FLAG;
use super::{ManifestError, SECTIONS, ValueError};
use crate::families;

/// A parsed file whose sections, and whose keys outside `[architecture]`, are all known.
pub(super) struct Document<'a> {
    text: &'a str,
    pub(super) file: &'a str,
    root: DeTable<'a>,
}

/// A key and its value.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    document: &'a Document<'a>,
    key: &'a Spanned<DeString<'a>>,
    pub(super) value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str, file: &'a str) -> Result<Self, ManifestError> {
        let root = DeTable::parse(text).map_err(|error| syntax_error(text, file, &error))?.into_inner();
        let document = Self { text, file, root };
        document.check_names()?;
        Ok(document)
    }

    fn check_names(&self) -> Result<(), ManifestError> {
        for section in self.entries(&self.root) {
            let Some((name, keys)) = SECTIONS.iter().find(|known| known.0 == section.name()) else {
                return Err(section.unknown(None, &SECTIONS.map(|known| known.0)));
            };
            let entries = section.entries().ok_or_else(|| section.invalid(format!("a section, written [{name}]")))?;
            if *name != "architecture"
                && let Some(entry) = entries.iter().find(|entry| !keys.contains(&entry.name()))
            {
                return Err(entry.unknown(Some(name), keys));
            }
        }
        Ok(())
    }

    /// The entries of a section; none if it is absent.
    pub(super) fn section(&self, name: &str) -> Vec<Entry<'_>> {
        let section = self.entries(&self.root).into_iter().find(|section| section.name() == name);
        section.and_then(Entry::entries).unwrap_or_default()
    }

    pub(super) fn get(&self, section: &str, key: &str) -> Option<Entry<'_>> {
        self.section(section).into_iter().find(|entry| entry.name() == key)
    }

    /// The entries of `table` in the order of the file, so that the first mistake is the one reported.
    fn entries<'d>(&'d self, table: &'d DeTable<'d>) -> Vec<Entry<'d>> {
        let mut entries: Vec<_> = table.iter().map(|(key, value)| Entry { document: self, key, value }).collect();
        entries.sort_by_key(|entry| entry.key.span().start);
        entries
    }
}

impl<'a> Entry<'a> {
    pub(super) fn name(self) -> &'a str {
        self.key.get_ref()
    }

    pub(super) fn line(self) -> usize {
        line_of(self.document.text, self.key.span())
    }

    /// The entries of the value, if it is a table.
    pub(super) fn entries(self) -> Option<Vec<Self>> {
        Some(self.document.entries(self.value.get_ref().as_table()?))
    }

    pub(super) fn text(self) -> Result<&'a str, ManifestError> {
        let text = self.value.get_ref().as_str().ok_or_else(|| self.invalid("text in quotes"))?;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.invalid("in a file that is saved as UTF-8 or UTF-16"));
        }
        Ok(text)
    }

    pub(super) fn word<T: FromStr<Err = ValueError>>(self) -> Result<T, ManifestError> {
        // No word is empty, so a value of another type gets the list of words too.
        let word = self.value.get_ref().as_str().unwrap_or_default();
        word.parse().map_err(|error: ValueError| self.invalid(error.expected))
    }

    /// A value that is spelled as on the command line. A number needs no quotes.
    pub(super) fn spelled<T: FromStr<Err = String>>(self) -> Result<T, ManifestError> {
        let written = self.document.text.get(self.value.span()).unwrap_or_default();
        self.value.get_ref().as_str().unwrap_or(written).parse().map_err(|expected| self.invalid(expected))
    }

    pub(super) fn flag(self) -> Result<bool, ManifestError> {
        self.value.get_ref().as_bool().ok_or_else(|| self.invalid("true or false, without quotes"))
    }

    pub(super) fn count<T: TryFrom<usize, Error = ValueError>>(self) -> Result<T, ManifestError> {
        let number = self.value.get_ref().as_integer();
        let number = number.and_then(|number| usize::from_str_radix(number.as_str(), number.radix()).ok());
        T::try_from(number.unwrap_or(0)).map_err(|error| self.invalid(error.expected))
    }

    pub(super) fn invalid(self, expected: impl Into<String>) -> ManifestError {
        let found = match self.value.get_ref() {
            DeValue::Table(_) => "a table",
            DeValue::Array(_) => "a list",
            _ => self.document.text.get(self.value.span()).and_then(|text| text.lines().next()).unwrap_or_default(),
        };
        let (key, found) = (self.name().to_owned(), found.to_owned());
        ManifestError::Invalid { place: self.place(), key, found, expected: expected.into() }
    }

    /// The error for a name that is not among the `known` ones of its `section`, or of the top level.
    pub(super) fn unknown(self, section: Option<&str>, known: &[&str]) -> ManifestError {
        let name = self.name();
        let is_table = self.value.get_ref().is_table();
        let what = match section {
            Some(section) => format!("key `{name}` in [{section}]"),
            None if is_table => format!("section [{name}]"),
            None => format!("key `{name}` before the first section"),
        };
        let advice = match (home_of(name), section) {
            (Some(home), _) => format!("`{name}` belongs under [{home}]"),
            (None, Some(_)) => format!("the nearest known key is `{}`", nearest(name, known.iter().copied())),
            (None, None) if is_table => {
                format!("the nearest known section is [{}]", nearest(name, known.iter().copied()))
            }
            (None, None) => {
                let key = nearest(name, homes().map(|(key, _)| key));
                format!("the nearest known key is `{key}`, under [{}]", home_of(key).unwrap_or_default())
            }
        };
        ManifestError::Unknown { place: self.place(), what, advice }
    }

    pub(super) fn place(self) -> String {
        match self.document.file {
            SET_FLAG => SET_FLAG.to_owned(),
            file => format!("{file}:{}", self.line()),
        }
    }
}

/// Every known key, with its section.
fn homes() -> impl Iterator<Item = (&'static str, &'static str)> {
    let known = families::known_keys();
    let inside = |table, section| known.inside(table).into_iter().flatten().map(move |key| (key, section));
    (SECTIONS.into_iter().flat_map(|(section, keys)| keys.iter().map(move |&key| (key, section))))
        .chain(known.top_level().into_iter().map(|key| (key, "architecture")))
        .chain(inside("rope_scaling", "architecture.rope_scaling"))
        .chain(inside("quantization_config", "architecture.quantization_config"))
}

fn home_of(name: &str) -> Option<&'static str> {
    homes().find(|(key, _)| *key == name).map(|(_, section)| section)
}

fn nearest<'k>(name: &str, known: impl Iterator<Item = &'k str>) -> &'k str {
    const CLOSE_CALL: f64 = 1.3;
    // No known name is this long, and the distance takes time in proportion to the length.
    let name: String = name.to_lowercase().chars().take(64).collect();
    let distances: Vec<_> = known.map(|key| (key, 1.0 - strsim::normalized_damerau_levenshtein(&name, key))).collect();
    let least = distances.iter().map(|&(_, distance)| distance).fold(1.0, f64::min);
    // Common keys are listed first and win a close call, so `num_layers` does not lead to `num_hash_layers`.
    distances.into_iter().find(|&(_, distance)| distance <= CLOSE_CALL * least).map_or("", |(key, _)| key)
}

fn line_of(text: &str, span: Range<usize>) -> usize {
    text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
}

fn syntax_error(text: &str, file: &str, error: &toml::de::Error) -> ManifestError {
    let number = line_of(text, error.span().unwrap_or_default());
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let advice = if line.contains('\\') {
        "a backslash starts an escape between double quotes; put a path between single quotes"
    } else if line.contains(['\u{201C}', '\u{201D}', '\u{2018}', '\u{2019}']) {
        "replace the curly quotes with straight ones"
    } else if line.contains('\u{A0}') {
        "replace the no-break space in this line with an ordinary one"
    } else if line.contains("null") {
        "TOML has no null; under [architecture], write \"none\""
    } else {
        "each line is a [section] or one `key = value`, with text in quotes, and no key may appear twice"
    };
    ManifestError::Syntax { place: format!("{file}:{number}"), cause: error.message().replace('\n', "; "), advice }
}
