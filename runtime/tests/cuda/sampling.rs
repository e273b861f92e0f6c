//! The sampling of tokens on the device and on the host, against a reference that sorts.

use dsc_runtime::{Adjustment, Error, Sampler, Sampling, Segment, Session};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::bench::{self, LIMITS, ROWS, SUPPORT, Simulator, VOCABULARY};

fn plain() -> Sampling {
    Sampling { temperature: 1.0, ..Sampling::default() }
}

/// A token for each of `tokens`, as the start of a sequence.
fn choose(session: &mut Session, tokens: &[u32], sampling: &Sampling) -> Result<Vec<u32>, Error> {
    let sequence = session.open().unwrap();
    let chosen = bench::sample(session, &[Segment { sequence, tokens, outputs: tokens.len() }], sampling);
    assert_eq!(session.length(sequence), if chosen.is_ok() { tokens.len() } else { 0 });
    session.close(sequence);
    chosen
}

/// The filters as they are defined: sort everything, then cut. Gives each survivor with its weight.
fn survivors(logits: &[f32], sampling: &Sampling) -> Vec<(u32, f64)> {
    let mut logits = logits.to_vec();
    for &Adjustment { token, is_repeated, offset } in &sampling.adjustments {
        let (logit, penalty) =
            (&mut logits[token as usize], if is_repeated { sampling.repetition_penalty } else { 1.0 });
        *logit = (*logit / penalty).min(*logit * penalty) + offset;
    }
    let is_allowed = |id: &usize| sampling.allowed.as_ref().is_none_or(|words| words[id / 32] >> (id % 32) & 1 == 1);
    let mut ids: Vec<usize> = (0..logits.len()).filter(is_allowed).collect();
    ids.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    let best = logits[ids[0]];
    ids.truncate(if sampling.top_k > 0 { sampling.top_k } else { usize::MAX });
    let weigh = |id: usize| (id as u32, f64::from((logits[id] - best) / sampling.temperature).exp());
    let mut kept: Vec<(u32, f64)> = ids.into_iter().map(weigh).collect();
    let mut missing = f64::from(sampling.top_p) * kept.iter().map(|(_, weight)| weight).sum::<f64>();
    kept.retain(|&(_, weight)| {
        let in_nucleus = missing > 0.0;
        missing -= weight;
        in_nucleus && weight >= sampling.min_p.into()
    });
    kept
}

/// The survivor that waits least, with the random numbers that define a seed.
fn draw(logits: &[f32], sampling: &Sampling, position: u32) -> u32 {
    let hash = |seed: u64, counter: u32| {
        let mut bits = seed.wrapping_add((u64::from(counter) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    let stream = hash(hash(sampling.seed, 0), position);
    let wait = |&(id, weight): &(u32, f64)| -(-(hash(stream, id) as f64) / 2f64.powi(64)).ln_1p() / weight;
    survivors(logits, sampling).into_iter().min_by(|a, b| wait(a).total_cmp(&wait(b))).unwrap().0
}

/// Rows in which only these tokens have a chance.
fn rows_with(logits: &[(usize, f32)]) -> Vec<Vec<f32>> {
    let mut row = vec![-1e4; VOCABULARY];
    logits.iter().for_each(|&(id, logit)| row[id] = logit);
    vec![row; ROWS]
}

#[test]
fn the_support_module_spills_on_no_chip() {
    let _simulator = Simulator::lock();
    for sm in [80, 86, 89, 100, 120] {
        assert!(bench::compile(SUPPORT, sm).starts_with(b"\x7fELF"));
    }
}

#[test]
fn draws_agree_with_sorting() {
    let (simulator, mut random) = (Simulator::lock(), ChaCha8Rng::seed_from_u64(1));
    // Coarse steps make ties common, and narrow rows give the last survivor a fair chance.
    let shapes =
        [(1, 1.0), (3, 0.25), (40, 0.25), (1 << 20, 1e-9), (1 << 20, 1e-6), (1 << 20, 3e-5), (900, 0.1), (2, 9.0)];
    let mut row = |(steps, step): (i32, f32)| {
        (0..VOCABULARY).map(|_| random.random_range(-steps..steps) as f32 * step).collect::<Vec<f32>>()
    };
    let rows = shapes.map(&mut row);
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    let tokens: Vec<u32> = (0..ROWS as u32).collect();
    for case in 0..30 {
        // Every row of the batch has settings of its own.
        let mut settings = |case: usize| Sampling {
            logprobs: [None, Some(0), None, Some(3)][case % 4],
            given: None,
            repetition_penalty: random.random_range(1.0..2.0),
            adjustments: (0..VOCABULARY as u32)
                .step_by([2, 400, VOCABULARY][case / 5 % 3])
                .skip(1)
                .map(|token| Adjustment { token, is_repeated: random.random(), offset: random.random_range(-1.0..1.0) })
                .collect(),
            allowed: (case % 7 < 2).then(|| (0..VOCABULARY.div_ceil(32)).map(|_| random.random()).collect()),
            temperature: random.random_range(0.4..3.0),
            top_k: [0, 2, 7, 1500, usize::MAX][case % 5],
            top_p: [1.0, random.random_range(0.001..0.004), random.random_range(0.1..1.0)][case % 3],
            min_p: if random.random_bool(0.7) { 0.0 } else { random.random() },
            seed: random.random(),
        };
        let all: Vec<Sampling> = (0..ROWS).map(|row| settings(case + 11 * row)).collect();
        let sequence = session.open().unwrap();
        let samples = session.step_sampling(&[Segment { sequence, tokens: &tokens, outputs: ROWS }], &all).unwrap();
        session.close(sequence);
        for (position, (sample, sampling)) in samples.into_iter().zip(&all).enumerate() {
            let on_host = Sampler::default().sample(&rows[position], sampling, position).unwrap();
            let expected = draw(&rows[position], sampling, position as u32);
            assert_eq!([sample.token, on_host.token], [expected; 2], "case {case}, row {position}");
            let [found, expected] = [sample, on_host]
                .map(|sample| sample.logprobs.map_or(Vec::new(), |scores| [vec![scores.chosen], scores.top].concat()));
            assert_eq!([found.len(), expected.len()], [sampling.logprobs.map_or(0, |top| top + 1); 2]);
            for (found, expected) in found.into_iter().zip(expected) {
                assert!(found.id == expected.id && (found.logprob - expected.logprob).abs() < 1e-5, "{found:?}");
            }
        }
    }
}

#[test]
fn a_given_token_is_scored_and_only_its_figures_come_back() {
    let simulator = Simulator::lock();
    let rows = rows_with(&[(7, 0.0), (2000, 3f32.ln())]);
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    let (sequence, mut samples) = (session.open().unwrap(), Vec::new());
    let scoring = [Sampling { given: Some(7), logprobs: Some(1), ..Sampling::default() }];
    let segments = [Segment { sequence, tokens: &[0], outputs: 1 }];
    let counts = simulator.count(|| samples = session.step_sampling(&segments, &scoring).unwrap());
    let scores = samples.remove(0).logprobs.unwrap();
    assert_eq!((scores.chosen.id, scores.top[0].id), (7, 2000));
    assert!((scores.chosen.logprob - 0.25f32.ln()).abs() < 1e-6 && counts[5] < 200, "{scores:?} {counts:?}");
}

#[test]
fn filters_cut_ties_exactly_and_keep_the_lower_ids() {
    let simulator = Simulator::lock();
    let rows = rows_with(&[(3, 0.0), (4, -0.0), (1027, 0.0), (2500, 0.0)]);
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    let cases: [(Sampling, &[u32]); 6] = [
        (Sampling::default(), &[3]),
        (Sampling { min_p: 1.0, ..plain() }, &[3, 4, 1027, 2500]),
        (Sampling { top_k: 3, ..plain() }, &[3, 4, 1027]),
        (Sampling { top_p: 0.5, ..plain() }, &[3, 4]),
        (Sampling { top_p: 0.51, ..plain() }, &[3, 4, 1027]),
        (Sampling { top_k: 2, top_p: 0.5, ..plain() }, &[3]),
    ];
    for (sampling, expected) in cases {
        let mut seen = choose(&mut session, &[0; LIMITS.max_rows], &sampling).unwrap();
        seen.sort_unstable();
        seen.dedup();
        assert_eq!(seen, expected, "{sampling:?}");
    }
}

#[test]
fn draws_follow_the_distribution() {
    let simulator = Simulator::lock();
    let shares = [(7, 0.1f32), (1031, 0.6), (2000, 0.3)];
    let rows = rows_with(&shares.map(|(id, share)| (id, 2.0 * share.ln())));
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    let draws =
        |seed| choose(&mut session, &[0; LIMITS.max_rows], &Sampling { temperature: 2.0, seed, ..plain() }).unwrap();
    let drawn: Vec<u32> = (0..10).flat_map(draws).collect();
    for (id, share) in shares {
        let seen = drawn.iter().filter(|&&drawn| drawn as usize == id).count() as f32 / drawn.len() as f32;
        let deviation = (share * (1.0 - share) / drawn.len() as f32).sqrt();
        assert!((seen - share).abs() < 4.0 * deviation, "token {id}: {seen}");
    }
}

#[test]
fn extreme_values_still_give_the_best_token() {
    let simulator = Simulator::lock();
    let rows = rows_with(&[(0, f32::MIN), (1, f32::MAX), (2, 0.0)]);
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    for temperature in [f32::MIN_POSITIVE, 1.0, f32::MAX] {
        let sampling = Sampling { temperature, top_p: f32::MIN_POSITIVE, ..plain() };
        assert_eq!(choose(&mut session, &[0; 2], &sampling).unwrap(), [1; 2]);
        assert_eq!(Sampler::default().sample(&rows[0], &sampling, 0).unwrap().token, 1);
    }
}

#[test]
fn logits_that_are_not_finite_are_errors() {
    let simulator = Simulator::lock();
    let mut rows = rows_with(&[(5, 0.0)]);
    (rows[1][1300], rows[2][1300], rows[3][1300]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    let mut session = bench::start(&simulator, bench::executable(), &rows).unwrap();
    for sampling in [Sampling::default(), plain()] {
        for token in 1..4 {
            let refusal = choose(&mut session, &[0, token], &sampling);
            assert!(matches!(refusal, Err(Error::NonFiniteLogits { token: 1300, .. })), "{refusal:?}");
        }
        assert_eq!(choose(&mut session, &[0, 4], &sampling).unwrap(), [5, 5]);
    }
}
