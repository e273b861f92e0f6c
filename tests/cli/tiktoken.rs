//! Tests a checkpoint whose only tokenizer is `tiktoken.model`, like those of Kimi-K2 and Moonlight.

use std::fs;

use serde_json::json;

use crate::sandbox::Sandbox;

#[test]
fn it_runs_from_its_folder_and_from_a_bundle() {
    let sandbox = Sandbox::with(&["v3-fp8"]);
    sandbox.remove("v3-fp8/tokenizer.json");
    // The miniature's 384 rows have room for the bytes, one merge and the control tokens that are used.
    let bytes = include_str!("../../text/tests/data/tiktoken/tiktoken.model").split_inclusive('\n').take(256);
    sandbox.write("v3-fp8/tiktoken.model", bytes.chain(["SGk= 256\n"]).collect::<String>());
    let config = json!({
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {"257": {"content": "[BOS]"}, "260": {"content": "<|im_user|>"}},
        "chat_template": "<|im_user|>{{ messages[0].content }}",
    });
    sandbox.write("v3-fp8/tokenizer_config.json", config.to_string());

    let reply = |model: &str| sandbox.dsc(&format!("run {model} --prompt Hi! --max-tokens 5 --seed 1 --json")).json();
    let expected = reply("v3-fp8");
    assert_eq!(expected["prompt_ids"], json!([260, 256, b'!']));
    sandbox.dsc("compile v3-fp8 --bundle -o all.dsc").succeeded();
    fs::remove_dir_all(sandbox.path("v3-fp8")).unwrap();
    let found = reply("all.dsc");
    assert!(["prompt_ids", "token_ids", "text"].iter().all(|key| found[key] == expected[key]), "{found}");
}
