//! Builds a tokenizer from `tiktoken.model`, so that it takes the same path as one from `tokenizer.json`.
//!
//! That file only ranks the tokens. The pattern that splits a text into words, and the numbering of the control
//! tokens, are in a Python class that comes with the checkpoint. dsc runs no such code, so it knows the class by its
//! name in `tokenizer_config.json`, and refuses a class that it does not know.

mod pieces;
mod ranks;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

pub(super) use self::pieces::pieces;
use super::{token_text, unusable};
use crate::Error;
use crate::files::{ConfigFile, bad_field, excerpt, one_or_many};

/// The names of Moonshot's class: as `tokenizer_class`, and in the `auto_map` of Kimi-K2 and of Moonlight.
const KNOWN_CLASSES: [&str; 3] =
    ["TikTokenTokenizer", "tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer"];

/// How many ids that class sets aside after the ranks. Moonlight's has two more, but its model has no rows for them.
const RESERVED_IDS: u32 = 256;

/// Bounds the unnamed tokens that a damaged id can ask for.
const MAX_ADDED_IDS: u32 = 1 << 16;

const ADDED_TOKENS_KEY: &str = "added_tokens_decoder";

/// Builds the tokenizer from the `text` of the file at `path`, and from `tokenizer_config.json`.
pub(super) fn parse(text: &str, path: &Path, config: &ConfigFile) -> Result<Tokenizer, Error> {
    let vocab = ranks::parse(text, path)?;
    let ranks = vocab.len() as u32;
    let class = class(config);
    let is_known = class.and_then(Value::as_str).is_some_and(|name| {
        // A class in another repository is written `owner/name--module.Class`.
        KNOWN_CLASSES.contains(&name.rsplit_once("--").map_or(name, |(_, class)| class))
    });
    // Where every token is a single byte, all patterns give the same ids, so the class does not matter.
    if !is_known && vocab.len() > ranks::BYTE_TOKENS {
        return Err(Error::UnknownTiktokenClass { path: path.into(), class: excerpt(class) });
    }
    let added = match config.get(ADDED_TOKENS_KEY) {
        None if !is_known => bos_and_eos(config),
        _ => added_tokens(config, ranks, path)?,
    };
    let tokenizer = build(vocab, added.clone()).map_err(|cause| unusable(path, cause))?;
    // The library numbers added tokens itself, and passes over one that it has already.
    match added.iter().zip(ranks..).find(|&(token, id)| tokenizer.token_to_id(&token.content) != Some(id)) {
        Some((token, id)) => {
            let (field, found) = (format!("{ADDED_TOKENS_KEY}.{id}"), token.content.as_str().into());
            Err(bad_field(&config.path, &field, Some(&found), "a text that is not empty and that no other token has"))
        }
        None => Ok(tokenizer),
    }
}

/// The class that transformers would load. `auto_map` names its module too, so it is the more exact.
fn class(config: &ConfigFile) -> Option<&Value> {
    let mapped = config.get("auto_map.AutoTokenizer").and_then(|classes| one_or_many(classes).first());
    mapped.or(config.get("tokenizer_class"))
}

/// The tokens that follow the ranks, in the order of their ids. The class makes up a name for each that has none.
fn added_tokens(config: &ConfigFile, ranks: u32, path: &Path) -> Result<Vec<AddedToken>, Error> {
    let entries = config.get(ADDED_TOKENS_KEY).and_then(Value::as_object).filter(|entries| !entries.is_empty());
    let entries = entries.ok_or_else(|| config.bad(ADDED_TOKENS_KEY, "an object with each control token by its id"))?;
    let mut named = BTreeMap::new();
    for (key, entry) in entries {
        let bad = |expected| bad_field(&config.path, &format!("{ADDED_TOKENS_KEY}.{key}"), Some(entry), expected);
        let id: u32 = key.parse().map_err(|_| bad("under a key that is a token id"))?;
        let content = token_text(entry).ok_or_else(|| bad("an object whose `content` is a string"))?;
        let special = entry.get("special").map_or(Some(false), Value::as_bool);
        let special = special.ok_or_else(|| bad("an object whose `special` is true or false"))?;
        named.insert(id, AddedToken::from(content, special));
    }
    let (first, last) = named.keys().fold((u32::MAX, 0), |(first, last), &id| (first.min(id), last.max(id)));
    // Nothing else shows that the file was cut off at the end of a line.
    if first != ranks {
        return Err(Error::TiktokenLength { path: path.into(), ranks, first_added: first });
    }
    if last - first >= MAX_ADDED_IDS {
        let key = format!("{ADDED_TOKENS_KEY}.{last}");
        return Err(config.bad(&key, "under an id that is within 65,536 of the first"));
    }
    let unnamed = |id| AddedToken::from(format!("<|reserved_token_{id}|>"), false);
    let ids = first..=last.max(first + RESERVED_IDS - 1);
    // Tokens that are not normalised are all looked for in one pass, as tiktoken does.
    Ok(ids.map(|id| named.remove(&id).unwrap_or_else(|| unnamed(id)).normalized(false)).collect())
}

/// The BOS and EOS as added tokens. transformers gives the next free ids to the named tokens that a vocabulary lacks.
fn bos_and_eos(config: &ConfigFile) -> Vec<AddedToken> {
    let mut texts = Vec::from_iter(["bos_token", "eos_token"].iter().filter_map(|key| token_text(config.get(key)?)));
    texts.dedup();
    texts.into_iter().map(|text| AddedToken::from(text, true)).collect()
}

fn build(vocab: Vocab, added: Vec<AddedToken>) -> tokenizers::Result<Tokenizer> {
    let merges = merges(&vocab);
    // tiktoken takes a word that is a token as it is, even if no merges lead to it.
    let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?);
    let words = Split::new(SplitPattern::Regex(split_pattern()), SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::default().add_prefix_space(false).trim_offsets(false).use_regex(false);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()]))).with_decoder(Some(bytes));
    tokenizer.add_tokens(added)?;
    Ok(tokenizer)
}

/// Every way to join two tokens into a third, in the order of the third's rank, which is how tiktoken chooses.
///
/// The order among the ways to one token does not matter: its bytes always merge in the same steps, so only one of
/// those pairs ever stands side by side.
fn merges(vocab: &Vocab) -> Merges {
    let mut tokens = Vec::from_iter(vocab);
    tokens.sort_unstable_by_key(|&(_, &rank)| rank);
    let cuts = tokens.into_iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let joins = cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
    joins.map(|(left, right)| (left.into(), right.into())).collect()
}

/// The regular expression that splits text into words. Moonshot's pattern is that of OpenAI's `o200k_base` with Han set
/// apart, and with no slash after a line break.
pub(super) fn split_pattern() -> String {
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let words = format!("{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}");
    [r"\p{Han}+", &words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"].join("|")
}
