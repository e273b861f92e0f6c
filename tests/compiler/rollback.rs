//! Compares plain decoding with decoding whose scripted guesses go wrong at each index in turn.

use std::fs;
use std::sync::Arc;

use dsc::{Completion, Penalties, Request, SamplingOptions, Target};
use dsc_abi::{Limits, PAGE_POSITIONS, Pools};
use dsc_driver::compile::{CompileOptions, compile};
use dsc_engine::{Draft, DraftRequest, Drafter, Drafting, Engine, InputProcessor};
use dsc_passes::Passes;
use dsc_runtime::{Session, SessionOptions};
use dsc_text::GenerationConfig;

use crate::support::{FAST, case_program, case_weights};

const GUESSES: usize = 4;

/// A drafter that knows the reply. Each of its rounds goes wrong one index later than the last, and then one is wholly
/// right.
struct Script {
    tokens: Vec<u32>,
    round: usize,
}

impl Drafter for Script {
    fn propose(
        &mut self,
        _: &mut Session,
        requests: &[DraftRequest<'_>],
        drafts: &mut [Draft],
    ) -> dsc_runtime::Result<()> {
        let guesses = &mut drafts[0].guesses;
        guesses.extend(self.tokens[requests[0].tokens.len()..].iter().take(requests[0].count));
        guesses.get_mut(self.round % (GUESSES + 1)).into_iter().for_each(|guess| *guess ^= 1);
        self.round += 1;
        Ok(())
    }
}

/// Decodes from position `start` to `end`, plainly and then with a script that starts at each of the `first_rounds`.
pub(crate) fn assert_rollback_changes_nothing(
    case: &str,
    target: Target,
    [start, end]: [usize; 2],
    first_rounds: &[usize],
) {
    let limits = Limits { max_context: end + 3, max_batch: 1, max_rows: 8, max_outputs: 8 };
    let options = CompileOptions { target, limits, passes: Passes { invariant: true, ..Passes::ALL } };
    let executable = Arc::new(compile(&case_program(case, FAST), options).unwrap());
    let weights = case_weights(case, &executable);
    let fresh = |drafter| {
        let shared = Some(Pools { pages: 2 * limits.pages(), snapshots: 8 });
        let options = SessionOptions { threads: 1, shared, ..SessionOptions::new(&executable) };
        let session = Session::new(executable.clone(), weights.clone(), options).unwrap();
        Engine::with_drafting(session, Drafting { lookup: false, drafter, tokens: Some(GUESSES) })
    };
    // What is banned after a guess depends on that guess.
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("generation_config.json"), r#"{"no_repeat_ngram_size": 2}"#).unwrap();
    let defaults = GenerationConfig::open(&folder.path().into(), None).unwrap();
    let generate = |engine: &mut Engine, prompt: &[u32], tokens: usize| {
        let request = Request {
            max_tokens: Some(tokens),
            sampling: SamplingOptions { temperature: Some(1.0), ..SamplingOptions::default() },
            seed: Some(3),
            penalties: Penalties { repetition: Some(1.2), frequency: 0.3, ..Penalties::default() },
            logprobs: Some(8),
            ..Request::default()
        };
        let input = InputProcessor::new(engine.session(), None, defaults.clone(), Vec::new());
        engine.submit(input.process(prompt, &request).unwrap());
        let mut reply = Completion::default();
        while !engine.is_idle() {
            engine.step(None);
            engine.take_events().for_each(|(_, event)| reply.record(&event.unwrap()));
        }
        reply
    };

    let (prompt, mut plain): (Vec<u32>, _) = ((5..).take(start).collect(), fresh(None));
    let expected = generate(&mut plain, &prompt, end - start);
    let (tokens, plain_steps) = ([&prompt[..], &expected.token_ids].concat(), plain.load().steps);
    // A next turn reads the pages and the snapshot that the reply has published.
    let next_turn = generate(&mut plain, &tokens, 1);
    assert_eq!(next_turn.cached_tokens, (end - 1) / PAGE_POSITIONS * PAGE_POSITIONS, "{case}");
    for &round in first_rounds {
        let mut engine = fresh(Some(Box::new(Script { tokens: tokens.clone(), round })));
        assert_eq!(generate(&mut engine, &prompt, end - start), expected, "{case}, from round {round}");
        assert!(plain_steps - engine.load().steps >= (end - start) as u64 / 2, "{case}: few guesses stood");
        assert_eq!(generate(&mut engine, &tokens, 1), next_turn, "{case}, from round {round}");
    }
}
