//! Restates the metadata of a GGUF file as the files that a checkpoint's folder would have, so that its tokenizer and
//! templates take the same path as any other's.

mod splitting;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde_json::{Map, Value, json};

use self::splitting::{Splitting, byte_level};
use super::TOKENIZER_FILE;
use crate::files::{FROM_GGUF, bad_field, excerpt};
use crate::{Error, TextFiles};

const MODEL: &str = "tokenizer.ggml.model";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

/// The kinds of token, as `tokenizer.ggml.token_type` numbers them.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

/// The control tokens that end a reply even if the file does not say so, as in llama.cpp. A GGUF file has room for few
/// end tokens, where `generation_config.json` had a list.
const USUAL_END_TOKENS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>"];

/// The names of special tokens in GGUF's keys, and in `tokenizer_config.json`.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];

/// The keys under `general.sampling`, and their names in `generation_config.json`.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// The text files that the `metadata` of the GGUF file at `path` stands for.
pub fn files_of_gguf(metadata: &Map<String, Value>, path: &Path) -> Result<TextFiles, Error> {
    let metadata = Metadata { keys: metadata, path };
    let mut files = BTreeMap::new();
    if let Some(kind) = metadata.kind()? {
        let vocabulary = metadata.vocabulary()?;
        let (tokenizer, adds_bos) = metadata.tokenizer(kind, &vocabulary)?;
        files.insert(TOKENIZER_FILE, tokenizer.to_string().into());
        files.insert("tokenizer_config.json", metadata.tokenizer_config(&vocabulary, adds_bos).to_string().into());
        files.insert("generation_config.json", metadata.generation_config(&vocabulary).to_string().into());
    }
    for (key, name) in [
        ("tokenizer.chat_template", "chat_template.jinja"),
        ("tokenizer.chat_template.tool_use", "additional_chat_templates/tool_use.jinja"),
    ] {
        files.extend(metadata.keys.get(key).and_then(Value::as_str).map(|template| (name, template.into())));
    }
    Ok(TextFiles::Held { origin: path.to_owned(), files })
}

/// Refuses `metadata` that names a tokenizer which dsc does not know. This needs none of the vocabulary.
pub fn check_gguf_tokenizer(metadata: &Map<String, Value>, path: &Path) -> Result<(), Error> {
    Metadata { keys: metadata, path }.kind().map(drop)
}

/// Whether `token` is one of DeepSeek's markers of roles and tool calls. The converter takes those for special tokens,
/// which have no text, and the models' own tokenizers do not.
fn is_deepseek_markup(token: &str) -> bool {
    token.starts_with("<｜") && !["▁sentence", "▁pad▁", "place▁holder"].iter().any(|special| token.contains(special))
}

struct Metadata<'a> {
    keys: &'a Map<String, Value>,
    path: &'a Path,
}

#[derive(Clone, Copy)]
enum Kind {
    ByteLevel(Splitting),
    SentencePiece,
}

struct Vocabulary<'a> {
    /// Each token with its kind, in the order of their ids.
    tokens: Vec<(&'a str, u64)>,
    /// The first id of each spelling.
    ids: HashMap<&'a str, usize>,
}

impl<'a> Metadata<'a> {
    fn list<T>(
        &self,
        key: &str,
        expected: &'static str,
        item: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let found = self.keys.get(key);
        let items = found.and_then(Value::as_array).and_then(|items| items.iter().map(item).collect());
        items.ok_or_else(|| bad_field(self.path, key, found, expected))
    }

    fn text(&self, key: &str) -> &'a str {
        self.keys.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    /// The kind of the file's tokenizer, if it has one.
    fn kind(&self) -> Result<Option<Kind>, Error> {
        match self.keys.get(MODEL).map(|_| self.text(MODEL)) {
            None | Some("none" | "no_vocab") => Ok(None),
            Some("llama") => Ok(Some(Kind::SentencePiece)),
            Some("gpt2") => match Splitting::named(self.text(PRE_TOKENIZER), self.text("general.architecture")) {
                Some(splitting) => Ok(Some(Kind::ByteLevel(splitting))),
                None => {
                    Err(self.unknown(PRE_TOKENIZER, splitting::NAMED.map(|(names, _)| names.join(", ")).join(", ")))
                }
            },
            Some(_) => Err(self.unknown(MODEL, "gpt2 and llama".to_owned())),
        }
    }

    fn unknown(&self, key: &'static str, known: String) -> Error {
        Error::UnknownGgufTokenizer { path: self.path.into(), key, found: excerpt(self.keys.get(key)), known }
    }

    /// The id of the special token `name`, unless the vocabulary lacks it. Some converters write -1 for that.
    fn id(&self, name: &str, vocabulary: &Vocabulary) -> Option<usize> {
        let id = self.keys.get(&format!("tokenizer.ggml.{name}_token_id"))?.as_u64()?;
        usize::try_from(id).ok().filter(|&id| id < vocabulary.tokens.len())
    }

    fn vocabulary(&self) -> Result<Vocabulary<'a>, Error> {
        const KINDS: &str = "tokenizer.ggml.token_type";
        let spellings = self.list("tokenizer.ggml.tokens", "a list of strings", Value::as_str)?;
        let kinds = match self.keys.contains_key(KINDS) {
            true => self.list(KINDS, "a list of numbers", Value::as_u64)?,
            false => vec![NORMAL; spellings.len()],
        };
        if kinds.len() != spellings.len() {
            return Err(bad_field(self.path, KINDS, self.keys.get(KINDS), "a list with a number for each token"));
        }
        let mut tokens: Vec<_> = spellings.into_iter().zip(kinds).collect();
        // The converter makes up tokens for the spare rows of the embedding.
        tokens.truncate(tokens.iter().rposition(|&(_, kind)| kind != UNUSED).map_or(0, |last| last + 1));
        let ids = tokens.iter().enumerate().rev().map(|(id, &(spelling, _))| (spelling, id)).collect();
        Ok(Vocabulary { tokens, ids })
    }

    /// The contents of `tokenizer.json`, and whether a text starts with the BOS token if the file does not say.
    fn tokenizer(&self, kind: Kind, vocabulary: &Vocabulary) -> Result<(Value, bool), Error> {
        let (mut tokenizer, adds_bos) = match kind {
            Kind::ByteLevel(splitting) => self.byte_level(splitting)?,
            Kind::SentencePiece => (self.sentencepiece(vocabulary)?, true),
        };
        let firsts =
            || vocabulary.tokens.iter().enumerate().filter(|&(id, (spelling, _))| vocabulary.ids[spelling] == id);
        let added = firsts().filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind)).map(|(id, &(content, kind))| {
            let special = kind != USER_DEFINED && !is_deepseek_markup(content);
            json!({"id": id, "content": content, "special": special, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        });
        tokenizer["added_tokens"] = added.collect();
        tokenizer["model"]["type"] = "BPE".into();
        tokenizer["model"]["vocab"] = firsts().map(|(id, &(spelling, _))| (spelling, id)).collect();
        Ok((tokenizer, adds_bos))
    }

    fn byte_level(&self, splitting: Splitting) -> Result<(Value, bool), Error> {
        let merges = self.list("tokenizer.ggml.merges", "a list of pairs of tokens", |it| {
            it.as_str().filter(|it| it.contains(' '))
        })?;
        let tokenizer = json!({
            "normalizer": splitting.normalizer(),
            "pre_tokenizer": splitting.pre_tokenizer(),
            "decoder": byte_level(true),
            "model": {"merges": merges, "ignore_merges": splitting.ignores_merges()},
        });
        Ok((tokenizer, splitting == Splitting::Llama3))
    }

    /// The BPE tokenizer that equals a SentencePiece one. That joins the two neighbours that make the token with the
    /// best score, so the scores order the merges.
    fn sentencepiece(&self, vocabulary: &Vocabulary) -> Result<Value, Error> {
        const SPACE: &str = "\u{2581}";
        /// Merges take time and memory as the square of a token's length. Published vocabularies have a few million.
        const MOST_SQUARES: usize = 1 << 25;
        const TOKENS: &str = "tokenizer.ggml.tokens";
        let scores = self.list("tokenizer.ggml.scores", "a list of numbers", Value::as_f64)?;
        let mut tokens: Vec<_> =
            vocabulary.tokens.iter().zip(scores).filter(|((_, kind), _)| *kind == NORMAL).collect();
        if tokens.iter().map(|((spelling, _), _)| spelling.len().pow(2)).sum::<usize>() > MOST_SQUARES {
            return Err(bad_field(self.path, TOKENS, self.keys.get(TOKENS), "a list of fewer or shorter tokens"));
        }
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        let cuts =
            tokens.iter().flat_map(|&(&(token, _), _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        let merges: Vec<_> =
            cuts.filter(|&(left, right)| [left, right].iter().all(|it| vocabulary.ids.contains_key(it))).collect();

        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders = vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.keys.get("tokenizer.ggml.add_space_prefix").is_none_or(|adds| adds == true) {
            normalizers.push(json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = vocabulary.tokens.iter().find(|&&(_, kind)| kind == UNKNOWN).map(|&(spelling, _)| spelling);
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
        }))
    }

    fn tokenizer_config(&self, vocabulary: &Vocabulary, adds_bos: bool) -> Value {
        let named = |&(name, key): &(&str, &'static str)| Some((key, vocabulary.tokens[self.id(name, vocabulary)?].0));
        let mut config: Value = NAMED_TOKENS.iter().filter_map(named).collect();
        config[FROM_GGUF] = true.into();
        config["add_bos_token"] = self.keys.get("tokenizer.ggml.add_bos_token").cloned().unwrap_or(adds_bos.into());
        config
    }

    fn generation_config(&self, vocabulary: &Vocabulary) -> Value {
        let setting = |&(key, name): &(&str, &'static str)| {
            Some((name, self.keys.get(&format!("general.sampling.{key}"))?.clone()))
        };
        let mut config: Value = SAMPLING.iter().filter_map(setting).collect();
        config["do_sample"] = config["temperature"].as_f64().is_some_and(|temperature| temperature > 0.0).into();
        let usual = USUAL_END_TOKENS.iter().filter_map(|token| vocabulary.ids.get(token).copied());
        let stated = ["eos", "eot", "eom"].into_iter().filter_map(|name| self.id(name, vocabulary));
        config["eos_token_id"] = stated.chain(usual.filter(|&id| vocabulary.tokens[id].1 == CONTROL)).collect();
        config
    }
}
