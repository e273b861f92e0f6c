//! Tests models whose experts are read from disk as they are chosen.

use dsc::settings::Device;
use dsc::{Options, Settings};
use dsc_driver::{Model, load};
use dsc_runtime::Segment;

use crate::sandbox::{SHORT, Sandbox};

#[test]
fn no_bit_depends_on_which_experts_are_resident() {
    let sandbox = Sandbox::with(&["v2-lite", "granite-moe", "v41-text", "gguf"]);
    sandbox.dsc("compile v2-lite --weights q4 --all-logits --bundle -o whole.dsc").succeeded();
    for model in ["whole.dsc", "granite-moe", "v41-text --prefill-chunk 2", "gguf/v2.gguf"] {
        let run = |flags: &str| sandbox.dsc(&format!("run {model} {SHORT} --logits-out out.safetensors {flags}"));
        let outcome = |flags: &str, said: &[&str]| {
            (run(flags).said(said).json()["token_ids"].take(), sandbox.read("out.safetensors"))
        };
        let refusal = run("--resident-experts 1kB");
        let least =
            refusal.stderr.split_once("help: ").and_then(|(_, help)| help.split_once(" is the least")).unwrap().0;
        assert!(outcome(least, &["the others are read from disk"]) == outcome("", &[]), "{model}");
    }
    sandbox
        .dsc(&format!("run v2-lite --random-weights {SHORT} --resident-experts 1"))
        .failed(&["cannot be left on disk"]);
}

#[test]
fn a_chunk_reads_each_expert_at_most_once() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let settings = Settings { device: Some(Device::Cpu), resident_experts: "0.5".parse().ok(), ..Settings::default() };
    let model = Model::open(sandbox.path("v2-lite"), Options { settings, ..Options::default() }).unwrap();
    let mut session = load::start(&model).unwrap().session;
    let (sequence, tokens) = (session.open().unwrap(), &Vec::from_iter(20..220));
    session.step(&[Segment { sequence, tokens, outputs: 1 }]).unwrap();
    let pool = session.expert_statistics().resident.unwrap();
    assert!((pool.bytes + 1..=pool.all_bytes).contains(&pool.moved_bytes), "{pool:?}");
}
