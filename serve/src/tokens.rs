//! The routes that turn text into tokens and back, and run no model. They take the fields of vLLM and of llama.cpp.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::endpoints::Reader;
use crate::error::Result;
use crate::json::Node;
use crate::prepare::ServedModel;
use crate::request::{ApiRequest, Input};
use crate::{chat, messages};

#[derive(Deserialize)]
struct TokenizeFields<'a> {
    model: Option<&'a str>,
    add_special_tokens: Option<bool>,
    /// llama.cpp's name for `add_special_tokens`.
    add_special: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Deserialize)]
struct DetokenizeFields<'a> {
    model: Option<&'a str>,
    tokens: Vec<u32>,
}

/// Answers `/tokenize`, for a text or for the body of a chat completion.
pub(crate) fn tokenize(served: &ServedModel, root: &Node) -> Result<Value> {
    let fields: TokenizeFields = root.parse()?;
    served.check_name(fields.model)?;
    let tokens = if root.get("messages").is_given() {
        prompt(served, root, chat::read)?
    } else {
        // vLLM calls the text `prompt` and adds a BOS by default. llama.cpp calls it `content` and adds none.
        let text = root.get("prompt");
        let has_bos = fields.add_special_tokens.or(fields.add_special).unwrap_or(text.is_given());
        served.tokenize_text(text.or(root.get("content")).parse()?, has_bos)?
    };
    let spell = |&id: &u32| String::from_utf8_lossy(&served.tokenizer.bytes(id)).into_owned();
    let spellings = (fields.return_token_strs == Some(true)).then(|| Vec::from_iter(tokens.iter().map(spell)));
    let context = served.model.input.max_context();
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": spellings}))
}

/// Answers `/detokenize`.
pub(crate) fn detokenize(served: &ServedModel, root: &Node) -> Result<Value> {
    let DetokenizeFields { model, tokens } = root.parse()?;
    served.check_name(model)?;
    served.check_ids(tokens.iter().copied(), "tokens")?;
    let text = dsc_text::decode_all(&served.tokenizer, &tokens)?;
    Ok(json!({"prompt": text, "content": text}))
}

/// Answers `/tokenizer_info`, by which lm-evaluation-harness finds out that it needs no tokenizer of its own.
pub(crate) fn describe(served: &ServedModel) -> Value {
    let mut info = json!({"bos_token": null, "eos_token": null});
    dsc_text::named_tokens(&served.tokenizer).iter().for_each(|(&name, text)| info[name] = text.as_str().into());
    info
}

/// Answers Anthropic's `/v1/messages/count_tokens`.
pub(crate) fn count(served: &ServedModel, root: &Node) -> Result<Value> {
    served.check_name(root.get("model").parse()?)?;
    Ok(json!({"input_tokens": prompt(served, root, messages::read)?.len()}))
}

/// The prompt of a request, which `read` must take for a chat.
fn prompt(served: &ServedModel, root: &Node, read: Reader) -> Result<Vec<u32>> {
    let (ApiRequest { input: Input::Chat(chat), schema, .. }, _) = read(root)? else {
        unreachable!("messages are a chat")
    };
    served.tokenize_chat(&chat, schema.as_ref())
}
