//! Tests that `dsc check --sample` passes sound kernels, and names those with a planted fault.

use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::executable::{self};
use dsc_codegen::cuda::{Generated, generate};
use dsc_driver::compile::{CompileOptions, nvrtc, plan};
use dsc_ir::{BlockFloat, Code, Format, ProgramBuilder, Retention, Scale, TokenDim, WeightRef};
use dsc_passes::Passes;
use dsc_runtime::Weights;
use dsc_tools::check::{CheckError, check_with, stand_in};

use crate::sandbox::Sandbox;
use crate::simulator::{isolated, sm_90};
use crate::support::session;

#[test]
fn the_command_compares_part_of_each_kernel_and_needs_the_simulator() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let line = "check v2-lite --sample --max-context 128 --prefill-chunk 16 --json --target";
    let report = sandbox.simulate(&format!("{line} cuda"), &[]).json();
    assert!(dsc_driver::is_simulator(report["device"].as_str().unwrap()), "{report}");
    let counts =
        |kernel: &serde_json::Value| ["compared", "numbers"].map(|key| kernel["sample"][key].as_u64().unwrap());
    let counts: Vec<[u64; 2]> = report["kernels"].as_array().unwrap().iter().map(counts).collect();
    assert!(counts.iter().all(|&[compared, numbers]| (1..=numbers).contains(&compared)), "{report}");
    assert!(counts.iter().any(|&[compared, numbers]| compared < numbers / 2), "{report}");

    let refused = sandbox.simulate(&format!("{line} cpu"), &[]);
    assert!(refused.status == Some(1) && refused.stderr.contains("only CUDA code on the simulator"));
}

#[test]
fn a_planted_fault_is_named() {
    isolated("sample::a_planted_fault_is_named", || {
        let mut builder = ProgramBuilder::default();
        let [logits] = builder.call("layer", |block| {
            let name = WeightRef { name: "codes".into(), scales: Some("scales".into()), slice: None };
            let format = Format::from(BlockFloat { code: Code::E2M1, scale: Scale::E8M0, rows: 1, columns: 32 });
            let x = block.weight("embedding", Format::F32, &[10, 64]).gather(block.tokens());
            let y = x.matmul(block.weight(name, format, &[200, 64]));
            let ring = block.cache_keeping(
                Retention::Last(4),
                Format::from(BlockFloat::by_row(Code::E4M3, Scale::E8M0, 32)),
                200,
            );
            let y = y.reshape(&[1, 200]);
            [y.attend_sets(&[ring.write(y)], 0.1).reshape(&[200]).restrict(TokenDim::Outputs)]
        });
        let (program, limits) =
            (builder.finish(logits), Limits { max_context: 128, max_batch: 1, max_rows: 1, max_outputs: 1 });
        let options = CompileOptions { target: sm_90(), limits, passes: Passes::ALL };
        let sound = generate(&program, &plan(&program, options).unwrap(), limits, &[90]).unwrap();
        let weights = Arc::new(Weights::random(&sound.executable.weights, 0, Vec::new()).unwrap());
        let mut session = session(stand_in(&sound.executable).unwrap(), weights);

        let mut check_edited = |right: &str, wrong: &str| {
            let Generated { mut executable, mut units, .. } = sound.clone();
            assert!(units.iter().any(|unit| unit.contains(right)), "{right}");
            units.iter_mut().for_each(|unit| *unit = unit.replace(right, wrong));
            let executable::Code::Cuda(code) = &mut executable.code else { unreachable!() };
            code.chips = nvrtc().unwrap().cubins(&units, &[90]).unwrap().0;
            let mut spot_checker = session.spot_checker(Arc::new(executable)).unwrap();
            match check_with(Some(&mut spot_checker), None, &mut session, &mut |_| {}) {
                Ok(_) => "passed".to_owned(),
                Err(CheckError::Differs(report)) => format!("{} differs", report.kernel),
                Err(CheckError::NothingWritten(kernel)) => format!("{kernel} is idle"),
                Err(other) => panic!("{other}"),
            }
        };
        assert_eq!(check_edited("DEVICE", "DEVICE"), "passed");
        let faults = [
            // Only the short last tile has this.
            ("Dot<8, 64,", "Dot<8, 0,", "codes", "differs"),
            ("__float2int_rn(size", "__float2int_rz(size", "write", "differs"),
            ("pack_row<THREADS, 16,", "if (tile < 0) pack_row<THREADS, 16,", "write", "is idle"),
        ];
        for (right, wrong, kernel, verdict) in faults {
            let outcome = check_edited(right, wrong);
            assert!(outcome.contains(kernel) && outcome.ends_with(verdict), "{wrong}: {outcome}");
        }
    });
}
