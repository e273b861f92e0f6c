//! What the library offers beyond the command line: one engine that writes many replies.

use dsc::{Conversation, FinishReason, Model, Options, Request};

use crate::sandbox::Sandbox;

#[test]
fn an_engine_starts_each_reply_afresh() -> dsc::Result<()> {
    let sandbox = Sandbox::with(&["v2-lite"]);
    // An artifact keeps this process away from the user's compile cache.
    sandbox.dsc("compile v2-lite").succeeded();
    let expected = sandbox.dsc("run v2-lite --prompt Hi --max-tokens 8 --ignore-eos --json").json();

    let mut engine = Model::open(sandbox.path("v2-lite.dsc"), Options::default())?.load()?;
    let prompt = engine.encode_chat(&Conversation::from_prompt(None, "Hi"))?;
    let request = Request { max_tokens: Some(8), ignore_eos: true, ..Request::default() };
    assert_eq!(engine.generate(&[1, 2, 3], &request)?.take(3).count(), 3);
    assert!(engine.generate(&[], &request).is_err());

    let mut reply = engine.generate(&prompt, &request)?;
    assert_eq!(expected["text"], reply.by_ref().collect::<dsc::Result<String>>()?);
    assert_eq!(reply.finish_reason(), Some(FinishReason::Length));
    Ok(())
}
