//! Tests that each decoding setting in `generation_config.json` is either applied or warned of.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const PROMPT: [usize; 3] = [5, 100, 200];
const RUN: &str = "run llama --exact --max-context 64 --prefill-chunk 64 --threads 1 --json";

fn configure(sandbox: &Sandbox, keys: Value) {
    sandbox.write("llama/generation_config.json", keys.to_string());
}

fn listed(tokens: &[usize]) -> String {
    tokens.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

fn reply(sandbox: &Sandbox, flags: &str) -> Vec<usize> {
    let line = format!("{RUN} --prompt-ids {} --max-tokens 40 {flags}", listed(&PROMPT));
    serde_json::from_value(sandbox.dsc(&line).json()["token_ids"].take()).unwrap()
}

/// Asserts that each token of `reply` has the best of the model's logits, after `change` has altered them in view of
/// the tokens before it.
#[track_caller]
fn assert_greedy_after(sandbox: &Sandbox, reply: &[usize], change: impl Fn(&mut [f32], &[usize])) {
    let tokens = [&PROMPT, reply].concat();
    sandbox.dsc(&format!("{RUN} --prompt-ids {} --max-tokens 0 --logits-out logits", listed(&tokens))).succeeded();
    let bytes = sandbox.read("logits");
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
    let mut logits: Vec<f32> = tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    for (length, row) in (1..tokens.len()).zip(logits.chunks_mut(tensor.shape()[1])).skip(PROMPT.len() - 1) {
        change(row, &tokens[..length]);
        assert!(row.iter().all(|&logit| logit <= row[tokens[length]]), "at position {length} of {tokens:?}");
    }
}

#[test]
fn the_repetition_penalty_is_the_checkpoints_unless_a_flag_sets_it() {
    let sandbox = Sandbox::with(&["llama"]);
    let plain = reply(&sandbox, "--ignore-eos");
    configure(&sandbox, json!({"repetition_penalty": 1.5}));
    assert_eq!(reply(&sandbox, "--ignore-eos --repetition-penalty 1"), plain);
    // A penalty below 1 favours the tokens of the prompt, which shows that they count.
    for (flags, penalty) in [("", 1.5), ("--temperature 0", 1.5), ("--repetition-penalty 0.01", 0.01)] {
        let penalized = reply(&sandbox, &format!("--ignore-eos {flags}"));
        assert_ne!(penalized, plain);
        assert_greedy_after(&sandbox, &penalized, |logits, so_far| {
            for (_, logit) in logits.iter_mut().enumerate().filter(|(token, _)| so_far.contains(token)) {
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            }
        });
    }
    sandbox.dsc(&format!("{RUN} --prompt-ids 5 --repetition-penalty -1")).failed(&["repetition penalty is -1"]);
    configure(&sandbox, json!({"repetition_penalty": 0}));
    sandbox.dsc(&format!("{RUN} --prompt-ids 5")).failed(&["generation_config.json: repetition_penalty is 0"]);
    assert_eq!(reply(&sandbox, "--ignore-eos --repetition-penalty 1"), plain);
}

#[test]
fn banned_tokens_are_passed_over() {
    let sandbox = Sandbox::with(&["llama"]);
    let plain = reply(&sandbox, "--ignore-eos");
    // The penalty would have the same tokens again and again, if the ban did not win over it.
    configure(&sandbox, json!({"no_repeat_ngram_size": 1, "repetition_penalty": 0.01, "suppress_tokens": [9999]}));
    assert_greedy_after(&sandbox, &reply(&sandbox, "--ignore-eos"), |logits, so_far| {
        so_far.iter().for_each(|&token| logits[token] = f32::NEG_INFINITY);
    });

    configure(&sandbox, json!({"eos_token_id": plain[1], "min_new_tokens": 1}));
    assert_eq!(reply(&sandbox, ""), plain[..1]);
    configure(&sandbox, json!({"eos_token_id": plain[1], "min_new_tokens": 2}));
    let longer = reply(&sandbox, "");
    assert_greedy_after(&sandbox, &longer[..2], |logits, _| logits[plain[1]] = f32::NEG_INFINITY);
}

#[test]
fn the_checkpoints_stop_strings_end_a_reply() {
    let sandbox = Sandbox::with(&["llama"]);
    let text =
        |flags: &str| sandbox.dsc(&format!("{RUN} --prompt Hello --raw --max-tokens 30 {flags}")).json()["text"].take();
    let whole = text("");
    let stop = whole.as_str().unwrap().chars().skip(5).find(char::is_ascii_alphabetic).unwrap();
    let endless = text("--ignore-eos");
    configure(&sandbox, json!({"stop_strings": [stop]}));
    assert_eq!(text(""), whole.as_str().unwrap().split(stop).next().unwrap());
    assert_eq!(text("--ignore-eos"), endless);
}

#[test]
fn a_way_to_decode_that_is_not_implemented_is_named_and_changes_nothing() {
    let sandbox = Sandbox::with(&["llama"]);
    let plain = reply(&sandbox, "");
    configure(&sandbox, json!({"num_beams": 4}));
    sandbox.dsc(&format!("{RUN} --prompt-ids 5 --max-tokens 1")).succeeded().said(&["warning: `num_beams`"]);
    assert_eq!(reply(&sandbox, ""), plain);
}

#[test]
fn the_checkpoints_stop_strings_do_not_call_for_a_tokenizer() {
    let sandbox = Sandbox::with(&["llama"]);
    let plain = reply(&sandbox, "");
    configure(&sandbox, json!({"stop_strings": ["e"]}));
    sandbox.remove("llama/tokenizer.json");
    assert_eq!(reply(&sandbox, ""), plain);
}
