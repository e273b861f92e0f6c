//! The paths that turn text into tokens and back, and run no model. They take the fields of vLLM and of llama.cpp.

use serde_json::{Value, json};

use crate::ask::{Ask, Input};
use crate::endpoints::Reader;
use crate::error::Result;
use crate::field::Field;
use crate::prepare::Served;
use crate::{chat, messages};

/// Answers `/tokenize`, for a text or for the body of a chat completion.
pub(crate) fn tokenize(served: &Served, root: &Field) -> Result<Value> {
    served.check_name(root.get("model").text()?)?;
    let tokens = if root.get("messages").is_given() {
        prompt(served, root, chat::read)?
    } else {
        // vLLM calls the text `prompt` and adds a BOS by default. llama.cpp calls it `content` and adds none.
        let has_bos = root.either("add_special_tokens", "add_special").flag()?.unwrap_or(root.get("prompt").is_given());
        served.tokenize_text(root.either("prompt", "content").required_text()?, has_bos)?
    };
    let spell = |&id: &u32| String::from_utf8_lossy(&served.tokenizer.bytes(id)).into_owned();
    let spellings =
        (root.get("return_token_strs").flag()? == Some(true)).then(|| Vec::from_iter(tokens.iter().map(spell)));
    let context = served.model.input.max_context();
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": spellings}))
}

/// Answers `/detokenize`.
pub(crate) fn detokenize(served: &Served, root: &Field) -> Result<Value> {
    served.check_name(root.get("model").text()?)?;
    let field = root.get("tokens");
    let ids = |ids: &Value| ids.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect::<Option<Vec<u32>>>();
    let ids = field.value.and_then(ids).ok_or_else(|| field.bad("an array of token ids"))?;
    served.check_ids(ids.iter().copied(), &field.place)?;
    let text = dsc_text::decode_all(&served.tokenizer, &ids)?;
    Ok(json!({"prompt": text, "content": text}))
}

/// Answers `/tokenizer_info`, by which lm-evaluation-harness finds out that it needs no tokenizer of its own.
pub(crate) fn describe(served: &Served) -> Value {
    let mut info = json!({"bos_token": null, "eos_token": null});
    dsc_text::named_tokens(&served.tokenizer).iter().for_each(|(&name, text)| info[name] = text.as_str().into());
    info
}

/// Answers Anthropic's `/v1/messages/count_tokens`.
pub(crate) fn count(served: &Served, root: &Field) -> Result<Value> {
    served.check_name(root.get("model").text()?)?;
    Ok(json!({"input_tokens": prompt(served, root, messages::read)?.len()}))
}

/// The prompt of a request, which `read` must take for a chat.
fn prompt(served: &Served, root: &Field, read: Reader) -> Result<Vec<u32>> {
    let (Ask { input: Input::Chat(chat), schema, .. }, _) = read(root)? else { unreachable!("messages are a chat") };
    served.tokenize_chat(&chat, schema.as_ref())
}
