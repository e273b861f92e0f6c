//! Tests that fused, unfused and interpreted programs agree, on seeded random programs and targets.

use std::collections::BTreeSet;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, compile};
use dsc_ir::Program;
use dsc_passes::{Passes, Target};
use dsc_runtime::Weights;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::generate::random_program;
use crate::ragged::{LIMITS, TOLERANCE, interpret, random_steps, run, seeds};
use crate::support::{largest_difference, session};

/// A target with odd figures, which make the search choose odd kernels. On a real machine's, all small programs would
/// be fused alike.
fn random_target(random: &mut ChaCha8Rng) -> Target {
    Target {
        workers: *[1, 3, 8].choose(random).unwrap(),
        launch_seconds: *[1e-10, 1e-7, 1e-3].choose(random).unwrap(),
        bytes_per_second: *[1e9, 1e12].choose(random).unwrap(),
        maps_per_second: *[1e9, 1e14].choose(random).unwrap(),
        block_rows: random.random_range(3..80),
        tile_columns: [random.random_range(1..40), random.random_range(1..80)],
        attention_bytes: *[4 << 10, 1 << 20].choose(random).unwrap(),
        ..dsc_codegen::cpu::target()
    }
}

#[test]
fn fused_unfused_and_interpreted_agree() {
    let Limits { max_context, max_batch, max_rows, max_outputs } = LIMITS;
    let limits = dsc_abi::Limits { max_context, max_batch, max_rows, max_outputs };
    let mut words = BTreeSet::new();
    for seed in seeds(80) {
        let (program, mut random) = (random_program(seed, false), ChaCha8Rng::seed_from_u64(seed));
        let (target, steps) = (random_target(&mut random), random_steps(&mut random));
        let executables = [true, false].map(|fuse| {
            let planned = dsc_passes::plan(&program, &target, limits, Passes::fusing(fuse))
                .unwrap_or_else(|error| panic!("{seed}: {error}"));
            words.extend(planned.fused_text().to_string().split_whitespace().map(str::to_owned));
            dsc_codegen::link(&program, &planned, LIMITS).unwrap()
        });
        let weights = Arc::new(Weights::random(&executables[0].weights, seed, Vec::new()).unwrap());
        let expected = interpret(&program, &executables[0], &weights, &steps);
        for (executable, kind) in executables.into_iter().zip(["fused", "unfused"]) {
            let error = largest_difference(&run(executable, weights.clone(), &steps), expected.iter().copied());
            assert!(error <= TOLERANCE, "seed {seed}, {kind}: off by {error} in\n{program}");
        }
    }
    let derived = ["merge", "split", "sort", "dispatch", "collect", "grouped_matmul", "operand", "reach(1)"];
    for derived in derived.into_iter().chain(["attend_sets", "within", "recall", "repeat", "xor"]) {
        assert!(words.contains(derived), "no kernel had `{derived}`, so the seeds do not test it");
    }
}

#[test]
fn kernels_that_round_agree_with_the_interpreter_one_by_one() {
    for seed in seeds(30) {
        let (program, options) = (
            random_program(seed, true),
            CompileOptions { target: dsc::Target::Cpu, limits: LIMITS, passes: Passes::fusing(seed % 4 != 0) },
        );
        let executable = compile(&program, options).unwrap();
        let weights = Arc::new(Weights::random(&executable.weights, seed, Vec::new()).unwrap());
        let checked = dsc_tools::check::check(&mut session(executable, weights), &mut |_| {});
        assert!(checked.as_ref().is_ok_and(|reports| !reports.is_empty()), "seed {seed}: {checked:?} in\n{program}");
    }
}

#[test]
fn random_programs_parse_back() {
    for seed in seeds(200) {
        let program = random_program(seed, true);
        assert_eq!(program.to_string().parse::<Program>().unwrap(), program);
        let blocks = (0..program.calls.len()).map(|call| program.excerpt(call));
        for written in blocks.chain([program.clone()]) {
            let (read, _) = Program::from_source(&written.to_string(), &Default::default()).unwrap();
            assert_eq!(read, written, "seed {seed}");
        }
    }
}
