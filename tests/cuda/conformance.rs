//! Logits and greedy tokens against those of an independent implementation, and each kernel against the interpreter.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use dsc_ir::Format;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox, data};
use crate::simulator::equip;
use crate::support::largest_difference;

fn read_json(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn logits(file: &[u8]) -> Vec<f64> {
    Format::F32.decode(SafeTensors::deserialize(file).unwrap().tensor("logits").unwrap().data())
}

/// Between them, the chunks and the reply reach each plan on each chip.
fn conforms(name: &str) {
    let (sandbox, case) = (Sandbox::with(&[name]), read_json(&data(name).join("case.json")));
    let expected = logits(&sandbox.read(&format!("{name}/expected.safetensors")));
    let prompt = case["prompt_ids"].to_string().replace(['[', ']'], "");
    let greedy = case["greedy_ids"].as_array().unwrap();
    let limits = "--max-context 256 --prefill-chunk 128 --all-logits";
    sandbox.simulate(&format!("compile {name} --exact --target cuda:sm_80,sm_90 {limits}"), &[]).succeeded();

    for (devices, chunk, tokens) in [("1xsm_90", 128, greedy.len()), ("1xsm_80", 67, 8)] {
        let reply = format!("--temperature 0 --ignore-eos --max-tokens {tokens} --json --logits-out out.safetensors");
        let line = format!("run {name}.dsc --prompt-ids {prompt} --prefill-chunk {chunk} {reply}");
        let reply = sandbox.simulate(&line, &[("DSC_CUDASIM", devices)]).json();
        let actual: Vec<f32> = logits(&sandbox.read("out.safetensors")).into_iter().map(|logit| logit as f32).collect();
        let error = largest_difference(&actual, expected.iter().copied());
        assert!(error <= case["tolerance"].as_f64().unwrap(), "{devices}: logits are off by {error}");
        assert_eq!(reply["token_ids"], json!(greedy[..tokens]), "{devices}");
    }
}

#[test]
fn v2_lite_conforms() {
    conforms("v2-lite");
}

#[test]
fn v2_conforms() {
    conforms("v2");
}

#[test]
fn llama_conforms() {
    conforms("llama");
}

#[test]
fn each_kernel_agrees_with_the_interpreter_in_the_default_numerics() {
    let sandbox = Sandbox::with(&["v2-lite", "llama"]);
    for model in ["v2-lite --max-batch 2", "llama"] {
        let line = format!("check {model} --target cuda --max-context 256 --prefill-chunk 40 --json");
        let report = sandbox.simulate(&line, &[]).json();
        assert!(report["kernels"].as_array().unwrap().len() > 10, "{report}");
        assert!(dsc::is_simulator(report["device"].as_str().unwrap()), "{report}");
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct, 270 MB, unless the hub's cache has it; scripts/test runs it"]
fn real_weights_give_the_first_tokens_of_the_shortest_chat() {
    let (sandbox, chats) = (Sandbox::with(&[]), read_json(&data("smollm2.json")));
    let chat =
        chats.as_array().unwrap().iter().min_by_key(|chat| chat["prompt_ids"].as_array().unwrap().len()).unwrap();
    sandbox.write("messages.json", chat["messages"].to_string());
    let mut command = Command::new(env!("CARGO_BIN_EXE_dsc"));
    command.args("run HuggingFaceTB/SmolLM2-135M-Instruct --target cuda --exact --temperature 0 --json".split(' '));
    command.args("--max-tokens 4 --max-context 64 --prefill-chunk 32 --messages".split(' '));
    command.arg(sandbox.path("messages.json")).env("DSC_CACHE_DIR", sandbox.path("cache"));
    let reply = Done::of(equip(&mut command).stdout(Stdio::piped()).stderr(Stdio::piped())).json();
    assert_eq!(reply["prompt_ids"], chat["prompt_ids"]);
    assert_eq!(reply["token_ids"], json!(chat["greedy_ids"].as_array().unwrap()[..4]));
}
