//! Tests that windows, compressed entries, unfinished groups and token histories are right however steps are cut and
//! sequences are interleaved.

use std::sync::LazyLock;

use dsc::Target;
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, Numerics, compile};
use dsc_ir::Format;
use dsc_passes::Passes;
use dsc_runtime::{Error, Segment, SequenceId, Session, SessionOptions};

use crate::conformance::Case;
use crate::support::{case_weights, program, tiny};

/// Limits with a small chunk, which makes rings wrap often.
const LIMITS: Limits = Limits { max_context: 512, max_batch: 2, max_rows: 40, max_outputs: 2 };

/// Runs `test` on each case, with caches in f32 and packed.
///
/// Only in f32 does a case go on past its prompt, of 111 tokens or more: other tokens bring ties in rounding.
fn for_each_model(limits: Limits, test: impl Fn(&Case, &mut Session, &str)) {
    static CASES: LazyLock<Vec<(&str, Numerics, Case)>> = LazyLock::new(|| {
        let both = |name| {
            let mut exact = Case::with_logits(name, "logits");
            exact.lengthen(name, 9 * 32);
            let packed = Numerics { cache: Format::F16, ..Numerics::EXACT };
            [(name, Numerics::EXACT, exact), (name, packed, Case::with_logits(name, "logits_cache_rounded"))]
        };
        ["v41-text", "v41-engram"].into_iter().flat_map(both).collect()
    });
    for (name, numerics, case) in CASES.iter() {
        let options = CompileOptions { target: Target::Cpu, limits, passes: Passes::ALL };
        let executable = compile(&program(&tiny(name), *numerics), options).unwrap();
        let weights = case_weights(name, &executable);
        // These take thousands of tiny steps, in which threads would only wait for each other.
        let options = SessionOptions { threads: 1, ..SessionOptions::new(&executable) };
        test(case, &mut Session::new(executable.into(), weights, options).unwrap(), &format!("{name}, {numerics:?}"));
    }
}

/// Feeds the case's prompt up to `end`, in as few steps as fit, and checks the last position's logits.
#[track_caller]
fn feed(case: &Case, session: &mut Session, sequence: SequenceId, end: usize, context: &str) {
    let mut chunks = case.prompt_ids[session.length(sequence)..end].chunks(LIMITS.max_rows).peekable();
    while let Some(tokens) = chunks.next() {
        let outputs = usize::from(chunks.peek().is_none());
        let logits = session.step(&[Segment { sequence, tokens, outputs }]).unwrap();
        if outputs > 0 {
            case.assert_rows(end - 1, logits, context);
        }
    }
}

#[test]
fn every_row_is_right_in_splits_of_31_and_1_and_in_runs_of_32() {
    for_each_model(Limits { max_outputs: LIMITS.max_rows, ..LIMITS }, |case, session, context| {
        for split in [&[31, 1][..], &[32; 5], &[32; 9]] {
            let sequence = session.open().unwrap();
            for &len in split {
                let start = session.length(sequence);
                let len @ 1.. = len.min(case.prompt_ids.len() - start) else { break };
                let segment = Segment { sequence, tokens: &case.prompt_ids[start..start + len], outputs: len };
                case.assert_rows(start, session.step(&[segment]).unwrap(), context);
            }
            session.close(sequence);
        }
    });
}

/// Two pages and a bit hold every kind of boundary: of a window, a group, a block, a ring and a page.
#[test]
fn a_chunk_may_end_at_any_position() {
    for_each_model(LIMITS, |case, session, context| {
        for cut in 1..=131.min(case.prompt_ids.len() - 2) {
            let sequence = session.open().unwrap();
            for end in [cut, cut + 1, case.prompt_ids.len().min(cut + 20)] {
                feed(case, session, sequence, end, &format!("{context}, cut at {cut}"));
            }
            session.close(sequence);
        }
    });
}

#[test]
fn skipping_for_a_hinted_position_changes_nothing_from_there_on() {
    for_each_model(LIMITS, |case, session, context| {
        for end in [41, 86, 161, 200, 259].into_iter().filter(|end| end + 25 <= case.prompt_ids.len()) {
            let sequence = session.open().unwrap();
            session.hint_first_output(sequence, end - 1);
            (end..end + 25).for_each(|end| feed(case, session, sequence, end, context));
            session.close(sequence);
        }

        let sequence = session.open().unwrap();
        session.hint_first_output(sequence, 200);
        session.step(&[Segment { sequence, tokens: &case.prompt_ids[..40], outputs: 0 }]).unwrap();
        let early = session.step(&[Segment { sequence, tokens: &case.prompt_ids[40..50], outputs: 1 }]);
        assert!(matches!(early, Err(Error::BrokenPromise { .. })), "{context}: no row was skipped");
    });
}

#[test]
fn a_slot_keeps_nothing_from_its_last_use() {
    for_each_model(Limits { max_batch: 1, max_outputs: 1, ..LIMITS }, |case, session, context| {
        let other: Vec<u32> = case.prompt_ids.iter().rev().copied().take(151).collect();
        let mut sequence = session.open().unwrap();
        for is_reopened in [false, true] {
            for tokens in other.chunks(LIMITS.max_rows) {
                session.step(&[Segment { sequence, tokens, outputs: 1 }]).unwrap();
            }
            if is_reopened {
                session.close(sequence);
                sequence = session.open().unwrap();
            } else {
                session.truncate(sequence, 0).unwrap();
            }
            [1, 2, 3, 70].into_iter().for_each(|end| feed(case, session, sequence, end, context));
        }
    });
}

#[test]
fn a_sequence_is_cut_back_as_far_as_its_rings_allow() {
    for_each_model(LIMITS, |case, session, context| {
        let sequence = session.open().unwrap();
        feed(case, session, sequence, 61, context);
        for _ in 0..6 {
            session.step(&[Segment { sequence, tokens: &[7], outputs: 1 }]).unwrap();
        }
        assert!(matches!(session.truncate(sequence, 15), Err(Error::WindowOverwritten { .. })), "{context}");
        session.truncate(sequence, 61).unwrap();
        [62, 63, 100].into_iter().for_each(|end| feed(case, session, sequence, end, context));
    });
}

#[test]
fn interleaved_sequences_leave_each_other_alone() {
    for_each_model(LIMITS, |case, session, context| {
        let vocabulary = session.executable().vocabulary;
        let (ours, theirs) = (session.open().unwrap(), session.open().unwrap());
        let mut noise = case.prompt_ids.iter().rev().copied().cycle();
        for (turn, (len, other_len)) in [(1, 30), (13, 1), (1, 1), (30, 9), (7, 33)]
            .into_iter()
            .cycle()
            .take(case.prompt_ids.len() / 52 * 5)
            .enumerate()
        {
            let (start, other) = (session.length(ours), noise.by_ref().take(other_len).collect::<Vec<_>>());
            let mut segments = [
                Segment { sequence: ours, tokens: &case.prompt_ids[start..start + len], outputs: 1 },
                Segment { sequence: theirs, tokens: &other, outputs: 1 },
            ];
            segments.rotate_left(turn % 2);
            let logits = session.step(&segments).unwrap();
            case.assert_rows(start + len - 1, &logits[turn % 2 * vocabulary..][..vocabulary], context);
            session.step(&[Segment { sequence: theirs, tokens: &other[..1], outputs: 0 }]).unwrap();
        }
    });
}
