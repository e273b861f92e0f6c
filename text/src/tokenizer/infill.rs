//! Fill-in-the-middle prompts, with which a model writes what belongs between two texts.

use super::{Tokenizer, unusable};
use crate::Error;

/// The tokens before the prefix, before the suffix and before the middle, as DeepSeek, Qwen and Granite spell them.
const SPELLINGS: [[&str; 3]; 3] = [
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
];

/// The prompt that asks for the text between `prefix` and `suffix`, if the vocabulary has the tokens for that. A
/// control token that either text spells out stays text.
pub fn encode_infill(tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Option<Vec<u32>>, Error> {
    let ids = |spellings: [&str; 3]| match spellings.map(|spelling| tokenizer.added_token_id(spelling)) {
        [Some(begin), Some(hole), Some(end)] => Some([begin, hole, end]),
        _ => None,
    };
    let Some([begin, hole, end]) = SPELLINGS.into_iter().find_map(ids) else { return Ok(None) };
    let plain = |text| tokenizer.encode_plain(text).map_err(|cause| unusable(&tokenizer.path, cause));
    Ok(Some([tokenizer.bos.as_slice(), &[begin], &plain(prefix)?, &[hole], &plain(suffix)?, &[end]].concat()))
}
