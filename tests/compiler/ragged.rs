//! Runs random programs on steps whose sequences differ in length, in the interpreter and in a session.

use std::collections::HashMap;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::executable::{Executable, Weight};
use dsc_ir::Program;
use dsc_ir::interp::{self, Interpreter, Step};
use dsc_runtime::{Segment, Weights};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use crate::generate::VOCABULARY;
use crate::support::session;

pub(crate) const LIMITS: Limits = Limits { max_context: 256, max_batch: 3, max_rows: 100, max_outputs: 5 };

/// Each sequence's new tokens and output rows, in each step. They reach every plan, and end on and across pages.
const STEPS: [&[(usize, usize)]; 5] =
    [&[(64, 2), (3, 0), (20, 3)], &[(1, 1)], &[(2, 2), (9, 1), (1, 1)], &[(1, 1), (90, 1), (1, 0)], &[(5, 0)]];

/// The tolerance for random programs, whose results are near one in size and pass through a few dozen f32 operations.
pub(crate) const TOLERANCE: f64 = 2e-4;

pub(crate) fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("DSC_TEST_SEEDS").map_or(default, |count| count.parse().unwrap())
}

pub(crate) fn random_steps(random: &mut ChaCha8Rng) -> Vec<Step> {
    let mut lengths = [0; LIMITS.max_batch];
    let mut segment = |(sequence, &(count, outputs)): (usize, &(usize, usize))| {
        let tokens = (0..count).map(|_| random.random_range(0..VOCABULARY as u32)).collect();
        lengths[sequence] += count;
        interp::Segment { sequence, start: lengths[sequence] - count, tokens, outputs }
    };
    STEPS.iter().map(|step| Step { segments: step.iter().enumerate().map(&mut segment).collect() }).collect()
}

pub(crate) fn interpret(program: &Program, executable: &Executable, weights: &Weights, steps: &[Step]) -> Vec<f64> {
    let mut interpreter = interpreter(program, &executable.weights, weights);
    steps.iter().flat_map(|step| interpreter.step(step)).collect()
}

pub(crate) fn run(executable: Executable, weights: Arc<Weights>, steps: &[Step]) -> Vec<f32> {
    let mut session = session(executable, weights);
    let sequences = [(); LIMITS.max_batch].map(|()| session.open().unwrap());
    let mut logits = Vec::new();
    for step in steps {
        let segments = step.segments.iter().map(|segment| Segment {
            sequence: sequences[segment.sequence],
            tokens: &segment.tokens,
            outputs: segment.outputs,
        });
        logits.extend(session.step(&segments.collect::<Vec<_>>()).unwrap());
    }
    logits
}

/// An interpreter of `program`, which reads the `weights` of this table.
pub(crate) fn interpreter<'w>(program: &'w Program, table: &[Weight], weights: &'w Weights) -> Interpreter<'w> {
    let indices: HashMap<String, usize> = table.iter().map(Weight::label).zip(0..).collect();
    Interpreter::new(program, |label| weights.plane(indices[label]))
}
