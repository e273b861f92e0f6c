//! Tests the counts that decide speed, as the simulator takes them at real widths.

use serde_json::Value;

use crate::sandbox::Sandbox;

fn number(counts: &Value, key: &str) -> f64 {
    counts[key].as_f64().unwrap()
}

#[test]
fn v2_lite_reads_what_it_must_and_multiplies_on_tensor_cores() {
    let sandbox = Sandbox::with(&[]);
    let report = sandbox.simulate("count deepseek-v2-lite --target cuda --json", &[]).json();
    let kernels = |step: &str| report[step]["kernels"].as_array().unwrap().iter();

    assert!(kernels("decode").any(|kernel| number(kernel, "requested_bytes") > 4e6));
    for kernel in kernels("decode").filter(|kernel| number(kernel, "needed_bytes") > 0.0) {
        let [needed, requested, fetched, distinct] =
            ["needed", "requested", "fetched", "distinct"].map(|kind| number(kernel, &format!("{kind}_bytes")));
        assert!((0.99..=1.1).contains(&(distinct / needed)) && requested >= 0.9 * fetched, "{kernel}");
        assert!(requested <= 4e6 || number(kernel, "blocks") >= 128.0, "{kernel}");
        assert!(!kernel["kernel"].as_str().unwrap().contains("attend") || number(kernel, "blocks") >= 32.0, "{kernel}");
    }
    let launches = report["decode"]["layer_launches"].as_array().unwrap();
    assert!(launches.len() == 26 && launches.iter().all(|count| count.as_u64().unwrap() <= 8), "{launches:?}");

    let (mut all, mut on_tensor_cores) = (0.0, 0.0);
    for kernel in kernels("prefill") {
        let [needed, tensor, scalar] =
            ["needed", "tensor", "scalar"].map(|kind| number(kernel, &format!("{kind}_multiply_adds")));
        all += needed * number(kernel, "calls");
        on_tensor_cores += needed * number(kernel, "calls") * tensor / (tensor + scalar).max(1.0);
        assert!(number(kernel, "main_loop_ways") <= 2.0, "{kernel}");
    }
    assert!(on_tensor_cores >= 0.95 * all);
    for depth in [0, 8192] {
        let report =
            sandbox.simulate(&format!("count deepseek-v2-lite --target cuda --depth {depth} --json"), &[]).json();
        let [executed, needed] =
            ["executed", "needed"].map(|it| number(&report["prefill"], &format!("{it}_multiply_adds")));
        assert!(executed <= 1.25 * needed, "{executed} multiply-adds for {needed}, after {depth} tokens");
    }
    sandbox.simulate("count deepseek-v2-lite --target cpu", &[]).failed(&["simulator"]);
}

#[test]
fn needed_and_executed_work_grow_with_the_depth() {
    let sandbox = Sandbox::with(&["llama"]);
    let count = |flags: &str| {
        sandbox.simulate(&format!("count llama --target cuda --max-context 1024 --prefill-chunk 16 {flags}"), &[])
    };
    let [shallow, deep] = [0, 1000].map(|depth| count(&format!("--depth {depth} --all-blocks --json")).json());
    // Three layers have 6 heads of 16 numbers for keys and for values. The last attends only for the step's output.
    for (step, rows) in [("decode", 3.0), ("prefill", 2.0 * 16.0 + 1.0)] {
        let growth = |key| number(&deep[step], key) - number(&shallow[step], key);
        assert_eq!(growth("needed_multiply_adds"), 1000.0 * rows * 6.0 * 32.0, "{step}");
        assert!(growth("executed_multiply_adds") >= 0.9 * growth("needed_multiply_adds"), "{step}");
        assert!(growth("needed_bytes") > 0.0 && growth("requested_bytes") >= 0.9 * growth("needed_bytes"), "{step}");
        for kernel in deep[step]["kernels"].as_array().unwrap() {
            let executed = number(kernel, "tensor_multiply_adds") + number(kernel, "scalar_multiply_adds");
            assert!(executed >= number(kernel, "needed_multiply_adds"), "{kernel}");
        }
    }
    count("--depth 1009").failed(&["a step of 16 after 1009 cached tokens", "context of 1024", "--max-context"]);
}

#[test]
fn a_launch_fills_as_many_multiprocessors_as_it_has_working_blocks() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = "count llama --target cuda:sm_80 --max-context 64 --prefill-chunk 16";
    let report = sandbox.simulate(&format!("{line} --json"), &[("DSC_CUDASIM", "1xsm_80")]).json();
    assert_eq!(report["multiprocessors"], 108);
    for step in [&report["decode"], &report["prefill"]] {
        let blocks = |list: &str| -> f64 {
            step[list].as_array().unwrap().iter().map(|it| number(it, "calls") * number(it, "working_blocks")).sum()
        };
        assert!(blocks("launches") > 0.0 && blocks("launches") == blocks("kernels"), "{step}");
        for launch in step["launches"].as_array().unwrap() {
            let working = number(launch, "working_blocks");
            assert!(working <= number(launch, "blocks"), "{launch}");
            assert!((108.0 * number(launch, "sm_share") - working.min(108.0)).abs() < 1e-9, "{launch}");
        }
    }
}
