//! With no flag, a greedy or seeded reply is the same however it is asked for.

use std::env;
use std::process::Command;

use dsc::{Conversation, Model, Options, Request, SamplingOptions};
use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox};
use crate::server::{CHAT, Server, question, with};
use crate::simulator::{equip, isolated};

/// A prompt of this length has a whole page for the prefix cache, and its reply grows into a third.
const PROMPT_TOKENS: usize = 126;
const REPLY_TOKENS: usize = 6;
const SEED: u64 = 5;
const PREEMPTION_TRIES: usize = 20;

/// Asks for one reply in every way, at each of the `temperatures`. `model` may have flags after it, and `adjust`
/// readies each command.
fn assert_same_everywhere(
    sandbox: &Sandbox,
    model: &str,
    temperatures: &[f32],
    adjust: fn(&mut Command) -> &mut Command,
) {
    let command = |line: &str| {
        let mut command = sandbox.command(line);
        adjust(&mut command);
        command
    };
    let dsc = |line: &str| Done::of(&mut command(line));
    dsc(&format!("compile {model} --max-context 192 --max-batch 8 --prefill-chunk 48 --bundle -o m.dsc")).succeeded();
    let mut engine = Model::open(sandbox.path("m.dsc"), Options::default()).unwrap().load().unwrap();
    let encode = |text: &str| engine.encode_chat(&Conversation::from_prompt(None, text)).unwrap();
    let mut texts = (0..PROMPT_TOKENS).map(|digits| format!("Why?{}", &"3141592653".repeat(13)[..digits]));
    let text = texts.find(|text| encode(text).len() >= PROMPT_TOKENS).unwrap();
    let prompt = encode(&text);

    for &temperature in temperatures {
        let context = format!("{model} at temperature {temperature}");
        let sampling =
            SamplingOptions { temperature: Some(temperature), top_k: Some(0), top_p: Some(0.95), min_p: None };
        let request = Request {
            max_tokens: Some(REPLY_TOKENS),
            sampling,
            seed: Some(SEED),
            ignore_eos: true,
            logprobs: Some(2),
            ..Request::default()
        };
        let reply = engine.generate(&prompt, &request).unwrap().complete().unwrap();
        let logprobs: Vec<f32> = reply.logprobs.iter().map(|token| token.chosen.logprob).collect();
        assert_eq!(logprobs.len(), REPLY_TOKENS);

        let flags = format!(
            "--max-tokens {REPLY_TOKENS} --temperature {temperature} --top-k 0 --top-p 0.95 --seed {SEED} --ignore-eos"
        );
        let run = dsc(&format!("run m.dsc --prompt {text} {flags} --threads 3 --prefill-chunk 17 --json")).json();
        assert_eq!((&run["token_ids"], &run["text"]), (&json!(reply.token_ids), &json!(reply.text)), "{context}");
        let chat = Done::fed(&mut command(&format!("chat m.dsc {flags} --threads 1")), text.as_bytes());
        assert_eq!(chat.said(&[&reply.message.reasoning]).stdout, format!("{}\n", reply.message.content), "{context}");

        let body = with(
            &question(&text),
            json!({
                "max_tokens": REPLY_TOKENS, "temperature": temperature, "top_k": 0, "top_p": 0.95, "seed": SEED, "logprobs": true,
            }),
        );
        let assert_same = |response: &Value, choice: usize, way: &str| {
            let choice = &response["choices"][choice];
            let parts = ["reasoning_content", "content"].map(|part| choice["logprobs"][part].as_array());
            let found = parts.into_iter().flatten().flatten().map(|token| token["logprob"].as_f64().unwrap() as f32);
            assert_eq!(found.collect::<Vec<_>>(), logprobs, "{context}, {way}");
            assert_eq!(
                choice["message"]["content"].as_str().unwrap_or_default(),
                reply.message.content,
                "{context}, {way}"
            );
        };
        let server =
            Server::spawn(&mut command("serve m.dsc --port 0 --threads 1 --cache-tokens 192"), Sandbox::with(&[]));
        assert_same(&server.post(CHAT, &body).json(), 0, "served alone");
        // The second choice has the next seed. Both start from the cache, and the pool has no room for both to end.
        // The choices reach the engine one after the other, so now and then the first ends before the second starts.
        let was_preempted = (0..PREEMPTION_TRIES).any(|_| {
            let pair = server.post(CHAT, &with(&body, json!({"n": 2, "seed": SEED - 1}))).json();
            assert_eq!(pair["usage"]["prompt_tokens_details"]["cached_tokens"], 64, "{context}");
            assert_same(&pair, 1, "after a prefix hit, and perhaps preemption");
            server.metric("preemptions_total") > 0.0
        });
        assert!(was_preempted, "{context}");
        drop(server);

        let others = (1..8).map(|other| json!({"prompt": [other], "max_tokens": 3 * REPLY_TOKENS, "ignore_eos": true}));
        let lines = others.chain([json!({"custom_id": "own", "body": body})]).map(|line| format!("{line}\n"));
        sandbox.write("in.jsonl", lines.collect::<String>());
        let results = dsc("batch m.dsc --input in.jsonl --output /dev/stdout").succeeded().stdout;
        let own = results.lines().next().map(|first| serde_json::from_str::<Value>(first).unwrap()).unwrap();
        assert_eq!(own["custom_id"], "own", "{context}: the others did not last");
        assert_same(&own["response"]["body"], 0, "in a batch of 8");
    }
}

#[test]
fn on_the_cpu() {
    for case in ["v2-lite", "v4", "v41-engram"] {
        assert_same_everywhere(&Sandbox::with(&[case]), case, &[0.0, 1.5], |command| command);
    }
}

/// `DSC_TEST_SEEDS` adds greedy replies, V4 and V4.1, which take minutes.
#[test]
fn on_the_simulator() {
    isolated("sameness::on_the_simulator", || {
        let (count, temperatures) =
            if env::var_os("DSC_TEST_SEEDS").is_some() { (3, &[0.0, 1.5][..]) } else { (1, &[1.5][..]) };
        for case in ["v2-lite", "v4", "v41-engram"].into_iter().take(count) {
            assert_same_everywhere(&Sandbox::with(&[case]), &format!("{case} --target cuda"), temperatures, equip);
        }
    });
}

#[test]
#[ignore = "downloads SmolLM2 and Granite, 3 GB, unless the hub's cache has them; scripts/test runs it"]
fn on_real_weights() {
    for model in ["smollm2-135m", "granite-3.1-1b-a400m"] {
        for weights in ["native", "q4"] {
            let line = format!("{model} --weights {weights} --target cpu");
            assert_same_everywhere(&Sandbox::with(&[]), &line, &[0.0, 1.5], |command| {
                // These are the user's own hub cache, and the way to the hub.
                let own = env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"DSC_"));
                command.env_remove("HF_HOME").env_remove("HF_HUB_OFFLINE").envs(own)
            });
        }
    }
}
