//! Reads text and JSON files in the encodings that editors save them in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::Error;

/// The largest file that is read: several times the largest published tokenizer.
const MAX_FILE_MIB: u64 = 256;

/// Reads a file as [`read_text`] does.
pub fn read_text_file(path: &Path) -> Result<String, Error> {
    let file = File::open(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
    read_text(file, path)
}

/// Reads up to 256 MiB of UTF-8, or of UTF-16 with a byte-order mark. It drops such a mark, and turns every line ending
/// into `\n`.
///
/// Errors call the input `name`.
pub fn read_text(input: impl Read, name: &Path) -> Result<String, Error> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes).map_err(|cause| Error::Read { path: name.into(), cause })?;
    if bytes.len() as u64 > limit {
        return Err(Error::TooLarge { path: name.into(), limit_mib: MAX_FILE_MIB });
    }
    decode(&bytes).map_err(|problem| Error::Encoding { path: name.into(), problem })
}

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = unify_line_endings(text.into_owned());
    if is_malformed {
        let line = 1 + text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count();
        return Err(format!("line {line} is not valid {}", encoding.name()));
    }
    // UTF-32, and UTF-16 with no byte-order mark, can decode without a fault, but not to the text that was meant.
    if text.contains('\0') {
        return Err("it contains NUL characters".into());
    }
    Ok(text)
}

/// Turns `\r\n` and `\r` into `\n`.
pub(crate) fn unify_line_endings(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

/// The key of `tokenizer_config.json` that marks files which were made from a GGUF file's metadata. A bundle keeps it.
pub(crate) const FROM_GGUF: &str = "from_gguf";

/// A checkpoint's tokenizer, templates and settings, by the names that they have in a folder.
#[derive(Clone, Debug)]
pub enum TextFiles {
    /// The files in this folder.
    Folder(PathBuf),
    /// Files in memory, which come from the bundle or the GGUF file at `origin`.
    Held { origin: PathBuf, files: BTreeMap<&'static str, Vec<u8>> },
}

impl TextFiles {
    /// The folder, or the file that the others come from.
    pub fn origin(&self) -> &Path {
        let (Self::Folder(origin) | Self::Held { origin, .. }) = self;
        origin
    }

    /// The path by which errors refer to the file `name`.
    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        match self {
            Self::Folder(dir) => dir.join(name),
            Self::Held { origin, .. } => origin.clone(),
        }
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<String>, Error> {
        match self {
            Self::Folder(_) => read_optional(&self.path_of(name)),
            Self::Held { files, .. } => {
                files.get(name).map(|bytes| read_text(&bytes[..], &self.path_of(name))).transpose()
            }
        }
    }
}

impl From<&Path> for TextFiles {
    fn from(dir: &Path) -> Self {
        Self::Folder(dir.to_owned())
    }
}

/// Reads a checkpoint's file, if it has one. A dangling link is a broken file, not an absent one.
fn read_optional(path: &Path) -> Result<Option<String>, Error> {
    if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
        return Ok(None);
    }
    // Opening a named pipe would wait for ever.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::Read { path: path.into(), cause: std::io::Error::other("it is not a regular file") });
    }
    let text = read_text_file(path)?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::LfsPointer { path: path.into() });
    }
    Ok(Some(text))
}

pub(crate) fn parse_json(text: &str, path: &Path) -> Result<Value, Error> {
    serde_json::from_str(text).map_err(|cause| Error::Json { path: path.into(), cause })
}

/// The items of an array, or else the value as the only item.
pub(crate) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The error for a JSON value that is missing or is not what `field` takes.
pub(crate) fn bad_field(path: &Path, field: &str, found: Option<&Value>, expected: &'static str) -> Error {
    Error::Field { path: path.into(), field: field.into(), found: excerpt(found), expected }
}

/// The start of a JSON value, for an error to quote.
pub fn excerpt(value: Option<&Value>) -> String {
    const MAX_SHOWN_CHARS: usize = 60;
    let mut shown = value.map_or("missing".into(), Value::to_string);
    if let Some((cut, _)) = shown.char_indices().nth(MAX_SHOWN_CHARS) {
        shown.replace_range(cut.., "...");
    }
    shown
}

/// One of a checkpoint's small JSON files. An absent file has no keys, and a null counts as an absent key.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConfigFile {
    pub(crate) path: PathBuf,
    root: Value,
}

impl ConfigFile {
    pub(crate) fn open(files: &TextFiles, name: &str) -> Result<Self, Error> {
        let path = files.path_of(name);
        let root = match files.read(name)? {
            Some(text) => parse_json(&text, &path)?,
            None => Map::new().into(),
        };
        if !root.is_object() {
            return Err(bad_field(&path, "the top level", Some(&root), "an object"));
        }
        Ok(Self { path, root })
    }

    /// The value at `key`, in which dots separate the levels of nested objects.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        key.split('.').try_fold(&self.root, |value, level| value.get(level)).filter(|value| !value.is_null())
    }

    /// The value at `key` through `convert`, whose failure is reported as the value not being `expected`.
    pub(crate) fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.bad(key, expected))).transpose()
    }

    pub(crate) fn bad(&self, key: &str, expected: &'static str) -> Error {
        bad_field(&self.path, key, self.get(key), expected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        for saved in ["né 你\n🦀\n", "né 你\r\n🦀\r\n", "né 你\r🦀\r"] {
            let marked = format!("\u{FEFF}{saved}");
            let little = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes().to_vec(), marked.into_bytes(), little, big] {
                assert_eq!(decode(&bytes).unwrap(), "né 你\n🦀\n");
            }
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        let problem = |bytes: &[u8]| decode(bytes).unwrap_err();
        assert_eq!(problem(b"one\ncaf\xE9"), "line 2 is not valid UTF-8");
        assert_eq!(problem(b"\xFF\xFE\0\0a\0\0\0"), "it contains NUL characters");
        assert_eq!(problem(b"a\0b\0"), "it contains NUL characters");
        assert_eq!(problem(b"\xFF\xFEa"), "line 1 is not valid UTF-16LE");
        assert_eq!(problem(b"\xFF\xFE\0\xD8"), "line 1 is not valid UTF-16LE");
    }
}
