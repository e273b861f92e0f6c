//! Compares the logits of drafts with those of other implementations.

use std::num::NonZeroUsize;

use dsc::{Model, Options, Penalties, Request, SamplingOptions};
use serde::Deserialize;
use serde_json::Value;

use super::V4_DSPARK;
use super::reference::{Drafts, Reference};
use crate::cases::assert_close;
use crate::drafts::DRAFTING_CASES;
use crate::sandbox::Sandbox;

#[test]
fn mtp_and_dspark_conform_for_every_number_of_guesses() {
    for (name, length) in DRAFTING_CASES {
        let sandbox = Sandbox::with(&[name]);
        sandbox.dsc(&format!("compile {name} --exact --max-context 128 --prefill-chunk 40")).succeeded();
        for (guesses, chunk) in (1..=length).zip([40, 9, 32, 11, 40]) {
            let run = |reply: &str| sandbox.dsc(&format!("run {name}.dsc --threads 1 --prefill-chunk {chunk} {reply}"));
            sandbox.assert_drafts_conform(name, [guesses, 48], run);
        }
    }
}

#[test]
fn dspark_conforms_with_packed_caches() {
    let sandbox = Sandbox::with(&["v41-dspark"]);
    let case: Value = serde_json::from_slice(&sandbox.read("v41-dspark/case.json")).unwrap();
    let [prompt, greedy] = ["prompt_ids", "greedy_ids"].map(|key| Vec::<u32>::deserialize(&case[key]).unwrap());
    sandbox.dsc("compile v41-dspark --activations f32 --max-context 256 --prefill-chunk 16").succeeded();
    let options = Options { threads: NonZeroUsize::new(1), ..Options::default() };
    let mut engine = Model::open(sandbox.path("v41-dspark.dsc"), options).unwrap().load().unwrap();
    // The expected draft follows the token of the unrounded model. Once that is in the reply, the two penalties cancel.
    let penalties = Penalties { bias: vec![(greedy[0], 64.0)], presence: 64.0, ..Penalties::default() };
    let sampling = SamplingOptions { temperature: Some(0.0), ..SamplingOptions::default() };
    let request = Request { max_tokens: Some(3), sampling, penalties, draft_logits: true, ..Request::default() };
    let mut reply = engine.generate(&prompt, &request).unwrap();
    reply.by_ref().for_each(|piece| drop(piece.unwrap()));
    let found: Vec<f64> = reply.rounds()[0].logits.iter().map(|&logit| logit.into()).collect();
    let expected = sandbox.numbers("v41-dspark/expected.safetensors", "draft_logits_cache_rounded");
    assert_close(&found, &expected, case["tolerance_cache_rounded"].as_f64().unwrap(), "the first draft");
}

/// Asserts that the drafter of `name` agrees with the reference's `draft`. The prompt is longer than the windows and
/// the indexer's selection. The main model's states come from dsc, since the conformance cases check those.
fn assert_agrees(sandbox: &Sandbox, name: &str, guesses: usize, draft: fn(&Reference, &[usize], usize) -> Drafts) {
    let mut tokens: Vec<usize> = (0..29).map(|nth| (nth * nth * 7 + 3) % 384).collect();
    let ids = |tokens: &[usize]| tokens.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    sandbox.dsc(&format!("compile {name} --exact --max-context 64 --prefill-chunk 16 --all-logits")).succeeded();
    let run = format!("run {name}.dsc --threads 1 --temperature 0 --ignore-eos --json --prompt-ids");
    let drafting = format!("--max-tokens 7 --draft native --draft-tokens {guesses} --draft-logits-out drafts");
    let reply = sandbox.dsc(&format!("{run} {} {drafting}", ids(&tokens))).json();
    tokens.extend(reply["token_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as usize));
    sandbox.dsc(&format!("{run} {} --max-tokens 1 --layers-out layers", ids(&tokens))).succeeded();

    let (reference, positions) = (Reference::new(sandbox, name, "layers"), sandbox.numbers("drafts", "position"));
    assert!(positions.len() >= 3, "{reply}");
    let found = sandbox.numbers("drafts", "draft_logits");
    for (&position, found) in positions.iter().zip(found.chunks(found.len() / positions.len())) {
        let expected = draft(&reference, &tokens[..position as usize + 2], guesses).concat();
        assert_close(found, &expected, 1e-3, &format!("{name} at {position}"));
    }
}

#[test]
fn the_mtp_of_v32_agrees_with_f64() {
    assert_agrees(&Sandbox::with(&["v32"]), "v32", 3, Reference::v32_mtp);
}

#[test]
fn the_mtp_of_v4_agrees_with_f64() {
    assert_agrees(&Sandbox::with(&["v4"]), "v4", 3, Reference::v4_mtp);
}

#[test]
fn the_dspark_of_v4_agrees_with_f64() {
    assert_agrees(&Sandbox::with_v4_dspark(), V4_DSPARK, 4, Reference::v4_dspark);
}
