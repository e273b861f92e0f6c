//! Tests thinking, the parts of a reply, and images in `dsc run`.

use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox};

const GREEDY: &str = "--max-tokens 12 --temperature 0 --ignore-eos";

/// The miniature Llama, with a template that ends with `<think>` unless told not to.
fn thinker() -> Sandbox {
    let sandbox = Sandbox::with(&["llama"]);
    let template = "{{ reasoning_effort }}{{ messages[0].content }}{{ '<think>' if thinking is not false }}";
    sandbox.write("llama/chat_template.jinja", template);
    sandbox
}

#[test]
fn the_flags_reach_the_prompt() {
    let sandbox = thinker();
    let ids =
        |flags: &str| sandbox.dsc(&format!("run llama --max-tokens 0 --json {flags}")).json()["prompt_ids"].take();
    sandbox.write("chat.json", r#"[{"role": "user", "content": "Hi"}]"#);
    assert_eq!(ids("--prompt Hi --thinking"), json!([39, 72, 380]));
    assert_eq!(ids("--prompt Hi --no-thinking"), json!([39, 72]));
    assert_eq!(ids("--messages chat.json --no-thinking"), json!([39, 72]));
    assert_eq!(ids("--prompt Hi --reasoning-effort 7"), ids("--prompt 7Hi"));
}

#[test]
fn reasoning_goes_to_standard_error_and_content_to_standard_output() {
    let sandbox = thinker();
    let run = format!("run llama --prompt Hi {GREEDY}");
    let unanswered = sandbox.dsc(&format!("{run} --json")).said(&["before the model had answered"]).json();
    assert_eq!((&unanswered["reasoning"], &unanswered["content"]), (&unanswered["text"], &json!("")));

    // Makes a token in the middle of that reply the end of thinking.
    let ids = unanswered["token_ids"].as_array().unwrap();
    let end = ids[3..9].iter().find(|&id| ![&ids[0], &json!(39), &json!(72)].contains(&id)).unwrap();
    sandbox.edit_json("llama/tokenizer.json", |tokenizer| {
        let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        vocab.retain(|_, id| id != end);
        vocab.insert("</think>".into(), end.clone());
        tokenizer["model"]["merges"] = json!([]);
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let old = added.iter_mut().find(|token| token["content"] == "</think>").unwrap();
        let mut new = old.clone();
        (old["content"], new["id"]) = ("<unused>".into(), end.clone());
        added.push(new);
    });
    let reply = sandbox.dsc(&format!("{run} --json")).json();
    let [text, reasoning, content] = ["text", "reasoning", "content"].map(|key| reply[key].as_str().unwrap());
    assert!(!reasoning.is_empty() && !content.is_empty(), "{reply}");
    assert_eq!(text, format!("{reasoning}</think>{content}"));
    let streamed = sandbox.dsc(&run).succeeded().said(&[&format!("{reasoning}\n\n")]);
    assert_eq!(streamed.stdout, format!("{content}\n"));
}

#[test]
fn a_model_that_does_not_think_says_so() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = |flags: &str| sandbox.dsc(&format!("run llama --prompt Hi {GREEDY} --json {flags}"));
    run("--thinking").failed(&["no way to turn thinking on", "leave out --thinking"]);
    run("--reasoning-effort low").failed(&["no reasoning effort", "leave out --reasoning-effort"]);
    let reply = run("--no-thinking").json();
    assert_eq!(
        [&reply["content"], &reply["reasoning"], &reply["tool_calls"]],
        [&reply["text"], &json!(""), &json!([])]
    );
    sandbox.edit_json("llama/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    run("--thinking").failed(&["no chat template"]);
}

#[test]
fn flags_that_make_no_sense_are_wrong_usage() {
    let sandbox = Sandbox::with(&[]);
    for (flags, words) in [
        ("--prompt Hi --reasoning-effort 101", "from 1 to 100"),
        ("--prompt Hi --reasoning-effort -1", "low, high, max"),
        ("--prompt Hi --reasoning-effort low --no-thinking", "cannot be used with"),
        ("--prompt Hi --thinking --no-thinking", "cannot be used with"),
        ("--prompt Hi --thinking --raw", "cannot be used with"),
        ("--prompt-ids 1 --thinking", "cannot be used with"),
    ] {
        let Done { status, .. } = sandbox.dsc(&format!("run llama {flags}")).said(&[words]);
        assert_eq!(status, Some(2));
    }
}

#[test]
fn a_bad_image_is_refused_before_the_model_is_touched() {
    let sandbox = Sandbox::with(&[]);
    // Neither compiling this nor opening its weights could succeed.
    sandbox.write("broken/config.json", r#"{"model_type": "llama", "hidden_size": "wide"}"#);
    sandbox.write("broken/model.safetensors", "not weights");
    let parts =
        json!([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "cat.png"}}]);
    sandbox.write("chat.json", json!([{"role": "user", "content": parts}]).to_string());
    sandbox.dsc("run broken --messages chat.json").failed(&["the image cat.png cannot be read"]);
}

#[test]
fn a_bundle_keeps_the_efforts_of_its_revision() {
    let sandbox = Sandbox::with(&["v4"]);
    sandbox.edit_json("v4/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    let ids = |model: &str, effort: &str| {
        let line = format!("run {model} --prompt Hi --reasoning-effort {effort} --max-tokens 0 --json");
        sandbox.dsc(&line).json()["prompt_ids"].take()
    };
    let first_max = ids("v4", "max");
    std::fs::create_dir(sandbox.path("v4/encoding")).unwrap();
    sandbox.write("v4/encoding/encoding_dsv4.py", "REASONING_EFFORT_PROMPTS = {}");
    sandbox.dsc("compile v4 --bundle -o later.dsc").succeeded();
    assert_eq!(ids("later.dsc", "high"), first_max);
}
