//! Repairs lone surrogates in JSON, which JavaScript and Python write when a text was cut within an emoji.

/// The length of an escape such as `\ud83d`.
const ESCAPE_BYTES: usize = 6;

/// Makes each escape of half a surrogate pair stand for U+FFFD, since `serde_json` would refuse the whole text.
///
/// No byte moves, so the position of any other error stays true.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while at < json.len() {
        at += match json[at] {
            b'\\' => match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
                (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE_BYTES,
                (Some(0xD800..=0xDFFF), _) => {
                    json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                    ESCAPE_BYTES
                }
                // The escaped character may be a backslash, which begins no escape.
                _ => 2,
            },
            _ => 1,
        };
    }
}

/// The UTF-16 code unit that is escaped at this place, if one is.
fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
