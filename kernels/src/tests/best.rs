//! Tests the streaming top-k against a stable sort.

use dsc_abi::cpu::{BestBegin, BestEnd, BestOffer, best_state_bytes};

use super::*;

/// A function that gives the score at an index.
type Pattern<'a> = dyn Fn(&mut ChaCha8Rng, usize) -> f32 + 'a;

/// Offers the scores in runs of random lengths, with random gaps between their ids.
fn check(isa: Isa, rng: &mut ChaCha8Rng, k: usize, scores: &[f32]) {
    let (mut state, mut output) = (Buffer::new(best_state_bytes(k), 0), Buffer::new(4 * k, 1));
    let (state, mut offered, mut first) = (state.pointer(), Vec::new(), 0);
    // SAFETY: the buffers have these sizes.
    unsafe {
        call(Primitive::BestBegin, isa, BestBegin { state, k });
        while offered.len() < scores.len() {
            let most = if rng.random_bool(0.1) { 3000 } else { 70 };
            let count = rng.random_range(0..most).min(scores.len() - offered.len());
            let run = &scores[offered.len()..][..count];
            let mut input = Fenced::new(&run.iter().flat_map(|score| score.to_ne_bytes()).collect::<Vec<_>>());
            call(Primitive::BestOffer, isa, BestOffer { state, scores: input.pointer(), count, first });
            offered.extend((first as u32..).zip(run.iter().map(|&s| if s.is_nan() { f32::NEG_INFINITY } else { s })));
            first += count + rng.random_range(0..3);
        }
        call(Primitive::BestEnd, isa, BestEnd { state, output: output.pointer() });
    }
    offered.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    let mut expected: Vec<u32> = offered.iter().take(k).map(|&(id, _)| id).collect();
    expected.sort_unstable();
    expected.resize(k, 0);
    assert_eq!(words(&mut output), expected, "the best {k} of {}", scores.len());
}

#[test]
fn the_best_are_a_stable_sort_cut_short() {
    let few = [f32::NAN, -f32::NAN, f32::NEG_INFINITY, 0.0, -0.0, -1.0, f32::INFINITY];
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for k in [1, 2, 7, 8, 64, 512, 4099] {
        for len in [0, 1, k - 1, k, k + 1, 2 * k + 64, 2 * k + 81, 5 * k + 1000] {
            let patterns: [&Pattern<'_>; 6] = [
                &|rng, _| rng.random_range(-1.0..1.0),
                &|_, index| index as f32,
                &|_, index| -((index / 3) as f32),
                &|rng, _| few[rng.random_range(0..3)],
                &|rng, _| few[rng.random_range(0..6)],
                &|rng, _| few.get(rng.random_range(0..99)).copied().unwrap_or(rng.random_range(-9..9) as f32),
            ];
            for pattern in patterns {
                let scores: Vec<f32> = (0..len).map(|index| pattern(rng, index)).collect();
                check(Isa::detect(), rng, k, &scores);
            }
        }
    }
}
