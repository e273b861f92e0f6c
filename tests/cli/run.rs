//! Tests `dsc run`: prompts, replies and the ways in which they end.

use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::thread;
use std::time::Duration;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::{Done, SHORT, Sandbox, Tensor};

fn prompt_ids(done: Done) -> Value {
    done.json()["prompt_ids"].take()
}

#[test]
fn the_stream_is_the_text_of_the_json() {
    let sandbox = Sandbox::with(&["llama", "v2-lite"]);
    for model in ["llama", "v2-lite"] {
        let run = format!("run {model} --prompt Hello --max-tokens 20 --ignore-eos");
        let reply = sandbox.dsc(&format!("{run} --json")).json();
        assert_eq!(reply["token_ids"].as_array().unwrap().len(), 20);
        assert!(reply["finish_reason"] == "length" && reply["seed"].is_null() && reply["device"].is_string());
        let text = reply["text"].as_str().unwrap();
        let streamed = sandbox.dsc(&run).succeeded().said(&["reply: 20 tokens"]).stdout;
        assert_eq!(streamed, format!("{}\n", text.strip_suffix('\n').unwrap_or(text)));
    }
}

#[test]
fn messages_go_through_the_chat_template() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let case: Value = serde_json::from_slice(&sandbox.read("v2-lite/case.json")).unwrap();
    let (messages, ids) = (&case["chat"]["messages"], &case["chat"]["ids"]);
    let run = || sandbox.dsc("run v2-lite --messages chat.json --max-tokens 0 --json");
    sandbox.write("chat.json", messages.to_string());
    assert_eq!(&prompt_ids(run()), ids);
    sandbox.write(
        "chat.json",
        json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "look_up"}}]}).to_string(),
    );
    assert!(prompt_ids(run()).as_array().unwrap().len() > ids.as_array().unwrap().len() + 20, "the tools were dropped");
}

#[test]
fn every_way_to_give_a_prompt_agrees() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = |flags: &str| sandbox.command(&format!("run llama --max-tokens 0 --json {flags}"));
    let expected = prompt_ids(Done::of(run("--system Brief --prompt").arg("-a\nb")));

    sandbox.write("windows.txt", "\u{FEFF}-a\r\nb\r\n");
    sandbox.write("chat.json", r#"[{"role": "user", "content": "-a\nb"}]"#);
    assert_eq!(prompt_ids(Done::of(&mut run("--system Brief --prompt-file windows.txt"))), expected);
    assert_eq!(prompt_ids(Done::of(&mut run("--system Brief --messages chat.json"))), expected);
    assert_eq!(prompt_ids(Done::fed(&mut run("--system Brief --prompt -"), b"-a\nb\n")), expected);
    assert_ne!(prompt_ids(Done::of(&mut run("--prompt-file windows.txt"))), expected);
}

#[test]
fn text_is_continued_when_raw_or_with_no_template() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = |flags: &str| sandbox.dsc(&format!("run llama --prompt Hi --max-tokens 0 --json {flags}"));
    assert_eq!(prompt_ids(run("")), json!([382, 378, 39, 72, 379]));
    assert_eq!(prompt_ids(run("--raw")), json!([382, 39, 72]));
    sandbox.edit_json("llama/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    assert_eq!(prompt_ids(run("")), json!([382, 39, 72]));
    run("--system Brief").failed(&["no chat template"]);
}

#[test]
fn an_end_token_ends_the_reply_and_is_left_out() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens("llama");
    let ended = |model: &str| {
        let reply = sandbox.dsc(&format!("run {model} {}", SHORT.replace("--ignore-eos", ""))).json();
        assert_eq!(reply["finish_reason"], "stop");
        reply["token_ids"].clone()
    };
    sandbox.write("model.toml", format!("[model]\nsource = 'llama'\n[architecture]\neos_token_id = {}\n", tokens[1]));
    assert_eq!(ended("model.toml"), json!([tokens[0]]));
    sandbox.edit_json("llama/generation_config.json", |config| config["eos_token_id"] = json!([383, tokens[2]]));
    assert_eq!(ended("llama"), json!([tokens[0], tokens[1]]));
    assert_eq!(sandbox.tokens("llama"), tokens);
}

#[test]
fn a_stop_string_cuts_the_text() {
    let sandbox = Sandbox::with(&["llama"]);
    for prompt in ["Hello", "<think>hello --raw", "Hello --stop-anywhere"] {
        let run = || sandbox.command(&format!("run llama --prompt {prompt} --max-tokens 30 --ignore-eos --json"));
        let whole = Done::of(&mut run()).json()["text"].as_str().unwrap().to_owned();
        let stop = whole.chars().skip(5).find(char::is_ascii_alphabetic).unwrap();
        let reply = Done::of(run().args(["--stop", "never said", "--stop", &stop.to_string()])).json();
        assert_eq!(reply["text"], whole.split(stop).next().unwrap(), "{prompt}");
        assert_eq!(reply["finish_reason"], "stop");
    }
}

#[test]
fn a_full_context_ends_with_length() {
    let sandbox = Sandbox::with(&["llama"]);
    for (prompt, room) in [("1,2,3", 5), ("1,2,3,4,5,6,7,8", 0)] {
        let done = sandbox.dsc(&format!("run llama --max-context 8 --prompt-ids {prompt} --ignore-eos --json"));
        let reply = done.said(&["context is full"]).json();
        assert_eq!(reply["token_ids"].as_array().unwrap().len(), room);
        assert_eq!(reply["finish_reason"], "length");
    }
}

#[test]
fn the_reported_seed_gives_the_same_reply() {
    let sandbox = Sandbox::with(&["llama"]);
    let sampling = json!({"do_sample": true, "temperature": 5, "repetition_penalty": 1.1});
    sandbox.write("llama/generation_config.json", sampling.to_string());
    let run = |flags: &str| {
        sandbox.dsc(&format!("run llama --prompt Hi --max-tokens 30 --ignore-eos --json --draft none {flags}"))
    };
    let first = run("").said(&["seed "]).json();
    assert_eq!(run(&format!("--seed {}", first["seed"])).json(), first);
    assert_ne!(run("--seed 1").json()["token_ids"], run("--seed 2").json()["token_ids"]);
    assert_eq!(run("--top-k 1").json()["token_ids"], run("--temperature 0").json()["token_ids"]);
}

#[test]
fn logits_out_has_a_row_for_each_position_however_the_steps_fall() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama --exact").succeeded();
    let logits = |model: &str| {
        let run = format!("run {model} --exact --prompt-ids 9,8,7,6,5 --max-tokens 1 --logits-out out --json");
        let token = sandbox.dsc(&run).json()["token_ids"][0].as_u64().unwrap() as usize;
        let bytes = sandbox.read("out");
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap();
        assert_eq!(tensor.shape(), [5, 384]);
        let values: Vec<f32> = tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        assert!(values[4 * 384..].iter().all(|&logit| logit <= values[4 * 384 + token]));
        values
    };
    let whole = logits("llama");
    for model in ["llama --prefill-chunk 2", "llama.dsc"] {
        // The tolerance of the conformance cases: the order of sums differs between plans.
        assert!(logits(model).iter().zip(&whole).all(|(a, b)| (a - b).abs() < 1e-3), "{model}");
    }
    assert_eq!(sandbox.list(""), ["cache", "llama", "llama.dsc", "out"]);
}

#[test]
fn threads_primitives_and_stored_formats_do_not_change_exact_replies() {
    let sandbox = Sandbox::with(&["llama"]);
    let expected = sandbox.tokens("llama --exact");
    for flags in ["--threads 1", "--threads 3", "--isa portable", "--no-fuse"] {
        assert_eq!(sandbox.tokens(&format!("llama --exact {flags}")), expected, "{flags}");
    }
    sandbox.edit_tensor("llama/model.safetensors", "model.layers.1.mlp.up_proj.weight", Tensor::widened);
    assert_eq!(sandbox.tokens("llama --exact"), expected);
    sandbox.edit_json("llama/config.json", |config| config["torch_dtype"] = "float16".into());
    assert_eq!(sandbox.tokens("llama --exact"), expected);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let sandbox = Sandbox::with(&["llama"]);
    for line in ["run llama --prompt Hi --ignore-eos", "plan llama", "compile llama --emit ir", "models"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(Done::of(sandbox.command(line).stdout(writer)).succeeded().stderr, "", "dsc {line}");
    }
}

#[test]
fn an_interrupt_ends_quietly_and_leaves_no_file() {
    let sandbox = Sandbox::with(&["llama"]);
    // Attention over so long a prompt takes far longer than this test needs to send its signal.
    sandbox.write("out/prompt.txt", "7 ".repeat(60_000));
    let run = "run llama --prompt-file out/prompt.txt --max-context 131072 --logits-out out/logits --threads 1";
    let mut command = sandbox.command(run);
    // SAFETY: `signal` is async-signal-safe. A test that runs in the background would otherwise pass on `SIG_IGN`.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child = command.spawn().unwrap();
    let is_writing = |name: &String| name.ends_with(".partial") && !sandbox.read(&format!("out/{name}")).is_empty();
    while !sandbox.list("out").iter().any(is_writing) {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(2));
    }
    // SAFETY: the call touches no memory, and the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    let mut stderr = String::new();
    child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    assert_eq!((child.wait().unwrap().signal(), stderr.as_str()), (Some(libc::SIGINT), ""));
    assert_eq!(sandbox.list("out"), ["prompt.txt"]);
}
