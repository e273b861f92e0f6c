//! Fused equals unfused equals interpreted, on seeded random programs.

use std::sync::Arc;

use dsc::compile::{CompileOptions, compile};
use dsc_runtime::Weights;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::generate::random_program;
use crate::ragged::{LIMITS, TOLERANCE, interpret, random_steps, run, seeds};
use crate::simulator::{isolated, sm_90};
use crate::support::largest_difference;

#[test]
fn fused_unfused_and_interpreted_agree() {
    isolated("random_graphs::fused_unfused_and_interpreted_agree", || {
        for (seed, fuse) in seeds(3).flat_map(|seed| [(seed, true), (seed, false)]) {
            let (program, steps) = (random_program(seed, false), random_steps(&mut ChaCha8Rng::seed_from_u64(seed)));
            let executable = compile(&program, CompileOptions { target: sm_90(), limits: LIMITS, fuse })
                .unwrap_or_else(|error| panic!("seed {seed}, fuse {fuse}: {error}"));
            let weights = Arc::new(Weights::random(&executable.weights, seed).unwrap());
            let expected = interpret(&program, &executable, &weights, &steps);
            let error = largest_difference(&run(executable, weights, &steps), expected.into_iter());
            assert!(error <= TOLERANCE, "seed {seed}, fuse {fuse}: off by {error} in\n{program}");
        }
    });
}
