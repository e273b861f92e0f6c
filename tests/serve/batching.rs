//! A reply does not depend on its neighbours, on the prefix cache, or on having been put back in the queue.

use serde_json::{Value, json};

use crate::server::{Server, TEXT, completion, ids, with};
use crate::simulator::equip;

/// How two runs may differ.
#[derive(Clone, Copy)]
enum Likeness {
    Identical,
    /// Within the tolerance of `--exact`'s logits.
    Close,
}

#[track_caller]
fn assert_alike(one: &Value, other: &Value, likeness: Likeness, context: &str) {
    let [one, other] = [one, other].map(|reply| &reply["choices"][0]["logprobs"]);
    assert_eq!(one["tokens"], other["tokens"], "{context}");
    let [a, b] = [one, other].map(|logprobs| logprobs["token_logprobs"].as_array().unwrap());
    assert!(!a.is_empty());
    match likeness {
        Likeness::Identical => assert_eq!(one, other, "{context}"),
        Likeness::Close => {
            let is_close = |(a, b): (&Value, &Value)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= 1e-3;
            assert!(a.iter().zip(b).all(is_close), "{context}: {a:?} against {b:?}");
        }
    }
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Asserts that a reply is the same alone, after a prefix hit and among others. `start` gives a server with an empty
/// cache and a batch of 16.
fn assert_invariant(start: impl Fn() -> Server, name: &str) {
    let request = with(&completion(&ids(0, 200), 24), json!({"temperature": 0.9, "seed": 5, "logprobs": 5}));
    let server = start();
    let alone = server.post(TEXT, &request).json();
    let after_hit = server.post(TEXT, &request).json();
    assert_eq!([&alone, &after_hit].map(cached), [0, 192], "{name}");
    assert_alike(&alone, &after_hit, Likeness::Identical, &format!("{name}, after a hit"));

    let server = start();
    let begin = |seed| {
        let other = with(&completion(&ids(seed, 3 + 5 * seed), 900), json!({"stream": true}));
        server.begin(TEXT, &other).accepted()
    };
    let others: Vec<_> = (1..=15).map(begin).collect();
    let among_others = server.post(TEXT, &request).json();
    assert_eq!(server.metric(r#"replies_total{outcome="finished"}"#), 1.0, "{name}: the others did not last");
    drop(others);
    assert_alike(&alone, &among_others, Likeness::Identical, &format!("{name}, among others"));
}

#[test]
fn a_reply_is_identical_alone_among_others_and_after_a_hit() {
    for model in ["v2-lite", "v41-engram"] {
        assert_invariant(|| Server::start(&format!("{model} --max-batch 16")), model);
    }
}

#[test]
fn every_architecture_goes_on_from_a_cached_prefix() {
    for model in ["llama", "qwen3", "v2-lite", "v32", "v4", "v41-text", "v41-engram"] {
        // A small chunk makes rings wrap, and lets layers skip rows.
        let [warm, cold] =
            [(); 2].map(|()| Server::start(&format!("{model} --exact --prefill-chunk 40 --max-batch 2")));
        let first = ids(0, 330);
        assert_eq!(cached(&warm.post(TEXT, &completion(&first, 2)).json()), 0);
        // Another sequence takes over the slot's rings.
        warm.post(TEXT, &completion(&ids(1, 100), 2)).json();
        let second = completion(&[&first[..200], &ids(2, 9)].concat(), 8);
        let [resumed, fresh] = [&warm, &cold].map(|server| server.post(TEXT, &second).json());
        assert_eq!([&resumed, &fresh].map(cached), [192, 0], "{model}");
        assert_alike(&resumed, &fresh, Likeness::Close, model);
    }
}

#[test]
fn replies_that_outgrow_the_pool_all_end_and_are_unchanged() {
    for model in ["v2-lite", "v41-engram"] {
        let server = Server::start(&format!("{model} --max-context 256 --cache-tokens 256"));
        let prompts = [0, 1, 2, 3].map(|seed| ids(seed, 40));
        let together = server.post(TEXT, &with(&completion(&[], 150), json!({"prompt": prompts}))).json();
        assert!(server.metric("preemptions_total") >= 2.0);
        server.await_all_pages_free();
        for (index, prompt) in prompts.iter().enumerate() {
            let choice = json!({"choices": [together["choices"][index]]});
            assert_alike(&choice, &server.post(TEXT, &completion(prompt, 150)).json(), Likeness::Identical, model);
        }
    }
}

#[test]
fn a_gpu_serves_what_a_cpu_does() {
    for model in ["v2-lite", "v41-engram"] {
        let line = format!("{model} --exact --max-context 128 --max-batch 2 --prefill-chunk 16 --target");
        let gpu = Server::start_with(&format!("{line} cuda"), |_, command| _ = equip(command));
        let cpu = Server::start(&format!("{line} cpu"));
        assert!(gpu.greeting.to_lowercase().contains("simulat"), "{}", gpu.greeting);
        // The second round's long prompt takes the other slot, and its page from the cache.
        for (prompts, hit) in [([ids(0, 66), ids(1, 3)], 0), ([ids(2, 2), ids(0, 68)], 64)] {
            let request = with(&completion(&[], 3), json!({"prompt": prompts}));
            let replies = [&gpu, &cpu].map(|server| server.post(TEXT, &request).json());
            assert_eq!(cached(&replies[0]), hit);
            for index in 0..2 {
                let [found, expected] = replies.each_ref().map(|reply| json!({"choices": [reply["choices"][index]]}));
                assert_alike(&found, &expected, Likeness::Close, model);
            }
        }
        gpu.await_all_pages_free();
    }
}
