//! Tests the ways to name a model on the command line, and where its files are then looked for.

use serde_json::Value;

use crate::sandbox::{Done, LLAMA_ARCHITECTURE, SHORT, Sandbox};

#[test]
fn every_local_form_names_the_same_model() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.write("project/model.toml", "[model]\nsource = '../v2-lite'\n");
    sandbox.write("home.toml", "[model]\nsource = '~/v2-lite'\n");
    sandbox.copy("v2-lite", "owner/name");
    let expected = sandbox.tokens("v2-lite");
    for model in [
        "./v2-lite/",
        "~/v2-lite",
        "v2-lite/config.json",
        "v2-lite/model.safetensors.index.json",
        "v2-lite/model-00002-of-000002.safetensors",
        "project/model.toml",
        "project",
        "home.toml",
        "owner/name",
    ] {
        assert_eq!(sandbox.tokens(model), expected, "{model}");
    }
    sandbox.copy("v2-lite", "my modèles 模型");
    let done = Done::of(sandbox.command(&format!("run {SHORT}")).arg("my modèles 模型"));
    assert_eq!(done.json()["token_ids"], expected);
}

#[test]
fn the_default_model_is_announced() {
    let sandbox = Sandbox::with(&["llama"]);
    let small = sandbox.dsc("plan --json").said(&["note: ", "smollm2-135m"]).json();
    assert_eq!(small["weight_bytes"], 269_030_016);
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n");
    assert_eq!(
        sandbox.dsc("plan --json").said(&["note: ", "model.toml"]).json(),
        sandbox.dsc("plan llama --json").json()
    );
}

#[test]
fn a_mistyped_name_gets_a_suggestion() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("out/model.dsc", "");
    sandbox.dsc("plan deepseek-v2-light").failed(&["`deepseek-v2-light`", "did you mean `deepseek-v2-lite`?"]);
    sandbox.dsc("plan deepseek-v4.1").failed(&["did you mean `deepseek-v4.1-flash`?"]);
    sandbox.dsc("plan deepseek-v4").failed(&["did you mean `deepseek-v4-flash`?"]);
    sandbox.dsc("plan lamma").failed(&["did you mean `llama`?"]);
    sandbox.dsc("plan out/modle.dsc").failed(&["did you mean `out/model.dsc`?"]);
    sandbox.dsc("plan xyz").failed(&["`xyz`", "dsc models"]);
}

#[test]
fn other_formats_are_refused_by_name() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("pytorch_model.bin", "PK");
    sandbox.dsc("plan pytorch_model.bin").failed(&["pickle"]);
}

#[test]
fn a_complete_architecture_needs_no_checkpoint() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("model.toml", LLAMA_ARCHITECTURE);
    assert_eq!(sandbox.dsc("plan model.toml").succeeded().stderr, "");
    sandbox.dsc(&format!("run {SHORT}")).failed(&["model.toml", "--checkpoint", "--random-weights"]);
    assert_eq!(sandbox.tokens("--checkpoint llama"), sandbox.tokens("llama"));

    let ids: Vec<String> =
        sandbox.tokens("--random-weights").as_array().unwrap().iter().map(Value::to_string).collect();
    let streamed = sandbox.dsc(&format!("run --random-weights {}", SHORT.replace("--json", ""))).succeeded().stdout;
    assert_eq!(streamed, ids.join(",") + "\n");
    sandbox.dsc("run --random-weights --prompt Hi").failed(&["tokenizer", "--prompt-ids"]);
    sandbox.dsc(&format!("run --random-weights {SHORT} --stop a")).failed(&["tokenizer"]);
}

#[test]
fn an_incomplete_architecture_is_reported() {
    let sandbox = Sandbox::with(&[]);
    let lacking = |key: &str| LLAMA_ARCHITECTURE.replace(&format!("\n{key}"), "\n#");
    sandbox.write("model.toml", lacking("rms_norm_eps"));
    sandbox.dsc("plan").succeeded().said(&["warning: ", "rms_norm_eps = 1e-6"]);
    sandbox.write("model.toml", lacking("hidden_size"));
    sandbox.dsc("plan").failed(&["model.toml", "hidden_size"]);
    // The hub knows better than a default does.
    sandbox.write("model.toml", lacking("rms_norm_eps") + "[model]\nsource = 'owner/name'\n");
    sandbox.dsc("plan").failed(&["config.json", "owner/name", "HF_HUB_OFFLINE"]);
}

#[test]
fn checkpoint_stands_in_for_a_source() {
    let sandbox = Sandbox::with(&["llama"]);
    let expected = sandbox.tokens("llama");
    assert_eq!(sandbox.tokens("owner/name --checkpoint llama"), expected);
    sandbox.write("bare/config.json", sandbox.read("llama/config.json"));
    assert_eq!(sandbox.tokens("bare --checkpoint llama"), expected);
    sandbox.edit_json("bare/config.json", |config| config["rope_theta"] = 7.into());
    sandbox.dsc(&format!("run bare --checkpoint llama {SHORT}")).failed(&["rope_theta", "llama/config.json"]);
    sandbox.dsc("plan llama --checkpoint nowhere").failed(&["nowhere"]);
}

#[test]
fn token_ids_need_no_tokenizer() {
    let sandbox = Sandbox::with(&["llama"]);
    let expected = sandbox.tokens("llama");
    sandbox.remove("llama/tokenizer.json");
    assert_eq!(sandbox.tokens("llama"), expected);
    sandbox.dsc("run llama --prompt Hi").failed(&["llama", "tokenizer.json", "--prompt-ids"]);
}

#[test]
fn machine_code_runs_only_from_a_file_that_is_named_as_one() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama --max-context 16 --prefill-chunk 1").succeeded();
    for name in ["smollm2-135m", "smollm2", "owner/name", "a/b/c"] {
        sandbox.write(name, sandbox.read("llama.dsc"));
    }
    for model in ["", "smollm2-135m"] {
        let plan = sandbox.dsc(&format!("plan {model} --json")).said(&["warning: ", "./smollm2-135m"]).json();
        assert_eq!(plan["weight_bytes"], 269_030_016);
    }
    sandbox.dsc("plan owner/name").failed(&["./owner/name", "machine code"]);
    sandbox.dsc("plan smollm2").failed(&["machine code", "./smollm2"]);
    for model in ["./smollm2-135m", "~/smollm2", "./owner/name", "a/b/c"] {
        assert_eq!(sandbox.dsc(&format!("plan {model} --json")).json()["max_context"], 16, "{model}");
    }
}
