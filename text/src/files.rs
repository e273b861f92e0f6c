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

/// Reads up to 256 MiB of UTF-8 or UTF-16, drops a byte-order mark and turns every line ending into `\n`.
///
/// Errors call the input `name`.
pub fn read_text(input: impl Read, name: &Path) -> Result<String, Error> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes).map_err(|cause| Error::Read { path: name.into(), cause })?;
    if bytes.len() as u64 > limit {
        return Err(Error::TooLarge { path: name.into(), limit_mib: MAX_FILE_MIB });
    }
    decode(bytes).map_err(|problem| Error::Encoding { path: name.into(), problem })
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    // Without a byte-order mark, UTF-16 shows by the zero half of an ASCII first character.
    let mut text = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => decode_utf16(&bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => decode_utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let (valid, rest) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
            let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
            format!("line {line} has the byte {:#04X}", rest[0])
        })?,
    };
    if text.contains('\0') {
        return Err("it contains NUL characters".into());
    }
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(unify_line_endings(text))
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err("it starts as UTF-16 but has an odd number of bytes".into());
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|error| format!("it has the unpaired surrogate {:#06X}", error.unpaired_surrogate()))
}

/// Turns `\r\n` and `\r` into `\n`.
pub(crate) fn unify_line_endings(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

/// The key of `tokenizer_config.json` that marks the files which a GGUF file stands for. A bundle keeps it.
pub(crate) const FROM_GGUF: &str = "from_gguf";

/// A checkpoint's tokenizer, templates and settings, by the names that they have in a folder.
#[derive(Clone, Debug)]
pub enum TextFiles {
    Folder(PathBuf),
    /// Files that the one at `origin` holds or stands for, as a bundle or a GGUF file does.
    Held {
        origin: PathBuf,
        files: BTreeMap<&'static str, Vec<u8>>,
    },
}

impl TextFiles {
    /// The folder, or the file that the others come from.
    pub fn origin(&self) -> &Path {
        let (Self::Folder(origin) | Self::Held { origin, .. }) = self;
        origin
    }

    /// What messages call the file `name`.
    pub fn path_of(&self, name: &str) -> PathBuf {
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

/// Enough of a JSON value for the user to know it again.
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
        for saved in ["né 你\n🦀\n", "\u{FEFF}né 你\r\n🦀\r\n", "né 你\r🦀\r"] {
            let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes().to_vec(), little, big] {
                assert_eq!(decode(bytes).unwrap(), "né 你\n🦀\n");
            }
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        let problem = |bytes: &[u8]| decode(bytes.to_vec()).unwrap_err();
        assert_eq!(problem(b"one\ncaf\xE9"), "line 2 has the byte 0xE9");
        assert_eq!(problem(b"\xFF\xFE\0\0a\0\0\0"), "it contains NUL characters");
        assert_eq!(problem(b"\xFF\xFEa"), "it starts as UTF-16 but has an odd number of bytes");
        assert_eq!(problem(b"\xFF\xFE\0\xD8"), "it has the unpaired surrogate 0xD800");
    }
}
