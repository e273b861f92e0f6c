mod rings;

use std::ops::ControlFlow;

use dsc_abi::{Limits, TokenDim};

use super::*;
use crate::buffers::Buffers;
use crate::{Footprint, Memory, Sampling, Segment, fixtures};

fn start(executable: Executable, adjust: impl FnOnce(&mut SessionOptions)) -> Result<Session> {
    let mut options = SessionOptions::new(&executable);
    adjust(&mut options);
    let weights = Weights::random(&fixtures::executable().weights, 1, Vec::new())?;
    Session::new(Arc::new(executable), Arc::new(weights), options)
}

fn session() -> Session {
    start(fixtures::executable(), |_| {}).unwrap()
}

fn buffers(session: &mut Session) -> &mut Buffers {
    session.backend.buffers(0, 0, &session.kv_managers[0]).unwrap()
}

fn segment(sequence: SequenceId, tokens: &[u32], outputs: usize) -> Segment<'_> {
    Segment { sequence, tokens, outputs }
}

#[test]
fn a_session_can_move_to_another_thread() {
    let mut session = session();
    let sequence = session.open().unwrap();
    let thread = std::thread::spawn(move || session.step(&[segment(sequence, &[1, 2], 2)]).unwrap().len());
    assert_eq!(thread.join().unwrap(), 100);
}

#[test]
fn what_cannot_run_here_is_refused_by_name() {
    type Case = (fn(&mut Executable), fn(&mut SessionOptions), &'static str);
    let cases: [Case; 8] = [
        (|e| fixtures::cpu_code(e).architecture = "vax".into(), |_| {}, "compiled for vax"),
        (|e| fixtures::cpu_code(e).features = vec!["avx9000".into()], |_| {}, "a CPU with avx9000"),
        (|e| e.plans.clear(), |_| {}, "inconsistent"),
        (|e| e.weights[0].shape.push(2), |_| {}, "another compiled model"),
        (|e| e.arena_bytes = 200_000_000_000_000, |_| {}, "arena 200.0 TB"),
        (|_| {}, |o| o.threads = 0, "0 threads"),
        (|_| {}, |o| o.limits.max_context = 101, "--max-context is 101"),
        (|_| {}, |o| o.limits.max_batch = 0, "--max-batch is 0"),
    ];
    for (spoil, adjust, expected) in cases {
        let mut executable = fixtures::executable();
        spoil(&mut executable);
        let message = start(executable, adjust).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn lower_limits_shrink_the_pools_as_the_footprint_says() {
    let limits = Limits { max_context: 65, max_batch: 2, max_rows: 3, max_outputs: 1 };
    let mut session = start(fixtures::executable(), |options| options.limits = limits).unwrap();
    let footprint = Footprint::of(session.executable(), limits, 1);
    assert_eq!((footprint.weight_bytes, footprint.cache_bytes), (12, 2 * 128 * 4));
    assert_eq!(buffers(&mut session).pools[0].len() as u64, footprint.cache_bytes);
    assert_eq!(buffers(&mut session).arena.len() as u64, footprint.arena_bytes);
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut session = session();
    let [a, b, closed] = [(); 3].map(|()| session.open().unwrap());
    session.close(closed);
    session.step(&[segment(a, &[1; 70], 0)]).unwrap();
    let one = segment(b, &[1], 1);
    let cases: [(&[Segment<'_>], &str); 10] = [
        (&[], "no tokens"),
        (&[one, segment(a, &[], 0)], "no tokens"),
        (&[one, segment(closed, &[1], 0)], "not open"),
        (&[one, one], "twice"),
        (&[one; 4], "4 sequences"),
        (&[segment(b, &[1, 50], 0)], "token id 50 is outside the vocabulary of 50"),
        (&[one, segment(a, &[1; 31], 0)], "70 tokens and 31 more do not fit in 100"),
        (&[segment(b, &[1; 81], 0)], "81 tokens, and the limit is 80"),
        (&[segment(b, &[1], 2)], "2 rows of logits where the limit is 1"),
        (&[one, segment(a, &[1; 4], 4)], "5 rows of logits where the limit is 4"),
    ];
    for (segments, expected) in cases {
        let message = session.step(segments).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert_eq!((session.length(a), session.length(b)), (70, 0));
    }
}

#[test]
fn sampling_that_does_not_suit_its_step_is_refused() {
    let mut session = session();
    let sequence = session.open().unwrap();
    let adjusting = |tokens: [u32; 2]| {
        let adjustments = tokens.map(|token| crate::Adjustment { token, is_repeated: false, offset: 1.0 }).into();
        vec![Sampling { adjustments, ..Sampling::default() }]
    };
    let masking = |words: &[u32]| vec![Sampling { allowed: Some(words.into()), ..Sampling::default() }];
    let hot = vec![Sampling { temperature: f32::NAN, ..Sampling::default() }];
    for rows in [Vec::new(), hot, adjusting([3, 3]), adjusting([3, 50]), masking(&[1]), masking(&[0, 1 << 18])] {
        let refusal = session.step_sampling(&[segment(sequence, &[1], 1)], &rows);
        assert!(matches!(refusal, Err(Error::BadSampling { .. })) && session.length(sequence) == 0, "{rows:?}");
    }
    assert_eq!(session.step_sampling(&[segment(sequence, &[1], 1)], &masking(&[0, 1 << 17])).unwrap()[0].token, 49);
}

#[test]
fn non_finite_logits_are_not_committed() {
    let mut session = session();
    let sequence = session.open().unwrap();
    buffers(&mut session).arena[64 + 4 * 57..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    assert!(matches!(session.step(&[segment(sequence, &[1, 2], 2)]), Err(Error::NonFiniteLogits { token: 7, .. })));
    assert_eq!((session.length(sequence), session.kv_managers[0].pages(sequence).len()), (0, 0));
    assert_eq!(session.step(&[segment(sequence, &[1, 2], 1)]).unwrap(), [0.0; 50]);
}

#[test]
fn an_observer_sees_reserved_pages_and_may_abandon_the_step() {
    let mut session = session();
    let sequence = session.open().unwrap();
    let segments = [segment(sequence, &[1; 65], 1)];
    for (verdict, length) in [(ControlFlow::Break(()), 0), (ControlFlow::Continue(()), 65)] {
        let mut seen = Vec::new();
        let mut observe = |launch, memory: &Memory<'_>| {
            seen.push((launch, memory.arena().len(), memory.cached(0, sequence, 64).len()));
            verdict
        };
        assert!(matches!(session.step_observed(0, &segments, &mut observe), Err(Error::TooManyRows { .. })));
        assert!(matches!(session.step_observed(2, &segments, &mut observe), Err(Error::UnknownPlan { .. })));
        session.step_observed(1, &segments, &mut observe).unwrap();
        assert_eq!((seen, session.length(sequence)), (vec![(0, 4096, 256)], length));
    }
}

/// Steps whose kernels are jumps to Rust functions.
#[cfg(target_arch = "x86_64")]
mod dispatch {
    use std::sync::Mutex;

    use super::*;
    use dsc_abi::TokenDim;
    use dsc_abi::cpu::{KernelFn, WorkItem};
    use dsc_abi::executable::{Argument, Blocks, Call, CpuKernel, Field};

    /// Call, first row, rows, group, the first row's token, and tile.
    static ITEMS: Mutex<Vec<[usize; 6]>> = Mutex::new(Vec::new());

    /// Takes the arena, the call's number and a table of tokens. Its prologue stages what identifies the block.
    unsafe extern "C" fn record(item: *const WorkItem) {
        // SAFETY: the runtime keeps to the contract, and the test passes the arguments above.
        unsafe {
            let &WorkItem { arguments, scratch, first_row, rows, group, tile, run_prologue, .. } = &*item;
            let call = *(*arguments.add(1)).cast::<u32>() as usize;
            let token = *(*arguments.add(2)).cast::<i32>().add(first_row) as usize;
            let stage = scratch.cast::<[usize; 2]>();
            if run_prologue != 0 {
                *stage = [call, first_row];
            }
            let [call, first_row] = *stage;
            ITEMS.lock().unwrap().push([call, first_row, rows, group, token, tile]);
        }
    }

    unsafe extern "C" fn write_starts(item: *const WorkItem) {
        // SAFETY: the first argument is the arena, and the call has one item.
        unsafe { *(*(*item).arguments).cast_mut().cast::<[u32; 4]>() = [0, 1, 1, 6] };
    }

    /// `mov rax, target; jmp rax`
    fn jump(target: KernelFn) -> CpuKernel {
        let code = [&[0x48, 0xb8][..], &(target as usize).to_le_bytes(), &[0xff, 0xe0]].concat();
        CpuKernel { code, scratch_bytes: 16 }
    }

    #[test]
    fn kernels_get_every_tile_of_every_block_once() {
        let call = |number, dim, blocks| {
            let arguments = vec![
                Argument::Arena { offset: 0, bytes: 16 },
                Argument::Constant(number),
                Argument::Table(dim, Field::Token),
            ];
            Call {
                kernel: 0,
                arguments,
                dim,
                blocks,
                rows_per_block: 4,
                tiles: 5,
                threads: None,
                depends_on: Vec::new(),
            }
        };
        let mut executable = fixtures::executable();
        executable.kernels = vec!["record".to_owned(), "write_starts".to_owned()];
        fixtures::cpu_code(&mut executable).kernels = vec![jump(record), jump(write_starts)];
        executable.constants = (0..5).map(|number| vec![number]).collect();
        executable.plans[1].launches = vec![
            vec![Call { kernel: 1, tiles: 1, ..call(0, TokenDim::Outputs, Blocks::Rows { fan_out: 1 }) }],
            vec![call(4, TokenDim::Long(9), Blocks::Rows { fan_out: 1 })],
            vec![
                call(0, TokenDim::Tokens, Blocks::Groups { argument: 0, count: 3 }),
                call(1, TokenDim::Tokens, Blocks::Sequences),
                call(4, TokenDim::Short(1), Blocks::Sequences),
                call(2, TokenDim::Outputs, Blocks::Rows { fan_out: 3 }),
            ],
            vec![call(3, TokenDim::Long(2), Blocks::Sequences)],
        ];
        let blocks = [
            [0, 0, 1, 0, 10],
            [0, 1, 2, 2, 20],
            [0, 3, 3, 2, 22],
            [1, 0, 1, 0, 10],
            [1, 1, 2, 0, 20],
            [1, 3, 3, 0, 22],
            [2, 0, 3, 0, 24],
            [3, 0, 2, 0, 20],
            [3, 2, 3, 0, 22],
        ];
        let items = |[call, first, rows, group, token]: [usize; 5]| {
            (0..5).map(move |tile| [call, first, rows, group, token, tile])
        };
        for threads in 1..=5 {
            let mut session = start(executable.clone(), |options| options.threads = threads).unwrap();
            let [a, b] = [(); 2].map(|()| session.open().unwrap());
            for _ in 0..10 {
                session.step(&[segment(a, &[10], 0), segment(b, &[20, 21, 22, 23, 24], 1)]).unwrap();
                let mut seen = std::mem::take(&mut *ITEMS.lock().unwrap());
                seen.sort_unstable();
                assert_eq!(seen, Vec::from_iter(blocks.into_iter().flat_map(items)));
            }
            assert_eq!((session.length(a), session.length(b)), (10, 50));
        }
    }
}
