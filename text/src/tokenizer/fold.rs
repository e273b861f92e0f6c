//! Folds together the tokens that differ only in case, accents, width or surrounding space.
//!
//! Engram's n-gram tables are addressed by these ids, so every step has to match its training, down to the version of
//! Unicode. That is why the tables are those of the `tokenizers` library, and not the newest.

use std::borrow::Cow;
use std::char::REPLACEMENT_CHARACTER;
use std::collections::HashMap;

use tokenizers::Tokenizer;
use unicode_normalization_alignments::UnicodeNormalization;
use unicode_normalization_alignments::char::is_combining_mark;

/// Numbers the tokens' keys in order of first appearance.
pub(super) fn folded_ids(tokenizer: &Tokenizer) -> Vec<u32> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let tokens = tokenizer.get_vocab_size(true);
    let mut numbers = HashMap::with_capacity(tokens);
    (0..tokens as u32)
        .map(|id| {
            let key = match added.get(&id) {
                Some(token) => key(&token.content, &token.content),
                None => byte_level_key(&tokenizer.id_to_token(id).unwrap_or_default()),
            };
            let next = numbers.len() as u32;
            *numbers.entry(key).or_insert(next)
        })
        .collect()
}

fn byte_level_key(spelling: &str) -> String {
    match super::spelling::bytes(spelling) {
        Some(bytes) => key(&String::from_utf8_lossy(&bytes), spelling),
        None => key(spelling, spelling),
    }
}

/// The key of a token that decodes to `text`, and that the vocabulary writes as `spelling`.
fn key(text: &str, spelling: &str) -> String {
    // Parts of characters would all decode alike.
    if text.contains(REPLACEMENT_CHARACTER) {
        return spelling.into();
    }
    let mut folded = String::with_capacity(text.len());
    for letter in without_marks(text).chars().flat_map(char::to_lowercase) {
        match letter {
            ' ' | '\t' | '\r' | '\n' if folded.ends_with(' ') => {}
            ' ' | '\t' | '\r' | '\n' => folded.push(' '),
            _ => folded.push(letter),
        }
    }
    let trimmed = if folded == " " { " " } else { folded.trim() };
    if trimmed.is_empty() { text.into() } else { trimmed.replace('\u{E000}', " ") }
}

/// NFKC, then NFD, less the combining marks.
fn without_marks(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    let decomposed = text.nfkc().map(|(letter, _)| letter).nfd().map(|(letter, _)| letter);
    decomposed.filter(|&letter| !is_combining_mark(letter)).collect()
}

#[cfg(test)]
mod tests {
    use tokenizers::AddedToken;
    use tokenizers::models::bpe::{BPE, Vocab};

    use super::*;

    #[test]
    fn each_step_has_its_effect() {
        for (step, text, expected) in [
            ("compatibility forms", "ﬁ²Ａ", "fi2a"),
            ("decomposition", "한", "\u{1112}\u{1161}\u{11AB}"),
            ("marks of category Mn", "é", "e"),
            ("marks of category Mc", "क\u{93E}", "क"),
            ("marks of category Me", "a\u{20DD}", "a"),
            ("lower case, with no final sigma", "ΟΣ", "οσ"),
            ("runs of space", "a \t\r\nb", "a b"),
            ("runs that a mark had parted", "a \u{301} b", "a b"),
            ("one space stays", "\n\n", " "),
            ("trimming", "\u{2028} The\u{85}", "the"),
            ("U+E000, after trimming", "\u{E000}a", " a"),
            ("nothing left of a mark", "\u{301}", "\u{301}"),
            ("nothing left of white space", " \u{B}", " \u{B}"),
        ] {
            assert_eq!(key(text, "unused"), expected, "{step}");
        }
    }

    #[test]
    fn spellings_are_read_as_bytes() {
        assert_eq!(["ĠÃī", "ä¸Ń", "ĊĊ"].map(byte_level_key), ["e", "中", " "]);
    }

    #[test]
    fn a_broken_character_keeps_its_spelling() {
        assert_eq!(["ĠÃ", "Aä¸", "ï¿½"].map(byte_level_key), ["ĠÃ", "Aä¸", "ï¿½"]);
    }

    #[test]
    fn added_tokens_are_literal_and_keys_are_numbered_as_they_appear() {
        let vocab: Vocab = ["b", "A", "ĠB", "a"].into_iter().map(String::from).zip(0..).collect();
        let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, Vec::new()).build().unwrap());
        tokenizer.add_tokens(["Á", "Ġa"].map(|text| AddedToken::from(text, true))).unwrap();
        assert_eq!(folded_ids(&tokenizer), [0, 1, 0, 1, 1, 2]);
    }
}
