//! Tests that `dsc check` passes sound kernels and names faulty ones.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::executable::{Code, CpuKernel, Executable};
use dsc_driver::compile::{CompileOptions, Numerics, compile, plan};
use dsc_ir::{Encoding, Format, Function, Inst, Op, Program, Real, Rounding, Select, Type};
use dsc_passes::Passes;
use dsc_runtime::{Artifact, Session, SessionOptions, Weights};
use dsc_tools::check::{CheckError, Conclusion, Stage, Trial, accumulated, check};
use serde_json::json;

use crate::support::{DEFAULT, FAST, built_in_with, case_weights, data, program, session, tiny};

fn cpu_kernels(executable: &mut Executable) -> &mut [CpuKernel] {
    let Code::Cpu(code) = &mut executable.code else { panic!("it is not for the CPU") };
    &mut code.kernels
}

#[test]
fn the_fast_numerics_pass_at_real_widths() {
    let architecture = built_in_with("smollm2-135m", json!({"num_hidden_layers": 2, "vocab_size": 1000}));
    let program = program(&architecture, FAST);
    let executable = compile(&program, DEFAULT).unwrap();
    let names = executable.kernels.clone();
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    let reports = check(&mut session(executable, weights), &mut |_| {}).unwrap();
    for name in names {
        assert!(reports.iter().any(|report| report.kernel == name), "{name} was not checked");
    }
}

/// Whichever kernel is made to give nothing, that one is named.
#[test]
fn a_fault_in_any_kernel_is_named() {
    const RETURN: &[u8] = if cfg!(target_arch = "x86_64") { &[0xc3] } else { &[0xc0, 0x03, 0x5f, 0xd6] };
    let options = CompileOptions { limits: Limits { max_context: 64, max_rows: 16, ..DEFAULT.limits }, ..DEFAULT };
    let mut architecture = tiny("v2-lite");
    architecture.layers = 2;
    let program = program(&architecture, FAST);
    let sound = compile(&program, options).unwrap();
    let weights = case_weights("v2-lite", &sound);
    for index in 0..sound.kernels.len() {
        let mut faulty = sound.clone();
        cpu_kernels(&mut faulty)[index].code = RETURN.to_vec();
        match check(&mut session(faulty, weights.clone()), &mut |_| {}) {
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
    let sizes = json!({
        "num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 50, "intermediate_size": 32, "num_attention_heads": 8,
        "n_routed_experts": null,
    });
    let architecture = built_in_with("deepseek-v2-lite", sizes);
    let limits = Limits { max_batch: 8, max_outputs: 8, max_context: 4096, max_rows: 512 };
    let (program, options) = (program(&architecture, FAST), CompileOptions { limits, ..DEFAULT });
    let executable = Arc::new(compile(&program, options).unwrap());
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    let check_within = |limits| {
        let mut session = Session::new(
            executable.clone(),
            weights.clone(),
            SessionOptions { limits, ..SessionOptions::new(&executable) },
        )
        .unwrap();
        check(&mut session, &mut |_| {}).map(|reports| reports.len())
    };
    assert!(check_within(limits).is_ok());
    let outcome = check_within(Limits { max_rows: 100, ..limits });
    assert!(matches!(outcome, Err(CheckError::NotReached(_))), "{outcome:?}");
}

/// Options for a model that is small enough to check many times, but has every kind of kernel that DeepSeek-V4.1 has.
const SMALL: CompileOptions = CompileOptions { limits: Limits { max_rows: 16, ..DEFAULT.limits }, ..DEFAULT };

fn random_session(executable: Executable) -> Session {
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    session(executable, weights)
}

#[test]
fn each_compiled_kernel_of_a_sparse_model_is_compared_once_in_a_step() {
    let batch = Limits { max_batch: 3, max_outputs: 3, ..SMALL.limits };
    for (case, numerics, options) in [
        ("v41-engram", FAST, DEFAULT),
        ("v41-text", Numerics::EXACT, CompileOptions { limits: batch, ..SMALL }),
        ("v41-text", FAST, CompileOptions { passes: Passes::fusing(false), ..SMALL }),
    ] {
        let program = program(&tiny(case), numerics);
        let mut session = random_session(compile(&program, options).unwrap());
        let reports = check(&mut session, &mut |_| {}).unwrap();
        let executable = session.executable();
        for plan in &executable.plans {
            let calls = plan.launches.iter().flatten();
            let distinct: BTreeSet<_> = calls
                .map(|call| (&executable.kernels[call.kernel], call.kernel, call.rows_per_block, call.tiles))
                .collect();
            // Past a page, and past the end of the window's ring.
            let deep = reports.iter().filter(|report| {
                report.plan_rows == plan.max_rows && report.depth > 64.max(options.limits.max_rows + 11)
            });
            let mut compared: Vec<_> = deep.map(|report| &report.kernel).collect();
            compared.sort();
            assert_eq!(compared, distinct.iter().map(|&(name, ..)| name).collect::<Vec<_>>(), "{case}");
        }
    }
}

/// Compiles `program`, but with kernels in which `spoil` has changed each instruction. Also returns the names of the
/// kernels that it has changed.
fn spoilt(program: &Program, options: CompileOptions, spoil: impl Fn(&mut Inst)) -> (Executable, Vec<String>) {
    let mut planned = plan(program, options).unwrap();
    let mut sound = dsc_codegen::link(program, &planned, options.limits).unwrap();
    for kernel in &mut planned.kernels {
        let mut body = Function::new(&kernel.body.name);
        for (_, inst) in kernel.body.insts() {
            let mut inst = inst.clone();
            spoil(&mut inst);
            body.push(inst.op, &inst.operands).unwrap();
        }
        body.results = std::mem::take(&mut kernel.body.results);
        kernel.body = body;
    }
    let mut faulty = dsc_codegen::link(program, &planned, options.limits).unwrap();
    assert_eq!(sound.kernels, faulty.kernels);
    faulty.debug_info = std::mem::take(&mut sound.debug_info);
    let names = sound.kernels.clone();
    let all = names.into_iter().zip(cpu_kernels(&mut sound)).zip(cpu_kernels(&mut faulty));
    let changed = all.filter(|((_, sound), faulty)| sound.code != faulty.code).map(|((name, _), _)| name).collect();
    (faulty, changed)
}

/// Adds a wrong factor to the scores of those attentions that have a selection, which the first two layers do not.
fn misscale(inst: &mut Inst) {
    if let (Op::AttendSets(sets), 5) = (&mut inst.op, inst.operands.len()) {
        sets.scale = Real::new(sets.scale.get() * 1.05);
    }
}

#[test]
fn planted_faults_are_named() {
    let take_other_scales = |inst: &mut Inst| {
        if let Op::Param(_, Type { format: Format::Encoded(Encoding::BlockFloat(scaled)), .. }) = &mut inst.op
            && scaled.rows > 1
        {
            scaled.rows *= 2;
        }
    };
    let pack_in_other_blocks = |inst: &mut Inst| {
        if let Op::Quantize(Rounding::BlockFloat(scaled)) = &mut inst.op {
            scaled.columns /= 2;
        }
    };
    let halve_the_blocks = |inst: &mut Inst| {
        if let Op::Select(Select { picks: Some(pool), .. }) = &mut inst.op {
            pool.size /= 2;
        }
    };
    let program = program(&tiny("v41-engram"), FAST);
    // A step of one token has the least to show.
    let options = CompileOptions { limits: Limits { max_rows: 1, ..DEFAULT.limits }, ..DEFAULT };
    let faults: [fn(&mut Inst); 4] = [take_other_scales, pack_in_other_blocks, halve_the_blocks, misscale];
    for (number, fault) in faults.into_iter().enumerate() {
        let (executable, changed) = spoilt(&program, options, fault);
        match check(&mut random_session(executable), &mut |_| {}) {
            Err(CheckError::Differs(report)) => assert!(changed.contains(&report.kernel), "{number}: {report:?}"),
            other => panic!("{number}: {:?}", other.map(|reports| reports.len())),
        }
    }
}

#[test]
fn a_wrong_kernel_is_told_from_accumulated_rounding() {
    let options = CompileOptions { limits: Limits { max_outputs: 16, ..SMALL.limits }, ..SMALL };
    for numerics in [FAST, Numerics::EXACT] {
        let program = program(&tiny("v41-engram"), numerics);
        let (executable, changed) = spoilt(&program, options, misscale);
        let mut session = random_session(executable);
        let mut conclude = |layers| {
            accumulated(&Trial { layers, tokens: 20, chunk: 16 }, &mut session, &mut |_, _| {}).unwrap().conclusion
        };
        for (layers, first) in [(0..6, 2), (4..5, 4)] {
            let Conclusion::WrongKernel { layer, kernel } = conclude(layers) else { panic!("no kernel is named") };
            assert!(layer == Stage::Layer(first) && changed.contains(&kernel.kernel), "{layer}: {kernel:?}");
        }
        assert_eq!(conclude(0..2), if numerics == FAST { Conclusion::Rounding } else { Conclusion::None });
    }
}
