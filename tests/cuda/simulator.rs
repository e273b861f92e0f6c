//! Starts processes that have NVRTC, and have the simulator as their CUDA driver.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsc::{Chips, Target};

use crate::sandbox::{Done, Sandbox};

/// The environment variable that is set in a process that [`isolated`] has started.
const ISOLATED: &str = "DSC_TEST_ISOLATED";

/// The simulator's default chip.
pub(crate) fn sm_90() -> Target {
    Target::Cuda(Chips::new(&[90]).unwrap())
}

pub(crate) fn driver() -> PathBuf {
    let library = Path::new(env!("CARGO_BIN_EXE_dsc")).with_file_name("libdsc_cudasim.so");
    assert!(library.exists(), "{} is missing; scripts/test builds it", library.display());
    library
}

pub(crate) fn nvrtc() -> PathBuf {
    let installed = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/nvrtc/nvidia/cu13/lib");
    let path = env::var_os("DSC_NVRTC").map_or_else(installed, PathBuf::from);
    assert!(path.exists(), "{} is missing; scripts/test installs NVRTC", path.display());
    path
}

/// The folder into which pip installed an NVRTC of CUDA 12.
pub(crate) fn older_nvrtc() -> PathBuf {
    let installed = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/nvrtc-12");
    let path = env::var_os("DSC_TEST_NVRTC_12").map_or_else(installed, PathBuf::from);
    assert!(path.exists(), "{} is missing; scripts/test installs it", path.display());
    path
}

/// Gives `command` NVRTC, NCCL and one simulated sm_90, and makes slow code an error.
pub(crate) fn equip(command: &mut Command) -> &mut Command {
    command
        .env_remove("CUDA_VISIBLE_DEVICES")
        .env("DSC_NVRTC", nvrtc())
        .env("DSC_CUDA_DRIVER", driver())
        .env("DSC_NCCL", driver())
        .env("DSC_CUDASIM", "1xsm_90")
        .env("DSC_CUDA_STRICT", "1")
}

impl Sandbox {
    /// Like [`Sandbox::dsc`], on an equipped machine, and with any further `variables`.
    pub(crate) fn simulate(&self, line: &str, variables: &[(&str, &str)]) -> Done {
        Done::of(equip(&mut self.command(line)).envs(variables.iter().copied()))
    }
}

/// Runs `body` in an equipped process, where the test of this `name` is the only one.
///
/// A process loads its driver once, as its environment says, and the simulator counts for the whole process.
pub(crate) fn isolated(name: &str, body: impl FnOnce()) {
    isolated_on("1xsm_90", name, body);
}

/// Like [`isolated`], with other simulated `devices`.
pub(crate) fn isolated_on(devices: &str, name: &str, body: impl FnOnce()) {
    isolated_with(&[("DSC_CUDASIM", devices)], name, body);
}

/// Runs `body` as the test `name` in a process of its own, with these environment `variables`.
pub(crate) fn isolated_with(variables: &[(&str, &str)], name: &str, body: impl FnOnce()) {
    if env::var_os(ISOLATED).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    equip(&mut command).args(["--exact", name]).env(ISOLATED, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}\n{stderr}");
}
