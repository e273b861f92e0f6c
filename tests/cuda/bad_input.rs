//! Tests that a missing or broken part of CUDA gives a message with the cause and the remedy, and never a fallback to
//! the CPU.

use std::process::Command;

use crate::commands::{NO_DRIVER, NO_NVRTC, SMALL};
use crate::sandbox::{SHORT, Sandbox};

#[test]
fn a_machine_that_cannot_run_cuda_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("text.so", "not a library");
    let line = format!("run {SMALL} --target cuda {SHORT}");
    sandbox.dsc(&line).failed(&["--target cpu"]);
    for (variable, words) in [
        (NO_DRIVER, ["nowhere.so", "DSC_CUDA_DRIVER"]),
        (("DSC_CUDA_DRIVER", "./text.so"), ["text.so", "DSC_CUDA_DRIVER"]),
        (("DSC_CUDASIM_DRIVER", "11080"), ["CUDA 11.8, and dsc needs 12.0", "525"]),
        (("DSC_CUDASIM", "1xsm_75"), ["sm_75, and dsc needs sm_80", "--target cpu"]),
        (NO_NVRTC, ["nowhere", "pip install"]),
        (("DSC_NVRTC", "llama"), ["llama", "pip install"]),
        (("DSC_NVRTC", "text.so"), ["cannot load", "text.so"]),
        // This comes last because it compiles the model, which would then need no NVRTC.
        (("DSC_CUDASIM_DRIVER", "12040"), ["CUDA 12.4, and code from NVRTC 13.0 needs 13.0", "nvrtc-cu12"]),
    ] {
        sandbox.simulate(&line, &[variable]).failed(&words);
    }
    sandbox.simulate("compile llama --target cuda:sm_95", &[]).failed(&["sm_95", "sm_90"]);
}

#[test]
fn an_old_or_partial_nvrtc_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    for (major, cause) in [(11, "is NVRTC 11.2, and dsc needs 12.1"), (13, "nvrtcCreateProgram")] {
        sandbox.write("old.c", format!("int nvrtcVersion(int *a, int *b) {{ *a = {major}; *b = 2; return 0; }}"));
        let arguments = ["-shared", "-fPIC", "old.c", "-o", "libnvrtc.so"];
        assert!(Command::new("cc").args(arguments).current_dir(sandbox.path("")).status().unwrap().success());
        sandbox.simulate("compile llama --target cuda", &[("DSC_NVRTC", ".")]).failed(&[cause, "pip install"]);
    }
}

#[test]
fn an_artifact_is_refused_where_it_cannot_run() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.simulate(&format!("compile {SMALL} --target cuda:sm_90"), &[]).succeeded();
    let run = |flags: &str, variables: &[_]| sandbox.simulate(&format!("run llama.dsc {SHORT} {flags}"), variables);
    run("--target cuda", &[]).succeeded();
    run("", &[("DSC_CUDASIM", "1xsm_80")]).failed(&["sm_90", "sm_80", "compile"]);
    run("", &[("DSC_CUDASIM_DRIVER", "12080")]).failed(&["CUDA 12.8", "NVRTC 13.0", "580"]);
    run("", &[NO_DRIVER]).failed(&["nowhere.so"]);
    run("--target cpu", &[]).failed(&["conflicts", "cuda:sm_90"]);
    run("--target cuda:sm_80", &[]).failed(&["conflicts", "cuda:sm_90"]);
    run("", &[("DSC_CUDASIM_FAIL_AT", "100")]).failed(&["CUDA"]);

    sandbox.dsc(&format!("compile {SMALL} --target cpu")).succeeded();
    run("--target cuda", &[]).failed(&["conflicts", "--target cpu"]);
}

#[test]
fn too_little_device_memory_is_told_with_a_context_that_fits() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.simulate("compile llama --target cuda --max-context 131072 --prefill-chunk 1", &[]).succeeded();
    let run = |flags: &str| {
        sandbox.simulate(&format!("run llama.dsc {SHORT} {flags}"), &[("DSC_CUDASIM_MEMORY", "20000000")])
    };
    let refusal = run("");
    let advice = refusal.stderr.split_once("help: ").and_then(|(_, help)| help.split_once(" would fit")).unwrap().0;
    run(advice).succeeded();
    refusal.failed(&["weights", "caches", "arena", "20.0 MB", "MB too large"]);
}

/// Making up 31 GB of weights, or fetching them, would fail with another message.
#[test]
fn too_little_device_memory_is_told_before_there_are_any_weights() {
    let line =
        format!("run deepseek-v2-lite --target cuda --random-weights --experts device --prefill-chunk 1 {SHORT}");
    let small = ("DSC_CUDASIM_MEMORY", "24000000000");
    let words = ["31.4", "24.0", "GB too large", "weights", "caches", "arena"];
    Sandbox::with(&[]).simulate(&line, &[small]).failed(&words);
}

#[test]
fn a_batch_that_loses_its_gpu_leaves_the_rest_for_another_run() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("in.jsonl", "{\"prompt\": [1], \"max_tokens\": 2, \"ignore_eos\": true}\n".repeat(6));
    let line = format!("batch {SMALL} --target cuda --max-batch 1 --input in.jsonl --output out.jsonl");
    sandbox.simulate(&line, &[("DSC_CUDASIM_FAIL_AT", "70")]).failed(&["CUDA"]);
    sandbox.simulate(&line, &[]).succeeded();
    let results = String::from_utf8(sandbox.read("out.jsonl")).unwrap();
    assert_eq!(results.matches("\"status_code\":200").count(), 6, "{results}");
}
