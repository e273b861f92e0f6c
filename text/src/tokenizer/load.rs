//! Parses `tokenizer.json`.
//!
//! The library's loader copies the vocabulary through several generic trees to learn the model's type, which is
//! most of a small model's start-up time. Nearly every model is BPE, so that case is read directly.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, Tokenizer,
};

/// Parses the file's JSON. Padding, truncation and BPE dropout are left over from training, and are not applied.
pub(super) fn parse(json: &str) -> Result<Tokenizer> {
    let Ok(file) = serde_json::from_str::<BpeTokenizer>(json) else {
        let mut tokenizer: Tokenizer = json.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        return Ok(tokenizer);
    };
    let mut tokenizer = Tokenizer::new(file.model.build()?);
    tokenizer
        .with_normalizer(file.normalizer)?
        .with_pre_tokenizer(file.pre_tokenizer)
        .with_post_processor(file.post_processor)
        .with_decoder(file.decoder)
        .add_tokens(file.added_tokens)?;
    Ok(tokenizer)
}

/// The token that the post-processor would put before a text.
pub(super) fn post_processor_bos(tokenizer: &Tokenizer) -> Option<u32> {
    fn leading_token(processor: &Value) -> Option<u32> {
        if let Some(sequence) = processor["processors"].as_array() {
            return sequence.iter().find_map(leading_token);
        }
        let id = match processor["single"][0]["SpecialToken"]["id"].as_str() {
            Some(name) => &processor["special_tokens"][name]["ids"][0],
            None => &processor["cls"][1],
        };
        id.as_u64()?.try_into().ok()
    }
    // The processors' fields are private, but their stored form is stable.
    leading_token(&serde_json::to_value(tokenizer.get_post_processor()?).ok()?)
}

#[derive(Deserialize)]
struct BpeTokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    model: BpeModel,
}

/// The `model` of a BPE tokenizer. It is recognised by `merges`, which no other type of model has.
#[derive(Deserialize)]
struct BpeModel {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

impl BpeModel {
    fn build(self) -> Result<BPE> {
        // The builder panics on these merges instead of refusing them.
        let longest = self.vocab.keys().map(String::len).max().unwrap_or(0);
        let prefix = self.continuing_subword_prefix.as_deref().unwrap_or("");
        let fits = |Merge(left, right): &Merge| {
            right.strip_prefix(prefix).is_some_and(|rest| left.len() + rest.len() <= longest)
        };
        if let Some(Merge(left, right)) = self.merges.iter().find(|merge| !fits(merge)) {
            return Err(format!("the merge of {left:?} and {right:?} gives no token of the vocabulary").into());
        }

        let mut builder = BPE::builder()
            .vocab_and_merges(self.vocab, self.merges.into_iter().map(|Merge(left, right)| (left, right)).collect())
            .fuse_unk(self.fuse_unk == Some(true))
            .byte_fallback(self.byte_fallback == Some(true))
            .ignore_merges(self.ignore_merges == Some(true));
        if let Some(token) = self.unk_token {
            builder = builder.unk_token(token);
        }
        if let Some(prefix) = self.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix);
        }
        if let Some(suffix) = self.end_of_word_suffix {
            builder = builder.end_of_word_suffix(suffix);
        }
        builder.build()
    }
}

/// A BPE merge, stored as `["left", "right"]`, or in older files as `"left right"`.
struct Merge(String, String);

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a pair of tokens")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<Merge, E> {
        let (left, right) = text.split_once(' ').ok_or_else(|| E::invalid_length(1, &self))?;
        Ok(Merge(left.into(), right.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> std::result::Result<Merge, A::Error> {
        let (left, right) = Deserialize::deserialize(de::value::SeqAccessDeserializer::new(pair))?;
        Ok(Merge(left, right))
    }
}
