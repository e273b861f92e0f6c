//! Tests less usual machines: CUDA 12, embedded chips, unified memory, and libraries from pip.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dsc::Options;
use dsc_driver::{Model, load};
use libloading::Library;

use crate::commands::SMALL;
use crate::sandbox::{Done, SHORT, Sandbox, data};
use crate::simulator::{driver, equip, isolated, nvrtc, older_nvrtc};

/// Makes `source` appear at `place` among the packages of a virtual environment in the sandbox.
fn install(sandbox: &Sandbox, source: &Path, place: &str) {
    let link = sandbox.path("venv/lib/python3.12/site-packages/nvidia").join(place);
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    symlink(source, link).unwrap();
}

/// Like [`Sandbox::simulate`], but NVRTC and NCCL have to be found in that virtual environment.
fn in_venv(sandbox: &Sandbox, line: &str, variables: &[(&str, &str)]) -> Done {
    let mut command = sandbox.command(line);
    equip(&mut command).env_remove("DSC_NVRTC").env_remove("DSC_NCCL").env("VIRTUAL_ENV", sandbox.path("venv"));
    Done::of(command.envs(variables.iter().copied()))
}

#[test]
fn the_oldest_driver_and_nvrtc_conform() {
    let (sandbox, older) = (Sandbox::with(&["v2-lite"]), older_nvrtc());
    // Only the tested release is held to making no slow code.
    let old = [("DSC_NVRTC", older.to_str().unwrap()), ("DSC_CUDASIM_DRIVER", "12000"), ("DSC_CUDA_STRICT", "")];
    let line = "compile v2-lite --exact --max-context 320 --prefill-chunk 16 --all-logits --json";
    assert_eq!(sandbox.simulate(line, &old).json()["target"], "cuda:sm_90");
    sandbox.assert_conforms("v2-lite", 3, |reply| sandbox.simulate(&format!("run v2-lite.dsc {reply}"), &old));
}

#[test]
fn an_nvrtc_that_is_older_than_the_chip_is_named_with_the_least_that_works() {
    let (sandbox, older) = (Sandbox::with(&["llama"]), older_nvrtc());
    let old = ("DSC_NVRTC", older.to_str().unwrap());
    let compile = |chip: &str| sandbox.simulate(&format!("compile {SMALL} --target cuda:{chip}"), &[old]);
    compile("sm_120").failed(&["is NVRTC 12.1, and sm_120 needs 12.8 or later", "pip install"]);
    compile("sm_110").failed(&["is NVRTC 12.1, and sm_110 needs 13.0 or later", "pip install"]);
    let on_blackwell = |line: &str| sandbox.simulate(line, &[old, ("DSC_CUDASIM", "1xsm_120")]);
    assert_eq!(on_blackwell("plan llama --json").said(&["using the CPU", "needs 12.8"]).json()["target"], "cpu");
    assert!(on_blackwell("doctor").succeeded().stdout.contains("needs 12.8"));
}

#[test]
fn the_nvrtc_that_suits_the_driver_is_chosen_and_replaces_cached_code_that_does_not() {
    let sandbox = Sandbox::with(&["llama"]);
    let (run, old) = (format!("run {SMALL} --target cuda {SHORT}"), [("DSC_CUDASIM_DRIVER", "12040")]);
    install(&sandbox, &nvrtc(), "cu13/lib");
    in_venv(&sandbox, &run, &old).failed(&["CUDA 12.4", "NVRTC 13.0"]);

    install(&sandbox, &older_nvrtc().join("nvidia/cuda_nvrtc"), "cuda_nvrtc");
    assert_eq!(in_venv(&sandbox, "doctor --json", &[]).json()["nvrtc"]["version"], "13.0");
    assert_eq!(in_venv(&sandbox, "doctor --json", &old).json()["nvrtc"]["version"], "12.1");
    let expected = sandbox.tokens(&format!("{SMALL} --target cpu"));
    assert_eq!(in_venv(&sandbox, &run, &[old[0], ("DSC_CUDA_STRICT", "")]).json()["token_ids"], expected);
}

#[test]
fn nccl_is_found_among_pip_packages() {
    let sandbox = Sandbox::with(&[]);
    install(&sandbox, &driver(), "nccl/lib/libnccl.so.2");
    let report = in_venv(&sandbox, "doctor --json", &[]).json();
    assert!(report["nccl"]["version"].is_string(), "{report}");
}

#[test]
fn embedded_chips_get_code_of_their_own() {
    let sandbox = Sandbox::with(&["llama"]);
    let expected = sandbox.tokens(&format!("{SMALL} --target cpu"));
    for chip in ["sm_87", "sm_110"] {
        let devices = format!("1x{chip}");
        let dsc = |line: &str| sandbox.simulate(line, &[("DSC_CUDASIM", &devices)]).json();
        assert_eq!(dsc(&format!("compile {SMALL} --json"))["target"], format!("cuda:{chip}"));
        assert_eq!(dsc(&format!("run llama.dsc {SHORT}"))["token_ids"], expected);
    }
    sandbox.simulate(&format!("compile {SMALL} --target cuda:sm_86"), &[]).succeeded();
    let on_orin = sandbox.simulate(&format!("run llama.dsc {SHORT}"), &[("DSC_CUDASIM", "1xsm_87")]);
    on_orin.failed(&["compiled for sm_86", "is sm_87"]);
}

/// The simulated driver says that a petabyte is free, so the host's figure cannot be mistaken for its own.
#[test]
fn a_gpu_with_unified_memory_has_what_its_host_has_available() {
    const PETABYTE: u64 = 1_000_000_000_000_000;
    let (sandbox, memory) = (Sandbox::with(&[]), PETABYTE.to_string());
    let doctor = |devices| {
        sandbox.simulate("doctor --json", &[("DSC_CUDASIM", devices), ("DSC_CUDASIM_MEMORY", &memory)]).json()
    };
    let discrete = &doctor("1xsm_120")["driver"]["devices"][0];
    assert!(discrete["unified_memory"] == false && discrete["free_bytes"] == PETABYTE, "{discrete}");

    let report = doctor("1xsm_121");
    let (gpu, available) = (&report["driver"]["devices"][0], report["memory"]["available_bytes"].as_u64().unwrap());
    // Other tests change what is available between the two readings.
    let is_near = (available / 2..available * 2).contains(&gpu["free_bytes"].as_u64().unwrap());
    assert!(gpu["unified_memory"] == true && is_near, "{report}");
}

#[test]
fn starting_a_model_makes_one_context() {
    isolated("machines::starting_a_model_makes_one_context", || {
        let cache = Sandbox::with(&[]);
        // SAFETY: this process runs only this test, and has started no other thread that reads the environment.
        unsafe { std::env::set_var("DSC_CACHE_DIR", cache.path("")) };
        let mut options = Options::default();
        options.settings.prefill_chunk = "1".parse().ok();
        let instance = load::start(&Model::open(data("llama"), options).unwrap()).unwrap();
        assert!(dsc_driver::is_simulator(&instance.session.device_name()));
        // SAFETY: the session has this library loaded already, and the function has this signature.
        let made =
            unsafe { Library::new(driver()).unwrap().get::<extern "C" fn() -> u64>("dscsimContextsMade").unwrap()() };
        assert_eq!(made, 1);
    });
}
