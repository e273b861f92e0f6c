//! Tests steps in which data-parallel groups are busy or idle, through the library.

use std::path::{Path, PathBuf};
use std::{env, fs};

use dsc::settings::{Activations, CacheFormat, Count, Device};
use dsc::{Options, Settings, World};
use dsc_driver::{Model, load};
use dsc_runtime::{Segment, SequenceId, Session};

use crate::cases::assert_close;
use crate::launcher::in_ranks;
use crate::sandbox::{Sandbox, data};

const CHUNK: usize = 128;

fn count(number: usize) -> Option<Count> {
    number.try_into().ok()
}

/// Returns the session on rank 0. Any other rank follows rank 0 until it ends, and then returns `None`.
fn start(model: &Path, world: Option<&World>, options: Options) -> Option<Session> {
    let open =
        |world| Model::open(model, Options { world, threads: 1.try_into().ok(), no_prefix_cache: true, ..options });
    match world.filter(|world| world.rank() > 0) {
        Some(world) => load::follow(world, || open(None)).map(|()| None).unwrap(),
        None => Some(load::start(&open(world.cloned()).unwrap()).unwrap().session),
    }
}

fn prompt(seed: usize, len: usize, vocabulary: usize) -> Vec<u32> {
    (0..len)
        .map(|position| ((seed * 7 + position * position * 31 + position * (seed + 1)) % vocabulary) as u32)
        .collect()
}

/// Gives each sequence its tokens, all in the same steps, and returns the logits after the last of each.
fn feed(session: &mut Session, parts: &[(SequenceId, &[u32])], chunk: usize) -> Vec<Vec<f64>> {
    let mut last = vec![Vec::new(); parts.len()];
    parts.iter().for_each(|&(sequence, tokens)| {
        session.hint_first_output(sequence, session.length(sequence) + tokens.len() - 1)
    });
    for start in (0..parts.iter().map(|(_, tokens)| tokens.len()).max().unwrap()).step_by(chunk) {
        let busy: Vec<usize> = (0..parts.len()).filter(|&part| start < parts[part].1.len()).collect();
        let segment = |&part: &usize| {
            let (sequence, rest) = (parts[part].0, &parts[part].1[start..]);
            Segment { sequence, tokens: &rest[..rest.len().min(chunk)], outputs: usize::from(rest.len() <= chunk) }
        };
        let (segments, vocabulary): (Vec<_>, _) = (busy.iter().map(segment).collect(), session.executable().vocabulary);
        let ended = busy.iter().zip(&segments).filter(|(_, segment)| segment.outputs > 0);
        for ((&part, _), row) in ended.zip(session.step(&segments).unwrap().chunks(vocabulary)) {
            last[part] = row.iter().copied().map(f64::from).collect();
        }
    }
    last
}

/// Returns each prompt's logits, after the prompt and after each of so many greedy `tokens`.
fn replies(session: &mut Session, prompts: &[(SequenceId, &[u32])], tokens: usize) -> Vec<Vec<f64>> {
    let mut last = feed(session, prompts, CHUNK);
    let mut all = last.clone();
    for _ in 1..tokens {
        let best = |row: &Vec<f64>| [(0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32];
        let chosen: Vec<[u32; 1]> = last.iter().map(best).collect();
        let parts: Vec<_> = prompts.iter().zip(&chosen).map(|(&(sequence, _), token)| (sequence, &token[..])).collect();
        last = feed(session, &parts, 1);
        all.iter_mut().zip(&last).for_each(|(all, row)| all.extend(row));
    }
    all
}

/// Writes the narrow model, changed to choose every expert and every cache entry. The conformance cases cover choices.
///
/// Forty layers make so many choices that rounding flips some, and with random weights each flip causes more. After a
/// long prompt, not even one rank agrees with itself in chunks of another size.
fn without_choices(sandbox: &Sandbox, context: usize) -> PathBuf {
    let narrow = fs::read_to_string(data("v41-narrow.toml")).unwrap();
    let edit = |line: &str| match line.split_once(" = ") {
        Some((key @ ("n_routed_experts" | "num_experts_per_tok"), _)) => format!("{key} = 8\n"),
        Some((key @ "index_topk", _)) => format!("{key} = {context}\n"),
        // However short the prompt, each of the upper twenty layers skips some of it.
        Some((key @ "sliding_window", _)) => format!("{key} = {}\n", (context / 24).clamp(2, 128)),
        _ => format!("{line}\n"),
    };
    sandbox.write("model.toml", narrow.lines().map(edit).collect::<String>());
    sandbox.path("model.toml")
}

/// With `DSC_TEST_LENGTHS=8192,128`, this is the full-length reference run.
#[test]
fn eight_ranks_agree_with_one_while_a_group_is_idle_and_while_both_are_busy() {
    in_ranks(8, "steps::eight_ranks_agree_with_one_while_a_group_is_idle_and_while_both_are_busy", |world| {
        let lengths = env::var("DSC_TEST_LENGTHS").unwrap_or("200,4".to_owned());
        let [length, tokens] = [0, 1].map(|nth| lengths.split(',').nth(nth).unwrap().parse::<usize>().unwrap());
        let options = |[tp, dp, ep]: [usize; 3]| {
            let (device, activations, cache) = (Some(Device::Cpu), Some(Activations::F32), Some(CacheFormat::F32));
            let limits =
                Settings { max_context: count(length + tokens), prefill_chunk: count(CHUNK), ..Settings::default() };
            let settings =
                Settings { device, activations, cache, tp: count(tp), dp: count(dp), ep: count(ep), ..limits };
            Options { settings, random_weights: true, ..Options::default() }
        };
        let sandbox = Sandbox::with(&[]);
        let model = without_choices(&sandbox, length + tokens);
        let Some(mut ranks) = start(&model, Some(&world), options([4, 2, 8])) else { return };
        assert_eq!(Model::open(&model, options([4, 2, 8])).unwrap().define().unwrap().undivided(), []);

        let mut single = start(&model, None, options([1, 1, 1])).unwrap();
        let prompts = [1, 2].map(|seed| prompt(seed, length, single.executable().vocabulary));
        let expected = prompts.each_ref().map(|prompt| {
            let sequence = single.open().unwrap();
            let logits = replies(&mut single, &[(sequence, prompt)], tokens).remove(0);
            single.close(sequence);
            logits
        });
        // The second group comes first, so that logits have to be put in order.
        let sequences = [1, 0].map(|group| ranks.open_in(group).unwrap());
        for busy in [1, 2] {
            let parts: Vec<_> = sequences.into_iter().zip(prompts.iter().map(Vec::as_slice)).take(busy).collect();
            for (actual, expected) in replies(&mut ranks, &parts, tokens).iter().zip(&expected) {
                let error = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
                eprintln!("{busy} of 2 groups busy: logits differ by at most {error:.1e}");
                assert_close(actual, expected, 1e-3, &format!("{busy} busy"));
            }
            sequences.iter().for_each(|&sequence| ranks.truncate(sequence, 0).unwrap());
        }
    });
}

#[test]
fn an_invariant_sequence_has_the_same_bits_in_any_group_beside_any_other_and_after_being_idle() {
    const NAME: &str =
        "steps::an_invariant_sequence_has_the_same_bits_in_any_group_beside_any_other_and_after_being_idle";
    in_ranks(9, NAME, |world| {
        let (device, invariant, prefill_chunk) = (Some(Device::Cpu), Some(true), count(40));
        let settings = Settings {
            device,
            invariant,
            prefill_chunk,
            tp: count(3),
            dp: count(3),
            ep: count(9),
            ..Settings::default()
        };
        let Some(mut session) = start(&data("v41-engram"), Some(&world), Options { settings, ..Options::default() })
        else {
            return;
        };
        let (own, other) = (prompt(1, 90, 300), prompt(2, 150, 300));
        let [first, second, third] = [(); 3].map(|()| session.open().unwrap());
        let alone = feed(&mut session, &[(first, &own)], 40).remove(0);
        feed(&mut session, &[(second, &other[..33]), (third, &own[..50])], 7);
        feed(&mut session, &[(second, &other[33..])], 40);
        assert_eq!(feed(&mut session, &[(first, &other[..5]), (third, &own[50..])], 1)[1], alone);
    });
}
