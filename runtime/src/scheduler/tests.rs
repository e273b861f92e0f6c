//! Order, fairness and the accounting of pages, on a model that computes nothing.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use dsc_abi::executable::{Cache, Executable};
use dsc_abi::{Limits, Pools};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{Options, Weights, fixtures};

const LIMITS: Limits = Limits { max_context: 1024, max_batch: 3, max_rows: 80, max_outputs: 3 };
const PAGED: Cache = Cache::Paged { page_bytes: 64 };
const RING: Cache = Cache::Ring { entry_bytes: 4, positions: 84, window: 5 };

#[derive(Default)]
struct Record {
    cached: Option<usize>,
    tokens_left: usize,
    /// The token that this client always samples.
    token: u32,
    error: Option<Error>,
    is_gone: bool,
}

type Probe = Rc<RefCell<Record>>;

impl Client for Probe {
    fn start(&mut self, cached_tokens: usize) {
        assert_eq!(self.borrow_mut().cached.replace(cached_tokens), None);
    }

    fn choose(&mut self, _: &[f32]) -> Option<u32> {
        let mut record = self.borrow_mut();
        record.tokens_left -= 1;
        (record.tokens_left > 0).then_some(record.token)
    }

    fn fail(&mut self, error: Error) {
        self.borrow_mut().error = Some(error);
    }

    fn is_gone(&self) -> bool {
        self.borrow().is_gone
    }
}

fn scheduler(caches: &[Cache], pages: usize) -> Scheduler<Probe> {
    let executable = Executable { caches: caches.to_vec(), limits: LIMITS, ..fixtures::executable() };
    let options = Options { threads: 1, shared: Some(Pools { pages, snapshots: 8 }), ..Options::new(&executable) };
    let weights = Weights::random(&executable.weights, 1, Vec::new()).unwrap();
    Scheduler::new(Session::new(Arc::new(executable), Arc::new(weights), options).unwrap())
}

fn submit(scheduler: &mut Scheduler<Probe>, prompt: &[u32], tokens: usize) -> Probe {
    let probe = Probe::new(Record { tokens_left: tokens, ..Record::default() }.into());
    scheduler.submit(prompt.to_vec(), probe.clone());
    probe
}

#[track_caller]
fn drain(scheduler: &mut Scheduler<Probe>) {
    (0..20_000).for_each(|_| scheduler.advance());
    let load = scheduler.load();
    assert!(scheduler.is_idle() && load.free_pages == load.pages, "{load:?}");
}

fn cached(scheduler: &mut Scheduler<Probe>, parts: &[&[u32]], tokens: usize) -> usize {
    let probe = submit(scheduler, &parts.concat(), tokens);
    drain(scheduler);
    probe.borrow().cached.unwrap()
}

#[test]
fn whole_pages_of_prompts_and_replies_are_reused() {
    let scheduler = &mut scheduler(&[PAGED], 32);
    assert_eq!(cached(scheduler, &[&[1; 200]], 100), 0);
    assert_eq!(cached(scheduler, &[&[1; 200], &[0; 100], &[2; 9]], 1), 256);
    assert_eq!(cached(scheduler, &[&[1; 130], &[2; 100]], 1), 128);
    assert_eq!(cached(scheduler, &[&[1; 128]], 1), 64);
    assert_eq!(cached(scheduler, &[&[2], &[1; 199]], 1), 0);
}

#[test]
fn rings_go_on_from_near_a_prompts_end_from_a_replys_end_and_from_where_prompts_part() {
    let scheduler = &mut scheduler(&[PAGED, RING], 64);
    assert_eq!(cached(scheduler, &[&[1; 700]], 200), 0);
    assert_eq!(cached(scheduler, &[&[1; 700]], 1), 640);
    assert_eq!(cached(scheduler, &[&[1; 700], &[0; 200]], 1), 896);
    assert_eq!(cached(scheduler, &[&[1; 630], &[2; 9]], 1), 512);
    assert_eq!(cached(scheduler, &[&[1; 330], &[2; 300]], 1), 128);
    assert_eq!(cached(scheduler, &[&[1; 330], &[3; 300]], 1), 320);
}

#[test]
fn a_prefix_that_arrives_thrice_at_once_is_computed_once() {
    for caches in [&[PAGED][..], &[PAGED, RING]] {
        let scheduler = &mut scheduler(caches, 48);
        let probes = [(); 3].map(|()| submit(scheduler, &[1; 600], 50));
        drain(scheduler);
        assert_eq!(probes.map(|probe| probe.borrow().cached), [0, 576, 576].map(Some));
    }
}

#[test]
fn a_huge_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let scheduler = &mut scheduler(&[PAGED], 48);
    let reply = submit(scheduler, &[1], 100);
    let huge = submit(scheduler, &[2; 1000], 1);
    let short = submit(scheduler, &[3; 20], 1);
    (0..3).for_each(|_| scheduler.advance());
    assert_eq!([&reply, &huge, &short].map(|probe| probe.borrow().tokens_left), [97, 1, 0]);
    // Nor do short prompts without end hold up the huge one.
    for _ in 0..70 {
        submit(scheduler, &[3; 30], 1);
        scheduler.advance();
    }
    assert_eq!(huge.borrow().tokens_left, 0);
}

#[test]
fn a_prompt_that_waits_for_pages_is_passed_but_not_for_ever() {
    let scheduler = &mut scheduler(&[PAGED], 16);
    let (reply, huge) = (submit(scheduler, &[1], 200), submit(scheduler, &[2; 1000], 1));
    for step in 0..230 {
        let short = submit(scheduler, &[3; 5], 1 + step % 2);
        (0..1 + step % 2).for_each(|_| scheduler.advance());
        assert!(reply.borrow().tokens_left == 0 || short.borrow().tokens_left == 0, "{step}");
    }
    assert_eq!(huge.borrow().tokens_left, 0);
}

#[test]
fn pages_that_are_computed_again_leave_no_gap() {
    let scheduler = &mut scheduler(&[PAGED, RING], 16);
    cached(scheduler, &[&[1; 900]], 1);
    assert_eq!([(); 2].map(|()| cached(scheduler, &[&[1; 320], &[2; 600]], 1)), [0, 896]);
}

#[test]
fn a_client_that_goes_away_frees_its_pages_before_the_next_step() {
    let scheduler = &mut scheduler(&[PAGED], 16);
    let probes = [1, 2].map(|token| submit(scheduler, &[token; 900], 100));
    (0..5).for_each(|_| scheduler.advance());
    let before = scheduler.load();
    assert_eq!((before.running, before.waiting, before.free_pages), (1, 1, 9));
    probes.iter().for_each(|probe| probe.borrow_mut().is_gone = true);
    scheduler.advance();
    assert_eq!(scheduler.load(), Load { running: 0, waiting: 0, free_pages: 16, cached_pages: 6, ..before });
}

#[test]
fn a_failure_ends_only_its_own_request() {
    let scheduler = &mut scheduler(&[PAGED], 48);
    let [good, bad_choice, bad_prompt] = [1, 1, 50].map(|token| submit(scheduler, &[token; 5], 10));
    bad_choice.borrow_mut().token = 77;
    let [empty, long, overrun] = [0, 1025, 1020].map(|len| submit(scheduler, &vec![1; len], 10));
    drain(scheduler);
    assert!(good.borrow().tokens_left == 0 && good.borrow().error.is_none());
    assert!(matches!(bad_choice.borrow().error, Some(Error::UnknownToken { token: 77, .. })));
    assert!(matches!(bad_prompt.borrow().error, Some(Error::UnknownToken { token: 50, .. })));
    assert!(matches!(empty.borrow().error, Some(Error::NoTokens)));
    assert!(matches!(long.borrow().error, Some(Error::ContextFull { added: 1025, .. })));
    assert!(matches!(overrun.borrow().error, Some(Error::ContextFull { length: 1024, .. })));
}

#[test]
fn a_reply_that_outgrows_the_context_and_the_pool_at_once_fails() {
    let scheduler = &mut scheduler(&[PAGED], 16);
    let overrun = submit(scheduler, &[1; 1020], 10);
    drain(scheduler);
    assert!(matches!(overrun.borrow().error, Some(Error::ContextFull { length: 1024, .. })));
}

#[test]
fn every_request_ends_in_a_pool_of_one_context() {
    let mut random = ChaCha8Rng::seed_from_u64(8);
    for caches in [&[PAGED][..], &[PAGED, RING]] {
        let scheduler = &mut scheduler(caches, 16);
        let mut probes: Vec<Probe> = Vec::new();
        for _ in 0..60 {
            let mut prompt = vec![1; random.random_range(0..300)];
            prompt.extend(vec![random.random_range(2..5); random.random_range(1..300)]);
            probes.push(submit(scheduler, &prompt, random.random_range(1..400)));
            (0..random.random_range(0..200)).for_each(|_| scheduler.advance());
            if random.random_ratio(1, 5) {
                probes[random.random_range(0..probes.len())].borrow_mut().is_gone = true;
            }
        }
        drain(scheduler);
        assert!(scheduler.load().preemptions > 5);
        for record in probes.iter().map(|probe| probe.borrow()) {
            assert!(record.error.is_none() && (record.is_gone || record.tokens_left == 0));
        }
    }
}
