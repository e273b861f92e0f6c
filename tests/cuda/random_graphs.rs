//! Tests that fused, unfused and interpreted programs agree, on seeded random programs.

use std::collections::BTreeSet;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::executable::Executable;
use dsc_driver::compile::{CompileOptions, compile, nvrtc};
use dsc_ir::Program;
use dsc_passes::{Gpu, Passes, Target};
use dsc_runtime::Weights;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::generate::random_program;
use crate::ragged::{LIMITS, TOLERANCE, interpret, random_steps, run, seeds};
use crate::simulator::{isolated, sm_90};
use crate::support::{largest_difference, session};

fn assert_agrees(program: &Program, executable: Executable, seed: u64) {
    let steps = random_steps(&mut ChaCha8Rng::seed_from_u64(seed));
    let weights = Arc::new(Weights::random(&executable.weights, seed, Vec::new()).unwrap());
    let expected = interpret(program, &executable, &weights, &steps);
    let error = largest_difference(&run(executable, weights, &steps), expected.into_iter());
    assert!(error <= TOLERANCE, "seed {seed}: off by {error} in\n{program}");
}

#[test]
fn fused_unfused_and_interpreted_agree() {
    isolated("random_graphs::fused_unfused_and_interpreted_agree", || {
        for (seed, fuse) in seeds(2).flat_map(|seed| [(seed, true), (seed, false)]) {
            let program = random_program(seed, false);
            let executable =
                compile(&program, CompileOptions { target: sm_90(), limits: LIMITS, passes: Passes::fusing(fuse) })
                    .unwrap();
            assert_agrees(&program, executable, seed);
        }
    });
}

/// NVRTC is too slow for many seeds, so this runs only those whose kernels have something that none before had.
#[test]
fn every_derived_form_agrees() {
    isolated("random_graphs::every_derived_form_agrees", || {
        let Limits { max_context, max_batch, max_rows, max_outputs } = LIMITS;
        let limits = dsc_abi::Limits { max_context, max_batch, max_rows, max_outputs };
        // With launches this cheap, even small programs take the forms of large ones.
        let usual = dsc_codegen::cuda::target(&[90]);
        let cheap =
            |gpu| Gpu { latency_seconds: 5e-11, scalar_multiply_adds_per_second: 4e11, attention_workers: 1, ..gpu };
        let target = Target {
            launch_seconds: 1e-10,
            workers: 4,
            bytes_per_second: 1e12,
            multiply_adds_per_second: 4e11,
            gpu: usual.gpu.map(cheap),
            ..usual
        };
        let mut missing = BTreeSet::from(["merge", "split", "grouped_matmul", "transpose", "top_k", "operand"]);
        for seed in 0..200 {
            let program = random_program(seed, false);
            let planned = dsc_passes::plan(&program, &target, limits, Passes::ALL).unwrap();
            let text = planned.fused_text().to_string();
            if missing.extract_if(.., |form| text.split_whitespace().any(|word| word == *form)).count() > 0 {
                let linked = dsc_codegen::cuda::link(nvrtc().unwrap(), &program, &planned, LIMITS, &[90]);
                assert_agrees(&program, linked.unwrap().0, seed);
            }
            if missing.is_empty() {
                return;
            }
        }
        panic!("no seed reaches {missing:?}");
    });
}

#[test]
fn kernels_that_round_agree_with_the_interpreter_one_by_one() {
    isolated("random_graphs::kernels_that_round_agree_with_the_interpreter_one_by_one", || {
        let rounds = |(_, program): &(u64, Program)| program.to_string().contains("round bf16");
        let programs = (0..).map(|seed| (seed, random_program(seed, true))).filter(rounds);
        for (seed, program) in programs.take(seeds(1).count()) {
            let options = CompileOptions { target: sm_90(), limits: LIMITS, passes: Passes::ALL };
            let executable = compile(&program, options).unwrap();
            let weights = Arc::new(Weights::random(&executable.weights, seed, Vec::new()).unwrap());
            let checked = dsc_tools::check::check(&mut session(executable, weights), &mut |_| {});
            assert!(checked.as_ref().is_ok_and(|reports| !reports.is_empty()), "seed {seed}: {checked:?}");
        }
    });
}
