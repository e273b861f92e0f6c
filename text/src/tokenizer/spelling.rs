//! How a byte-level vocabulary spells bytes: a visible Latin-1 byte as itself, and the others in order from U+0100.

/// The bytes of a token, unless its spelling has a letter that stands for none.
pub(super) fn bytes(spelling: &str) -> Option<Vec<u8>> {
    spelling.chars().map(byte).collect()
}

fn byte(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        visible @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => visible,
        moved @ 0x100..=0x120 => moved - 0x100,
        moved @ 0x121..=0x142 => moved - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}

/// The letter that stands for `byte`.
pub(super) fn letter(byte: u8) -> char {
    let code = match u32::from(byte) {
        low @ 0..=0x20 => low + 0x100,
        high @ 0x7F..=0xA0 => high - 0x7F + 0x121,
        0xAD => 0x143,
        visible => visible,
    };
    char::from_u32(code).expect("every code up to U+0143 is a character")
}

#[cfg(test)]
mod tests {
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    #[test]
    fn each_byte_has_its_own_letter_of_the_librarys_alphabet() {
        let alphabet = ByteLevel::alphabet();
        assert!((0..=255).all(|value| alphabet.contains(&letter(value)) && byte(letter(value)) == Some(value)));
    }
}
