//! Reads small text files in the encodings and line endings that editors give them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Far above any real configuration, and low enough that a shard named by mistake is refused at once.
const MAX_MIB: u64 = 16;

/// The file's text, with no byte-order mark and with `\n` ending every line.
///
/// Bytes that do not decode become U+FFFD, so that a comment in a legacy code page does no harm. A caller that takes
/// free text from the file has to look for that character.
pub fn read(path: &Path) -> io::Result<String> {
    // Opening a named pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_MIB << 20 {
        return Err(io::Error::other(format!("it is larger than {MAX_MIB} MiB")));
    }
    // Both formats open with an ASCII character, so a zero byte there gives away UTF-16 that has no mark.
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}
