//! Tests checkpoint folders in the states that downloads, caches and other tools leave them in.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde_json::json;

use crate::sandbox::{SHORT, Sandbox};

#[test]
fn a_folder_in_the_hubs_cache_is_read_through_its_links() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let (root, commit) = ("models--owner--name", "0123456789abcdef0123456789abcdef01234567");
    let snapshot = format!("{root}/snapshots/{commit}");
    sandbox.write(&format!("{root}/refs/main"), commit);
    fs::create_dir_all(sandbox.path(&snapshot)).unwrap();
    for (blob, name) in sandbox.list("v2-lite").iter().enumerate() {
        sandbox.write(&format!("{root}/blobs/{blob}"), sandbox.read(&format!("v2-lite/{name}")));
        symlink(format!("../../blobs/{blob}"), sandbox.path(&snapshot).join(name)).unwrap();
    }
    sandbox.dsc(&format!("compile {root} -o cached.dsc")).succeeded();
    let expected = sandbox.tokens("v2-lite");
    for model in [
        &snapshot,
        &format!("{snapshot}/config.json"),
        &format!("{snapshot}/model-00001-of-000002.safetensors"),
        root,
        &format!("owner/name --checkpoint {root}"),
        "cached.dsc",
    ] {
        assert_eq!(sandbox.tokens(model), expected, "{model}");
    }
}

#[test]
fn a_read_only_folder_is_left_as_it_is() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.copy("llama", "locked");
    let set_mode = |path: &str, mode| fs::set_permissions(sandbox.path(path), Permissions::from_mode(mode)).unwrap();
    let files = sandbox.list("locked");
    for name in &files {
        set_mode(&format!("locked/{name}"), 0o444);
    }
    set_mode("locked", 0o555);
    assert_eq!(sandbox.tokens("locked"), sandbox.tokens("llama"));
    assert_eq!(sandbox.list("locked"), files);
    set_mode("locked", 0o755);
}

#[test]
fn a_stray_file_is_passed_over_and_refused_if_it_is_named() {
    let sandbox = Sandbox::with(&["llama", "v2-lite"]);
    for case in ["llama", "v2-lite"] {
        let expected = sandbox.tokens(case);
        sandbox.write(&format!("{case}/adapter_model.safetensors"), "not even sound");
        sandbox.write(&format!("{case}/tuned.safetensors"), sandbox.read("llama/model.safetensors"));
        assert_eq!(sandbox.tokens(case), expected);
        sandbox.dsc(&format!("run {case}/tuned.safetensors {SHORT}")).failed(&["tuned.safetensors is not part of"]);
    }
}

#[test]
fn awq_and_gptq_are_refused_by_name() {
    let sandbox = Sandbox::with(&["llama"]);
    for case in ["llama", "qwen2", "v3-fp8", "v4", "v41-text"] {
        sandbox.copy(case, "packed");
        for method in ["awq", "gptq"] {
            let packing = json!({"quant_method": method, "bits": 4, "group_size": 128});
            sandbox.edit_json("packed/config.json", |config| config["quantization_config"] = packing);
            sandbox.dsc("plan packed").failed(&["quant_method", method]);
        }
    }
    // Older releases do not say so in config.json.
    let header = r#"{"model.layers.0.mlp.up_proj.qweight":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
    sandbox.write("llama/model.safetensors", &weights);
    sandbox.dsc(&format!("run llama {SHORT}")).failed(&["model.safetensors", "AWQ or GPTQ"]);
    sandbox.remove("llama/model.safetensors");
    sandbox.write("llama/gptq_model-4bit-128g.safetensors", &weights);
    sandbox.write("llama/quantize_config.json", "{}");
    sandbox.dsc(&format!("run llama {SHORT}")).failed(&["quantize_config.json", "AWQ or GPTQ"]);
}

#[test]
fn an_address_names_the_model_on_the_hub() {
    let sandbox = Sandbox::with(&[]);
    let commit = "0123456789abcdef0123456789abcdef01234567";
    sandbox.write("hub/hub/models--owner--name/refs/main", commit);
    sandbox.copy("llama", &format!("hub/hub/models--owner--name/snapshots/{commit}"));
    let expected = sandbox.dsc("plan owner/name --json").json();
    for address in [
        "https://huggingface.co/owner/name",
        "huggingface.co/owner/name/",
        "https://hf.co/owner/name/tree/main",
        "https://huggingface.co/owner/name/blob/main/config.json?download=true",
    ] {
        assert_eq!(sandbox.dsc(&format!("plan {address} --json")).json(), expected, "{address}");
    }
}

#[test]
fn an_index_stays_inside_its_folder() {
    let sandbox = Sandbox::with(&["llama", "v2-lite"]);
    for shard in ["../llama/model.safetensors".into(), sandbox.path("llama/model.safetensors")] {
        sandbox.edit_json("v2-lite/model.safetensors.index.json", |index| {
            index["weight_map"]["model.norm.weight"] = json!(shard);
        });
        sandbox.dsc(&format!("run v2-lite {SHORT}")).failed(&["not a file inside its folder"]);
    }
}

#[test]
fn a_named_pipe_is_not_waited_for() {
    for name in ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"] {
        let sandbox = Sandbox::with(&["llama"]);
        sandbox.remove(&format!("llama/{name}"));
        assert!(Command::new("mkfifo").arg(sandbox.path("llama").join(name)).status().unwrap().success());
        sandbox.dsc(&format!("run llama {SHORT}")).failed(&[name, "not a regular file"]);
    }
}

#[test]
fn a_template_without_end_or_bound_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    for (template, problem) in [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "did not finish"),
        // This asks for its memory all at once, so the limit on time cannot come first on a busy machine.
        ("{{ 'a\nb' | indent(10**12) }}", "of memory"),
    ] {
        sandbox.write("llama/chat_template.jinja", template);
        sandbox.dsc("run llama --prompt Hi").failed(&["chat_template.jinja", problem]);
    }
}

#[test]
fn tokens_past_the_tokenizer_have_no_text() {
    let sandbox = Sandbox::with(&["llama"]);
    let whole = sandbox.dsc(&format!("run llama {SHORT}")).json();
    let vocabulary = json!({"model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}});
    sandbox.write("llama/tokenizer.json", vocabulary.to_string());
    sandbox.remove("llama/tokenizer_config.json");
    let cut = sandbox.dsc(&format!("run llama {SHORT}")).json();
    assert_ne!(whole["text"], "");
    assert_eq!((&cut["token_ids"], &cut["text"]), (&whole["token_ids"], &json!("")));
}
