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

    let run = || {
        let mut run = command("bash", "gpu-check/gpu-check run report.txt");
        let done = Done::of(
            run.env_clear().env("PATH", "/usr/bin:/bin").env("DSC_CUDA_DRIVER", driver()).env("DSC_CUDASIM", "1xsm_90"),
        );
        (done.status, String::from_utf8(sandbox.read("report.txt")).unwrap())
    };
    let (status, report) = run();
    assert_eq!(status, Some(0), "{report}");
    for words in ["ok       logits llama", "ok       greedy llama", "ok       check llama", "no speed is given"] {
        assert!(report.contains(words), "{words:?} is not in:\n{report}");
    }

    let file = "gpu-check/cases/llama/expected.f32";
    sandbox.write(file, [&99f32.to_le_bytes(), &sandbox.read(file)[4..]].concat());
    let (status, report) = run();
    assert!(status == Some(1) && report.contains("FAILED   logits llama"), "{report}");
}
