//! Quantised weights, tuning and invariant steps on the simulator.

use dsc_driver::compile::Numerics;
use dsc_ir::Encoding;

use crate::commands::NO_DRIVER;
use crate::ragged::seeds;
use crate::sandbox::Sandbox;
use crate::simulator::{isolated, sm_90};
use crate::support::{FAST, program, tiny};
use crate::variations::{assert_invariant, assert_tuned_kernels_agree};

#[test]
fn what_the_tuner_can_choose_agrees_with_the_interpreter() {
    isolated("tuned::what_the_tuner_can_choose_agrees_with_the_interpreter", || {
        let (q4, q8) = (Some(Encoding::Q4), Some(Encoding::Q8));
        let cases =
            [("v2-lite", q4), ("llama", None), ("v41-text", None), ("v3-fp8", None), ("llama", q8), ("v2", None)];
        for (seed, (case, weights)) in seeds(2).zip(cases.into_iter().cycle()) {
            let (program, max_rows) = (program(&tiny(case), Numerics { weights, ..FAST }), [15, 67][seed as usize % 2]);
            assert_tuned_kernels_agree(&program, sm_90(), max_rows, seed);
        }
    });
}

#[test]
fn invariant_logits_depend_on_neither_chunks_nor_company() {
    isolated("tuned::invariant_logits_depend_on_neither_chunks_nor_company", || {
        for case in ["v2-lite", "llama", "v41-text"].into_iter().take(seeds(1).count()) {
            assert_invariant(&program(&tiny(case), FAST), sm_90(), 71, &[[71, 0, 1], [10, 0, 1], [33, 5, 1]]);
        }
    });
}

/// A model with one plan and little but a head, and the name of that.
fn small(sandbox: &Sandbox) -> String {
    let sizes =
        "vocab_size = 64\nhidden_size = 32\nintermediate_size = 32\nnum_hidden_layers = 1\nnum_attention_heads = 1";
    sandbox.write("model.toml", format!("[architecture]\nmodel_type = 'llama'\n{sizes}"));
    let model = "--random-weights --target cuda:sm_90 --max-context 64 --prefill-chunk 1";
    let plan = sandbox.simulate(&format!("plan {model}"), &[]).succeeded().stdout;
    format!("{model} --kernel {}", plan.split_whitespace().find(|word| word.starts_with("head_")).unwrap())
}

#[test]
fn with_no_gpu_a_sweep_is_compiled_and_ranked_and_nothing_is_stored() {
    let sandbox = Sandbox::with(&[]);
    let line = format!("tune {} --sweep-out sweep.csv --json", small(&sandbox));
    let report = sandbox.simulate(&line, &[NO_DRIVER]).said(&["nothing will be timed"]).json();
    assert_eq!(report["timed"], false);
    let ratios: Vec<_> =
        report["ranking"].as_array().unwrap().iter().map(|it| it["predicted_ratio"].as_f64()).collect();
    assert!(ratios.is_sorted() && ratios.first() < ratios.last(), "{report}");
    assert_eq!(String::from_utf8(sandbox.read("sweep.csv")).unwrap().matches(",not timed\n").count(), ratios.len());
    assert!(!sandbox.path("cache/tuning.json").exists());
}

#[test]
fn a_sweep_reads_the_devices_events_and_keeps_simulated_times_apart() {
    let sandbox = Sandbox::with(&[]);
    let line = format!("tune {} --depth 0 --budget 1000 --sweep-out sweep.csv --json", small(&sandbox));
    let report = sandbox.simulate(&line, &[]).json();
    assert!(report["phases"].is_null() && report["note"].is_string(), "{report}");
    let csv = String::from_utf8(sandbox.read("sweep.csv")).unwrap();
    let times: Vec<f64> = csv.lines().skip(1).map(|line| line.split(',').nth(4).unwrap().parse().unwrap()).collect();
    assert!(times.len() > 2 && times.iter().all(|&seconds| seconds > 0.0), "{csv}");
    sandbox.edit_json("cache/tuning.json", |store| {
        assert_eq!(store["devices"].as_object().unwrap().keys().collect::<Vec<_>>(), ["cuda:sm_90, simulated"]);
    });
}
