//! Tests `scripts/gpu-check`, with the simulator in place of a GPU, and shell scripts in place of NVIDIA's tools.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::sandbox::{Done, Sandbox};
use crate::simulator::{driver, equip, nvrtc};

/// A script that runs the program which it is to watch, as the real tools do.
const WATCH: &str = r#"while [ "${1##*/}" != dsc ]; do shift; done; "$@""#;

/// A report in the form of `ncu --csv --page raw`: names, units, and a row for each launch.
const NCU_TABLE: &str = r#"echo '"ID","Kernel Name","gpu__time_duration.sum"
"","","ns"
"0","k0_embed","2,048"'"#;

/// A script that stands in for `dsc bench` on hardware. With its switches off, it decodes at four fifths of the speed.
const TIMED_DSC: &str = r#"[ "$1" = bench ] || exec "$0.real" "$@"
[ "$DSC_CUDA_WITHOUT" ] && decode=400 || decode=500
case $2 in *exact*) decode=250 ;; esac
launch='[{"kernel": "gate + up", "calls": 4, "seconds": 8e-5, "bytes": 2e8, "operations": 4e8}]'
echo '{"prefill_tokens_per_s": 9000, "decode_tokens_per_s": '$decode', "note": null, "experts": {"cached": null},
       "profile": {"prefill": [], "decode": '"$launch"'}}'"#;

/// A small pack, unpacked in a sandbox.
struct Pack(Sandbox);

/// The results of one run of the script.
struct Results {
    status: Option<i32>,
    text: String,
    records: Vec<Value>,
}

impl Pack {
    fn new() -> Self {
        let pack = Self(Sandbox::with(&[]));
        let mut command = pack.0.program(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/gpu-check"));
        command.args("pack --small --target cuda:sm_90 pack.tar".split(' ')).env("DSC", env!("CARGO_BIN_EXE_dsc"));
        Done::of(equip(&mut command).env("PATH", env!("PATH"))).succeeded();
        Done::of(pack.0.program("tar").args(["xf", "pack.tar"])).succeeded();
        pack
    }

    fn script(&self, name: &str, text: &str) {
        self.0.write(name, format!("#!/bin/sh\n{text}\n"));
        fs::set_permissions(self.0.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Runs the packed script on a machine that has only a driver, unless `variables` give it more.
    fn command(&self, line: &str, variables: &[(&str, &str)]) -> Done {
        let mut command = self.0.program("bash");
        command.arg("gpu-check/gpu-check").args(line.split_whitespace()).env("PATH", env!("PATH"));
        command.env_remove("CUDA_VISIBLE_DEVICES").env("DSC_CUDA_DRIVER", driver()).env("DSC_NCCL", driver());
        Done::of(command.env("DSC_NVRTC", "nowhere").envs(variables.iter().copied()))
    }

    fn run(&self, run: &str, flags: &str, variables: &[(&str, &str)]) -> Results {
        let Done { status, stderr, .. } = self.command(&format!("{run} results/new {flags}"), variables);
        assert_eq!(stderr, "");
        let read = |kind: &str| String::from_utf8(self.0.read(&format!("results/new/{run}.{kind}"))).unwrap();
        let records = read("jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Results { status, text: read("txt"), records }
    }
}

impl Results {
    /// Asserts the exit status, and that the report has each of `phrases`, whatever the spaces between their words.
    #[track_caller]
    fn show(&self, status: i32, phrases: &[&str]) -> &Self {
        let words = self.text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(self.status, Some(status), "{}", self.text);
        phrases.iter().for_each(|phrase| assert!(words.contains(phrase), "{phrase:?} is not in:\n{}", self.text));
        self
    }
}

/// The parts share one pack, which takes the longest to make. The later ones damage it.
#[test]
fn a_small_pack_does_all_three_runs() {
    let pack = Pack::new();
    each_run_passes(&pack);
    what_cannot_run_is_said(&pack);
    bad_input_is_refused(&pack);
    wrong_results_fail(&pack);
    speeds_are_compared(&pack);
}

fn each_run_passes(pack: &Pack) {
    pack.script("sanitizer", WATCH);
    let two_gpus = [("DSC_CUDASIM", "2xsm_90"), ("COMPUTE_SANITIZER", "./sanitizer")];
    let correctness = pack.run("correctness", "", &two_gpus);
    correctness
        .show(0, &["a simulator, not hardware", "ok logits llama tp,", "ok repeat", "ok invariance", "ok racecheck"]);
    let steps = pack.command("correctness results --list", &[]).succeeded().stdout;
    let has_passed = |step| correctness.records.iter().any(|it| it["step"] == step && it["verdict"] == "ok");
    assert!(steps.lines().count() > 8 && steps.lines().all(has_passed), "{}", correctness.text);

    pack.script("ncu", &format!("{WATCH} && {NCU_TABLE}"));
    let nvrtc = nvrtc();
    let tools = [("NCU", "./ncu"), ("DSC_NVRTC", nvrtc.to_str().unwrap())];
    let passed = ["ok bench miniature, depth 3, batch 2: no speed", "ok serve", "ok ncu", "ok peer 1"];
    let profile = pack.run("profile", "--peer uname", &tools);
    profile.show(0, &passed).show(0, &["ceiling launch of decode", "k0_embed - 2,048", "Linux", "key,candidate"]);
    assert!(!profile.text.contains("tokens/s for"), "{}", profile.text);

    let ab = pack.run("ab", "", &[]);
    ab.show(0, &["ok ab miniature, default again, round 1", "ok ab miniature, exact, round 2", "without any, round 2"]);
    assert!(!ab.text.contains("over default"), "{}", ab.text);

    pack.command("run report.txt --only repeat|serve", &[]).succeeded();
    let report = String::from_utf8(pack.0.read("report.txt")).unwrap();
    assert!(report.contains("\n3 ok\n"), "{report}");
}

fn what_cannot_run_is_said(pack: &Pack) {
    let skipped = ["skipped greedy llama tp: there is no second GPU", "skipped memcheck miniature: the device is a"];
    assert_eq!(pack.run("correctness", "--only greedy.*tp|memcheck", &[]).show(0, &skipped).records.len(), 3);
    let small_gpu = [("DSC_CUDASIM_MEMORY", "500000000")];
    pack.run("ab", "", &small_gpu).show(0, &["round 1: it needs 0.8 GB, and the GPU has 0.5 free"]);
    pack.run("profile", "--only tune", &[]).show(0, &["skipped tune miniature: there is no usable NVRTC"]);
    pack.script("ncu", "echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1");
    pack.run("profile", "--only ncu", &[("NCU", "./ncu")]).show(0, &["skipped ncu miniature: the tool does not work"]);

    pack.script("slow", "sleep 600");
    let late = pack.run("profile", "--only peer.1|serve --peer ./slow --seconds 2", &[]);
    late.show(3, &["unfinished peer 1: the run's time is up", "unfinished serve"]);
}

fn bad_input_is_refused(pack: &Pack) {
    pack.run("ab", "", &[("DSC_CUDA_DRIVER", "./nowhere.so")]).show(1, &["FAILED machine", "nowhere.so"]);
    for (line, cause) in [
        ("ab results --only nothing", "no step has `nothing` in its name"),
        ("ab results --only (", "not a regular expression"),
        ("ab pack.tar/results", "pack.tar/results"),
        ("pack", "only in a checkout"),
    ] {
        let Done { status, stderr, .. } = pack.command(line, &[]);
        assert!(status != Some(0) && stderr.contains(cause) && !stderr.contains("Traceback"), "{line}: {stderr}");
    }
}

fn wrong_results_fail(pack: &Pack) {
    pack.0.edit_tensor("gpu-check/cases/llama/expected.safetensors", "logits", |mut tensor| {
        tensor.data[..4].copy_from_slice(&99f32.to_le_bytes());
        Some(tensor)
    });
    pack.0.edit_json("gpu-check/cases/llama/case.json", |case| case["greedy_ids"] = serde_json::json!([0]));
    pack.script("sanitizer", "echo '========= Invalid __global__ read'; exit 1");
    let failed = ["FAILED logits llama,", "FAILED greedy llama:", "FAILED memcheck", "Invalid __global__ read"];
    pack.run("correctness", "--only llama|memcheck", &[("COMPUTE_SANITIZER", "./sanitizer")]).show(1, &failed);
    let faulty_gpu = [("DSC_CUDASIM_FAIL_AT", "5")];
    pack.run("correctness", "--only repeat", &faulty_gpu).show(1, &["FAILED repeat miniature: status 1, error:"]);
}

fn speeds_are_compared(pack: &Pack) {
    fs::rename(pack.0.path("gpu-check/dsc"), pack.0.path("gpu-check/dsc.real")).unwrap();
    pack.script("gpu-check/dsc", TIMED_DSC);
    let row = "exact 2 9000.0 1.000 (1.000 to 1.000) 250.0 0.500 (0.500 to 0.500)";
    pack.run("ab", "--only exact", &[]).show(0, &[row, "4 20.0 100.0 2500 5.0 - gate + up"]);

    let edit = |edit: fn(&mut Value)| pack.0.edit_json("gpu-check/pack.json", |manifest| edit(&mut manifest["builds"]));
    edit(|builds| builds["miniature without any"]["digest"] = "other".into());
    pack.run("ab", "--only without", &[]).show(0, &["400.0 0.800 (0.800 to 0.800)"]);
    edit(|builds| builds["miniature without any"]["digest"] = builds["miniature"]["digest"].clone());
    pack.run("ab", "--only without", &[]).show(0, &["without any, round 1: its code is the default's"]);
}
