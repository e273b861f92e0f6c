//! Tests quantised weights, tuning and invariant steps on the simulator.

use dsc_abi::Limits;
use dsc_abi::executable::Code;
use dsc_driver::compile::{CompileOptions, Numerics, close_forms, outline, plan};
use dsc_ir::{Encoding, Format, Products, ProgramBuilder, TokenDim};
use dsc_passes::{Kernel, Passes, Planned, Switch, Switches, Tuning};

use crate::commands::NO_DRIVER;
use crate::ragged::{LIMITS, seeds};
use crate::sandbox::Sandbox;
use crate::simulator::{isolated, sm_90};
use crate::support::{FAST, program, tiny};
use crate::variations::{assert_invariant, assert_tuned_kernels_agree};

/// The default numerics of a GPU.
const USUAL: Numerics = Numerics { attention: Products::F16, ..FAST };

#[test]
fn what_the_tuner_can_choose_agrees_with_the_interpreter() {
    isolated("tuned::what_the_tuner_can_choose_agrees_with_the_interpreter", || {
        let (q4, q8) = (Some(Encoding::Q4), Some(Encoding::Q8));
        let cases =
            [("v2-lite", q4), ("llama", None), ("v41-text", None), ("v3-fp8", None), ("llama", q8), ("v2", None)];
        for (seed, (case, weights)) in seeds(2).zip(cases.into_iter().cycle()) {
            let (program, max_rows) =
                (program(&tiny(case), Numerics { weights, ..USUAL }), [15, 67][seed as usize % 2]);
            assert_tuned_kernels_agree(&program, sm_90(), max_rows, seed);
        }
    });
}

#[test]
fn invariant_logits_depend_on_neither_chunks_nor_company() {
    isolated("tuned::invariant_logits_depend_on_neither_chunks_nor_company", || {
        for case in ["v2-lite", "llama", "v41-text"].into_iter().take(seeds(1).count()) {
            assert_invariant(&program(&tiny(case), USUAL), sm_90(), 71, &[[71, 0, 1], [10, 0, 1], [33, 5, 1]]);
        }
    });
}

#[test]
fn a_tuning_reaches_the_switches_of_blocks_and_of_steps() {
    let mut builder = ProgramBuilder::default();
    let [x] =
        builder.call("embed", |block| [block.weight("embedding", Format::F32, &[8, 8192]).gather(block.tokens())]);
    let [logits] = builder.call("narrow", |block| {
        [block.import(x).restrict(TokenDim::Outputs).matmul(block.weight("deep", Format::F32, &[8, 8192]))]
    });
    let (program, limits) = (builder.finish(logits), Limits { max_rows: 4, ..LIMITS });
    let usual = CompileOptions { target: sm_90(), limits, passes: Passes { invariant: true, ..Passes::ALL } };
    let [split_depth, dependent] = [Switch::SplitDepth, Switch::DependentLaunch].map(|it| Switches::NONE.flipped(it));
    let decode_kernels = |options| {
        let Planned { plans, kernels, .. } = plan(&program, options).unwrap();
        // The names of parameters depend on the other plans too.
        let unnamed = |kernel: &Kernel| Kernel { params: Vec::new(), ..kernel.clone() };
        plans[0].launches.iter().flatten().map(|call| unnamed(&kernels[call.kernel.0])).collect::<Vec<_>>()
    };

    let mut tuning = Tuning::default();
    for (key, forms) in close_forms(&program, usual, 1).unwrap() {
        tuning
            .forms
            .extend(forms.into_iter().filter(|form| form.without == split_depth).map(|it| (key.to_string(), it)));
    }
    // A store may say anything, and a step has no say in forms.
    tuning.steps.insert(plan(&program, usual).unwrap().plans[0].key().to_string(), dependent.union(split_depth));
    let (tuned, off) = (usual.tuned(&tuning), Passes { without: split_depth, ..usual.passes });
    assert!(decode_kernels(tuned) != decode_kernels(usual));
    assert!(decode_kernels(tuned) == decode_kernels(CompileOptions { passes: off, ..usual }));

    let planned = plan(&program, tuned).unwrap();
    assert_eq!(planned.plans.iter().map(|plan| plan.without).collect::<Vec<_>>(), [dependent, Switches::NONE]);
    let Code::Cuda(code) = outline(&program, &planned, tuned).unwrap().code else { unreachable!() };
    for (launches, is_dependent) in code.launches.iter().zip([false, true]) {
        assert!(launches.iter().all(|launch| code.functions[launch.function].is_dependent == is_dependent));
    }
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
    assert_eq!(String::from_utf8(sandbox.read("sweep.csv")).unwrap().matches(",not timed,").count(), ratios.len());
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
    assert!(csv.contains("decode,step/1/") && csv.contains(",step without dependent-launch,"), "{csv}");
    sandbox.edit_json("cache/tuning.json", |store| {
        assert_eq!(store["devices"].as_object().unwrap().keys().collect::<Vec<_>>(), ["cuda:sm_90, simulated"]);
    });
}
