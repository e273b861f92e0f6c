//! Rings, reach dimensions, and the truncations and steps that they rule out.

use dsc_abi::executable::{Cache, Call};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::Footprint;

const RING: Cache = Cache::Ring { entry_bytes: 6, positions: POSITIONS, window: WINDOW };
const POSITIONS: usize = 17;
const WINDOW: usize = 5;
const LIMITS: Limits = Limits { max_context: 100, max_batch: 3, max_rows: 12, max_outputs: 4 };

/// Each plan has a call for each reach.
fn model(caches: &[Cache], reaches: &[usize]) -> Executable {
    let mut executable = Executable { caches: caches.to_vec(), limits: LIMITS, ..fixtures::executable() };
    for plan in &mut executable.plans {
        let call = plan.launches[0][0].clone();
        plan.launches[0].extend(reaches.iter().map(|&reach| Call { dim: TokenDim::Reach(reach), ..call.clone() }));
    }
    executable
}

#[test]
fn rings_take_what_the_footprint_says_at_any_context() {
    let mut executable = model(&[RING], &[]);
    executable.limits.max_context = 1 << 20;
    let limits = Limits { max_batch: 2, ..executable.limits };
    let mut session = start(executable, |options| options.limits = limits).unwrap();
    assert_eq!(Footprint::of(session.executable(), limits, 1).cache_bytes, 2 * 17 * 6);
    assert_eq!(buffers(&mut session).pools[0].len(), 2 * 17 * 6);

    let [_, sequence] = [(); 2].map(|()| session.open().unwrap());
    session.kv_managers[0].commit(sequence, (1 << 20) - 1);
    buffers(&mut session).pools[0][(17 + ((1 << 20) - 1) % 17) * 6..][..6].copy_from_slice(b"latest");
    let mut seen = Vec::new();
    let mut observe = |_, memory: &Memory<'_>| {
        seen = memory.cached(0, sequence, (1 << 20) - 1).to_vec();
        ControlFlow::Continue(())
    };
    session.step_observed(0, &[segment(sequence, &[1], 1)], &mut observe).unwrap();
    assert_eq!((&seen[..], session.length(sequence)), (&b"latest"[..], 1 << 20));
}

#[test]
fn refusals_name_their_cause() {
    let mut session = start(model(&[RING], &[4]), |_| {}).unwrap();
    let sequence = session.open().unwrap();
    session.hint_first_output(sequence, 23);
    session.step(&[segment(sequence, &[1; 12], 0)]).unwrap();
    let message = session.step(&[segment(sequence, &[1], 1)]).unwrap_err().to_string();
    assert!(message.contains("logits at position 12") && message.contains("none before 23"), "{message}");
    session.step(&[segment(sequence, &[1; 12], 1)]).unwrap();
    assert!(matches!(session.truncate(sequence, 10), Err(Error::WindowOverwritten { length: 10 })));
    assert!(matches!(session.truncate(sequence, 22), Err(Error::RowsSkipped { length: 22 })));
    session.truncate(sequence, 23).unwrap();
}

/// A sequence that remembers everything.
#[derive(Default)]
struct Oracle {
    /// For each position, the reaches that skipped it.
    skipped: Vec<Vec<usize>>,
    /// The position that each entry of the ring holds.
    ring: [Option<usize>; POSITIONS],
    hinted: usize,
}

impl Oracle {
    fn has_window_before(&self, length: usize) -> bool {
        (length.saturating_sub(WINDOW - 1)..length).all(|position| self.ring[position % POSITIONS] == Some(position))
    }

    fn has_rows_before(&self, first_output: usize) -> bool {
        let mut earlier = self.skipped.iter().enumerate().take(first_output);
        earlier.all(|(position, reaches)| reaches.iter().all(|reach| position + reach < first_output))
    }
}

#[test]
fn cuts_are_refused_exactly_when_something_is_lost() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let paged = Cache::Paged { page_bytes: 64 };
    let memoryless = Cache::Ring { entry_bytes: 1, positions: 12, window: 1 };
    let models: [(&[Cache], &[usize]); 4] =
        [(&[paged, memoryless], &[0]), (&[RING], &[]), (&[], &[3, 9]), (&[paged, RING], &[0, 4, 8])];
    for (caches, reaches) in models {
        let mut session = start(model(caches, reaches), |options| options.threads = 1).unwrap();
        let mut sequences = [(); 2].map(|()| (session.open().unwrap(), Oracle::default()));
        let mut refused_cuts = 0;
        for _ in 0..20_000 {
            let (id, oracle) = &mut sequences[random.random_range(0..2)];
            let length = oracle.skipped.len();
            match random.random_range(0..20) {
                0 => {
                    session.close(*id);
                    (*id, *oracle) = (session.open().unwrap(), Oracle::default());
                }
                1..3 => {
                    let position = (length + random.random_range(0..40)).saturating_sub(5);
                    session.hint_first_output(*id, position);
                    oracle.hinted = oracle.hinted.max(position);
                }
                3..9 => {
                    let asked = (length + 2).saturating_sub(random.random_range(0..25));
                    let kept = asked.min(length);
                    let is_sound =
                        oracle.has_rows_before(kept) && (!caches.contains(&RING) || oracle.has_window_before(kept));
                    assert_eq!(session.truncate(*id, asked).is_ok(), is_sound);
                    if is_sound {
                        oracle.skipped.truncate(kept);
                        oracle.hinted = 0;
                    }
                    refused_cuts += usize::from(!is_sound);
                }
                _ => take_random_step(&mut session, *id, oracle, reaches, &mut random),
            }
            assert_eq!(session.length(*id), oracle.skipped.len());
        }
        assert_eq!(refused_cuts > 0, reaches != [0]);
    }
}

fn take_random_step(
    session: &mut Session,
    id: SequenceId,
    oracle: &mut Oracle,
    reaches: &[usize],
    random: &mut ChaCha8Rng,
) {
    let (start, added) = (oracle.skipped.len(), random.random_range(1..=LIMITS.max_rows));
    let (end, outputs) = (start + added, random.random_range(0..3).min(added));
    let first_output = if outputs > 0 { end - outputs } else { end.max(oracle.hinted) };
    let verdict = if random.random_ratio(1, 6) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    match session.step_observed(1, &[segment(id, &[1; 12][..added], outputs)], &mut |_, _| verdict) {
        Err(Error::ContextFull { .. }) => return assert!(end > LIMITS.max_context),
        Err(Error::BrokenPromise { .. }) => return assert!(outputs > 0 && first_output < oracle.hinted),
        outcome => outcome.unwrap(),
    }
    assert!(oracle.has_rows_before(first_output));
    for &reach in reaches {
        let rows = session.tables.rows(session.tables.layout(1).dim(TokenDim::Reach(reach)));
        assert_eq!(rows, (start..end).filter(|position| position + reach >= first_output).count());
    }
    for position in start..end {
        oracle.ring[position % POSITIONS] = Some(position);
        if verdict.is_continue() {
            oracle.skipped.push(reaches.iter().copied().filter(|reach| position + reach < first_output).collect());
        }
    }
}
