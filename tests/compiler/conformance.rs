//! Compares logits and greedy tokens with those of an independent implementation.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use dsc::Target;
use dsc_abi::Limits;
use dsc_checkpoint::Checkpoint;
use dsc_driver::compile::{CompileOptions, Numerics, compile};
use dsc_ir::Format;
use dsc_ir::interp::{self, Step};
use dsc_kernels::Isa;
use dsc_models::families::deepseek_v41::FOLDED_IDS;
use dsc_passes::Passes;
use dsc_runtime::{Segment, Session, SessionOptions, Weights};
use serde_json::Value;

use crate::ragged::interpreter;
use crate::support::{case_program, case_weights, data, folded_ids, largest_difference, session};

const CASES: [&str; 11] =
    ["v2-lite", "v2", "v3-fp8", "v32", "v4", "llama", "qwen2", "qwen3", "v41-text", "v41-engram", "granite-moe"];

#[derive(serde::Deserialize)]
pub(crate) struct Case {
    pub(crate) prompt_ids: Vec<u32>,
    greedy_ids: Vec<u32>,
    tolerance: f64,
    #[serde(skip)]
    logits: Vec<f64>,
}

impl Case {
    fn load(name: &str) -> Self {
        Self::with_logits(name, "logits")
    }

    pub(crate) fn with_logits(name: &str, kind: &str) -> Self {
        let case: Self = serde_json::from_slice(&fs::read(data(name).join("case.json")).unwrap()).unwrap();
        let bytes = fs::read(data(name).join("expected.safetensors")).unwrap();
        let expected = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        Self { logits: Format::F32.decode(expected.tensor(kind).unwrap().data()), ..case }
    }

    /// Extends the case to `len` tokens, with the interpreter's logits for those beyond the prompt.
    pub(crate) fn lengthen(&mut self, name: &str, len: usize) {
        self.prompt_ids = self.prompt_ids.iter().copied().cycle().take(len).collect();
        let logits = interpreted(name, &self.prompt_ids);
        self.logits.extend(&logits[self.logits.len()..]);
    }

    /// Compares whole rows of logits, from that of position `first` on.
    #[track_caller]
    pub(crate) fn assert_rows(&self, first: usize, logits: &[f32], context: &str) {
        let expected = &self.logits[first * self.logits.len() / self.prompt_ids.len()..][..logits.len()];
        let error = largest_difference(logits, expected.iter().copied());
        assert!(!logits.is_empty() && error <= self.tolerance, "{context}: logits from {first} on are off by {error}");
    }

    #[track_caller]
    fn assert_logits(&self, logits: &[f32], context: &str) {
        assert_eq!(logits.len(), self.logits.len());
        self.assert_rows(0, logits, context);
    }
}

fn options(max_rows: usize, max_outputs: usize, fuse: bool) -> CompileOptions<'static> {
    CompileOptions {
        target: Target::Cpu,
        limits: Limits { max_context: 1024, max_batch: 1, max_rows, max_outputs },
        passes: Passes::fusing(fuse),
    }
}

fn interpreted(name: &str, tokens: &[u32]) -> Vec<f64> {
    let (program, checkpoint) = (case_program(name, Numerics::EXACT), Checkpoint::open(&data(name)).unwrap());
    let folded = folded_ids(name);
    let table = dsc_codegen::weight_table(&program);
    let weights = Weights::from_checkpoint(&table, checkpoint, vec![(FOLDED_IDS.to_owned(), folded)]).unwrap();
    let mut interpreter = interpreter(&program, &table, &weights);
    let step = |(chunk, tokens): (usize, &[u32])| {
        let segment =
            interp::Segment { sequence: 0, start: 50 * chunk, tokens: tokens.to_vec(), outputs: tokens.len() };
        interpreter.step(&Step { segments: vec![segment] })
    };
    tokens.chunks(50).enumerate().flat_map(step).collect()
}

#[test]
fn the_interpreter_gives_the_expected_logits() {
    for name in CASES {
        let case = Case::load(name);
        let logits: Vec<f32> = interpreted(name, &case.prompt_ids).into_iter().map(|logit| logit as f32).collect();
        case.assert_logits(&logits, name);
    }
}

#[test]
fn every_plan_and_instruction_set_gives_the_expected_logits() {
    for (name, fuse) in CASES.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let case = Case::load(name);
        let executable = Arc::new(compile(&case_program(name, Numerics::EXACT), options(128, 128, fuse)).unwrap());
        let weights = case_weights(name, &executable);
        for isa in Isa::supported() {
            let options = SessionOptions { isa, threads: 2, ..SessionOptions::new(&executable) };
            let mut session = Session::new(executable.clone(), weights.clone(), options).unwrap();
            for chunk in [128, 31, 7, 1] {
                let (sequence, mut logits) = (session.open().unwrap(), Vec::new());
                for tokens in case.prompt_ids.chunks(chunk) {
                    logits.extend(session.step(&[Segment { sequence, tokens, outputs: tokens.len() }]).unwrap());
                }
                session.close(sequence);
                case.assert_logits(&logits, &format!("{name}, fuse {fuse}, {isa}, chunks of {chunk}"));
            }
        }
    }
}

/// Only the last row is an output here, so the prefill runs without its dead rows.
#[test]
fn greedy_decoding_gives_the_expected_tokens() {
    for (name, fuse) in CASES.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let case = Case::load(name);
        let executable = compile(&case_program(name, Numerics::EXACT), options(512, 1, fuse)).unwrap();
        let weights = case_weights(name, &executable);
        let mut session = session(executable, weights);
        let sequence = session.open().unwrap();

        let (first, rest) = case.prompt_ids.split_at(20);
        assert!(session.step(&[Segment { sequence, tokens: first, outputs: 0 }]).unwrap().is_empty());
        let mut logits = session.step(&[Segment { sequence, tokens: rest, outputs: 1 }]).unwrap().to_vec();
        let last_row = case.logits[case.logits.len() - logits.len()..].iter().copied();
        assert!(largest_difference(&logits, last_row) <= case.tolerance, "{name}, fuse {fuse}");

        let mut tokens = Vec::new();
        while tokens.len() < case.greedy_ids.len() {
            let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
            tokens.push(best);
            logits = session.step(&[Segment { sequence, tokens: &[best], outputs: 1 }]).unwrap().to_vec();
        }
        assert_eq!(tokens, case.greedy_ids, "{name}, fuse {fuse}");
    }
}

#[test]
fn the_vision_tower_gives_the_expected_embeddings() {
    for fuse in [true, false] {
        crate::tower::assert_tower_conforms(Target::Cpu, fuse);
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct, 270 MB, unless the hub's cache has it; scripts/test runs it"]
fn real_weights_give_the_expected_replies() {
    assert_replies("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2.json", &[&[], &["--no-fuse"]]);
}

#[test]
#[ignore = "downloads Granite-3.1-1B-A400M-Instruct, 2.7 GB, unless the hub's cache has it; scripts/test runs it"]
fn trained_experts_give_the_expected_replies() {
    assert_replies("granite-3.1-1b-a400m", "granite-moe.json", &[&[]]);
}

/// Runs each chat in `file` once with each list of flags.
fn assert_replies(model: &str, file: &str, flags: &[&[&str]]) {
    let chats: Vec<Value> = serde_json::from_slice(&fs::read(data(file)).unwrap()).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let messages = scratch.path().join("messages.json");
    for (chat, flags) in chats.iter().flat_map(|chat| flags.iter().map(move |&flags| (chat, flags))) {
        fs::write(&messages, chat["messages"].to_string()).unwrap();
        let output = Command::new(env!("CARGO_BIN_EXE_dsc"))
            .args(["run", model, "--exact", "--temperature", "0", "--json"])
            .args(["--max-tokens", &chat["greedy_ids"].as_array().unwrap().len().to_string()])
            .arg("--messages")
            .arg(&messages)
            .args(["--target", "cpu"])
            .args(flags)
            .env("DSC_CACHE_DIR", scratch.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let reply: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(reply["prompt_ids"], chat["prompt_ids"]);
        assert_eq!(reply["token_ids"], chat["greedy_ids"]);
        assert_eq!(reply["text"], chat["text"]);
    }
}
