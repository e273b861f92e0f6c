//! `check` passes sound kernels and names faulty ones.

use std::process::Command;
use std::sync::Arc;

use dsc::check::{CheckError, check};
use dsc::compile::{CompileOptions, compile};
use dsc_models::Architecture;
use dsc_models::config::Family;
use dsc_runtime::executable::{Code, CpuKernel, Executable, Limits};
use dsc_runtime::{Artifact, Options, Session, Weights};

use crate::support::{DEFAULT, FAST, built_in, case_weights, data, program, session, tiny};

fn cpu_kernels(executable: &mut Executable) -> &mut [CpuKernel] {
    let Code::Cpu(code) = &mut executable.code else { panic!("it is not for the CPU") };
    &mut code.kernels
}

#[test]
fn the_fast_numerics_pass_at_real_widths() {
    let architecture = Architecture { layers: 2, vocab: 1000, ..built_in("smollm2-135m") };
    let program = program(&architecture, FAST);
    let executable = compile(&program, DEFAULT).unwrap();
    let names = executable.kernels.clone();
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    let reports = check(&program, DEFAULT, &mut session(executable, weights), &mut |_| {}).unwrap();
    for name in names {
        assert!(reports.iter().any(|report| report.kernel == name), "{name} was not checked");
    }
}

/// Whichever kernel is made to give nothing, that one is named.
#[test]
fn a_fault_in_any_kernel_is_named() {
    const RETURN: &[u8] = if cfg!(target_arch = "x86_64") { &[0xc3] } else { &[0xc0, 0x03, 0x5f, 0xd6] };
    let options = CompileOptions { limits: Limits { max_context: 64, max_rows: 16, ..DEFAULT.limits }, ..DEFAULT };
    let program = program(&Architecture { layers: 2, ..tiny("v2-lite") }, FAST);
    let sound = compile(&program, options).unwrap();
    let weights = case_weights("v2-lite", &sound);
    for index in 0..sound.kernels.len() {
        let mut faulty = sound.clone();
        cpu_kernels(&mut faulty)[index].code = RETURN.to_vec();
        match check(&program, options, &mut session(faulty, weights.clone()), &mut |_| {}) {
            Err(CheckError::Differs(report)) => assert_eq!(report.kernel, sound.kernels[index]),
            other => panic!("{}: {other:?}", sound.kernels[index]),
        }
    }
}

#[test]
fn the_command_names_a_kernel_with_a_wrong_constant() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("model.dsc");
    let dsc = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsc"));
        command.env("DSC_CACHE_DIR", scratch.path());
        command
    };
    let compiled = dsc().args(["compile", "--target", "cpu"]).arg(data("llama")).arg("-o").arg(&file).output().unwrap();
    assert!(compiled.status.success());
    assert!(dsc().arg("check").arg(&file).output().unwrap().status.success());

    // One norm takes its mean over 97 numbers where there are 96.
    let mut artifact = Artifact::load(&file).unwrap();
    let [right, wrong] = [96f32, 97.0].map(|count| count.to_le_bytes().repeat(4));
    let position = |code: &[u8]| code.windows(right.len()).position(|bytes| bytes == right);
    let kernels = cpu_kernels(&mut artifact.executable);
    let index = kernels.iter().rposition(|kernel| position(&kernel.code).is_some()).unwrap();
    let at = position(&kernels[index].code).unwrap();
    kernels[index].code[at..][..wrong.len()].copy_from_slice(&wrong);
    let name = &artifact.executable.kernels[index];
    artifact.save(&file).unwrap();

    let output = dsc().arg("check").arg(&file).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains(&format!("error: the kernel `{name}` differs")), "{message}");
}

#[test]
fn a_kernel_that_the_limits_keep_from_running_is_no_pass() {
    // Real attention, whose mixed steps have kernels for the short sequences, in an otherwise small model.
    let mut architecture = Architecture { layers: 2, hidden: 32, vocab: 50, ..built_in("deepseek-v2-lite") };
    let Family::DeepseekV2(config) = &mut architecture.family else { unreachable!() };
    (config.moe, config.dense_width, config.mla.heads) = (None, 32, 2);
    let limits = Limits { max_batch: 8, max_wanted: 8, max_context: 4096, max_rows: 512 };
    let (program, options) = (program(&architecture, FAST), CompileOptions { limits, ..DEFAULT });
    let executable = Arc::new(compile(&program, options).unwrap());
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    let check_within = |limits| {
        let mut session =
            Session::new(executable.clone(), weights.clone(), Options { limits, ..Options::new(&executable) }).unwrap();
        check(&program, options, &mut session, &mut |_| {}).map(|reports| reports.len())
    };
    assert!(check_within(limits).is_ok());
    let outcome = check_within(Limits { max_rows: 100, ..limits });
    assert!(matches!(outcome, Err(CheckError::NotReached(_))), "{outcome:?}");
}
