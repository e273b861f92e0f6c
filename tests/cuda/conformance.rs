//! Compares logits and greedy tokens with those of an independent implementation, and each kernel with the interpreter.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use dsc::{Chips, Target};
use dsc_abi::executable::Call;
use dsc_abi::{Limits, TokenDim};
use dsc_driver::compile::{CompileOptions, Numerics, compile};
use dsc_ir::Format;
use dsc_passes::Passes;
use dsc_runtime::Segment;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox, data};
use crate::simulator::{equip, isolated_on};
use crate::support::{case_weights, largest_difference, program, session, tiny};

fn read_json(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn tensor(file: &[u8], name: &str) -> Vec<f64> {
    Format::F32.decode(SafeTensors::deserialize(file).unwrap().tensor(name).unwrap().data())
}

/// A chip, the chunks of the prompt, and the most tokens of the reply.
type Run = (&'static str, usize, usize);

/// Runs on two chips. Between them, the chunks and the reply reach each plan on each chip.
const TWO_CHIPS: &[Run] = &[("sm_90", 128, usize::MAX), ("sm_80", 67, 8)];

fn conforms(name: &str, runs: &[Run]) {
    let sandbox = Sandbox::with(&[name]);
    let limits = format!("--max-context 320 --prefill-chunk {} --all-logits --draft lookup", runs[0].1);
    let chips = runs.iter().map(|run| run.0).collect::<Vec<_>>().join(",");
    sandbox.simulate(&format!("compile {name} --exact --target cuda:{chips} {limits}"), &[]).succeeded();

    for &(chip, chunk, tokens) in runs {
        let (run, devices) = (format!("run {name}.dsc --prefill-chunk {chunk}"), format!("1x{chip}"));
        sandbox.assert_conforms(name, tokens, |reply| {
            sandbox.simulate(&format!("{run} {reply}"), &[("DSC_CUDASIM", &devices)])
        });
    }
}

#[test]
fn v2_lite_conforms() {
    conforms("v2-lite", TWO_CHIPS);
}

#[test]
fn v2_conforms() {
    conforms("v2", &TWO_CHIPS[1..]);
}

#[test]
fn granite_conforms() {
    conforms("granite-moe", &TWO_CHIPS[1..]);
}

#[test]
fn llama_conforms() {
    conforms("llama", TWO_CHIPS);
}

/// Two plans compile in half the time of three.
#[test]
fn the_other_generations_conform() {
    ["v32", "v4"].into_iter().for_each(|name| conforms(name, &[("sm_90", 16, 3)]));
}

/// No other test runs code for sm_120, and none of the cases above has biases, norms of heads or FP8 with f32 scales.
#[test]
fn qwen_and_v3_conform_on_the_newest_chip() {
    ["qwen2", "qwen3", "v3-fp8"].into_iter().for_each(|name| conforms(name, &[("sm_120", 16, 3)]));
}

/// This model takes long to compile, so the other chip is left to the next test.
#[test]
fn v41_conforms() {
    conforms("v41-engram", &[("sm_90", 100, 16)]);
}

#[test]
fn v41_conforms_with_packed_caches_after_a_skipped_prefill() {
    isolated_on("1xsm_80", "conformance::v41_conforms_with_packed_caches_after_a_skipped_prefill", || {
        const NAME: &str = "v41-text";
        let limits = Limits { max_context: 256, max_batch: 1, max_rows: 16, max_outputs: 2 };
        let options = CompileOptions { target: Target::Cuda(Chips::new(&[80]).unwrap()), limits, passes: Passes::ALL };
        let executable = compile(&program(&tiny(NAME), Numerics { cache: Format::F16, ..Numerics::EXACT }), options);
        let (executable, case) = (executable.unwrap(), read_json(&data(NAME).join("case.json")));
        let prompt: Vec<u32> = serde_json::from_value(case["prompt_ids"].clone()).unwrap();
        let (earlier, outputs) = prompt.split_at(prompt.len() - 7);
        let skips = |call: &Call| matches!(call.dim, TokenDim::Reach(reach @ 1..) if reach < earlier.len());
        assert!(executable.plans[1].launches.iter().flatten().any(skips));

        let weights = case_weights(NAME, &executable);
        let mut session = session(executable, weights);
        let sequence = session.open().unwrap();
        session.hint_first_output(sequence, earlier.len());
        for tokens in earlier.chunks(limits.max_rows) {
            session.step(&[Segment { sequence, tokens, outputs: 0 }]).unwrap();
        }
        let mut actual = Vec::new();
        for tokens in outputs.chunks(limits.max_outputs) {
            actual.extend(session.step(&[Segment { sequence, tokens, outputs: tokens.len() }]).unwrap());
        }
        let expected = tensor(&fs::read(data(NAME).join("expected.safetensors")).unwrap(), "logits_cache_rounded");
        let error = largest_difference(&actual, expected[expected.len() - actual.len()..].iter().copied());
        assert!(error <= case["tolerance_cache_rounded"].as_f64().unwrap(), "logits are off by {error}");
    });
}

#[test]
fn each_kernel_agrees_with_the_interpreter_in_the_default_numerics() {
    let sandbox = Sandbox::with(&["v2-lite", "llama"]);
    for model in ["v2-lite --max-batch 2", "llama"] {
        let line = format!("check {model} --target cuda --max-context 256 --prefill-chunk 40 --json");
        let report = sandbox.simulate(&line, &[]).json();
        assert!(report["kernels"].as_array().unwrap().len() > 10, "{report}");
        assert!(dsc_driver::is_simulator(report["device"].as_str().unwrap()), "{report}");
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
