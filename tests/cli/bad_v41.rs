//! Tests that faults in a DeepSeek-V4.1 checkpoint or its prompt are reported before anything is compiled.

use serde_json::{Value, json};

use crate::sandbox::{SHORT, Sandbox, Tensor};

const CASE: &str = "v41-engram";

/// Asserts that `run` fails with `words`, and has put nothing in the compile cache.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, flags: &str, words: &[&str]) {
    sandbox.dsc(&format!("run {CASE} {flags}")).failed(words);
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn intact_checkpoints_give_no_warning() {
    for case in [CASE, "v41-text"] {
        let done = Sandbox::with(&[case]).dsc(&format!("run {case} --prefill-chunk 1 {SHORT}")).succeeded();
        assert!(done.stderr.lines().all(|line| line.starts_with("prompt: ")), "{}", done.stderr);
    }
}

#[test]
fn an_impossible_schedule() {
    for (key, value, words) in [
        ("kv_source_layer_ids", json!([4]), "layer 2"),
        ("kv_source_layer_ids", json!([2]), "layer 4"),
        ("index_source_layer_ids", json!([4, 5]), "layer 2"),
        ("compress_ratios", json!([0, 0, 2]), "compress_ratios"),
    ] {
        let sandbox = Sandbox::with(&[CASE]);
        sandbox.edit_json("v41-engram/config.json", |config| config["text_config"][key] = value);
        assert_refused(&sandbox, SHORT, &["v41-engram/config.json", key, words]);
    }
}

#[test]
fn scales_of_the_wrong_shape() {
    for (name, found, expected) in [
        ("layers.3.attn.wq_b.scale", [1, 12], "[12, 1]"),
        ("layers.5.ffn.experts.4.w1.scale", [2, 64], "[64, 2]"),
        ("layers.1.engram.embed.scale", [608, 1], "[304, 2]"),
    ] {
        let sandbox = Sandbox::with(&[CASE]);
        let index: Value = serde_json::from_slice(&sandbox.read("v41-engram/model.safetensors.index.json")).unwrap();
        let shard = format!("{CASE}/{}", index["weight_map"][name].as_str().unwrap());
        sandbox.edit_tensor(&shard, name, |tensor| Some(Tensor { shape: found.into(), ..tensor }));
        assert_refused(&sandbox, SHORT, &[&shard, name, &format!("{found:?}"), expected]);
    }
}

#[test]
fn a_tokenizer_that_does_not_suit_engram() {
    let sandbox = Sandbox::with(&[CASE, "v41-text"]);
    sandbox.write("v41-engram/tokenizer.json", sandbox.read("v41-text/tokenizer.json"));
    assert_refused(&sandbox, SHORT, &["tokenizer in v41-engram", "`engram_compressed_vocab_size` is 289"]);
    sandbox.remove("v41-engram/tokenizer.json");
    assert_refused(&sandbox, SHORT, &["no tokenizer.json", "Engram", "even with --prompt-ids"]);
}

#[test]
fn a_conversation_that_cannot_be_written() {
    let sandbox = Sandbox::with(&[CASE, "llama"]);
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}});
    sandbox
        .write("image.json", json!([{"role": "user", "content": [{"type": "text", "text": "Hi"}, image]}]).to_string());
    assert_refused(&sandbox, "--messages image.json", &["messages[0].content[1] is not a PNG"]);

    let tools = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function"}]});
    sandbox.write("tools.json", tools.to_string());
    assert_refused(&sandbox, "--messages tools.json", &["tools[0].function.name"]);

    sandbox.dsc("run llama --prompt Hi --thinking").failed(&["no way to turn thinking on"]);
    assert!(!sandbox.path("cache").exists());
}
