//! What the library offers beyond the command line: one engine that writes many replies.

use std::sync::mpsc;

use dsc::{Conversation, FinishReason, Model, Notice, Notify, Options, Request, Settings, TuningStore};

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

#[test]
fn notices_go_to_the_callers_closure() -> dsc::Result<()> {
    let (sandbox, (sender, notices)) = (Sandbox::with(&["llama"]), mpsc::channel());
    let settings =
        Settings { device: "cpu".parse().ok(), max_context: 1_000_000.try_into().ok(), ..Settings::default() };
    let notify = Notify::new(move |notice| sender.send(notice).unwrap());
    let options = Options { settings, notify, tuning: TuningStore::None, ..Options::default() };
    Model::open(sandbox.path("llama"), options)?.define()?;
    assert!(matches!(notices.try_recv(), Ok(Notice::LongContext { max_context: 1_000_000, .. })));
    Ok(())
}
