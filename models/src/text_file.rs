//! Reads small text files in the encodings and line endings that editors give them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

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
    // A byte-order mark overrides this choice. UTF-16 without one has to open too, as stored definitions may be in it.
    // These files start with an ASCII character, whose other half is then a zero byte.
    let unmarked = match bytes[..] {
        [1..=0x7F, 0, ..] => UTF_16LE,
        [0, 1..=0x7F, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, ..) = unmarked.decode(&bytes);
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}
