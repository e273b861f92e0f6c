//! Helpers for any target that vary what must not change a result: the schedules that tuning can reach, and the shapes
//! of invariant steps.

use std::sync::Arc;

use dsc::Target;
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, close_forms, compile, plan};
use dsc_ir::Program;
use dsc_passes::{Passes, Tuning};
use dsc_runtime::{Segment, Session, SessionOptions, Weights};
use dsc_tools::check::check;
use dsc_tools::tune::neighbours;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::session;

/// A random tuning. It picks one of the nearly best forms for some blocks, and changes each kernel's schedule by a few
/// of the tuner's moves.
fn random_tuning(program: &Program, options: CompileOptions, seed: u64) -> Tuning {
    let (mut random, mut tuning) = (ChaCha8Rng::seed_from_u64(seed), Tuning::default());
    for rows in plan(program, options).unwrap().plans.iter().map(|plan| plan.rows) {
        for (key, forms) in close_forms(program, options, rows).unwrap() {
            if let Some(form) = forms.choose(&mut random).filter(|_| random.random()) {
                tuning.forms.insert(key.to_string(), form.clone());
            }
        }
    }
    let planned = plan(program, options.tuned(&tuning)).unwrap();
    for call in planned.plans.iter().flat_map(|plan| plan.launches.iter().flatten()) {
        let mut kernel = planned.kernels[call.kernel.0].clone();
        for _ in 0..random.random_range(1..4) {
            kernel.schedule =
                *neighbours(&kernel, call.rows, options.target).choose(&mut random).unwrap_or(&kernel.schedule);
        }
        tuning.schedules.insert(call.keys.kernel.to_string(), kernel.schedule);
    }
    tuning
}

pub(crate) fn assert_tuned_kernels_agree(program: &Program, target: Target, max_rows: usize, seed: u64) {
    let limits = Limits { max_context: 200, max_batch: 2, max_rows, max_outputs: 2 };
    let untuned = CompileOptions { target, limits, passes: Passes::ALL };
    let tuning = random_tuning(program, untuned, seed);
    let options = untuned.tuned(&tuning);
    let [before, after] = [untuned, options].map(|options| plan(program, options).unwrap().kernels);
    assert!(after.iter().filter(|kernel| !before.contains(kernel)).count() > after.len() / 2, "little was tuned");

    let executable = compile(program, options).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let weights = Arc::new(Weights::random(&executable.weights, seed, Vec::new()).unwrap());
    let checked = check(&mut session(executable, weights), &mut |_| {});
    assert!(checked.is_ok(), "seed {seed}: {checked:?}");
}

/// A way to read a prompt: the tokens of each step, those that another sequence adds to it, and the threads.
pub(crate) type Reading = [usize; 3];

/// Reads a prompt of `tokens` in each way, and asserts that its last position and the next have the same bits in all.
pub(crate) fn assert_invariant(program: &Program, target: Target, tokens: usize, readings: &[Reading]) {
    let max_rows = readings.iter().map(|[own, other, _]| own + other).max().unwrap();
    let limits = Limits { max_context: 1024, max_batch: 2, max_rows, max_outputs: 2 };
    let passes = Passes { invariant: true, ..Passes::ALL };
    let executable = Arc::new(compile(program, CompileOptions { target, limits, passes }).unwrap());
    let weights = Arc::new(Weights::random(&executable.weights, 1, Vec::new()).unwrap());
    let (mut random, vocabulary) = (ChaCha8Rng::seed_from_u64(0), executable.vocabulary);
    let prompt: Vec<u32> = (0..tokens.max(max_rows)).map(|_| random.random_range(0..vocabulary as u32)).collect();

    let read = |&[own, others, threads]: &Reading| {
        let options = SessionOptions { threads, ..SessionOptions::new(&executable) };
        let mut session = Session::new(executable.clone(), weights.clone(), options).unwrap();
        let [other, sequence] = [(); 2].map(|()| session.open().unwrap());
        let mut step = |tokens: &[u32]| {
            let company = Segment { sequence: other, tokens: &prompt[..others], outputs: 1 };
            let segments = [company, Segment { sequence, tokens, outputs: 1 }];
            let logits = session.step(&segments[usize::from(others == 0)..]).unwrap();
            logits[logits.len() - vocabulary..].iter().map(|logit| logit.to_bits()).collect::<Vec<_>>()
        };
        let last = prompt[..tokens].chunks(own).map(&mut step).fold(Vec::new(), |_, logits| logits);
        [last, step(&[7])]
    };
    let expected = read(&readings[0]);
    for reading in &readings[1..] {
        assert!(read(reading) == expected, "{reading:?} gives other bits than {:?}", readings[0]);
    }
}
