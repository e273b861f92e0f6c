//! Tests that each bad input ends with status 1, and with a message that names the file or value and says what to do.

use serde_json::json;

use crate::sandbox::{LLAMA_ARCHITECTURE, SHORT, Sandbox, Tensor};

const SHARD: &str = "v2-lite/model-00002-of-000002.safetensors";
const WEIGHTS: &str = "llama/model.safetensors";

#[test]
fn a_shard_that_is_not_whole() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let run = || sandbox.dsc(&format!("run v2-lite {SHORT}"));
    sandbox.write(SHARD, &sandbox.read(SHARD)[..100_000]);
    run().failed(&[SHARD, "shorter"]);
    sandbox.write(SHARD, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 518312\n");
    run().failed(&[SHARD, "git lfs pull"]);
    sandbox.remove(SHARD);
    run().failed(&[SHARD, "missing"]);
}

#[test]
fn a_misshapen_or_missing_tensor() {
    let sandbox = Sandbox::with(&["llama"]);
    let name = "model.layers.2.mlp.up_proj.weight";
    sandbox.edit_tensor(WEIGHTS, name, |tensor| Some(Tensor { shape: vec![96, 208], ..tensor }));
    sandbox.dsc(&format!("run llama {SHORT}")).failed(&[WEIGHTS, name, "[96, 208]", "[208, 96]"]);
    sandbox.edit_tensor(WEIGHTS, name, |_| None);
    sandbox.dsc(&format!("run llama {SHORT}")).failed(&[WEIGHTS, name]);
}

#[test]
fn a_configuration_that_is_not_understood() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_json("llama/config.json", |config| config["rope_scaling"] = json!({"type": "spiral", "factor": 2}));
    sandbox.dsc("plan llama").failed(&["llama/config.json", "spiral"]);
    sandbox.edit_json("llama/config.json", |config| config["model_type"] = "mamba".into());
    sandbox.dsc("plan llama").failed(&["llama/config.json", "mamba", "deepseek_v2"]);
    sandbox.remove("llama/config.json");
    sandbox.dsc("plan llama").failed(&["llama/config.json"]);
}

#[test]
fn a_misspelt_key() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n\n[limits]\nmax_contxt = 64\n");
    sandbox.dsc("compile model.toml").failed(&["model.toml:5", "max_contxt", "max_context"]);
}

#[test]
fn an_empty_prompt() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("empty.txt", "\r\n");
    sandbox.write("empty.json", r#"[{"role": "user", "content": ""}]"#);
    for flags in [
        "--prompt=",
        "--prompt= --raw",
        "--prompt -",
        "--prompt-ids=",
        "--prompt-file empty.txt",
        "--messages empty.json",
    ] {
        sandbox.dsc(&format!("run llama {flags}")).failed(&["the prompt is empty"]);
    }
    sandbox.dsc("run llama --prompt-file absent.txt").failed(&["absent.txt"]);
}

#[test]
fn a_token_id_outside_the_vocabulary() {
    let sandbox = Sandbox::with(&["llama"]);
    for id in ["384", "-1", "4294967297"] {
        sandbox.dsc(&format!("run llama --prompt-ids 5,{id}")).failed(&[&format!("token id {id}"), "0 to 383"]);
    }
}

#[test]
fn a_prompt_longer_than_the_context() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = "run llama --max-context 4 --prompt-ids 1,2,3,4,5 --logits-out logits";
    sandbox.dsc(run).failed(&["5 tokens", "holds 4", "--max-context"]);
    assert_eq!(sandbox.list(""), ["cache", "llama"]);
}

#[test]
fn a_sampling_setting_out_of_range() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("run llama --prompt Hi --temperature -1").failed(&["temperature is -1"]);
    sandbox.dsc("run llama --prompt Hi --top-p 1.5").failed(&["top_p is 1.5"]);
    sandbox.dsc("run llama --prompt Hi --stop=").failed(&["stop string is empty"]);
}

#[test]
fn a_model_that_cannot_fit() {
    let sandbox = Sandbox::with(&[]);
    // 64 layers of 64 key-value heads take 2 MiB for each position, so a hundred million take 200 TB.
    let wide = LLAMA_ARCHITECTURE.replace("layers = 3", "layers = 64").replace("heads = 6", "heads = 64");
    sandbox.write("model.toml", wide.replace("heads = 2", "heads = 64\nhead_dim = 128"));
    let huge = "model.toml --max-context 100000000";
    let plan = sandbox.dsc(&format!("plan {huge}")).succeeded().said(&["warning: ", "trained for 131072"]).stdout;
    assert!(plan.contains("It cannot run"), "{plan}");
    sandbox.dsc(&format!("run {huge} --random-weights {SHORT}")).failed(&["TB of memory", "--max-context"]);
    sandbox.dsc(&format!("plan {huge} --max-batch 100000000")).failed(&["positions", "--max-batch"]);
}

#[test]
fn logits_that_are_not_finite() {
    let sandbox = Sandbox::with(&["llama"]);
    let not_a_number = [0xC0, 0x7F];
    sandbox
        .edit_tensor(WEIGHTS, "model.norm.weight", |tensor| Some(Tensor { data: not_a_number.repeat(96), ..tensor }));
    sandbox.dsc(&format!("run llama {SHORT}")).failed(&["NaN"]);
    sandbox.dsc(&format!("run llama {SHORT} --logits-out logits")).failed(&["NaN"]);
    assert_eq!(sandbox.list(""), ["cache", "llama"]);
}

#[test]
fn logits_that_cannot_be_written() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc(&format!("run llama {SHORT} --logits-out nowhere/logits")).failed(&["nowhere/logits"]);
    sandbox.dsc(&format!("run llama {SHORT} --logits-out llama")).failed(&["not a regular file"]);
}

#[test]
fn an_output_that_would_destroy_another_kind_of_file() {
    let sandbox = Sandbox::with(&["llama"]);
    let before = sandbox.read(WEIGHTS);
    sandbox.dsc(&format!("compile llama -o {WEIGHTS}")).failed(&[WEIGHTS, "not an artifact"]);
    sandbox.dsc(&format!("run llama {SHORT} --logits-out {WEIGHTS}")).failed(&[WEIGHTS, "not a file of logits"]);
    assert_eq!(sandbox.read(WEIGHTS), before);
    for _ in 0..2 {
        sandbox.dsc("compile llama -o model.bin").succeeded();
        sandbox.dsc(&format!("run llama {SHORT} --logits-out logits.safetensors")).succeeded();
    }
}

#[test]
fn experts_that_are_not_stored_alike() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let name = "model.layers.2.mlp.experts.5.up_proj.weight";
    sandbox.edit_tensor(SHARD, name, Tensor::widened);
    sandbox.dsc(&format!("run v2-lite {SHORT}")).failed(&[SHARD, name, "F32", "experts.0.up_proj.weight` is BF16"]);
}

#[test]
fn a_configuration_with_too_few_layers_is_warned_of() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_json("llama/config.json", |config| config["num_hidden_layers"] = 2.into());
    sandbox.dsc(&format!("run llama {SHORT}")).succeeded().said(&["no use for 9 of", "model.layers.2."]);
}

#[test]
fn a_draft_layer_is_not_warned_of() {
    let sandbox = Sandbox::with(&["v3-fp8", "v32", "v4"]);
    for case in ["v3-fp8", "v32", "v4"] {
        assert_eq!(sandbox.dsc(&format!("compile {case} --emit ir")).succeeded().stderr, "", "{case}");
    }
    sandbox.edit_json("v32/config.json", |config| config["num_hidden_layers"] = 2.into());
    sandbox.dsc("compile v32 --emit ir").succeeded().said(&["no use for", "model.layers.2."]);
}
