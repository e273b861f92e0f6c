//! Tests that what `dsc export` writes compiles and runs without dsc, and that a user's indices stay within their
//! buffers.

use crate::sandbox::{Done, Sandbox};
use crate::simulator::equip;

fn run_script(sandbox: &Sandbox, folder: &str) -> Done {
    Done::of(equip(&mut sandbox.program("python3")).args([&format!("{folder}/run.py"), "--no-torch"]))
}

#[test]
fn exported_blocks_reproduce_their_stored_results() {
    let sandbox = Sandbox::with(&[]);
    for block in ["hc_norm", "attention", "moe"] {
        // Exporting needs neither NVRTC nor a driver.
        sandbox.dsc(&format!("export deepseek-v4.1-flash --target cuda:sm_90 --block {block} -o {block}")).succeeded();
        let done = run_script(&sandbox, block);
        assert!(done.stdout.contains(": error ") && done.stdout.ends_with("passed\n"), "{block}: {done:?}");
    }
    let launch = String::from_utf8(sandbox.read("hc_norm/launch.json")).unwrap();
    assert!(["\"pre\"", "\"post\"", "\"mix\"", "\"hidden\""].iter().all(|name| launch.contains(name)), "{launch}");
    // The script has to notice a kernel that does nothing.
    sandbox.edit_json("moe/launch.json", |spec| drop(spec["launches"].as_array_mut().unwrap().pop()));
    let done = run_script(&sandbox, "moe");
    assert!(done.status == Some(1) && done.stdout.ends_with("FAILED\n"), "{done:?}");
}

#[test]
fn a_weight_that_is_a_slice_of_a_tensor_is_exported_alone() {
    let sandbox = Sandbox::with(&["v41-vision"]);
    sandbox.dsc("export v41-vision --target cuda:sm_90 --block patch_attention --tokens 36 -o out").succeeded();
    assert!(run_script(&sandbox, "out").succeeded().stdout.ends_with("passed\n"));
}

#[test]
fn indices_that_are_out_of_range_stay_within_their_buffers() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("hostile.ir", include_str!("../data/hostile.ir"));
    let line = "check hostile.ir --target cuda:sm_90 --max-context 320 --prefill-chunk 16 --json";
    assert_eq!(sandbox.simulate(line, &[]).json()["passed"], true);
}
