//! A checkpoint's tokenizer. `tokenizer.json` is the authority, since `tokenizer_class` is often wrong. Only a
//! checkpoint without one is read from `tiktoken.model`.

mod chat;
mod encoding;
mod fold;
mod gguf;
mod guard;
mod infill;
mod load;
mod spelling;
mod tiktoken;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenizers::{Decoder, DecoderWrapper};

pub use self::chat::encode_chat_with;
pub use self::gguf::{check_gguf_tokenizer, files_of_gguf};
use self::guard::Guard;
pub use self::infill::encode_infill;
use crate::builtin::BuiltinFormat;
use crate::files::{ConfigFile, TextFiles, one_or_many};
use crate::template::ChatTemplate;
use crate::{Effort, Error};

const TOKENIZER_FILE: &str = "tokenizer.json";
const TIKTOKEN_FILE: &str = "tiktoken.model";

/// The special tokens that templates know by name.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The length below which [`tokens_beyond`] does not look at a text.
pub const LONG_TEXT_BYTES: usize = 1 << 19;

/// Converts between text and token ids. It is `Send` and `Sync`, so it can load while the model does.
pub struct Tokenizer {
    dir: PathBuf,
    /// The file that the vocabulary came from.
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    /// Whether long texts are cut into [pieces](tiktoken::pieces), which are encoded apart.
    cuts_long_text: bool,
    /// The token that plain text starts with, if the model expects one.
    bos: Option<u32>,
    end_tokens: Vec<u32>,
    named_tokens: BTreeMap<&'static str, String>,
    chat: Option<ChatFormat>,
    /// The guard against control tokens that messages spell out.
    guard: Guard,
}

enum ChatFormat {
    Template(ChatTemplate),
    Builtin(BuiltinFormat),
}

impl Tokenizer {
    /// Loads the tokenizer and chat format in `dir`. It fails without a `tokenizer.json` or a `tiktoken.model`.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let files = &TextFiles::from(dir);
        Self::open_for(files, ConfigFile::open(files, "config.json")?.get("model_type").and_then(Value::as_str))
    }

    fn open_for(files: &TextFiles, model_type: Option<&str>) -> Result<Self, Error> {
        let (json_path, ranks_path) = (files.path_of(TOKENIZER_FILE), files.path_of(TIKTOKEN_FILE));
        let open_config = || ConfigFile::open(files, "tokenizer_config.json");
        let (inner, config, path, cuts_long_text) = if let Some(json) = files.read(TOKENIZER_FILE)? {
            (load::parse(&json).map_err(|cause| unusable(&json_path, cause))?, open_config()?, json_path, false)
        } else if let Some(ranks) = files.read(TIKTOKEN_FILE)? {
            let config = open_config()?;
            (tiktoken::parse(&ranks, &ranks_path, &config)?, config, ranks_path, true)
        } else {
            return Err(Error::NoTokenizer { dir: files.origin().into() });
        };

        // Older checkpoints name their special tokens only here.
        let token_map = ConfigFile::open(files, "special_tokens_map.json")?;
        let file_naming =
            |key: &str| if token_map.get(key).is_none() || config.get(key).is_some() { &config } else { &token_map };
        let ids_of = |key: &str| {
            let ids =
                |value| one_or_many(value).iter().map(|token| token_id(token, &inner)).collect::<Option<Vec<_>>>();
            file_naming(key).read(key, "a token that the tokenizer has", ids).map(Option::unwrap_or_default)
        };

        let mut bos = load::post_processor_bos(&inner);
        if config.read("add_bos_token", "true or false", Value::as_bool)? == Some(true) && bos.is_none() {
            let missing = || config.bad("bos_token", "a token, since add_bos_token is true");
            bos = Some(*ids_of("bos_token")?.first().ok_or_else(missing)?);
        }
        let end_tokens = ids_of("eos_token")?;
        let named_tokens = NAMED_TOKENS.into_iter().filter_map(|key| {
            let token = one_or_many(file_naming(key).get(key)?).first()?;
            Some((key, token_text(token).map(String::from).or_else(|| inner.id_to_token(token_id(token, &inner)?))?))
        });
        let named_tokens: BTreeMap<_, _> = named_tokens.collect();
        let builtin = BuiltinFormat::open(files, model_type)?;
        let template = match builtin.as_ref().is_none_or(BuiltinFormat::yields_to_template) {
            true => ChatTemplate::open(files, &config, named_tokens.clone())?,
            false => None,
        };
        let chat = template.map(ChatFormat::Template).or(builtin.map(ChatFormat::Builtin));
        Ok(Self {
            dir: files.origin().into(),
            path,
            guard: Guard::new(&inner),
            inner,
            cuts_long_text,
            bos,
            end_tokens,
            named_tokens,
            chat,
        })
    }

    /// The ids of `text`, with nothing added. Special tokens that it spells out become their ids.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encoding = self.encoding(text).map_err(|cause| unusable(&self.path, cause))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The prompt for plain completion: `text` after a BOS, if the model expects one and `text` does not spell it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = self.encode_prompt(text)?;
        if let Some(bos) = self.bos.filter(|&bos| ids[0] != bos) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The untrimmed text of `ids`, leaving out special tokens and ids that the tokenizer lacks.
    pub fn decode(&self, ids: &[u32]) -> Result<String, Error> {
        // An added token is plain text. The library would read its `ú` as the byte that a vocabulary spells so.
        let spell = |&id: &u32| {
            let spelling = self.visible_spelling(id)?;
            Some(if self.is_added(id) { spelling.bytes().map(spelling::letter).collect() } else { spelling })
        };
        let text = match self.byte_level_decoder() {
            Some(decoder) => decoder.decode(ids.iter().filter_map(spell).collect()),
            None => self.inner.decode(ids, true),
        };
        text.map_err(|cause| unusable(&self.path, cause))
    }

    /// The bytes that one token stands for, which may be part of a character. An id that the tokenizer lacks has no
    /// bytes.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let spelling = self.inner.id_to_token(id).unwrap_or_default();
        if self.is_added(id) {
            return spelling.into_bytes();
        }
        let bytes = match self.byte_level_decoder() {
            Some(_) => spelling::bytes(&spelling),
            // SentencePiece spells a byte as `<0x41>`, and a space as `▁`.
            None => spelling
                .strip_prefix("<0x")
                .and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok())
                .map(|byte| vec![byte]),
        };
        bytes.unwrap_or_else(|| spelling.replace('▁', " ").into_bytes())
    }

    /// How the vocabulary spells `id`, unless [`decode`](Self::decode) leaves it out.
    pub(crate) fn visible_spelling(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| !self.inner.get_added_vocabulary().is_special_token(token))
    }

    /// Whether `id` is a control token, which gives structure and is not text.
    pub(crate) fn is_control(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(guard::is_control)
    }

    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub(crate) fn added_token_id(&self, spelling: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(spelling).copied()
    }

    fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// The decoder, if the vocabulary has a [letter for each byte](spelling).
    fn byte_level_decoder(&self) -> Option<&DecoderWrapper> {
        let is_byte_level = |decoder: &DecoderWrapper| matches!(decoder, DecoderWrapper::ByteLevel(_));
        self.inner.get_decoder().filter(|decoder| match decoder {
            DecoderWrapper::Sequence(all) => all.get_decoders().iter().any(is_byte_level),
            only => is_byte_level(only),
        })
    }

    fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Error> {
        Some(self.encode(text)?).filter(|ids| !ids.is_empty()).ok_or(Error::EmptyPrompt)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("dir", &self.dir).finish_non_exhaustive()
    }
}

/// Like [`Tokenizer::open`], for a model of this type, whatever the files say.
pub fn open_tokenizer_for(files: &TextFiles, model_type: Option<&str>) -> Result<Tokenizer, Error> {
    Tokenizer::open_for(files, model_type)
}

/// The special tokens that the checkpoint names, such as `eos_token`, each with its text.
pub fn named_tokens(tokenizer: &Tokenizer) -> &BTreeMap<&'static str, String> {
    &tokenizer.named_tokens
}

/// The effort that the model's makers mean by `medium`. Most have none between low and high.
pub fn medium_effort(tokenizer: &Tokenizer) -> Effort {
    match &tokenizer.chat {
        Some(ChatFormat::Builtin(builtin)) => builtin.medium,
        Some(ChatFormat::Template(_)) | None => Effort::HIGH,
    }
}

/// Like [`Tokenizer::decode`], but special tokens are spelled out.
pub fn decode_all(tokenizer: &Tokenizer, ids: &[u32]) -> Result<String, Error> {
    let is_special = |&id: &u32| tokenizer.is_added(id) && tokenizer.visible_spelling(id).is_none();
    let mut text = String::new();
    for run in ids.split_inclusive(is_special) {
        text += &tokenizer.decode(run)?;
        text.extend(run.last().filter(|last| is_special(last)).and_then(|&last| tokenizer.inner.id_to_token(last)));
    }
    Ok(text)
}

/// A lower bound on the tokens of a very long text, if its start alone has over `limit`.
///
/// Encoding takes a hundred times a text's size in memory, so ask this first.
pub fn tokens_beyond(tokenizer: &Tokenizer, text: &str, limit: usize) -> Result<Option<usize>, Error> {
    /// A margin for the cut, which changes only a text's last few tokens.
    const CUT_TOKENS: usize = 64;
    let ends = std::iter::successors(Some(LONG_TEXT_BYTES), |end| end.checked_mul(4));
    for end in ends.take_while(|&end| 2 * end < text.len()) {
        let tokens = tokenizer.encode(&text[..text.floor_char_boundary(end)])?.len().saturating_sub(CUT_TOKENS);
        if tokens > limit {
            return Ok(Some(tokens));
        }
    }
    Ok(None)
}

/// For each token id, an id that it shares with the tokens that differ from it only in case, accents, width or
/// surrounding space. These count up from 0 with no gaps, so there is one more of them than the largest.
pub fn folded_ids(tokenizer: &Tokenizer) -> Vec<u32> {
    fold::folded_ids(&tokenizer.inner)
}

fn unusable(path: &Path, cause: tokenizers::Error) -> Error {
    Error::Tokenizer { path: path.into(), problem: cause.to_string() }
}

/// The text of a token in a configuration file, where it is a string or an object with `content`.
fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The id of a token in a configuration file, which may give the id in place of the text.
fn token_id(token: &Value, tokenizer: &tokenizers::Tokenizer) -> Option<u32> {
    match token_text(token) {
        Some(text) => tokenizer.token_to_id(text),
        None => token.as_u64()?.try_into().ok(),
    }
}
