//! `scripts/gpu-check`, with the simulator in place of a GPU.

use std::process::{Command, Stdio};

use crate::sandbox::{Done, Sandbox};
use crate::simulator::{driver, equip};

#[test]
fn the_pack_runs_with_only_a_driver_and_notices_a_wrong_result() {
    let sandbox = Sandbox::with(&[]);
    let command = |program: &str, line: &str| {
        let mut command = Command::new(program);
        command.args(line.split(' ')).current_dir(sandbox.path("")).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/gpu-check");
    let mut pack = command(script, "pack --small --target cuda:sm_90 pack.tar.gz");
    Done::of(equip(&mut pack).env("DSC", env!("CARGO_BIN_EXE_dsc"))).succeeded();
    Done::of(&mut command("tar", "xf pack.tar.gz")).succeeded();

    let run = |devices: &str| {
        let mut run = command("bash", "gpu-check/gpu-check run report.txt");
        run.env_clear().env("PATH", "/usr/bin:/bin").env("DSC_CUDASIM", devices);
        let done = Done::of(run.env("DSC_CUDA_DRIVER", driver()).env("DSC_NCCL", driver()));
        (done.status, String::from_utf8(sandbox.read("report.txt")).unwrap())
    };
    let (status, report) = run("2xsm_90");
    assert_eq!(status, Some(0), "{report}");
    for step in ["logits llama,", "greedy llama\n", "logits llama.tp,", "greedy llama.tp\n", "check llama"] {
        assert!(report.contains(&format!("ok       {step}")), "{step:?} did not pass in:\n{report}");
    }
    assert!(report.contains("no speed is given"), "{report}");

    let file = "gpu-check/cases/llama/expected.f32";
    sandbox.write(file, [&99f32.to_le_bytes(), &sandbox.read(file)[4..]].concat());
    let (status, report) = run("1xsm_90");
    assert!(status == Some(1) && report.contains("FAILED   logits llama"), "{report}");
    assert!(report.contains("skipped  two GPUs: there is no second one"), "{report}");
}
