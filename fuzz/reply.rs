//! Fuzzes the parser of replies, in every format of tool calls. Any reply must parse, its pieces must add up to its
//! text, and its message must not depend on how that text is cut into tokens.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use dsc_text::{Message, ReplyStream, Tokenizer};
use serde_json::{Value, json};

const SECTIONS: [&str; 5] = ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"];
const OUTPUTS: [&str; 4] = ["outputs▁begin", "output▁begin", "output▁end", "outputs▁end"];

/// The tokenizer of a miniature checkpoint, changed to have this `model_type`, these `tokens` and a template that names
/// them.
fn tokenizer(case: &str, model_type: &str, tokens: &[String]) -> Tokenizer {
    let (source, dir) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(case), tempfile::tempdir().unwrap());
    let mut json: Value = serde_json::from_slice(&fs::read(source.join("tokenizer.json")).unwrap()).unwrap();
    let added = json["added_tokens"].as_array_mut().unwrap();
    for content in tokens {
        let mut token = added[added.len() - 1].clone();
        (token["id"], token["content"], token["special"]) =
            (json!(token["id"].as_u64().unwrap() + 1), json!(content), json!(false));
        added.push(token);
    }
    fs::write(dir.path().join("tokenizer.json"), json.to_string()).unwrap();
    fs::copy(source.join("tokenizer_config.json"), dir.path().join("tokenizer_config.json")).unwrap();
    if !tokens.is_empty() {
        fs::write(dir.path().join("chat_template.jinja"), format!("{{# {} ```json #}}", tokens.concat())).unwrap();
    }
    dsc_text::open_tokenizer_for(&dir.path().into(), Some(model_type)).unwrap()
}

static TOKENIZERS: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let sections: Vec<String> = SECTIONS.iter().chain(&OUTPUTS).map(|name| format!("<｜tool▁{name}｜>")).collect();
    let mut all = vec![tokenizer("llama", "llama", &[]), tokenizer("llama", "deepseek_v3", &sections)];
    all.extend(
        ["deepseek_v32", "deepseek_v4", "deepseek_v41"].map(|model_type| tokenizer("v41-text", model_type, &[])),
    );
    all
});

// The input is a digit for the format, a line of prompt, a line with a stop string, and the reply.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&format, rest)) = input.split_first() else { return };
    let tokenizer = &TOKENIZERS[usize::from(format.wrapping_sub(b'0')) % TOKENIZERS.len()];
    let [prompt, stop, reply] = rest.splitn(3, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else { return };
    // A byte that is no UTF-8 stands for an id, which may be part of a character or unknown.
    let ids = |bytes: &[u8]| -> Vec<u32> {
        let of_chunk = |chunk: std::str::Utf8Chunk| {
            tokenizer
                .encode(chunk.valid())
                .unwrap()
                .into_iter()
                .chain(chunk.invalid().iter().map(|&id| 2 * u32::from(id) - 111))
                .collect::<Vec<_>>()
        };
        bytes.utf8_chunks().flat_map(of_chunk).collect()
    };
    let (reply, stop) = (ids(reply), String::from_utf8_lossy(stop).into_owned());
    let stops = Vec::from_iter((!stop.is_empty()).then_some(stop));
    let read = |reply: &[u32]| {
        let mut stream = ReplyStream::reading_calls(tokenizer, &ids(prompt), &stops, true).unwrap();
        let mut pieces: Vec<_> = reply.iter().map(|&id| stream.push(tokenizer, id).unwrap()).collect();
        // An odd number of bytes stands for a reply that the model has ended itself.
        if input.len() % 2 == 1 {
            stream.push_end_token();
        }
        pieces.push(stream.finish(tokenizer).unwrap());
        let mut message = Message::default();
        message.extend(pieces.iter().flat_map(|piece| &piece.deltas));
        (pieces, message)
    };
    let (pieces, message) = read(&reply);
    let (text, whole): (String, _) =
        (pieces.iter().map(|piece| &*piece.text).collect(), tokenizer.decode(&reply).unwrap());
    match pieces.iter().any(|piece| piece.stop.is_some()) {
        true => assert!(whole.starts_with(&text)),
        false => assert_eq!(text, whole),
    }

    let letters = |&id: &u32| match tokenizer.bytes(id) {
        word if word.len() > 1 && word.is_ascii() && !word.ends_with(b"think>") => {
            word.chunks(1).flat_map(ids).collect()
        }
        _ => vec![id],
    };
    assert_eq!(read(&reply.iter().flat_map(letters).collect::<Vec<_>>()).1, message);
});
