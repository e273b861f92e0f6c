//! Order, fairness and the accounting of pages, on a model that computes nothing.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use dsc_abi::executable::{Cache, Executable};
use dsc_abi::{Limits, Pools};
use dsc_runtime::{Session, SessionOptions, Weights, fixtures};
use dsc_text::GenerationConfig;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const LIMITS: Limits = Limits { max_context: 1024, max_batch: 3, max_rows: 80, max_outputs: 3 };
const PAGED: Cache = Cache::Paged { page_bytes: 64 };
const RING: Cache = Cache::Ring { entry_bytes: 4, positions: 84, window: 5 };

/// An engine whose greedy replies are all zeros, and what it has written.
struct Bench {
    engine: Engine,
    input: InputProcessor,
    replies: HashMap<RequestId, Completion>,
    failures: Vec<(RequestId, Error)>,
}

impl Bench {
    fn new(caches: &[Cache], pages: usize) -> Self {
        Self::with_drafting(caches, pages, Drafting::default())
    }

    fn with_drafting(caches: &[Cache], pages: usize, drafting: Drafting) -> Self {
        let executable = Executable { caches: caches.to_vec(), limits: LIMITS, ..fixtures::executable() };
        let options = SessionOptions {
            threads: 1,
            shared: Some(Pools { pages, snapshots: 8 }),
            ..SessionOptions::new(&executable)
        };
        let weights = Weights::random(&executable.weights, 1, Vec::new()).unwrap();
        let session = Session::new(Arc::new(executable), Arc::new(weights), options).unwrap();
        let input = InputProcessor::new(&session, None, GenerationConfig::default(), Vec::new());
        Self { engine: Engine::with_drafting(session, drafting), input, replies: HashMap::new(), failures: Vec::new() }
    }

    fn submit(&mut self, prompt: &[u32], tokens: usize) -> RequestId {
        self.submit_as(prompt, &Request { max_tokens: Some(tokens), ..Request::default() })
    }

    fn submit_as(&mut self, prompt: &[u32], request: &Request) -> RequestId {
        let id = self.engine.submit(self.input.process(prompt, request).unwrap());
        self.replies.insert(id, Completion::default());
        id
    }

    fn advance(&mut self, steps: usize) {
        for _ in 0..steps {
            self.engine.step(None);
            for (id, event) in self.engine.take_events() {
                match event {
                    Ok(event) => self.replies.get_mut(&id).unwrap().record(&event),
                    Err(error) => self.failures.push((id, error)),
                }
            }
        }
    }

    #[track_caller]
    fn drain(&mut self) {
        self.advance(20_000);
        let load = self.engine.load();
        assert!(self.engine.is_idle() && load.free_pages == load.pages, "{load:?}");
    }

    fn cached(&mut self, parts: &[&[u32]], tokens: usize) -> usize {
        let id = self.submit(&parts.concat(), tokens);
        self.drain();
        self[id].cached_tokens
    }

    fn has_ended(&self, id: RequestId) -> bool {
        self[id].finish_reason.is_some()
    }
}

impl Index<RequestId> for Bench {
    type Output = Completion;

    fn index(&self, id: RequestId) -> &Completion {
        &self.replies[&id]
    }
}

#[test]
fn whole_pages_of_prompts_and_replies_are_reused() {
    let bench = &mut Bench::new(&[PAGED], 32);
    assert_eq!(bench.cached(&[&[1; 200]], 100), 0);
    assert_eq!(bench.cached(&[&[1; 200], &[0; 100], &[2; 9]], 1), 256);
    assert_eq!(bench.cached(&[&[1; 130], &[2; 100]], 1), 128);
    assert_eq!(bench.cached(&[&[1; 128]], 1), 64);
    assert_eq!(bench.cached(&[&[2], &[1; 199]], 1), 0);
}

#[test]
fn rings_go_on_from_near_a_prompts_end_from_a_replys_end_and_from_where_prompts_part() {
    let bench = &mut Bench::new(&[PAGED, RING], 64);
    assert_eq!(bench.cached(&[&[1; 700]], 200), 0);
    assert_eq!(bench.cached(&[&[1; 700]], 1), 640);
    assert_eq!(bench.cached(&[&[1; 700], &[0; 200]], 1), 896);
    assert_eq!(bench.cached(&[&[1; 630], &[2; 9]], 1), 512);
    assert_eq!(bench.cached(&[&[1; 330], &[2; 300]], 1), 128);
    assert_eq!(bench.cached(&[&[1; 330], &[3; 300]], 1), 320);
}

#[test]
fn a_snapshot_takes_no_step_of_its_own() {
    let mut bench = Bench::new(&[PAGED, RING], 32);
    let prompt = vec![1; 3 * LIMITS.max_rows];
    bench.submit(&prompt, 1);
    bench.advance(3);
    assert!(bench.engine.is_idle());
    assert_eq!(bench.cached(&[&prompt], 1), 192);
    assert_eq!(bench.cached(&[&prompt[..100], &[2; 50]], 1), 64);
}

#[test]
fn a_prefix_that_arrives_thrice_at_once_is_computed_once() {
    for caches in [&[PAGED][..], &[PAGED, RING]] {
        let bench = &mut Bench::new(caches, 48);
        let ids = [(); 3].map(|()| bench.submit(&[1; 600], 50));
        bench.drain();
        assert_eq!(ids.map(|id| bench[id].cached_tokens), [0, 576, 576]);
    }
}

#[test]
fn a_huge_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let bench = &mut Bench::new(&[PAGED], 48);
    let reply = bench.submit(&[1], 100);
    let huge = bench.submit(&[2; 1000], 1);
    let short = bench.submit(&[3; 20], 1);
    bench.advance(3);
    assert_eq!([reply, huge, short].map(|id| bench[id].token_ids.len()), [3, 0, 1]);
    // Nor do short prompts without end hold up the huge one.
    for _ in 0..70 {
        bench.submit(&[3; 30], 1);
        bench.advance(1);
    }
    assert!(bench.has_ended(huge));
}

#[test]
fn a_prompt_that_waits_for_pages_is_passed_but_not_for_ever() {
    let bench = &mut Bench::new(&[PAGED], 16);
    let (reply, huge) = (bench.submit(&[1], 200), bench.submit(&[2; 1000], 1));
    for step in 0..230 {
        let short = bench.submit(&[3; 5], 1 + step % 2);
        bench.advance(1 + step % 2);
        assert!(bench.has_ended(reply) || bench.has_ended(short), "{step}");
    }
    assert!(bench.has_ended(huge));
}

#[test]
fn pages_that_are_computed_again_leave_no_gap() {
    let bench = &mut Bench::new(&[PAGED, RING], 16);
    bench.cached(&[&[1; 900]], 1);
    assert_eq!([(); 2].map(|()| bench.cached(&[&[1; 320], &[2; 600]], 1)), [0, 896]);
}

#[test]
fn a_cancelled_request_frees_its_pages_at_once() {
    let bench = &mut Bench::new(&[PAGED], 16);
    let ids = [1, 2].map(|token| bench.submit(&[token; 900], 100));
    bench.advance(5);
    let before = bench.engine.load();
    assert_eq!((before.running, before.waiting, before.free_pages), (1, 1, 9));
    ids.into_iter().for_each(|id| bench.engine.cancel(id));
    assert_eq!(bench.engine.load(), Load { running: 0, waiting: 0, free_pages: 16, cached_pages: 6, ..before });
}

#[test]
fn a_failure_ends_only_its_own_request() {
    let bench = &mut Bench::new(&[PAGED], 48);
    let good = bench.submit(&[1; 5], 10);
    // This processor is that of a model with a larger vocabulary, so only a step finds the prompt bad.
    let executable = Executable { vocabulary: 60, ..fixtures::executable() };
    let weights = Weights::random(&executable.weights, 1, Vec::new()).unwrap();
    let options = SessionOptions::new(&executable);
    let other = Session::new(Arc::new(executable), Arc::new(weights), options).unwrap();
    bench.input = InputProcessor::new(&other, None, GenerationConfig::default(), Vec::new());
    let bad = bench.submit(&[55; 5], 10);
    bench.drain();
    assert_eq!(bench[good].token_ids, [0; 10]);
    assert!(matches!(bench.failures[..], [(id, Error::Runtime(dsc_runtime::Error::UnknownToken { .. }))] if id == bad));
}

#[test]
fn what_cannot_be_done_is_refused_before_it_is_queued() {
    let (input, usual) = (Bench::new(&[PAGED], 16).input, Request::default);
    let penalized = |penalties| Request { penalties, ..usual() };
    for (prompt, request, words) in [
        (&[][..], usual(), "empty"),
        (&[1; 1025], usual(), "1025"),
        (&[50], usual(), "token id 50"),
        (&[1], Request { logprobs: Some(21), ..usual() }, "the limit is 20"),
        (&[1], Request { stop: vec!["x".into()], ..usual() }, "needs a tokenizer"),
        (&[1], Request { tool_choice: ToolChoice::Required, ..usual() }, "not in tools"),
        (&[1], penalized(Penalties { repetition: Some(0.0), ..Penalties::default() }), "repetition penalty is 0"),
        (&[1], penalized(Penalties { bias: vec![(50, 1.0)], ..Penalties::default() }), "token id 50"),
    ] {
        let message = input.process(prompt, &request).err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_reply_ends_when_it_fills_the_context_and_the_pool_at_once() {
    let bench = &mut Bench::new(&[PAGED], 16);
    let ids = [1020, 1024].map(|length| bench.submit(&vec![1; length], 10));
    bench.drain();
    let length = Some(FinishReason::Length);
    assert_eq!(ids.map(|id| (bench[id].token_ids.len(), bench[id].finish_reason)), [(4, length), (0, length)]);
}

#[test]
fn a_scored_prompt_shares_the_outputs_and_is_not_taken_from_the_cache() {
    let bench = &mut Bench::new(&[PAGED], 32);
    let prompt: Vec<u32> = (0..150).map(|position| position % 50).collect();
    bench.cached(&[&prompt], 1);
    let reply = bench.submit(&[1], 200);
    let scored =
        bench.submit_as(&prompt, &Request { prompt_logprobs: Some(0), max_tokens: Some(2), ..Request::default() });
    bench.advance(100);
    assert!(bench[scored].prompt_logprobs.iter().map(|scores| &scores.chosen.id).eq(&prompt[1..]));
    assert_eq!((bench[scored].cached_tokens, bench[scored].token_ids.len(), bench[reply].token_ids.len()), (0, 2, 100));
}

/// Guesses at random, and is right half of the time.
struct Coin(ChaCha8Rng);

impl Drafter for Coin {
    fn propose(
        &mut self,
        _: &mut Session,
        requests: &[DraftRequest<'_>],
        drafts: &mut [Draft],
    ) -> dsc_runtime::Result<()> {
        for (request, draft) in requests.iter().zip(drafts) {
            draft.guesses = (0..request.count + 1).map(|_| [0, 0, 1, 99][self.0.random_range(0..4)]).collect();
        }
        Ok(())
    }
}

#[test]
fn guesses_stop_at_the_token_limit_the_context_and_an_end_token() {
    let guesses = |prompt: &[u32], tokens, end_tokens| {
        let bench = &mut Bench::with_drafting(&[PAGED], 16, Drafting { lookup: true, drafter: None, tokens: Some(2) });
        bench.input = InputProcessor::new(bench.engine.session(), None, GenerationConfig::default(), end_tokens);
        let id = bench.submit(prompt, tokens);
        bench.drain();
        let load = bench.engine.load();
        (bench[id].token_ids.len(), load.proposed_guesses, load.accepted_guesses)
    };
    assert_eq!(guesses(&[0; 9], 6, vec![]), (6, 3, 3));
    assert_eq!(guesses(&[0; 1021], 99, vec![]), (3, 1, 1));
    assert_eq!(guesses(&[1, 0, 2, 7, 1], 4, vec![]).1, 2);
    assert_eq!(guesses(&[1, 0, 2, 7, 1], 4, vec![7]).1, 1);
}

#[test]
fn every_request_ends_in_a_pool_of_one_context() {
    let mut random = ChaCha8Rng::seed_from_u64(8);
    for (caches, guesses) in [(&[PAGED][..], false), (&[PAGED, RING], false), (&[PAGED, RING], true)] {
        let drafter = guesses.then(|| Box::new(Coin(random.clone())) as _);
        let bench = &mut Bench::with_drafting(caches, 16, Drafting { lookup: false, drafter, tokens: Some(8) });
        let mut asked: Vec<(RequestId, usize)> = Vec::new();
        for _ in 0..60 {
            let mut prompt = vec![1; random.random_range(0..300)];
            prompt.extend(vec![random.random_range(2..5); random.random_range(1..300)]);
            let tokens = random.random_range(1..400);
            asked.push((bench.submit(&prompt, tokens), tokens));
            bench.advance(random.random_range(0..200));
            if random.random_ratio(1, 5) {
                bench.engine.cancel(asked.swap_remove(random.random_range(0..asked.len())).0);
            }
        }
        bench.drain();
        assert!(bench.engine.load().preemptions > 5 && bench.failures.is_empty(), "{:?}", bench.failures);
        asked.into_iter().for_each(|(id, tokens)| assert_eq!(bench[id].token_ids, vec![0; tokens]));
    }
}
