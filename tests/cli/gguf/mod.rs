//! Tests models in GGUF files.

mod file;
mod hub;
mod refusals;

use dsc::Isa;
use serde_json::json;

use self::file::Gguf;
use crate::cases::assert_close;
use crate::sandbox::{SHORT, Sandbox, data};

/// The miniature Llama, as llama.cpp's converter wrote it.
fn llama() -> Gguf {
    Gguf::read(&data("gguf/llama.gguf"))
}

#[test]
fn what_the_converter_makes_of_each_family_has_the_logits_of_its_case() {
    for case in ["llama", "qwen2", "qwen3", "granite-moe", "v2", "v32", "v4", "v41-engram"] {
        let sandbox = Sandbox::with(&[case, "gguf"]);
        sandbox.assert_conforms(case, 8, |flags| {
            let done = sandbox.dsc(&format!("run gguf/{case}.gguf --exact --max-context 1024 {flags}"));
            assert!(!done.stderr.contains("warning"), "{case}: {}", done.stderr);
            done
        });
    }
}

#[test]
fn gate_and_up_may_share_a_tensor() {
    let (sandbox, mut model) = (Sandbox::with(&["gguf"]), Gguf::read(&data("gguf/granite-moe.gguf")));
    let ups: Vec<_> = model.tensors.extract_if(.., |tensor| tensor.name.contains("ffn_up_exps")).collect();
    for (gate, up) in model.tensors.iter_mut().filter(|tensor| tensor.name.contains("ffn_gate_exps")).zip(ups) {
        let expert = up.data.len() / up.shape[0];
        gate.data =
            gate.data.chunks(expert).zip(up.data.chunks(expert)).flat_map(|(gate, up)| [gate, up].concat()).collect();
        (gate.name, gate.shape[1]) = (gate.name.replace("gate", "gate_up"), 2 * up.shape[1]);
    }
    sandbox.write("fused.gguf", model.bytes());
    assert_eq!(sandbox.tokens("fused.gguf"), sandbox.tokens("gguf/granite-moe.gguf"));
}

#[test]
fn the_tokenizer_and_the_template_come_from_the_file() {
    let sandbox = Sandbox::with(&["llama", "gguf"]);
    let reply = |model: &str| {
        let mut reply =
            sandbox.dsc(&format!("run {model} --exact --prompt é1<b> --max-tokens 9 --temperature 0 --json")).json();
        ["text", "prompt_ids", "token_ids"].map(|key| reply[key].take())
    };
    assert!(!reply("llama").contains(&json!(null)));
    assert_eq!(reply("gguf/llama.gguf"), reply("llama"));
    sandbox.dsc("compile gguf/llama.gguf --exact --bundle -o whole.dsc").succeeded();
    sandbox.remove("gguf/llama.gguf");
    assert_eq!(reply("whole.dsc"), reply("llama"));
}

#[test]
fn a_model_is_found_by_any_part_its_folder_a_manifest_or_an_artifact() {
    let sandbox = Sandbox::with(&["gguf"]);
    llama().split("tiny", 3).iter().for_each(|(name, bytes)| sandbox.write(&format!("parts/{name}"), bytes));
    sandbox.write("parts/mmproj-tiny.gguf", "not a model");
    sandbox.write("blobs/sha256-12ab", llama().bytes());
    sandbox.write("model.toml", "[model]\nsource = \"gguf/llama.gguf\"\n");
    sandbox.dsc("compile parts/tiny-00003-of-00003.gguf -o code.dsc").succeeded();
    let expected = sandbox.tokens("gguf/llama.gguf");
    for name in [
        "parts/tiny-00002-of-00003.gguf",
        "parts",
        "blobs/sha256-12ab",
        "model.toml",
        "code.dsc",
        "code.dsc --checkpoint gguf/llama.gguf",
    ] {
        assert_eq!(sandbox.tokens(name), expected, "{name}");
    }
    sandbox.dsc("plan gguf").failed(&["has the GGUF models granite-moe.gguf, llama.gguf,"]);
    sandbox.copy("llama", "llama");
    sandbox.dsc(&format!("run code.dsc --checkpoint llama {SHORT}")).failed(&["llama"]);
}

#[test]
fn encoded_models_give_what_their_numbers_give_in_f32() {
    let quantized = ["v32", "v4", "v41-engram"].map(|case| Gguf::read(&data(&format!("gguf/{case}.gguf"))).in_q8_0());
    for model in [false, true].map(Gguf::of_every_encoding).into_iter().chain(quantized) {
        let sandbox = Sandbox::with(&[]);
        sandbox.write("encoded.gguf", model.bytes());
        sandbox.write("plain.gguf", model.clone().decoded().bytes());
        let [found, expected] = ["encoded", "plain"].map(|name| {
            let flags = format!("--exact --max-context 64 --prefill-chunk 8 {SHORT} --logits-out {name}.safetensors");
            sandbox.dsc(&format!("run {name}.gguf {flags}")).succeeded();
            sandbox.logits(&format!("{name}.safetensors"))
        });
        assert_close(&found, &expected, 1e-4, &model.metadata["general.architecture"].to_string());
        sandbox.dsc("check encoded.gguf --prefill-chunk 16 --max-context 64").succeeded();
    }
}

#[test]
fn every_encoding_passes_the_check_on_each_instruction_set() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("mixed.gguf", Gguf::of_every_encoding(false).bytes());
    for isa in Isa::supported() {
        sandbox.dsc(&format!("check mixed.gguf --isa {isa} --prefill-chunk 16 --max-context 64")).succeeded();
    }
}

#[test]
fn the_mtp_layer_of_a_file_drafts() {
    let sandbox = Sandbox::with(&["gguf"]);
    let reply = sandbox.dsc(&format!("run gguf/v32.gguf --draft native --draft-tokens 1 {SHORT}")).json();
    assert_eq!(reply["draft"]["proposed"][0], 1);
    assert_eq!(reply["token_ids"], sandbox.tokens("gguf/v32.gguf --draft none"));
}

#[test]
fn v4_has_the_format_of_its_release_whatever_template_the_converter_adds() {
    let sandbox = Sandbox::with(&["v4"]);
    sandbox
        .edit_json("v4/tokenizer_config.json", |config| drop(config.as_object_mut().unwrap().remove("chat_template")));
    let model = Gguf::read(&data("gguf/v4.gguf")).with("tokenizer.chat_template", "{{ messages[0].content }}");
    sandbox.write("v4.gguf", model.bytes());
    let prompt = |name: &str| {
        sandbox.dsc(&format!("run {name} --prompt Hi --max-tokens 1 --max-context 64 --json")).json()["prompt_ids"]
            .take()
    };
    assert_eq!(prompt("v4.gguf"), prompt("v4"));
}

#[test]
fn encoded_weights_are_used_in_place_and_give_the_same_bits_in_any_chunks() {
    let (sandbox, model) = (Sandbox::with(&[]), Gguf::of_every_encoding(true));
    sandbox.write("mixed.gguf", model.bytes());
    let stored: usize = model.tensors.iter().map(|tensor| tensor.data.len()).sum();
    assert_eq!(sandbox.dsc("plan mixed.gguf --json").json()["weight_bytes"], stored);
    let prompt = (1..40).map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    let [first, others @ ..] = [1, 7, 64].map(|chunk| {
        let flags =
            format!("--prefill-chunk {chunk} --prompt-ids {prompt} --max-tokens 1 --logits-out out.safetensors");
        sandbox.dsc(&format!("run mixed.gguf --json {flags}")).succeeded();
        sandbox.logits("out.safetensors")
    });
    assert!(others.iter().all(|logits| *logits == first));
    assert!(!sandbox.list("cache").contains(&"weights".to_owned()));
}

#[test]
fn other_commands_and_options_take_such_a_model() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("mixed.gguf", Gguf::of_every_encoding(true).bytes());
    let bytes =
        |flags: &str| sandbox.dsc(&format!("plan mixed.gguf {flags} --json")).json()["weight_bytes"].as_u64().unwrap();
    assert!(bytes("--weights q4") < bytes("") && bytes("--weights q8") == bytes(""));
    sandbox.dsc("compile mixed.gguf --bundle -o whole.dsc").succeeded();
    assert_eq!(sandbox.tokens("whole.dsc"), sandbox.tokens("mixed.gguf"));
    for line in [
        "check mixed.gguf --weights q4 --max-context 64",
        "check mixed.gguf --random-weights --max-context 64",
        "check mixed.gguf --no-invariant",
        "bench mixed.gguf --prompt-tokens 8 --gen-tokens 2 --repeat 1",
        "tune mixed.gguf --budget 1",
        "explain mixed.gguf -o page.html",
        "compile mixed.gguf --tp 2 --emit ir",
        "pull mixed.gguf",
    ] {
        sandbox.dsc(line).succeeded();
    }
}

#[test]
fn the_warning_of_replicated_weights_names_a_tensor_of_the_file() {
    let done = Sandbox::with(&["gguf"]).dsc("plan gguf/llama.gguf --tp 3").succeeded().said(&["does not divide"]);
    let is_named = llama().tensors.iter().any(|tensor| done.stderr.contains(&format!("such as `{}`", tensor.name)));
    assert!(is_named, "{}", done.stderr);
}
