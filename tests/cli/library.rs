//! Tests what the Rust library offers beyond the command line: one engine that writes many replies.

use std::sync::mpsc;

use dsc::{
    Completion, Conversation, FinishReason, Model, Notice, Notify, Options, Penalties, Request, Settings, Sinks,
    ToolChoice, TuningStore,
};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

#[test]
fn an_engine_starts_each_reply_afresh() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&["v2-lite"]);
    // An artifact keeps this process away from the user's compile cache.
    sandbox.dsc("compile v2-lite").succeeded();
    let expected = sandbox.dsc("run v2-lite --prompt Hi --max-tokens 8 --ignore-eos --json").json();

    let mut engine = Model::open(sandbox.path("v2-lite.dsc"), Options::default())?.load()?;
    let request = Request { max_tokens: Some(8), ignore_eos: true, ..Request::default() };
    assert_eq!(engine.generate(&[1, 2, 3], &request)?.take(3).count(), 3);
    assert!(engine.generate(&[], &request).is_err());

    let mut reply = engine.chat(&Conversation::from_prompt(None, "Hi"), &request)?;
    assert_eq!(expected["text"], reply.by_ref().collect::<dsc::Result<String>>()?);
    assert_eq!(reply.finish_reason(), Some(FinishReason::Length));
    Ok(())
}

/// Loads an engine from an artifact, which keeps this process away from the user's compile cache.
fn engine(sandbox: &Sandbox) -> dsc::Result<dsc::Engine> {
    sandbox.dsc("compile llama --max-batch 3 --max-context 1024").succeeded();
    Model::open(sandbox.path("llama.dsc"), Options::default())?.load()
}

fn lasting(tokens: usize) -> Request {
    Request { max_tokens: Some(tokens), ignore_eos: true, logprobs: Some(1), ..Request::default() }
}

#[test]
fn requests_run_together_and_one_that_fails_or_is_cancelled_disturbs_no_other() -> dsc::Result<()> {
    let (sandbox, request) = (Sandbox::with(&["llama"]), lasting(8));
    let mut engine = engine(&sandbox)?;
    let prompts: [&[u32]; 5] = [&[1, 2], &[9999], &[3], &[4, 5, 6], &[7]];
    let mut replies = engine.generate_batch(prompts.map(|prompt| (prompt, &request)));
    assert!(matches!(replies.remove(1), Err(dsc::Error::OutsideVocabulary { .. })));
    let replies = replies.into_iter().collect::<dsc::Result<Vec<_>>>()?;

    let [kept, cancelled] = [engine.submit(prompts[0], &request)?, engine.submit(prompts[2], &request)?];
    // Those two go on while another reply is pulled, and their events wait.
    assert_eq!(engine.generate(prompts[3], &lasting(3))?.complete()?.logprobs, replies[2].logprobs[..3]);
    engine.cancel(cancelled);
    let mut reply = Completion::default();
    while !engine.is_idle() {
        for (id, event) in engine.step() {
            assert_eq!(id, kept);
            reply.record(&event?);
        }
    }
    assert_eq!(reply, replies[0]);
    Ok(())
}

#[test]
fn a_next_turn_reuses_the_cache_and_scoring_gives_the_logprobs_of_generating() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&["llama"]);
    let mut engine = engine(&sandbox)?;
    let reply = engine.generate(&[1], &lasting(70))?.complete()?;
    let tokens = [&[1], &reply.token_ids[..]].concat();
    assert_eq!(engine.generate(&tokens, &lasting(1))?.completion().cached_tokens, 64);
    assert_eq!(engine.score(&tokens, 1)?, reply.logprobs);

    let mut refuse = |_: &[f32]| Err(dsc::Error::PromptTooLong { tokens: 7, max_context: 7 });
    let refused = engine.generate_observed(&tokens, &lasting(1), Sinks { logits: Some(&mut refuse), layers: None });
    assert!(matches!(refused.err(), Some(dsc::Error::PromptTooLong { tokens: 7, .. })) && engine.is_idle());
    Ok(())
}

#[test]
fn a_schema_and_a_choice_of_tool_bind_the_answer() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&["llama"]);
    let mut engine = engine(&sandbox)?;
    let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false});
    let is_bound = |json: &str| serde_json::from_str::<Value>(json).is_ok_and(|answer| answer["ok"].is_boolean());
    // Random weights that start to reason never stop.
    let bias = vec![(*engine.encode_raw("<think>")?.last().unwrap(), -100.0)];
    let unreasoned = Request { penalties: Penalties { bias, ..Penalties::default() }, seed: Some(1), ..lasting(200) };
    let request = Request { schema: Some(schema.clone()), ..unreasoned.clone() };
    let mut conversation = Conversation::from_prompt(None, "Hi");
    let Completion { message, logprobs, .. } = engine.chat(&conversation, &request)?.complete()?;
    assert!(is_bound(&message.content), "{message:?}");
    // The model was shown the schema, since any other prompt would give other log-probabilities.
    conversation.set_response_schema(schema.clone());
    let shown = engine.encode_chat(&conversation)?;
    assert_eq!(engine.generate(&shown, &request)?.complete()?.logprobs, logprobs);

    let tools =
        ["first", "second"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": schema}}));
    let conversation = Conversation::from_request(vec![json!({"role": "user", "content": "Hi"})], tools.into())?;
    let request = Request { tool_choice: ToolChoice::Named("second".into()), ..unreasoned };
    let calls = engine.chat(&conversation, &request)?.complete()?.message.tool_calls;
    assert!(calls.len() == 1 && calls[0].name == "second" && is_bound(&calls[0].arguments), "{calls:?}");
    Ok(())
}

#[test]
fn notices_go_to_the_callers_closure() -> dsc::Result<()> {
    let (sandbox, (sender, notices)) = (Sandbox::with(&["llama"]), mpsc::channel());
    let settings =
        Settings { device: "cpu".parse().ok(), max_context: 1_000_000.try_into().ok(), ..Settings::default() };
    let notify = Notify::new(move |notice| sender.send(notice).unwrap());
    let options = Options { settings, notify, tuning: TuningStore::None, ..Options::default() };
    dsc_driver::Model::open(sandbox.path("llama"), options)?.define()?;
    assert!(matches!(notices.try_recv(), Ok(Notice::LongContext { max_context: 1_000_000, .. })));
    Ok(())
}
