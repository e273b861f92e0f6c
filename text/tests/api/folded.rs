//! The token map that Engram hashes.

use std::fs;

use dsc_text::{Tokenizer, folded_ids};
use serde_json::json;

use crate::folder::{Folder, public, read_json, repository};

#[test]
fn the_conformance_map_is_reproduced() {
    let dir = repository("tests/data/v41-engram");
    let folded = folded_ids(&Tokenizer::open(&dir).unwrap());
    assert_eq!(json!(folded), read_json(&dir.join("case.json"))["engram"]["token_map"]);
    let config = read_json(&dir.join("config.json"));
    assert_eq!(folded.iter().max().unwrap() + 1, config["text_config"]["engram_compressed_vocab_size"]);
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_token_map_of_v41_is_reproduced() {
    let constants = public("deepseek-v41/engram_constants.json");
    let folder = Folder::published("DeepSeek-V4-Flash");
    // V4.1 has the tokenizer of V4, with two tokens renamed.
    let mut file = read_json(&folder.path().join("tokenizer.json"));
    for (id, text) in [(128799, "<｜System｜>"), (129264, "<｜deepseek_image｜>")] {
        let added = file["added_tokens"].as_array_mut().unwrap();
        added.iter_mut().find(|token| token["id"] == id).unwrap()["content"] = text.into();
    }
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();

    let tokenizer = folder.tokenizer();
    let folded = folded_ids(&tokenizer);
    let constants = read_json(&constants);
    assert_eq!(folded.len(), 129_280);
    assert_eq!(folded.iter().max().unwrap() + 1, constants["compressed_vocab_size"]);
    let ids = constants["example"]["token_ids"].as_array().unwrap();
    let example: Vec<u32> = ids.iter().map(|id| folded[id.as_u64().unwrap() as usize]).collect();
    assert_eq!(json!(example), constants["example"]["compressed_ids"]);
}
