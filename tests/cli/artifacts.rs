//! Tests `.dsc` files: how they are made, how they find their weights, and what they refuse.

use std::fs;

use crate::sandbox::{Done, LLAMA_ARCHITECTURE, SHORT, Sandbox, Tensor};

#[test]
fn compiling_twice_gives_the_same_bytes() {
    let [first, second] = [(); 2].map(|()| {
        let sandbox = Sandbox::with(&[]);
        let said = sandbox.dsc("compile deepseek-v2-lite").succeeded().stdout;
        assert!(said.contains("deepseek-v2-lite.dsc") && said.contains("cpu"), "{said}");
        sandbox.dsc("compile deepseek-v2-lite -o cached.dsc").succeeded();
        assert!(sandbox.read("cached.dsc") == sandbox.read("deepseek-v2-lite.dsc"));
        sandbox.read("cached.dsc")
    });
    assert!(first == second);
}

#[test]
fn the_default_name_follows_the_model() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.copy("llama", "llama-3.2");
    sandbox.write("mine.toml", "[model]\nsource = 'llama'\n");
    for (model, name) in
        [("llama-3.2/", "llama-3.2.dsc"), ("llama/config.json", "llama.dsc"), ("mine.toml", "mine.dsc")]
    {
        assert_eq!(sandbox.dsc(&format!("compile {model} --json")).json()["artifact"], name);
        assert!(sandbox.path(name).is_file());
    }
    sandbox.dsc("compile llama -o nowhere/a.dsc").failed(&["nowhere/a.dsc"]);
    sandbox.dsc("compile llama -o llama").failed(&["llama", "not a regular file"]);
}

#[test]
fn an_artifact_finds_its_checkpoint_from_anywhere() {
    let (sandbox, elsewhere) = (Sandbox::with(&["v2-lite"]), Sandbox::with(&[]));
    sandbox.write("model.toml", "[model]\nsource = 'v2-lite'\n[architecture]\nnum_hidden_layers = 2\n");
    sandbox.dsc("compile").succeeded();
    let expected = sandbox.tokens("model.toml");
    assert_ne!(sandbox.tokens("v2-lite"), expected);
    elsewhere.write("copy.dsc", sandbox.read("model.dsc"));
    assert_eq!(elsewhere.tokens("copy.dsc"), expected);
    assert_eq!(elsewhere.list(""), ["copy.dsc"], "nothing is compiled");

    fs::rename(sandbox.path("v2-lite"), elsewhere.path("moved")).unwrap();
    elsewhere.dsc(&format!("run copy.dsc {SHORT}")).failed(&["v2-lite", "--checkpoint"]);
    assert_eq!(elsewhere.tokens("copy.dsc --checkpoint moved"), expected);
}

#[test]
fn an_artifact_made_without_weights_runs_with_a_checkpoint() {
    let (builder, user) = (Sandbox::with(&[]), Sandbox::with(&["llama"]));
    builder.write("model.toml", LLAMA_ARCHITECTURE);
    builder.write("bare/config.json", user.read("llama/config.json"));
    for model in ["model.toml", "bare"] {
        Done::of(builder.command(&format!("compile {model} -o")).arg(user.path("made.dsc"))).succeeded();
        assert_eq!(user.tokens("made.dsc --checkpoint llama"), user.tokens("llama"), "{model}");
    }
}

#[test]
fn every_command_takes_an_artifact() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_tensor("llama/model.safetensors", "model.norm.weight", Tensor::widened);
    sandbox.dsc("compile llama --max-context 256").succeeded();
    for command in ["plan --json", "compile --emit ir"] {
        let output = |model| sandbox.dsc(&format!("{command} {model}")).succeeded().stdout;
        assert_eq!(output("llama.dsc"), output("llama --max-context 256"));
    }
    sandbox.dsc("check llama.dsc").succeeded();
    sandbox.dsc("bench llama.dsc --prompt-tokens 8 --gen-tokens 2 --repeat 1").succeeded();
    sandbox.dsc("bench llama.dsc").failed(&["--max-context 512", "limit is 256"]);
    Done::of(sandbox.command("compile llama.dsc -o again.dsc").env("DSC_CACHE_DIR", "empty")).succeeded();
    assert!(sandbox.read("again.dsc") == sandbox.read("llama.dsc"));
}

#[test]
fn limits_may_be_lowered_and_nothing_else_changed() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama --exact --max-context 256 --max-batch 2 --prefill-chunk 32").succeeded();
    let lowered = "llama.dsc --exact --max-context 64 --max-batch 1 --prefill-chunk 2";
    assert_eq!(sandbox.tokens(lowered), sandbox.tokens("llama.dsc"));
    let cache_bytes = |model| sandbox.dsc(&format!("plan {model} --json")).json()["cache_bytes"].as_u64().unwrap();
    assert_eq!(8 * cache_bytes(lowered), cache_bytes("llama.dsc"));
    for flag in ["--max-context 257", "--max-batch 3", "--prefill-chunk 33", "--cache auto", "--no-fuse"] {
        sandbox.dsc(&format!("run llama.dsc {SHORT} {flag}")).failed(&[flag, "llama.dsc"]);
    }
}

#[test]
fn a_changed_checkpoint_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama").succeeded();
    let run = || sandbox.dsc(&format!("run llama.dsc {SHORT}"));
    sandbox.edit_json("llama/config.json", |config| config["transformers_version"] = "5".into());
    run().succeeded();
    sandbox.edit_tensor("llama/model.safetensors", "lm_head.weight", Tensor::widened);
    run().failed(&["lm_head.weight", "F32"]);
    sandbox.edit_json("llama/config.json", |config| config["rope_theta"] = 10000.into());
    run().failed(&["config.json", "`rope_theta` is 10000", "500000"]);
}

#[test]
fn a_damaged_artifact_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama").succeeded();
    let whole = sandbox.read("llama.dsc");
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&flipped[..], &whole[..whole.len() - 1], &whole[..10], b"", b"not an artifact at all"] {
        sandbox.write("llama.dsc", damaged);
        sandbox.dsc(&format!("run llama.dsc {SHORT}")).failed(&["llama.dsc", "compile"]);
    }
}
