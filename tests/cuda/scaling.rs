//! Tests several GPUs in one process, and a GPU whose experts are on its host.

use dsc::Options;
use dsc_driver::{Model, load};
use dsc_runtime::Segment;

use crate::cases::assert_close;
use crate::sandbox::{SHORT, Sandbox};
use crate::simulator::isolated_on;

const FOUR: (&str, &str) = ("DSC_CUDASIM", "4xsm_90");

/// These checks share one test, since compiling takes most of its time.
#[test]
fn four_gpus_conform_with_both_groups_busy_and_fail_together() {
    isolated_on(FOUR.1, "scaling::four_gpus_conform_with_both_groups_busy_and_fail_together", || {
        let sandbox = Sandbox::with(&["v2-lite"]);
        let flags = "--exact --max-context 128 --prefill-chunk 16 --all-logits --tp 2 --dp 2 --ep 4";
        sandbox.simulate(&format!("compile v2-lite {flags}"), &[]).succeeded();
        let run =
            |flags: &str, more: (&str, &str)| sandbox.simulate(&format!("run v2-lite.dsc {flags}"), &[FOUR, more]);
        sandbox.assert_conforms("v2-lite", 3, |reply| run(reply, ("DSC_NVRTC", "absent")));

        let case: serde_json::Value = serde_json::from_slice(&sandbox.read("v2-lite/case.json")).unwrap();
        let prompt: Vec<u32> = serde_json::from_value(case["prompt_ids"].clone()).unwrap();
        let model = Model::open(sandbox.path("v2-lite.dsc"), Options { no_prefix_cache: true, ..Options::default() });
        let mut session = load::start(&model.unwrap()).unwrap().session;
        let segments = [(1, 11), (0, 3)].map(|(group, len)| Segment {
            sequence: session.open_in(group).unwrap(),
            tokens: &prompt[..len],
            outputs: len,
        });
        let (expected, vocabulary) = (sandbox.logits("v2-lite/expected.safetensors"), session.executable().vocabulary);
        let actual: Vec<f64> = session.step(&segments).unwrap().iter().copied().map(f64::from).collect();
        assert_close(&actual, &[&expected[..11 * vocabulary], &expected[..3 * vocabulary]].concat(), 1e-3, "both busy");

        run(SHORT, ("DSC_CUDASIM", "2xsm_90")).failed(&[
            "is for 4 GPUs",
            "there are 2",
            "--tp 2 --dp 1, or --tp 1 --dp 2",
        ]);
        let crowded = sandbox.dsc("plan v2-lite.dsc --fit 2x80GB").succeeded().stdout;
        assert!(crowded.contains("it is for 4"), "{crowded}");
        run(SHORT, ("DSC_NCCL", "absent")).failed(&["need NCCL", "DSC_NCCL"]);
        // Rank 0 is then blocked within NCCL.
        run(SHORT, ("DSC_CUDASIM_CUT_OFF", "1")).failed(&["rank 1 failed", "ncclCommInitRank"]);
        run(SHORT, ("DSC_CUDASIM_MEMORY", "500000000")).failed(&["NCCL is left 800"]);
        for execution in ["1", "2", "30", "31", "200"] {
            run(SHORT, ("DSC_CUDASIM_FAIL_AT", execution)).failed(&["error: rank ", " failed: "]);
        }
    });
}

#[test]
fn experts_on_the_host_conform_whether_computed_there_or_streamed() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let flags = "--exact --max-context 128 --prefill-chunk 96 --experts host --expert-cache 0 --no-invariant";
    let plans = sandbox.simulate(&format!("compile v2-lite {flags} --all-logits --emit plan"), &[]).succeeded().stdout;
    let (short, long) = plans.split_once("plan for up to 96").unwrap();
    assert!(
        short.contains("on the host") && !short.contains("stream") && long.contains("stream") && !long.contains("host")
    );
    // The prompt is streamed, and the reply is not.
    sandbox.assert_conforms("v2-lite", 8, |reply| sandbox.simulate(&format!("run v2-lite {flags} {reply}"), &[]));
}

#[test]
fn the_hosts_kernels_are_checked_too() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let report = sandbox.simulate(
        "check v2-lite --weights q4 --experts host --expert-cache 0.5 --max-context 128 --prefill-chunk 1 --json",
        &[],
    );
    let report = report.json();
    for side in ["host", "cached"] {
        assert!(report["kernels"].as_array().unwrap().iter().any(|it| it["kernel"].as_str().unwrap().contains(side)));
    }
}
