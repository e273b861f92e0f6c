//! Tokenizers from the metadata of GGUF files.

use std::path::Path;

use dsc_text::{GenerationConfig, SamplingOptions, TextFiles, Tokenizer};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_fails, read_json};

/// Words of several scripts, digits, code, white space and control tokens.
const PIECES: &str = "The|quick|don't|I'LL|naïve|e\u{301}|Straße|ǅ|Ωμέγα|привет|你好，世界。|かなカナ|한국어|العربية|हिन्दी|ไทย|ﬁ|Ｆｕｌｌ|𐐀|🦀|👩‍💻|\
    1|23|4567|3.14|٣|²|①|fn main() {|x[i]+=1;|a_b|`c`|\\n|</div>|$HOME|...|—|“q”|！| | |  |    |\t|\n|\n\n|\r\n|\u{a0}|\u{3000}|\
    <｜User｜>|<｜end▁of▁sentence｜>|<think>";

fn files(metadata: &Value) -> TextFiles {
    dsc_text::files_of_gguf(metadata.as_object().unwrap(), Path::new("model.gguf")).unwrap()
}

fn tokenizer(metadata: &Value) -> Tokenizer {
    dsc_text::open_tokenizer_for(&files(metadata), None).unwrap()
}

/// What llama.cpp's converter keeps of a `tokenizer.json`.
fn converted(file: &Value, pre_tokenizer: &str) -> Value {
    let vocabulary =
        file["model"]["vocab"].as_object().unwrap().iter().map(|(token, id)| (id.as_u64(), (&token[..], 1)));
    let added = file["added_tokens"].as_array().unwrap().iter().map(|token| {
        let content = token["content"].as_str().unwrap();
        (token["id"].as_u64(), (content, if token["special"] == true || content.starts_with("<｜") { 3 } else { 4 }))
    });
    let by_id = std::collections::BTreeMap::from_iter(vocabulary.chain(added));
    let (tokens, kinds): (Vec<_>, Vec<_>) = by_id.into_values().chain([("[PAD]", 5)]).unzip();
    let joined = |merge: &Value| {
        merge
            .as_array()
            .map_or(merge.clone(), |pair| format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()).into())
    };
    json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": Vec::from_iter(file["model"]["merges"].as_array().unwrap().iter().map(joined)),
    })
}

/// Converts the tokenizer in `folder` to GGUF's metadata, with the pre-tokenizer of this `name`, and compares the two.
fn assert_same_ids(folder: &Folder, name: &str) {
    let (pieces, mut rng) = (Vec::from_iter(PIECES.split('|')), ChaCha8Rng::seed_from_u64(0));
    let (own, found) =
        (folder.tokenizer(), tokenizer(&converted(&read_json(&folder.path().join("tokenizer.json")), name)));
    for _ in 0..2000 {
        let text: String = (0..rng.random_range(1..12)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        let ids = own.encode(&text).unwrap();
        assert_eq!(found.encode(&text).unwrap(), ids, "{name}: {text:?}");
        assert_eq!(found.decode(&ids).unwrap(), own.decode(&ids).unwrap(), "{name}: {text:?}");
    }
}

#[test]
fn ids_equal_those_of_the_models_own_tokenizer() {
    assert_same_ids(&Folder::llama(), "deepseek-v3");
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_tokenizers_give_the_same_ids_from_gguf() {
    for (model, name) in
        [("DeepSeek-V2-Lite", "deepseek-llm"), ("DeepSeek-V3", "deepseek-v3"), ("DeepSeek-V4-Flash", "joyai-llm")]
    {
        assert_same_ids(&Folder::published(model), name);
    }
}

/// The merges of this vocabulary would join what each name has to keep apart.
#[test]
fn each_name_cuts_words_in_its_own_way() {
    let merges = ["1 2", "12 3", "123 4", "Ġ Ġ", ". a", "a B"];
    let tokens = Vec::from_iter(
        ["1", "2", "3", "4", "Ġ", ".", "a", "B"]
            .map(String::from)
            .into_iter()
            .chain(merges.map(|it| it.replace(' ', ""))),
    );
    for (architecture, name, expected) in [
        ("llama", "gpt-2", "aB Ġ Ġ 1234 . a"),
        ("granitemoe", "refact", "aB Ġ Ġ 1234 . a"),
        ("llama", "smollm", "aB ĠĠ 1 2 3 4 . a"),
        ("llama", "llama-bpe", "aB Ġ Ġ 123 4 .a"),
        ("qwen2", "qwen2", "aB Ġ Ġ 1 2 3 4 .a"),
        ("deepseek2", "kimi-k2", "a B Ġ Ġ 123 4 .a"),
        ("deepseek2", "deepseek-v3", "aB ĠĠ 123 4 .a"),
        ("deepseek2", "deepseek-llm", "aB ĠĠ 1 2 3 4 . a"),
    ] {
        let tokenizer = tokenizer(&json!({
            "general.architecture": architecture, "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name,
            "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": merges, "tokenizer.ggml.add_bos_token": false,
        }));
        let ids = tokenizer.encode("aB  1234.a").unwrap();
        assert_eq!(Vec::from_iter(ids.iter().map(|&id| &tokens[id as usize][..])).join(" "), expected, "{name}");
    }
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let metadata = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "ab", "bc", "▁a", "▁", "a", "b", "c", "<|im_end|>"],
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1, 3],
        "tokenizer.ggml.scores": [0, 0, 0, 0, 0, -2, -1, -3, -4, -5, -6, -7, 0],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "general.sampling.temp": 0.6,
    });
    let tokenizer = tokenizer(&metadata);
    let ids = tokenizer.encode("abc abé").unwrap();
    assert_eq!(ids, [7, 6, 8, 5, 3, 4]);
    assert_eq!(tokenizer.decode(&ids).unwrap(), "abc abé");
    let mut long = metadata.clone();
    long["tokenizer.ggml.tokens"][5] = "a".repeat(6000).into();
    assert_fails(dsc_text::files_of_gguf(long.as_object().unwrap(), Path::new("long.gguf")), "tokenizer.ggml.tokens");
    let generation = GenerationConfig::open(&files(&metadata), Some(&tokenizer)).unwrap();
    assert_eq!(generation.end_tokens(), [2, 12]);
    assert_eq!(generation.sampling(&SamplingOptions::default()).unwrap().temperature, 0.6);
}

#[test]
fn deepseeks_markers_of_tools_keep_their_text() {
    let tokenizer = tokenizer(&json!({
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "deepseek-v3", "tokenizer.ggml.merges": ["a a"],
        "tokenizer.ggml.tokens": ["a", "aa", "<｜tool▁sep｜>", "<｜end▁of▁sentence｜>"], "tokenizer.ggml.token_type": [1, 1, 3, 3],
    }));
    assert_eq!(tokenizer.decode(&[0, 2, 3]).unwrap(), "a<｜tool▁sep｜>");
}
