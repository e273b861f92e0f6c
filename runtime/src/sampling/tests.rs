//! The CPU's sampler. `tests/cuda/sampling.rs` holds it and the GPU's to a reference that sorts.

use super::*;

fn plain(temperature: f32) -> Sampling {
    Sampling { temperature, seed: 7, ..Sampling::default() }
}

fn draws(logits: &[f32], sampling: &Sampling, count: usize) -> Vec<u32> {
    let mut sampler = Sampler::default();
    (0..count).map(|position| sampler.sample(logits, sampling, position).unwrap().token).collect()
}

/// Pearson's test. With up to five degrees of freedom, chance exceeds 26 less than once in ten thousand times.
#[track_caller]
fn assert_follows(drawn: &[u32], weights: &[f64]) {
    let total: f64 = weights.iter().sum();
    let term = |(id, &weight): (u32, &f64)| {
        let seen = drawn.iter().filter(|&&drawn| drawn == id).count() as f64;
        let expected = weight / total * drawn.len() as f64;
        if seen == expected { 0.0 } else { (seen - expected).powi(2) / expected }
    };
    let statistic: f64 = (0..).zip(weights).map(term).sum();
    assert!(statistic < 26.0, "{statistic} for {weights:?}");
}

#[test]
fn draws_follow_the_filtered_distribution_over_positions_and_over_seeds() {
    let shares = [0.1, 0.4, 0.02, 0.25, 0.2, 0.03];
    let logits = shares.map(|share: f64| 2.0 * share.ln() as f32);
    for (sampling, weights) in [
        (plain(2.0), shares),
        (plain(1.0), shares.map(|share| share * share)),
        (Sampling { top_k: 4, ..plain(2.0) }, [0.1, 0.4, 0.0, 0.25, 0.2, 0.0]),
        (Sampling { top_p: 0.7, ..plain(2.0) }, [0.0, 0.4, 0.0, 0.25, 0.2, 0.0]),
        (Sampling { top_k: 3, top_p: 0.7, ..plain(2.0) }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]),
        (Sampling { min_p: 0.06, ..plain(2.0) }, [0.1, 0.4, 0.0, 0.25, 0.2, 0.03]),
        (Sampling { allowed: Some(vec![0b100101]), ..plain(2.0) }, [0.1, 0.0, 0.02, 0.0, 0.0, 0.03]),
    ] {
        assert_follows(&draws(&logits, &sampling, 40_000), &weights);
        let with_seed = |seed| draws(&logits, &Sampling { seed, ..sampling.clone() }, 1)[0];
        assert_follows(&(0..40_000).map(with_seed).collect::<Vec<_>>(), &weights);
    }
}

#[test]
fn a_long_tail_gets_its_share() {
    let mut logits = vec![0.0; 5001];
    logits[77] = 5000f32.ln();
    let is_in_tail = draws(&logits, &plain(1.0), 2000).into_iter().map(|token| u32::from(token != 77));
    assert_follows(&is_in_tail.collect::<Vec<_>>(), &[1.0, 1.0]);
}

#[test]
fn neighbouring_positions_draw_independently() {
    let drawn = draws(&[0.0; 2], &plain(1.0), 40_000);
    assert_follows(&drawn.chunks(2).map(|pair| 2 * pair[0] + pair[1]).collect::<Vec<_>>(), &[1.0; 4]);
}

#[test]
fn the_repetition_penalty_comes_before_the_offset() {
    let best = |logits: [f32; 2], is_repeated, offset| {
        let adjustments = vec![Adjustment { token: 0, is_repeated, offset }];
        draws(&logits, &Sampling { repetition_penalty: 2.0, adjustments, ..Sampling::default() }, 1)[0]
    };
    assert_eq!([2.9, 3.1].map(|rival| best([4.0, rival], true, 1.0)), [0, 1]);
    assert_eq!([-7.1, -6.9].map(|rival| best([-4.0, rival], true, 1.0)), [0, 1]);
    assert_eq!([4.9, 5.1].map(|rival| best([4.0, rival], false, 1.0)), [0, 1]);
}

#[test]
fn logprobs_are_logarithms_of_the_models_own_shares() {
    let shares = [0.1f32, 0.3, 0.05, 0.3, 0.25];
    let sampling = Sampling { logprobs: Some(3), allowed: Some(vec![0b100]), ..plain(0.5) };
    let sample = Sampler::default().sample(&shares.map(|share| share.ln() + 90.0), &sampling, 0).unwrap();
    let Logprobs { chosen, top } = sample.logprobs.unwrap();
    assert_eq!((chosen.id, top.iter().map(|rival| rival.id).collect()), (2, vec![1, 3, 4]));
    for TokenLogprob { id, logprob } in top.into_iter().chain([chosen]) {
        // Logits near 90 are rounded by up to 4e-6.
        assert!((logprob - shares[id as usize].ln()).abs() < 2e-5);
    }
}
