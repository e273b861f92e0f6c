//! Tests that drafting changes no token and no log-probability, in the default numerics.

use std::num::NonZeroUsize;
use std::path::Path;

use dsc::settings::Draft;
use dsc::{Completion, Engine, Event, Model, Options, Penalties, Request, Round, SamplingOptions, Settings, Workload};
use serde_json::{Value, json};

use super::V4_DSPARK;
use crate::drafts::DRAFTING_CASES;
use crate::sandbox::Sandbox;

const LIMITS: &str = "--max-batch 3 --max-context 192 --prefill-chunk 112";

/// Compiles `name` to an artifact, which keeps this process away from the user's compile cache.
fn compile(sandbox: &Sandbox, name: &str) -> std::path::PathBuf {
    sandbox.dsc(&format!("compile {name} {LIMITS}")).succeeded();
    sandbox.path(&format!("{name}.dsc"))
}

fn options(draft: Draft, guesses: Option<usize>) -> Options {
    let draft_tokens = guesses.map(|count| count.try_into().unwrap());
    let settings = Settings { draft: Some(draft), draft_tokens, ..Settings::default() };
    Options { settings, threads: NonZeroUsize::new(1), ..Options::default() }
}

fn load(artifact: &Path, options: Options) -> Engine {
    Model::open(artifact, options).unwrap().load().unwrap()
}

fn greedy(tokens: usize) -> Request {
    let sampling = SamplingOptions { temperature: Some(0.0), ..SamplingOptions::default() };
    Request { max_tokens: Some(tokens), sampling, ignore_eos: true, logprobs: Some(2), ..Request::default() }
}

/// A request whose reply starts with `tokens`, which must all differ, whatever the model.
fn reciting(tokens: &[u32]) -> Request {
    let bias = tokens.iter().rev().zip(1..).map(|(&token, rank)| (token, 100.0 * rank as f32)).collect();
    Request { penalties: Penalties { bias, presence: 1e4, ..Penalties::default() }, ..greedy(12) }
}

fn prompt_of(sandbox: &Sandbox, name: &str) -> Vec<u32> {
    let case: Value = serde_json::from_slice(&sandbox.read(&format!("{name}/case.json"))).unwrap();
    serde_json::from_value::<Vec<u32>>(case["prompt_ids"].clone()).unwrap().into_iter().take(100).collect()
}

/// Three requests: a greedy one, a seeded one with penalties, and one with a grammar. The first has the prompt that a
/// drafter may have been fitted to. The second uses only two tokens, so that a lookup finds guesses. The later replies
/// cross a page.
fn requests(prompt: &[u32]) -> [(Vec<u32>, Request); 3] {
    let sampling = SamplingOptions { temperature: Some(3.0), top_k: Some(3), ..SamplingOptions::default() };
    let penalties = Penalties { frequency: 0.1, bias: vec![(40, 50.0), (41, 50.0)], ..Penalties::default() };
    let schema = json!({"type": "array", "items": {"enum": [12, 345]}, "minItems": 20});
    [
        (prompt.to_vec(), greedy(20)),
        ([40, 41, 41, 40, 40, 41, 40, 41].repeat(7), Request { sampling, seed: Some(7), penalties, ..greedy(20) }),
        (prompt[5..35].repeat(2), Request { schema: Some(schema), ignore_eos: false, ..greedy(14) }),
    ]
}

/// The replies to requests that run together, and all their rounds.
fn together(engine: &mut Engine, requests: &[(Vec<u32>, Request)]) -> (Vec<Completion>, Vec<Round>) {
    let ids: Vec<_> = requests.iter().map(|(prompt, request)| engine.submit(prompt, request).unwrap()).collect();
    let (mut replies, mut rounds) = (vec![Completion::default(); ids.len()], Vec::new());
    while !engine.is_idle() {
        for (id, event) in engine.step() {
            let event = event.unwrap();
            replies[ids.iter().position(|&it| it == id).unwrap()].record(&event);
            if let Event::Updated(update) = event {
                rounds.extend(update.round);
            }
        }
    }
    replies.iter_mut().for_each(|reply| reply.cached_tokens = 0);
    (replies, rounds)
}

/// Asserts that replies are the same with each source of guesses that the model has, for every number of guesses and
/// with the number left open. The model is also its own draft model, whose guesses are mostly accepted.
fn assert_same(sandbox: &Sandbox, name: &str, has_drafter: bool) {
    let (artifact, requests) = (compile(sandbox, name), requests(&prompt_of(sandbox, name)));
    // A drafter and more rows of logits change how the model itself is compiled, which must not change a bit either.
    sandbox.dsc(&format!("compile {name} {LIMITS} --draft none -o plain.dsc")).succeeded();
    let (expected, none) = together(&mut load(&sandbox.path("plain.dsc"), options(Draft::None, None)), &requests);
    assert_eq!(none, []);
    let sources = [(Draft::Lookup, None), (Draft::Auto, Some(artifact.clone())), (Draft::Native, None)];
    for (draft, draft_model) in sources.into_iter().take(2 + usize::from(has_drafter)) {
        for guesses in (1..=8).map(Some).chain([None]) {
            let context = format!("{name}, {draft}, {guesses:?}");
            let mut engine = load(&artifact, Options { draft_model: draft_model.clone(), ..options(draft, guesses) });
            let (replies, rounds) = together(&mut engine, &requests);
            assert_eq!(replies, expected, "{context}");
            for nth in 0..2 {
                assert_eq!(together(&mut engine, &requests[nth..=nth]).0[0], expected[nth], "{context}, alone");
            }
            let Some(guesses) = guesses else { continue };
            let most = |count: fn(&Round) -> usize| rounds.iter().map(count).max().unwrap();
            assert!((guesses.min(3)..=guesses).contains(&most(|round| round.proposed)), "{context}: {rounds:?}");
            assert!(draft_model.is_none() || most(|round| round.accepted) == guesses, "{context}: {rounds:?}");
        }
    }
}

#[test]
fn in_families_with_no_drafter() {
    for name in ["llama", "qwen2", "qwen3", "granite-moe", "v2-lite"] {
        assert_same(&Sandbox::with(&[name]), name, false);
    }
}

#[test]
fn with_mtp() {
    ["v3-mtp", "v32", "v4"].into_iter().for_each(|name| assert_same(&Sandbox::with(&[name]), name, true));
}

#[test]
fn with_dspark() {
    ["v41-dspark", "v41-engram"].into_iter().for_each(|name| assert_same(&Sandbox::with(&[name]), name, true));
    assert_same(&Sandbox::with_v4_dspark(), V4_DSPARK, true);
}

#[test]
fn a_stop_string_ends_a_reply_among_guesses_that_stand() {
    let sandbox = Sandbox::with(&["llama"]);
    let artifact = compile(&sandbox, "llama");
    let [mut plain, mut drafting] =
        [(Draft::None, None), (Draft::Lookup, Some(8))].map(|(draft, count)| load(&artifact, options(draft, count)));
    let (letters, tokens) = (["~", "@", "#", "$", "^", "|"], plain.encode_raw("~@#$^|").unwrap());
    let tokens = &tokens[tokens.len() - letters.len()..];
    for (nth, letter) in letters.into_iter().enumerate().skip(1) {
        let request = [(tokens.repeat(2), Request { stop: vec![letter.into()], ..reciting(tokens) })];
        let ((expected, _), (replies, rounds)) = (together(&mut plain, &request), together(&mut drafting, &request));
        assert_eq!((&replies, &replies[0].text), (&expected, &letters[..nth].concat()));
        assert_eq!(Vec::from_iter(rounds.iter().map(|round| (round.proposed, round.accepted))), [(8, nth)]);
    }
}

#[test]
fn guesses_that_end_the_reasoning_do_not_escape_the_schema() {
    let sandbox = Sandbox::with(&["llama"]);
    let (artifact, [think, end]) = (compile(&sandbox, "llama"), [380, 381]);
    // The lookup goes on with 42, which the biases favour and only the schema forbids.
    let prompt = vec![think, 40, 41, end, 42, 43, think];
    let request = [(prompt, Request { schema: Some(json!({"const": [1]})), ..reciting(&[40, 41, end, 42, 43]) })];
    let [(expected, _), (replies, rounds)] = [(Draft::None, None), (Draft::Lookup, Some(4))]
        .map(|(draft, count)| together(&mut load(&artifact, options(draft, count)), &request));
    assert_eq!((&replies, &replies[0].token_ids[..3]), (&expected, &[40, 41, end][..]));
    assert!(replies[0].message.content.trim_start().starts_with('['), "{replies:?}");
    assert_eq!((rounds[0].proposed, rounds[0].accepted), (4, 2));
}

#[test]
fn a_prefix_hit_and_a_preemption_leave_the_drafts_as_they_were() {
    for (name, guesses) in DRAFTING_CASES {
        let sandbox = Sandbox::with(&[name]);
        let (artifact, prompt) = (compile(&sandbox, name), prompt_of(&sandbox, name).repeat(2));
        let (request, options) = (Request { draft_logits: true, ..greedy(30) }, options(Draft::Native, Some(guesses)));
        let run = |engine: &mut Engine, prompt: &[u32]| {
            let mut reply = engine.generate(prompt, &request).unwrap();
            reply.by_ref().for_each(|piece| drop(piece.unwrap()));
            (reply.rounds().to_vec(), reply.completion().cached_tokens, [prompt, reply.token_ids()].concat())
        };
        let mut engine = load(&artifact, options.clone());
        // The reply fills the first page, and the prompts after it part ways with it after that page and within the
        // next.
        let first = run(&mut engine, &prompt[..50]).2;
        for (shared, reuses) in [(70, true), (64, false), (66, true)] {
            let next = [&first[..shared], &[5, 6, 7]].concat();
            let ((rounds, cached, _), fresh) =
                (run(&mut engine, &next), run(&mut load(&artifact, options.clone()), &next));
            assert!(rounds == fresh.0 && (cached == 64 || !reuses), "{name}, {shared} shared, {cached} cached");
        }

        // Each request starts in one page and ends in two, and there are four.
        let requests = [0, 1, 2].map(|start| (prompt[start..][..50].to_vec(), request.clone()));
        let workload = Workload::Server { cache_tokens: NonZeroUsize::new(256) };
        let (replies, rounds) = together(&mut load(&artifact, Options { workload, ..options.clone() }), &requests);
        let (expected, roomy) = together(&mut load(&artifact, options), &requests);
        assert_eq!(replies, expected, "{name}");
        let late =
            |rounds: &[Round]| Vec::from_iter(rounds.iter().filter(|it| it.position > 70 && it.proposed > 0).cloned());
        let same = late(&rounds).iter().filter(|round| roomy.contains(round)).count();
        assert!(rounds != roomy && 3 * same > 2 * late(&roomy).len(), "{name}: {same} of {}", late(&roomy).len());
    }
}
