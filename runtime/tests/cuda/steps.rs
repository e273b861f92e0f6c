//! What steps do on a device, what they cost, and what is refused.

use std::ops::ControlFlow;
use std::sync::Arc;

use dsc_abi::executable::{Cache, Code, Part, Role, Weight};
use dsc_abi::{Format, Limits};
use dsc_runtime::cuda::{self, CudaError};
use dsc_runtime::{Error, Footprint, Memory, Random, Sampling, Segment, SequenceId, Session, SessionOptions, Weights};
use miette::Diagnostic;

use crate::bench::{self, LIMITS, ROWS, Simulator, VOCABULARY};

/// The best token after `token` is `successor(token)`.
pub(crate) fn successor(token: u32) -> u32 {
    (token % ROWS as u32) * 301 + 3
}

pub(crate) fn rows() -> Vec<Vec<f32>> {
    let logit = |token, id| if id == successor(token) { 50.0 } else { (id % 7) as f32 };
    (0..ROWS as u32).map(|token| (0..VOCABULARY as u32).map(|id| logit(token, id)).collect()).collect()
}

fn session(simulator: &Simulator) -> Session {
    bench::start(simulator, bench::executable(), &rows()).unwrap()
}

pub(crate) fn segment(sequence: SequenceId, tokens: &[u32], outputs: usize) -> Segment<'_> {
    Segment { sequence, tokens, outputs }
}

#[test]
fn steady_decoding_is_one_graph_launch_and_moves_only_token_ids() {
    let simulator = Simulator::lock();
    for sampling in [Sampling::default(), Sampling { temperature: 1.0, top_k: 5, ..Sampling::default() }] {
        let mut session = session(&simulator);
        let [_, sequence] = [(); 2].map(|()| session.open().unwrap());
        let mut token = bench::sample(&mut session, &[segment(sequence, &[2; 60], 1)], &sampling).unwrap()[0];
        let mut decode = |token: u32| {
            let mut chosen = 0;
            let segments = [segment(sequence, std::slice::from_ref(&token), 1)];
            let counts = simulator.count(|| chosen = bench::sample(&mut session, &segments, &sampling).unwrap()[0]);
            assert_eq!(chosen, successor(token));
            (chosen, counts)
        };
        token = decode(token).0;
        // These cross into the second page.
        for _ in 0..8 {
            let (chosen, counts) = decode(token);
            assert_eq!(counts, [0, 1, 0, 0, 0, 4]);
            token = chosen;
        }
        assert_eq!(decode(token + 1).1, [0, 1, 0, 0, 4, 4]);
    }
}

#[test]
fn kinds_of_step_can_take_turns_on_any_thread() {
    let simulator = Simulator::lock();
    let (mut session, rows) = (session(&simulator), rows());
    assert_eq!(session.device_name(), cuda::probe().unwrap().devices[0].name);
    let [a, b] = [(); 2].map(|()| session.open().unwrap());
    let take_turns = move || {
        for _ in 0..3 {
            let logits = session.step(&[segment(b, &[1, 2, 3], 2), segment(a, &[4; 30], 1)]).unwrap();
            assert_eq!(logits, [&rows[2][..], &rows[3], &rows[4]].concat());
            for _ in 0..2 {
                let chosen =
                    bench::sample(&mut session, &[segment(a, &[5], 1), segment(b, &[6], 1)], &Sampling::default());
                assert_eq!(chosen.unwrap(), [5, 6].map(successor));
            }
            assert!(bench::sample(&mut session, &[segment(a, &[1, 1], 0)], &Sampling::default()).unwrap().is_empty());
            assert_eq!(
                bench::sample(&mut session, &[segment(b, &[7], 1)], &Sampling::default()).unwrap(),
                [successor(7)]
            );
            session.truncate(b, session.length(b) - 2).unwrap();
            assert_eq!(session.step(&[segment(b, &[0], 1)]).unwrap(), rows[0]);
        }
        [a, b].map(|sequence| session.length(sequence))
    };
    assert_eq!(std::thread::spawn(take_turns).join().unwrap(), [102, 15]);
}

#[test]
fn an_observer_sees_copies_of_the_arena_and_the_pages() {
    let simulator = Simulator::lock();
    let mut session = session(&simulator);
    let [_, sequence] = [(); 2].map(|()| session.open().unwrap());
    session.step(&[segment(sequence, &[0; 63], 0)]).unwrap();
    let number = |bytes: &[u8], index: usize| f32::from_le_bytes(bytes.as_chunks().0[index]);
    let mut seen = Vec::new();
    let mut observe = |launch, memory: &Memory<'_>| {
        let best = number(&memory.arena()[64..], successor(2) as usize);
        seen.push((launch, number(memory.cached(0, sequence, 65), 1), best == 50.0));
        ControlFlow::Continue(())
    };
    session.step_observed(1, &[segment(sequence, &[0, 1, 2], 1)], &mut observe).unwrap();
    assert_eq!((seen, session.length(sequence)), (vec![(0, 65.0, false), (1, 65.0, true)], 66));
}

#[test]
fn a_session_takes_the_memory_of_its_footprint_and_gives_it_back() {
    let simulator = Simulator::lock();
    let free = || cuda::probe().unwrap().devices[0].free_bytes;
    let before = free();
    let session = session(&simulator);
    // The driver may round each of the two allocations up to its alignment.
    let planned = Footprint::of(session.executable(), LIMITS, 1).total();
    assert!((planned..planned + 1024).contains(&(before - free())), "{planned} {}", before - free());
    drop(session);
    assert_eq!(free(), before);
}

#[test]
fn too_little_memory_is_said_before_any_upload_with_a_context_that_fits() {
    let simulator = Simulator::lock();
    let mut executable = bench::executable();
    (executable.caches[0], executable.limits.max_context) = (Cache::Paged { page_bytes: 64 << 20 }, 1 << 20);
    let mut refusal = None;
    assert_eq!(simulator.count(|| refusal = bench::start(&simulator, executable.clone(), &rows()).err()), [0; 6]);
    let refusal = refusal.unwrap();
    let Error::Cuda(CudaError::DoesNotFit { free, fitting_context: Some(context), .. }) = refusal else {
        panic!("{refusal}")
    };
    assert!(refusal.to_string().contains("caches 2.2 TB"), "{refusal}");
    assert_eq!(refusal.help().unwrap().to_string(), format!("`max_context = {context}` would fit"));
    let total = |max_context| Footprint::of(&executable, Limits { max_context, ..LIMITS }, 1).total();
    assert!(total(context) <= free && total(context + 128) > free);
}

#[test]
fn a_table_counts_towards_device_memory() {
    let simulator = Simulator::lock();
    let mut executable = bench::executable();
    executable.weights.push(Weight {
        part: Part::Whole,
        name: "table".into(),
        slice: None,
        format: Format::Encoded(dsc_abi::Encoding::Q8),
        shape: vec![800_000_000, 256],
        role: Role::Table,
    });
    let weights = Arc::new(
        Weights::random_with(&executable.weights, Random { seed: 0, overlaps: true, ..Random::default() }, Vec::new())
            .unwrap(),
    );
    let (options, mut refusal) = (SessionOptions::new(&executable), None);
    assert_eq!(simulator.count(|| refusal = Session::new(Arc::new(executable), weights, options).err()), [0; 6]);
    let message = refusal.unwrap().to_string();
    assert!(message.contains("of device memory (weights 204.8 GB"), "{message}");
}

#[test]
fn a_failed_call_is_named_with_its_cause() {
    let simulator = Simulator::lock();
    let mut executable = bench::executable();
    let Code::Cuda(code) = &mut executable.code else { unreachable!() };
    code.functions[0].name = "absent".into();
    let message = bench::start(&simulator, executable, &rows()).unwrap_err().to_string();
    assert!(
        message.starts_with("the CUDA call cuModuleGetFunction failed") && message.contains("NOT_FOUND"),
        "{message}"
    );
}
