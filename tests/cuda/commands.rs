//! Tests the commands with `--target cuda`, and the choice of a target.

use std::process::{Command, Stdio};

use dsc_driver::is_simulator;
use serde_json::Value;

use crate::sandbox::{Done, SHORT, Sandbox};
use crate::simulator::equip;

/// A model with one plan, which is quick to compile.
pub(crate) const SMALL: &str = "llama --exact --max-context 64 --prefill-chunk 1";

pub(crate) const NO_NVRTC: (&str, &str) = ("DSC_NVRTC", "nowhere");
pub(crate) const NO_DRIVER: (&str, &str) = ("DSC_CUDA_DRIVER", "./nowhere.so");

#[test]
fn one_core_compiles_the_same_bytes_as_all() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = format!("compile {SMALL} --target cuda:sm_80,sm_120 -o");
    sandbox.simulate(&format!("{line} all.dsc"), &[]).succeeded();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let mut pinned = Command::new("taskset");
    pinned.args(["-c", cores.trim().split(['-', ',']).next().unwrap(), env!("CARGO_BIN_EXE_dsc")]);
    pinned.args(line.split(' ')).arg("one.dsc").current_dir(sandbox.path("")).env("DSC_CACHE_DIR", "other");
    Done::of(equip(&mut pinned).stdout(Stdio::piped()).stderr(Stdio::piped())).succeeded();
    assert!(sandbox.read("all.dsc") == sandbox.read("one.dsc"));
}

#[test]
fn a_usable_gpu_is_the_default_and_its_artifact_needs_only_the_driver() {
    let sandbox = Sandbox::with(&["llama"]);
    assert_eq!(sandbox.simulate(&format!("compile {SMALL} --json"), &[]).json()["target"], "cuda:sm_90");
    let done = sandbox.simulate(&format!("run llama.dsc {SHORT}"), &[NO_NVRTC]);
    assert!(!done.stderr.contains("/s"), "a simulated time was given as a speed: {}", done.stderr);
    let reply = done.json();
    assert!(is_simulator(reply["device"].as_str().unwrap()), "{reply}");
    assert_eq!(reply["token_ids"], sandbox.tokens(&format!("{SMALL} --target cpu")));
    assert_eq!(sandbox.list("cache/artifacts").len(), 2);

    let sample = |flags: &str| {
        let line =
            format!("run llama.dsc --prompt-ids 5,100 --max-tokens 6 --ignore-eos --temperature 2 --json {flags}");
        sandbox.simulate(&line, &[]).json()["token_ids"].take()
    };
    let first = sample("--seed 1");
    assert_eq!(first, sample("--seed 1 --logits-out logits.safetensors"));
    assert_ne!(first, sample("--seed 2"));
}

#[test]
fn the_default_says_why_it_passes_over_a_gpu() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = format!("plan {SMALL} --json");
    for (variable, cause) in [
        (NO_NVRTC, "NVRTC"),
        (("DSC_CUDASIM_DRIVER", "12040"), "CUDA 12.4 cannot load"),
        (("DSC_CUDASIM", "1xsm_75"), "sm_75"),
    ] {
        assert_eq!(sandbox.simulate(&line, &[variable]).said(&["using the CPU", cause]).json()["target"], "cpu");
    }
    assert_eq!(sandbox.dsc(&line).succeeded().stderr, "");
}

#[test]
fn planning_and_printing_cuda_need_neither_nvrtc_nor_a_driver() {
    let sandbox = Sandbox::with(&["llama"]);
    let bare = |line: &str| sandbox.simulate(line, &[NO_NVRTC, NO_DRIVER]);
    let plan = bare("plan deepseek-v2-lite --target cuda --json").json();
    assert_eq!(plan["weight_bytes"], sandbox.dsc("plan deepseek-v2-lite --json").json()["weight_bytes"]);
    assert!(bare("plan llama --target cuda:sm_80").succeeded().stdout.contains("cuda:sm_80"));
    assert!(bare("compile llama --target cuda --emit cuda").succeeded().stdout.contains("__global__"));

    let ptx = sandbox.simulate(&format!("compile {SMALL} --target cuda:sm_86 --emit ptx"), &[]).succeeded().stdout;
    assert!(ptx.contains(".target sm_86") && ptx.contains(".entry k0_"));
    // Many releases of ptxas make an illegal instruction of an asynchronous copy with a cache hint.
    assert!(ptx.contains("cp.async.cg") && !ptx.contains("cache_hint"));
    bare("compile llama --target cpu --emit ptx").failed(&["--target cuda"]);
    bare("compile llama --target cuda --emit clif").failed(&["--target cpu"]);
}

#[test]
fn bench_gives_no_speed_on_a_simulator() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = format!("bench {SMALL} --target cuda --random-weights --prompt-tokens 2 --gen-tokens 2");
    let report = sandbox.simulate(&format!("{line} --json"), &[]).json();
    assert_eq!(report.get("prefill_tokens_per_s"), Some(&Value::Null));
    assert_eq!(report.get("decode_tokens_per_s"), Some(&Value::Null));
    assert!(report.as_object().unwrap().values().all(|value| !value.is_f64()), "{report}");
    let Done { stdout, stderr, .. } = sandbox.simulate(&line, &[]).succeeded();
    assert!(stdout.contains("no speed is given") && !(stdout + &stderr).contains("/s"));
}

/// The kernels of a launch run at once, so a time for one of them alone would be made up.
#[test]
fn a_profile_has_each_launch_once_with_all_its_kernels() {
    let sandbox = Sandbox::with(&["llama"]);
    let json = |line: &str| sandbox.simulate(&format!("{line} {SMALL} --json"), &[]).json();
    let (plan, report) = (json("plan"), json("bench --prompt-tokens 0 --gen-tokens 1 --profile"));
    let launches = report["profile"]["decode"].as_array().unwrap();
    let total = |weight: fn(&Value) -> usize| {
        launches.iter().map(|launch| launch["calls"].as_u64().unwrap() * weight(launch) as u64).sum::<u64>()
    };
    assert_ne!(plan["decode_launches"], plan["decode_kernel_calls"]);
    assert_eq!(plan["decode_launches"], total(|_| 1));
    assert_eq!(plan["decode_kernel_calls"], total(|launch| launch["kernels"].as_array().unwrap().len()));
    assert!(launches.iter().all(|launch| launch["seconds"].is_null()), "{report}");
}

#[test]
fn the_doctor_lists_what_there_is_and_how_to_get_the_rest() {
    let sandbox = Sandbox::with(&[]);
    let report = sandbox.simulate("doctor --json", &[("DSC_CUDASIM", "2xsm_80")]).json();
    assert_eq!(report["driver"]["devices"][1]["sm"], 80);
    assert_eq!((&report["nvrtc"]["version"], &report["default_target"]), (&"13.0".into(), &"cuda:sm_80".into()));
    assert_eq!(report["nccl"]["version"], "2.28.3");
    assert_eq!(report["mpi"]["built_in"], cfg!(feature = "mpi"));

    let text = sandbox.simulate("doctor", &[NO_NVRTC, NO_DRIVER, ("DSC_NCCL", "absent.so")]).succeeded().stdout;
    let advice = ["pip install nvidia-cuda-nvrtc", "pip install nvidia-nccl"];
    for words in ["features", "memory", "nowhere.so", "absent.so", "default target  cpu"].into_iter().chain(advice) {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn nvrtc_is_found_in_a_virtual_environment() {
    let sandbox = Sandbox::with(&[]);
    let path = sandbox.simulate("doctor --json", &[]).json()["nvrtc"]["path"].take();
    let package = sandbox.path("venv/lib/python3.12/site-packages/nvidia/cu13");
    std::fs::create_dir_all(&package).unwrap();
    std::os::unix::fs::symlink(std::path::Path::new(path.as_str().unwrap()).parent().unwrap(), package.join("lib"))
        .unwrap();
    let report = Done::of(sandbox.command("doctor --json").env("VIRTUAL_ENV", sandbox.path("venv"))).json();
    assert!(report["nvrtc"]["path"].as_str().is_some_and(|path| path.contains("venv/lib")), "{report}");
}
