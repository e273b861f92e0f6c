//! What decides speed, as the simulator counts it at real widths.

use serde_json::Value;

use crate::sandbox::Sandbox;

#[test]
fn v2_lite_reads_what_it_must_and_multiplies_on_tensor_cores() {
    let sandbox = Sandbox::with(&[]);
    let report = sandbox.simulate("count deepseek-v2-lite --target cuda --json", &[]).json();
    let kernels = |step: &str| report[step]["kernels"].as_array().unwrap().iter();
    let number = |kernel: &Value, key: &str| kernel[key].as_f64().unwrap();

    assert!(kernels("decode").any(|kernel| number(kernel, "requested_bytes") > 4e6));
    for kernel in kernels("decode").filter(|kernel| number(kernel, "needed_bytes") > 0.0) {
        let [needed, requested, fetched, distinct] =
            ["needed", "requested", "fetched", "distinct"].map(|kind| number(kernel, &format!("{kind}_bytes")));
        assert!((0.99..=1.1).contains(&(distinct / needed)) && requested >= 0.9 * fetched, "{kernel}");
        assert!(requested <= 4e6 || number(kernel, "blocks") >= 128.0, "{kernel}");
    }
    let launches = report["decode"]["layer_launches"].as_array().unwrap();
    assert!(launches.len() == 26 && launches.iter().all(|count| count.as_u64().unwrap() <= 10), "{launches:?}");

    let (mut all, mut on_tensor_cores) = (0.0, 0.0);
    for kernel in kernels("prefill") {
        let [needed, tensor, scalar] =
            ["needed", "tensor", "scalar"].map(|kind| number(kernel, &format!("{kind}_multiply_adds")));
        all += needed * number(kernel, "calls");
        on_tensor_cores += needed * number(kernel, "calls") * tensor / (tensor + scalar).max(1.0);
        assert!(number(kernel, "main_loop_ways") <= 2.0, "{kernel}");
    }
    assert!(on_tensor_cores >= 0.95 * all);
    sandbox.simulate("count deepseek-v2-lite --target cpu", &[]).failed(&["simulator"]);
}
