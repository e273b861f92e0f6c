//! The pre-tokenizers, with which each family of vocabularies cuts text into words. A GGUF file has only a name for its
//! own, in `tokenizer.ggml.pre`.
//!
//! The patterns are those of the models' own `tokenizer.json`, which llama.cpp's patterns only approximate.

use serde_json::{Value, json};

use crate::tokenizer::tiktoken;

/// The letters with two cases that DeepSeek-V2's vocabulary takes as words.
const CASED_LETTERS: &str = "\
    A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}\u{370}-\u{373}\
    \u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\
    \u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\
    \u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\
    \u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}\
    \u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\
    \u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\
    \u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\
    \u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\
    \u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\
    \u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\
    \u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}";

/// Each pre-tokenizer, after the names that it goes by.
pub(super) const NAMED: [(&[&str], Splitting); 8] = [
    (&["deepseek-v3", "joyai-llm"], Splitting::DeepseekV3),
    (&["deepseek-llm"], Splitting::DeepseekV2),
    (&["deepseek-coder"], Splitting::DeepseekCoder),
    (&["kimi-k2"], Splitting::Kimi),
    (&["qwen2", "deepseek-r1-qwen"], Splitting::Qwen),
    (&["llama-bpe", "llama3", "llama-v3"], Splitting::Llama3),
    (&["smollm", "refact", "starcoder"], Splitting::DigitsThenGpt2),
    (&["gpt-2"], Splitting::Gpt2),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Splitting {
    DeepseekV3,
    DeepseekV2,
    DeepseekCoder,
    Kimi,
    Qwen,
    Llama3,
    DigitsThenGpt2,
    Gpt2,
}

impl Splitting {
    pub(super) fn named(name: &str, architecture: &str) -> Option<Self> {
        // The converter gives Granite this name because its test text cannot tell the two apart.
        if name == "refact" && architecture.starts_with("granite") {
            return Some(Self::Gpt2);
        }
        NAMED.iter().find(|(names, _)| names.contains(&name)).map(|&(_, splitting)| splitting)
    }

    /// Whether a word that is a token is taken as it is, even if no merges lead to it.
    pub(super) fn ignores_merges(self) -> bool {
        matches!(self, Self::Llama3 | Self::Kimi)
    }

    pub(super) fn normalizer(self) -> Value {
        if self == Self::Qwen { json!({"type": "NFC"}) } else { Value::Null }
    }

    pub(super) fn pre_tokenizer(self) -> Value {
        const CJK: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
        let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let digits = json!({"type": "Digits", "individual_digits": true});
        let words_and = |digits: &str| {
            let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
            split(&[words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"].join("|"))
        };
        let mut steps = match self {
            Self::DeepseekV3 => vec![
                split(r"\p{N}{1,3}"),
                split("[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+"),
                split(concat!(
                    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
                    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
                )),
            ],
            Self::DeepseekV2 => vec![
                split(r"[\r\n]"),
                split(&format!(r"\s?[{CASED_LETTERS}]+")),
                split("\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+"),
                split(r"\s+$"),
                split(CJK),
                digits,
            ],
            Self::DeepseekCoder => vec![split(r"[\r\n]"), split(r"\s?\p{L}+"), split(r"\s?\p{P}+"), split(CJK), digits],
            Self::Kimi => vec![split(&tiktoken::split_pattern())],
            Self::Qwen => vec![words_and(r"\p{N}")],
            Self::Llama3 => vec![words_and(r"\p{N}{1,3}")],
            Self::DigitsThenGpt2 => vec![digits],
            Self::Gpt2 => Vec::new(),
        };
        steps.push(byte_level(matches!(self, Self::DigitsThenGpt2 | Self::Gpt2)));
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

/// The step that spells bytes as letters, perhaps after cutting words as GPT-2 does.
pub(super) fn byte_level(cuts_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts_words})
}
