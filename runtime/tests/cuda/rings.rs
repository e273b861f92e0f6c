//! Rings and reach dimensions on a device.

use std::ops::ControlFlow;

use dsc_abi::TokenDim;
use dsc_abi::executable::{Argument, Cache, Code, CudaLaunch, Field};
use dsc_runtime::{Memory, Sampling, SequenceId, Session};

use crate::bench::{self, LIMITS, Simulator};
use crate::steps::{rows, segment, successor};

const WINDOW: usize = 4;
const POSITIONS: usize = WINDOW - 1 + LIMITS.max_rows;

/// The model with more caches: ring `n` takes the rows of a reach of `n`, for each `n` from 1 to `rings`.
fn session(simulator: &Simulator, rings: usize) -> Session {
    let mut executable = bench::executable();
    executable.constants.push(vec![POSITIONS as u32]);
    let Code::Cuda(code) = &mut executable.code else { unreachable!() };
    for ring in 1..=rings {
        executable.caches.push(Cache::Ring { entry_bytes: 12, positions: POSITIONS, window: WINDOW });
        let (dim, fields) =
            (TokenDim::Reach(ring), [Field::Slot, Field::Position, Field::Token, Field::RowIn(TokenDim::Tokens)]);
        let tables = fields.map(|field| Argument::Table(dim, field));
        let arguments = [&[Argument::Cache(ring), Argument::Constant(1)], &tables[..], &[Argument::Runs(dim)]].concat();
        for (launches, plan) in code.launches.iter_mut().zip(&mut executable.plans) {
            launches.push(CudaLaunch { function: 2, blocks: vec![1], arguments: arguments.clone() });
            plan.launches.push(Vec::new());
        }
    }
    bench::start(simulator, executable, &rows()).unwrap()
}

/// The token, position and row that a ring holds for each of these positions.
fn entries(session: &mut Session, ring: usize, sequence: SequenceId, positions: &[usize]) -> Vec<[u32; 3]> {
    let mut seen = Vec::new();
    let mut observe = |_, memory: &Memory<'_>| {
        let entry = |&position| {
            let words = memory.cached(ring, sequence, position).as_chunks().0;
            [0, 1, 2].map(|word| u32::from_le_bytes(words[word]))
        };
        seen = positions.iter().map(entry).collect();
        ControlFlow::Break(())
    };
    session.step_observed(0, &[segment(sequence, &[0], 0)], &mut observe).unwrap();
    seen
}

#[test]
fn rings_get_only_the_rows_in_reach() {
    let simulator = Simulator::lock();
    let mut session = session(&simulator, 2);
    let [a, b] = [(); 2].map(|()| session.open().unwrap());
    session.step(&[segment(a, &[1; 4], 4), segment(b, &[2; 4], 4)]).unwrap();
    [a, b].into_iter().for_each(|sequence| session.truncate(sequence, 0).unwrap());

    session.hint_first_output(a, 5);
    session.step(&[segment(b, &[10, 11, 12, 13], 1), segment(a, &[20, 21, 22, 23], 0)]).unwrap();
    assert_eq!(entries(&mut session, 1, b, &[1, 2, 3]), [[2, 1, 5], [12, 2, 2], [13, 3, 3]]);
    assert_eq!(entries(&mut session, 2, b, &[0, 1]), [[2, 0, 4], [11, 1, 1]]);
    assert_eq!(entries(&mut session, 1, a, &[3]), [[1, 3, 3]]);
    assert_eq!(entries(&mut session, 2, a, &[2, 3]), [[1, 2, 2], [23, 3, 7]]);
    assert!(session.step(&[segment(a, &[1], 1)]).is_err() && session.truncate(b, 2).is_err());

    // One token that is no output is in the longer reach alone, even straight after a token was sampled.
    session.truncate(a, 0).unwrap();
    let token = bench::sample(&mut session, &[segment(a, &[5], 1)], &Sampling::default()).unwrap()[0];
    session.hint_first_output(a, 3);
    bench::sample(&mut session, &[segment(a, &[token], 0)], &Sampling::default()).unwrap();
    assert_eq!([1, 2].map(|ring| entries(&mut session, ring, a, &[1])[0]), [[1, 1, 1], [token, 1, 0]]);
}

#[test]
fn decoding_through_sixty_reaches_sends_nothing_and_wraps_around() {
    let simulator = Simulator::lock();
    let mut session = session(&simulator, 60);
    let [_, sequence] = [(); 2].map(|()| session.open().unwrap());
    let mut token = bench::sample(&mut session, &[segment(sequence, &[2; 64], 1)], &Sampling::default()).unwrap()[0];
    let mut expected = Vec::new();
    for position in 64..70 {
        expected.push([token, position, 0]);
        let counts = simulator
            .count(|| drop(bench::sample(&mut session, &[segment(sequence, &[token], 1)], &Sampling::default())));
        // The first step in the plan for one token sends its 300 tables, of 64 bytes each.
        assert!(counts[4] <= if position == 64 { 20_000 } else { 0 }, "{counts:?}");
        token = successor(token);
    }
    for ring in [1, 60] {
        assert_eq!(entries(&mut session, ring, sequence, &[64, 65, 66, 67, 68, 69]), expected);
    }
    session.step(&[segment(sequence, &[1], 1)]).unwrap();
    let sent = simulator.count(|| drop(session.step(&[segment(sequence, &[2], 1)])))[4];
    assert!((1..8192).contains(&sent), "{sent}");
}
